"""The transcendental activations where the output is quantised, to the bit.

Each is a fixed sequence of correctly rounded float32 operations, which kernels repeat step by step.
Those in DEFINED are good to a few units in the last place, and so serve any output scale. Those
in COARSE take under ten operations, and serve where a level is at least four times their error.

Quotients are products with a reciprocal, which a GPU rounds correctly without a branch.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plugdnn.tensors.dtypes import Values


def fma(a: Any, b: Any, c: Any) -> Any:
    """a * b + c in float32, with one rounding."""
    a, b, c = (np.asarray(each, np.float32).astype(np.float64) for each in (a, b, c))
    product = a * b  # exact
    total = np.asarray(product + c)
    part = total - product
    error = (product - (total - part)) + (c - part)
    # Rounding the sum to odd keeps the second rounding, to float32, from seeing a false tie.
    inexact = np.abs(error) > 0
    truncated = total.view(np.int64) - (inexact & (np.signbit(error) != np.signbit(total)))
    return np.asarray(truncated | inexact).view(np.float64).astype(np.float32)


def _polynomial(x: Values, *highest_first: float) -> Any:
    total = highest_first[0]
    for coefficient in highest_first[1:]:
        total = fma(total, x, coefficient)
    return total


def _reduced_expm1(x: Values) -> tuple[Any, Any]:
    """Splits x into n ln 2 + r, and gives e^r - 1 and n."""
    n = np.rint(x * 1.44269504)
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, x))
    rest = _polynomial(r, 1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5)
    return fma(r * r, rest, r), np.nan_to_num(n).astype(np.int32)


def _exp(x: Values) -> Any:
    fraction, n = _reduced_expm1(np.clip(x, -105, 89))
    return np.ldexp(fraction + 1, n)


def _expm1(x: Values) -> Any:
    """For x <= 0."""
    fraction, n = _reduced_expm1(np.clip(x, -30, 0))
    scale = np.ldexp(np.float32(1), n)
    return fraction * scale + (scale - 1)


def _log1p(u: Values) -> Any:
    """For u from -0.3 to 1, as 2 atanh(u / (2 + u))."""
    s = u * (1 / (2 + u))
    return s * _polynomial(s * s, 2 / 13, 2 / 11, 2 / 9, 2 / 7, 2 / 5, 2 / 3, 2)


def _log(x: Values) -> Any:
    fraction, n = np.frexp(x)
    is_low = fraction < 0.707106781
    fraction, n = np.where(is_low, 2 * fraction, fraction), n - is_low
    usual = fma(n, 0.693147181, _log1p(fraction - 1))
    return np.where((x > 0) & (x < np.inf), usual, np.log(x))


def _pow(x: Values, a: Any, b: Any) -> Any:
    """a goes into the exponent, so that x^b alone cannot overflow."""
    usual = _exp(fma(b, _log(np.abs(x)), _log(np.abs(a))))
    size = np.where((np.abs(x) == 1) | (b == 0), np.abs(a), usual)
    is_whole = np.rint(b) == b
    is_odd = is_whole & (np.rint(b / 2) != b / 2)
    result = np.where(np.signbit(a) != (np.signbit(x) & is_odd), -size, size)
    return np.where(np.isnan(x) | ((x < 0) & (x > -np.inf) & ~is_whole), np.nan, result)


def _sigmoid(x: Values) -> Any:
    e = _exp(-np.abs(x))
    return np.where(x > 0, 1, e) * (1 / (1 + e))


# A least-squares fit of erfc(z) e^(z z) / t, where t = 2 / (2 + z), for z up to 12.
_SCALED_ERFC = (
    0.00745960796, -0.0975202806, 0.369762653, -0.593314699, 0.359681608, -0.0666704529,
    0.215176136, 0.240724049, 0.282626054, 0.282075299,
)  # fmt: skip


def _gelu(x: Values) -> Any:
    size = np.minimum(np.abs(x), 16)
    t = 1 / fma(size, 0.353553391, 1)
    beyond = (0.5 * t * _polynomial(t, *_SCALED_ERFC)) * _exp(-0.5 * size * size)
    return x * np.where(x > 0, 1 - beyond, beyond)


def _softplus(x: Values) -> Any:
    return np.maximum(x, 0) + _log1p(_exp(-np.abs(x)))


def _mish(x: Values) -> Any:
    e = _exp(np.minimum(x, 10))
    n = e * (e + 2)
    return np.where(x > 10, x, x * (n * (1 / (n + 2))))


def _tanh(x: Values) -> Any:
    e = _expm1(-2 * np.abs(x))
    return np.copysign(e * (1 / (e + 2)), x)


# f(x, alpha, beta), all float32.
DEFINED: dict[str, Callable[[Values, Any, Any], Any]] = {
    "elu": lambda x, a, b: np.where(x > 0, x, a * _expm1(x)),
    "sigmoid": lambda x, a, b: _sigmoid(x),
    "silu": lambda x, a, b: x * _sigmoid(a * x),
    "gelu": lambda x, a, b: _gelu(x),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(x * fma(x * x, 0.0713548163, 1.59576912)),
    "softplus": lambda x, a, b: _softplus(a * x) * (1 / a),
    "mish": lambda x, a, b: _mish(x),
    "pow": _pow,
    "tanh": lambda x, a, b: _tanh(x),
    "exp": lambda x, a, b: _exp(x),
    "log": lambda x, a, b: _log(x),
}


def _gated(t: Values, tail: Any, tail_factor: Any) -> Any:
    """t g(t), where g(t) + g(-t) = 1 and g(-|t|) = tail * tail_factor."""
    return fma(np.abs(t), fma(-tail, tail_factor, 0.5), 0.5 * t)


def _coarse_gelu(t: Values, slope: Any, shift: float, top: float) -> Any:
    """The tail is the eighth power of a parabola."""
    v = fma(np.abs(t), slope, shift)
    fourth = np.square(np.square(np.maximum(fma(-v, v, top), 0)))
    return _gated(t, fourth, fourth)


def _medium_gelu(t: Values, slope: Any, *cubic: float) -> Any:
    """The tail is the eighth power of a cubic. From where that stops, it is too small to count."""
    fourth = np.square(np.square(_polynomial(np.minimum(np.abs(t) * slope, 1), *cubic)))
    return _gated(t, fourth, fourth)


def _coarse_silu(t: Values, slope: Any) -> Any:
    """The tail is a cubic in the eighth power of a line."""
    eighth = np.square(np.square(np.square(np.maximum(fma(np.abs(t), -slope, 1), 0))))
    return _gated(t, eighth, _polynomial(eighth, -0.4762484, 0.913352, 0.05721806))


class Coarse(NamedTuple):
    """A minimax fit from levels to levels. It takes t, and `slope` times the output's scale."""

    function: Callable[[Values, Any], Any]
    slope: float
    finest_scale: float


_GELU_CUBIC = 1.017245, -1.341227, -0.4982276, 0.9162115
_GELU_TANH_CUBIC = 0.8845504, -1.276131, -0.506417, 0.9164871
# Their absolute errors are at most 1.7e-3, 1.4e-3, 3.6e-4, 1.6e-4 and 1e-4.
COARSE = {
    "coarse_gelu": Coarse(lambda t, a: _coarse_gelu(t, a, 0.3738518, 1.061598), 0.1436559, 0.007),
    "coarse_gelu_tanh": Coarse(
        lambda t, a: _coarse_gelu(t, a, 0.3609569, 1.05151), 0.1464743, 0.007
    ),
    "coarse_silu": Coarse(_coarse_silu, 0.05924034, 0.0015),
    "medium_gelu": Coarse(lambda t, a: _medium_gelu(t, a, *_GELU_CUBIC), 1 / 5.75, 0.0007),
    "medium_gelu_tanh": Coarse(
        lambda t, a: _medium_gelu(t, a, *_GELU_TANH_CUBIC), 1 / 5.75, 0.0004
    ),
}
