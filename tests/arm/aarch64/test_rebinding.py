"""Jobs that are copied for a new batch size or scale. The core's tests of that run here too."""

import numpy as np
import pytest

import plugdnn as dnn
from core.test_rebinding import (  # noqa: F401
    levels,
    test_a_new_scale_is_not_bound_in_full,
    test_new_scales_and_zero_points,
)
from core.toys import assert_same


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check_batches(monkeypatch, plan, inputs_of, expected_of):
    for batch in (3, 2, 7):
        given = {n: dnn.relayout(t, plan.inputs[n].layout) for n, t in inputs_of(batch).items()}
        assert_same(plan(**given), expected_of(**given))
        # Only the first call may be bound in full.
        monkeypatch.setattr("plugdnn.runtime.plan.Plan._bind", None)


@pytest.mark.parametrize(
    ("algo", "taps", "groups", "stride"),
    [
        ("conv.igemm", 1, 1, 1),
        ("conv.igemm", 3, 1, 1),
        ("conv.depthwise", 3, 16, 1),
        ("conv.depthwise_3x3", 3, 16, 1),
        ("conv.chanwise_s1_nchw44", 3, 16, 1),
        ("conv.direct_s1", 3, 1, 1),
        ("conv.winograd_f23", 3, 1, 1),
        ("conv_transpose.igemm", 3, 1, 2),
    ],
)
def test_each_family(rng, monkeypatch, algo, taps, groups, stride):
    function = dnn.operator(algo.partition(".")[0])
    w = levels(rng, (16, 16 // groups, taps, taps), dnn.qint8(0.01))
    fixed = {"groups": groups, "stride": stride, "out_dtype": dnn.qint8(0.5)}
    x = dnn.Spec((1, 16, 5, 5), dnn.qint8(0.1, 3))
    check_batches(
        monkeypatch,
        function.plan(x, w, algo=f"arm.{algo}", threads=3, **fixed),
        lambda batch: {"x": levels(rng, (batch, 16, 5, 5), dnn.qint8(0.01 * batch, batch))},
        lambda x: function(x, w, algo="reference.*", **fixed),
    )


def test_the_weight_gradient(rng, monkeypatch):
    def whole_numbers(batch):
        return {name: levels(rng, (batch, 8, 4, 4), dnn.float32) for name in ("x", "dy")}

    function, fixed = dnn.conv_backward_weights, {"w_shape": (8, 8, 3, 3), "padding": 1}
    check_batches(
        monkeypatch,
        function.plan(**whole_numbers(1), algo="arm.*", threads=3, **fixed),
        whole_numbers,
        lambda **given: function(**given, algo="reference.*", **fixed),
    )
