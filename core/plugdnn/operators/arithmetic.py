"""The numerics, to the bit: quantising, and the tail that turns accumulators into outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plugdnn.operators.post_ops import BINARY, ELTWISE, PostOp, activate, defined_steps
from plugdnn.operators.transcendental import COARSE
from plugdnn.tensors.dtypes import DType, Values


def centred(values: Values, dtype: DType) -> Values:
    """Values less their zero point, in float64, where sums of integer products are exact."""
    result: Values = values.astype(np.float64)
    if dtype.has_zero_point:
        result -= dtype.parameters(values.shape)[1]
    return result


def dequantise(values: Values, dtype: DType, real: Any = np.float32) -> Values:
    if not dtype.is_quantised:
        return values.astype(real)
    return np.asarray(
        centred(values, dtype).astype(np.float32) * dtype.parameters(values.shape)[0], real
    )


def saturate(whole: Values, dtype: DType) -> Values:
    """Whole numbers, plus the zero point, in an integer dtype. NaN gives the lowest value."""
    shifted = whole.astype(np.float64) + dtype.parameters(whole.shape)[1]
    return np.asarray(np.fmin(np.fmax(shifted, dtype.lowest), dtype.highest), dtype.unpacked)


def rounded(scaled: Values, dtype: DType) -> Values:
    """The stored values nearest to these, which are in units of the dtype's scale."""
    if dtype.is_float8:  # NaN survives. Without the clip, a cast would overflow to NaN or infinity.
        return np.asarray(np.clip(scaled, dtype.lowest, dtype.highest)).astype(dtype.unpacked)
    return scaled.astype(dtype.unpacked) if dtype.is_float else saturate(np.rint(scaled), dtype)


def quantise(real: Values, dtype: DType) -> Values:
    return rounded(real.astype(np.float32) / dtype.parameters(real.shape)[0], dtype)


def epilogue(
    sums: Values,
    sum_scale: Any,
    post_ops: Sequence[PostOp],
    values: Mapping[str, Values],
    dtypes: Mapping[str, DType],
    integer: bool,
) -> Values:
    """The output for float64 sums. `sum_scale` is sx * sw; it and all `values` broadcast."""
    out = dtypes["out"]
    real: Any = np.float64 if out.name == "float64" and not integer else np.float32
    bias = values.get("bias")
    if integer:
        whole = sums.astype(np.int64)
        if bias is not None and not dtypes["bias"].is_float:
            whole, bias = whole + bias, None
        sums = np.asarray(whole).astype(np.int32)
        if not out.is_float and out.bits == 32:
            return np.asarray(np.maximum(sums, 0)) if post_ops else sums

    sy = real(out.scale)
    t = sums.astype(real) * (sum_scale / sy)
    if bias is not None:
        t = t + bias.astype(real) / sy
    if "z" in values:
        t = t + centred(values["z"], dtypes["z"]).astype(real) * (dtypes["z"].scale / sy)
    for step in defined_steps(post_ops, out):
        alpha, beta = real(step.alpha), real(step.beta)
        if step.name == "clip":
            t = ELTWISE["clip"](t, alpha / sy, beta / sy)
            continue
        if step.name in COARSE:
            t = COARSE[step.name].function(np.asarray(t), alpha)
            continue
        r = np.asarray(t * sy)
        if step.operand:
            r = BINARY[step.name](r, dequantise(values[step.operand], dtypes[step.operand], real))
        else:
            r = activate(step.name, r, alpha, beta, defined=out.holds_integers)
        t = np.asarray(r, real) * (real(1) / sy)
    return rounded(np.asarray(t), out)
