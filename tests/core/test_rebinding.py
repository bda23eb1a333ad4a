"""A plan that is bound anew from an earlier call gives what one that is bound in full gives."""

from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from core.catalogue import ALGORITHMS, job_for
from core.toys import assert_same
from plugdnn.backend import get_algorithm
from plugdnn.runtime.plan import Plan

LAYERS = [
    param.values[0]
    for param in ALGORITHMS
    if param.values[1] == "cpu"
    and param.values[0].split(".")[1].startswith(("conv", "inner_product", "matmul"))
    and not get_algorithm(param.values[0]).takes_group_scales
]
# The sum of an inner product's weight gradient is as long as the batch, so it is blocked anew.
IN_FULL = ("onednn_like.inner_product_backward_weights.gemm",)


@pytest.fixture
def bound_in_full(monkeypatch):
    """The plans that were bound in full, once for each time."""
    plans, bind = [], Plan._bind
    monkeypatch.setattr(Plan, "_bind", lambda plan, given: plans.append(plan) or bind(plan, given))
    return plans


def levels(rng, shape, dtype):
    return dnn.Tensor(rng.integers(-60, 60, shape).astype(dtype.storage), dtype=dtype)


@pytest.mark.parametrize("algo", LAYERS)
def test_every_layer_takes_a_new_batch_size(algo, bound_in_full):
    job = job_for(algo, "cpu")
    ins, outs, size, taps, stride, groups = job.layer
    job = replace(job, layer=(ins, outs, min(size, 6 * stride), taps, stride, groups))
    plan = job.plan(3, threads=2)
    for batch in (3, 2, 7, 12):
        job.check(plan(**job.inputs(plan, batch)), batch)
    assert len(bound_in_full) == (4 if algo in IN_FULL else 1)


@pytest.mark.parametrize(
    ("operator", "x", "w", "parameters"),
    [
        ("conv", (5, 5, 40), (24, 40, 1, 1), {}),
        ("conv", (1, 1, 64), (24, 64, 1, 1), {}),
        ("conv", (9, 9, 32), (32, 32, 3, 3), {"padding": 1}),
        ("conv", (9, 9, 32), (32, 1, 3, 3), {"padding": 1, "groups": 32}),
        ("conv_transpose", (4, 4, 8), (8, 8, 3, 3), {"stride": 2}),
        ("inner_product", (600,), (70, 600), {}),
        ("matmul", (3, 48), (48, 20), {}),
        ("matmul", (2, 3, 48), (2, 48, 20), {}),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_floats_have_the_bits_of_a_full_binding(rng, operator, x, w, parameters, constant):
    """The sizes cross those at which kernels change their threads, their packing or their kind."""
    data = rng.standard_normal((40, *x), np.float32)
    data = np.moveaxis(data, -1, 1) if operator.startswith("conv") else data
    weights, function = rng.standard_normal(w, np.float32), dnn.operator(operator)
    planned = weights if constant else dnn.Spec(w, "float32", "ABCD"[: len(w)])
    given = {} if constant else {"b" if operator == "matmul" else "w": weights}
    plan = function.plan(data[:2], planned, threads=2, **parameters)
    for batch in (2, 40, 3, 17, 16, 5, 24, 1, 0):
        fresh = function.plan(data[:2], planned, threads=2, **parameters)
        np.testing.assert_array_equal(plan(data[:batch], **given), fresh(data[:batch], **given))


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("groups", [1, 32])
@pytest.mark.parametrize("post_op", [False, True])
def test_new_scales_and_zero_points(rng, layout, groups, post_op):
    def activations(batch, factor, zero_point):
        dtype = dnn.quint8(0.03 * factor, zero_point)
        return dnn.relayout(levels(rng, (batch, 32, 6, 6), dtype), layout)

    w = levels(rng, (32, 32 // groups, 3, 3), dnn.qint8(rng.uniform(0.001, 0.002, 32)))
    fixed = {"padding": 1, "groups": groups, "out_dtype": dnn.qint8(0.2, 3)}
    spec = dnn.Spec((2, 32, 6, 6), dnn.quint8(0.03, 9), layout)
    plan = dnn.conv.plan(spec, w, z=spec, post_ops=[dnn.Binary("sub", spec)] * post_op, **fixed)
    extremes = [(2, 1e33, 5), (2, 1e-33, 5), (2, 2, 5)]
    for batch, factor, zero_point in [(2, 1, 9), (2, 3, 100), (5, 0.4, 7), (1, 2, 0), *extremes]:
        x, z = activations(batch, factor, zero_point), activations(batch, 1 / factor, 30)
        others = [activations(batch, 1 + batch / 7, 40 + batch)] * post_op
        result = plan(x, z=z, **dict(zip(["binary0"], others, strict=False)))
        post_ops = [dnn.Binary("sub", other) for other in others]
        with np.errstate(all="ignore"):
            assert_same(result, dnn.conv(x, w, z=z, post_ops=post_ops, algo="reference.*", **fixed))


def test_weights_in_groups_take_a_new_batch_size(rng, bound_in_full):
    dtype = dnn.qint8(rng.uniform(0.01, 0.02, (40, 4)), group_size=32)
    x, w = rng.standard_normal((70, 128), np.float32), levels(rng, (40, 128), dtype)
    plan = dnn.inner_product.plan(x, w)
    for batch in (70, 2, 33, 5):
        np.testing.assert_array_equal(plan(x[:batch]), dnn.inner_product.plan(x, w)(x[:batch]))
    assert bound_in_full.count(plan) == 1


def test_conversions_and_other_operators_take_a_new_batch_size(rng, bound_in_full):
    def images(batch):
        return dnn.relayout(levels(rng, (batch, 6, 5, 5), dnn.qint8(0.1)), "NCHW4c")

    w, pool = levels(rng, (8, 6, 3, 3), dnn.qint8(0.1)), dnn.operator("pool")
    converting = dnn.conv.plan(images(2), w, algo="generic.conv.relayout")
    pooling = pool.plan(dnn.relayout(images(2), "NHWC"), "max", 2)
    for batch in (3, 9, 2):
        x = images(batch)
        assert_same(converting(x), dnn.conv(x, w, algo="reference.*"))
        x = dnn.relayout(x, "NHWC")
        assert_same(pooling(x), pool(x, "max", 2, algo="reference.*"))
    assert bound_in_full == [converting, pooling]


def test_a_new_scale_is_not_bound_in_full(rng, monkeypatch):
    x, w = levels(rng, (1, 64), dnn.qint8(0.1)), levels(rng, (16, 64), dnn.qint8(0.1))
    plan = dnn.inner_product.plan(x, w)
    once = plan(x).numpy()
    monkeypatch.setattr("plugdnn.runtime.steps.Step.bind", None)
    np.testing.assert_array_equal(plan(dnn.Tensor(x.array, dtype=dnn.qint8(0.2))).numpy(), 2 * once)


def test_a_qint32_bias_still_ties_the_scale(rng):
    x, w = levels(rng, (2, 64), dnn.qint8(0.5)), levels(rng, (16, 64), dnn.qint8(0.5))
    plan = dnn.inner_product.plan(x, w, levels(rng, (16,), dnn.qint32(0.25)))
    plan(x)
    with pytest.raises(dnn.DTypeError, match="must have the scale"):
        plan(levels(rng, (3, 64), dnn.qint8(0.7)))


def test_a_new_batch_size_is_still_checked(rng):
    memory, w = rng.standard_normal((30, 8), np.float32), np.eye(8, dtype=np.float32)
    plan = dnn.inner_product.plan(memory[:4], w)
    plan(memory[:4], out=memory[10:14])
    plan(memory[:10], out=memory[10:20])
    np.testing.assert_array_equal(memory[10:20], memory[:10])
    for x, out in [(memory[:11], memory[10:21]), (memory[10:21], memory[:11])]:
        with pytest.raises(dnn.LayoutError, match="out overlaps x"):
            plan(x, out=out)
    with pytest.raises(dnn.ShapeError, match="out has shape"):
        plan(memory[:5], out=memory[10:16])
    plan(np.broadcast_to(memory[0], (2, 8)))
    with pytest.raises(dnn.ShapeError, match=r"2\^40"):
        plan(np.broadcast_to(memory[0], (1 << 38, 8)))


def test_a_size_that_only_happens_to_be_the_batch_size_stays_fixed(rng):
    def floats(*shape):
        return rng.standard_normal(shape, np.float32)

    plan = dnn.inner_product.plan(floats(4, 8), dnn.Spec((4, 8), "float32", "OI"))
    plan(floats(4, 8), w=floats(4, 8))
    with pytest.raises(dnn.ShapeError):
        plan(floats(6, 8), w=floats(6, 8))
    plan = dnn.inner_product.plan(
        floats(4, 8), floats(3, 8), post_ops=dnn.Binary("add", floats(4, 3))
    )
    plan(floats(4, 8))
    with pytest.raises(dnn.ShapeError):
        plan(floats(6, 8))


def test_a_larger_batch_stays_within_its_workspace(rng):
    x = np.moveaxis(rng.standard_normal((9, 12, 12, 64), np.float32), -1, 1)
    plan = dnn.conv.plan(x[:2], rng.standard_normal((64, 64, 3, 3), np.float32), threads=2)
    room = np.full(plan.workspace_bytes + (1 << 20), 7, np.uint8)
    for batch in (2, 9, 3):
        within = plan(x[:batch], workspace=room[: plan.workspace_bytes])
        np.testing.assert_array_equal(within, plan(x[:batch]))
    assert (room[plan.workspace_bytes :] == 7).all()
