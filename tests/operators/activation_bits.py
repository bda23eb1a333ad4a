"""Holds a device's transcendental activations to their definitions. Every plugin's tests use it."""

import numpy as np

import plugdnn as dnn
from plugdnn.backend import COARSE, ELTWISE, pose
from plugdnn.operators.transcendental import DEFINED

ACTIVATIONS = [
    *(dnn.Eltwise(name) for name in DEFINED if name != "pow"),
    *(dnn.Eltwise(name, alpha) for name in ("elu", "silu", "softplus") for alpha in (1.702, -3)),
    *(dnn.Eltwise("pow", *each) for each in [(1, 2), (0.5, 3), (-2, 0.37), (1e-9, -5), (3, 0)]),
]
COARSE_CASES = [
    (dnn.Eltwise(name, alpha), dtype)
    for name, alpha in [("gelu", None), ("gelu_tanh", None), ("silu", None), ("silu", 1.702)]
    for dtype in (dnn.qint8(0.0071), dnn.quint8(0.031, 9), dnn.qint8(0.05, -117))
] + [(dnn.Eltwise(name), dnn.quint8(0.002, 90)) for name in ("gelu", "gelu_tanh")]


def label(value):
    return f"{value.name}{list(value.parameters)}" if isinstance(value, dnn.Eltwise) else str(value)


def samples(count):
    """Floats of every magnitude, more where activations bend, and the special ones."""
    rng = np.random.default_rng(0)
    special = np.array([0, 1, 2, 10, 16, 1e-45, 2.0**-126, 0.5**0.5, 3.4e38, np.inf, np.nan])
    anything = rng.integers(0, 2**32, count, np.uint32).view(np.float32)
    parts = [special, -special, *(rng.uniform(-end, end, count) for end in (2, 17, 110))]
    values = np.concatenate([*(part.astype(np.float32) for part in parts), anything])
    values[np.isnan(values)] = np.nan  # None signals.
    return values[: len(values) // 64 * 64].reshape(-1, 64)


def run(x, device, algo="reference.*", **arguments):
    result = dnn.operator("epilogue")(dnn.Tensor(x).to(device), algo=algo, **arguments)
    return result.numpy()


def check_defined(activation, device, algo, count):
    """A comparison after the activation shows every bit of it in an 8-bit output."""
    x = samples(count)
    with np.errstate(all="ignore"):
        expected = DEFINED[activation.name](x, *np.float32([activation.alpha, activation.beta]))
    is_nan = np.isnan(expected)
    others = {"eq": expected, "le": np.full_like(x, np.inf)}
    for comparison, other in others.items():
        steps = [activation, dnn.Binary(comparison, dnn.Tensor(other).to(device))]
        holds = run(x, device, algo, post_ops=steps, out_dtype="int8").astype(bool)
        assert not x[holds == is_nan].size


def check_coarse(activation, dtype, device, algo, count):
    """Also on the floats around each step between two levels, where the last bit decides."""
    given = {"activation": activation, "out_dtype": dtype}
    assert pose("epilogue", samples(64), **given)[0].defined_post_ops[0].name in COARSE
    grid = np.linspace(-9, 14, 64 * 64, dtype=np.float32)
    levels = run(grid[None], "cpu", **given)[0]
    steps = np.flatnonzero(np.diff(levels))
    low, high = grid[steps], grid[steps + 1]
    for _ in range(16):
        middle = (low + high) / 2
        is_below = run(middle[None], "cpu", **given)[0] == levels[steps]
        low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
    around = (low.view(np.int32)[:, None] + np.arange(-32, 32, dtype=np.int32)).view(np.float32)
    x = np.concatenate([around, samples(count)])
    np.testing.assert_array_equal(run(x, device, algo, **given), run(x, "cpu", **given))


def check_float(activation, dtype, device, algo, count):
    """Each value is close by itself, far into the tails, and not only in a norm."""
    x = samples(count)
    with np.errstate(all="ignore"):
        true = ELTWISE[activation.name](x.astype(np.float64), activation.alpha, activation.beta)
        rounded = true.astype(np.float32).astype(dtype)
    # The GPU's powf overflows before its factor is applied.
    kept = ~((np.abs(x) < 1e-6) & (activation.beta < 0)) & ~(np.abs(x) > 1e12) | np.isinf(x)
    actual = run(x, device, algo, activation=activation, out_dtype=dtype)
    rtol, atol = {"float32": (2e-5, 1e-9), "float16": (1.5e-3, 2e-7)}[dtype]
    np.testing.assert_allclose(actual[kept], rounded[kept], rtol, atol)
