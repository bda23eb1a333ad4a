"""The defined activations, against the true functions."""

import math
from fractions import Fraction

import numpy as np
import pytest

import plugdnn as dnn
from operators.activation_bits import ACTIVATIONS, label, run, samples
from plugdnn.backend import COARSE, ELTWISE, get_operator, pose
from plugdnn.operators.transcendental import DEFINED, fma

X = samples(4000)
SUMS = dnn.Spec((1, 8), "float32")


def true_values(activation, x):
    with np.errstate(all="ignore"):
        return ELTWISE[activation.name](x.astype(np.float64), activation.alpha, activation.beta)


def test_fma_rounds_once():
    # Each product is just off half a unit in c's last place, by less than a float64 sum can hold.
    a, c = np.float32(2.0**-12 * (1 + 2.0**-23)), np.float32(1 + 2.0**-23)
    b = np.float32(2.0**-12 * (1 - 2.0**-23))
    assert np.float32(float(a) * float(b) + float(c)) != c
    assert fma(a, b, c) == fma(-a, b, c) == -fma(a, b, -c) == c
    for a, b, c in np.random.default_rng(0).standard_normal((200, 3), np.float32):
        result, exact = fma(a, b, c), Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c))
        assert abs(Fraction(float(result)) - exact) <= abs(float(np.spacing(result))) / 2


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=label)
def test_the_accurate_ones_have_a_small_relative_error(activation):
    true = true_values(activation, X)
    with np.errstate(all="ignore"):
        actual = DEFINED[activation.name](X, *np.float32([activation.alpha, activation.beta]))
        rounded, kept = true.astype(np.float32), ~np.isinf(X * activation.alpha) | np.isinf(X)
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual[kept], rounded[kept], rtol=3e-5, atol=1e-42)
    usual = (np.abs(X) < 2) & (np.abs(X) > 0.1)
    np.testing.assert_allclose(actual[usual], true[usual], rtol=4e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=label)
def test_every_output_scale_is_within_one_level(activation):
    x = X[::5]
    x = np.where(np.abs(x) < 120, x, 0)
    for scale in (1e-30, 1e-9, 1e-4, 4.1e-4, 7.1e-4, 0.0014, 0.0016, 0.0069, 0.0071, 0.1, 30, 1e20):
        dtype = dnn.qint8(scale, -100)
        levels = run(x, "cpu", activation=activation, out_dtype=dtype)
        # The activation sees its input after a trip through the output's units.
        seen = x * (1 / dtype.scale) * dtype.scale
        true = np.nan_to_num(true_values(activation, seen) / dtype.scale, nan=-np.inf) - 100
        assert np.abs(levels - true.clip(-128, 127)).max() <= 0.75


@pytest.mark.parametrize("name", COARSE)
def test_the_coarse_ones_are_close_and_unbiased(name):
    function, slope, finest_scale = COARSE[name]
    x = np.linspace(-40, 40, 40001, dtype=np.float32)
    error = function(x, np.float32(slope)) - true_values(dnn.Eltwise(name.partition("_")[2]), x)
    assert np.abs(error).max() < finest_scale / 4
    assert abs(np.average(error, weights=np.exp(-x * x / 2))) < finest_scale / 50
    with np.errstate(all="ignore"):
        far = function(np.float32([-3e38, 3e38, np.inf, np.nan]), np.float32(slope))
    np.testing.assert_array_equal(far, np.float32([0, 3e38, np.inf, np.nan]))


@pytest.mark.parametrize(
    ("post_ops", "out", "expected"),
    [
        (["gelu"], dnn.qint8(0.01), ["coarse_gelu"]),
        (["silu", dnn.Binary("add", np.ones(1, "f4"))], "int8", ["coarse_silu", "add"]),
        (["silu", dnn.Binary("div", np.ones(1, "f4"))], "int8", ["silu", "div"]),
        (["silu", dnn.Binary("mul", np.ones(1, "f4"))], "int8", ["silu", "mul"]),
        (["silu", dnn.Binary("attenuate", np.ones(1, "f4"))], "int8", ["coarse_silu", "mul"]),
        (["gelu", "silu", "relu6"], "int8", ["gelu", "coarse_silu", "clip"]),
        (["gelu"], dnn.qint8(0.005), ["medium_gelu"]),
        (["gelu"], dnn.qint8(0.0005), ["gelu"]),
        (["gelu"], "float16", ["gelu"]),
        (["gelu", dnn.Eltwise("linear", 100)], dnn.qint8(0.1), ["gelu", "linear"]),
        ([dnn.Eltwise("silu", 0.01)], dnn.qint8(0.1), ["silu"]),
        ([dnn.Eltwise("silu", -1)], dnn.qint8(0.1), ["silu"]),
        ([dnn.Eltwise("silu", math.inf)], dnn.qint8(0.1), ["silu"]),
    ],
)
def test_only_a_last_step_with_wide_levels_is_coarse(post_ops, out, expected):
    problem, _ = pose("epilogue", SUMS, post_ops=post_ops, out_dtype=out)
    assert [step.name for step in problem.defined_post_ops] == expected
    assert not any(step.name in COARSE for step in problem.post_ops)


@pytest.mark.parametrize(("out", "levels"), [(dnn.qint8(0.1), 0), ("float32", 1)])
def test_only_quantised_outputs_are_held_to_the_bit(out, levels):
    x, w = dnn.Spec((2, 8), dnn.qint8(0.1)), dnn.Spec((4, 8), dnn.qint8(0.1))
    for problem, _ in (
        pose("inner_product", x, w, activation="mish", out_dtype=out),
        pose("epilogue", SUMS, activation="mish", out_dtype=out),
        pose("elementwise", x, expression="mish(x0)", out_dtype=out),
    ):
        assert get_operator(problem.operator).allowed_levels(problem) == levels
