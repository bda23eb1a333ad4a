"""How far a result may be from the reference's. The tuner, the tests and `check` all ask here."""

from importlib import import_module

import numpy as np

from plugdnn.tensors.dtypes import DType, Values

# The most by which a float result may differ from the reference's, as a relative 2-norm.
TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}
TF32_TOLERANCE = 1e-3
FLOAT8_TOLERANCE = 1e-3  # of sums of FP8 products, which tensor cores keep in fewer than 24 bits


def mismatch(
    actual: Values,
    expected: Values,
    dtype: DType,
    levels: int = 0,
    tolerance: float = 0.0,
    magnitude: float = 0.0,
    allow_tf32: bool = False,
) -> str | None:
    """How a result differs from the reference's by more than is allowed, or None.

    Integers may be `levels` apart. Floats have their type's tolerance, or this one if it is wider.
    Their error is relative to the reference's root mean square, or to `magnitude` if that is more:
    the few sums of a small problem may cancel to nearly nothing. FP8 values must be equal if
    `levels` is 0. Otherwise they are held to float32's tolerance, beyond that many steps.
    """
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    if dtype.holds_integers or (dtype.is_float8 and not levels):
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        gaps = np.abs(np.subtract(got, wanted, out=np.zeros_like(got), where=~same))
        wrong = int(np.count_nonzero(~(gaps <= levels)))
        return f"{wrong} of {gaps.size} values differ, by up to {gaps.max():g}" if wrong else None
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return "an infinity or NaN is missing"
    gaps = np.abs(got[finite] - wanted[finite])
    usual = TOLERANCES.get(dtype.name, 2.0 ** (-dtype.bits / 2))
    if dtype.is_float8:
        gaps = np.maximum(gaps - levels * _float8_steps(wanted[finite], dtype), 0)
        usual, magnitude = TOLERANCES["float32"], magnitude / float(np.max(dtype.scale))
    error = np.linalg.norm(gaps)
    scale = max(float(np.linalg.norm(wanted[finite])), magnitude * int(finite.sum()) ** 0.5)
    allowed = max(usual, tolerance, TF32_TOLERANCE * allow_tf32)
    if error <= allowed * scale:
        return None
    return f"the relative error is {error / max(scale, 1e-300):.2g}, over {allowed:g}"


def _float8_steps(values: Values, dtype: DType) -> Values:
    """The distance from each to the next FP8 value away from zero."""
    info = import_module("ml_dtypes").finfo(dtype.unpacked)
    exponents = np.frexp(np.maximum(np.abs(values), float(info.smallest_normal)))[1]
    return np.asarray(np.ldexp(float(info.eps), exponents - 1))
