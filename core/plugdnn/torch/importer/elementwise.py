"""Arithmetic, comparisons, activations and casts. Each becomes one simple expression."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.torch.importer.arrays import DTYPES
from plugdnn.torch.importer.converter import AtenCall, as_node, axis_in, converts, fixed, require

_SAME_NAME = "sigmoid tanh silu mish hardswish hardsigmoid exp log sqrt sin cos erf neg"
_TRUNCATED = "where(t < 0, ceil(t), floor(t))"
_STEPS = "floor", "ceil", "round", "trunc", "sign", "floor_divide", "remainder", "fmod"
_EXPRESSIONS = {
    **{name: f"{name}(x0)" for name in _SAME_NAME.split()},
    **dict.fromkeys(("mul", "multiply"), "x0 * x1"),
    **dict.fromkeys(("div", "divide", "true_divide"), "x0 / x1"),
    **dict.fromkeys(("maximum", "max.other", "clamp_min"), "max(x0, x1)"),
    **dict.fromkeys(("minimum", "min.other", "clamp_max"), "min(x0, x1)"),
    **dict.fromkeys(("bitwise_and", "__and__"), "x0 & x1"),
    **dict.fromkeys(("bitwise_or", "__or__"), "x0 | x1"),
    **dict.fromkeys(("bitwise_xor", "__xor__"), "x0 ^ x1"),
    "square": "x0 * x0",
    "reciprocal": "1.0 / x0",
    "rsqrt": "1.0 / sqrt(x0)",
    "exp2": "2.0 ** x0",
    "log2": f"log(x0) * {1 / math.log(2)}",
    "log10": f"log(x0) * {1 / math.log(10)}",
    # These keep their precision near 0, as PyTorch's do.
    "log1p": "u = 1 + x0; where((u == 1) | (u == inf), x0, log(u) * (x0 / (u - 1)))",
    "expm1": "tanh(x0 * 0.5) * (exp(x0) + 1)",
    "tan": "sin(x0) / cos(x0)",
    "sign": "int(x0 > 0) - int(x0 < 0)",
    "log_sigmoid": "softplus(x0, -1)",
    "selu": "elu(x0, 1.6732632423543772) * 1.0507009873554805",
    "threshold": "where(x0 <= x1, x2, x0)",
    "lerp": "d = x1 - x0; where(abs(x2) < 0.5, x0 + x2 * d, x1 - d * (1 - x2))",
}
_TESTS = {
    **{name: f"{name}(x0, x1)" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "logical_not": "not x0",
    "logical_and": "bool(x0) & bool(x1)",
    "logical_or": "bool(x0) | bool(x1)",
    "logical_xor": "bool(x0) ^ bool(x1)",
    "isnan": "x0 != x0",
    "isinf": "abs(x0) == inf",
    "isfinite": "abs(x0) < inf",
}


def promoted(call: AtenCall, operand: Any) -> Any:
    """A float of up to 32 bits is read as it is. The others take the result's type first."""
    if isinstance(operand, int | float):
        # A number wraps to a narrow integer type: -1 is 255 in uint8.
        return float(operand) if call.dtype.is_float else int(as_node(operand, call.dtype).data)
    node = as_node(operand)
    return node if node.dtype.is_float and node.dtype.bits <= 32 else ops.convert(node, call.dtype)


def _computed(call: AtenCall, expression: str, *operands: Any) -> Node:
    return call.compute(expression, *(promoted(call, each) for each in operands))


@converts(*_EXPRESSIONS)
def _plain(call: AtenCall, *operands: Any) -> Node:
    return _computed(call, _EXPRESSIONS.get(call.operator) or f"{call.operator}(x0, x1)", *operands)


@converts(*_TESTS)
def _test(call: AtenCall, x: Node, *others: Any) -> Node:
    operands = [x, *others]
    if others and not call.operator.startswith("logical"):
        # Both sides first take one type, which may round or wrap them: 255 == -1 in uint8.
        common = DTYPES.get(torch.result_type(*map(_stand_in, operands)), dnn.int32)
        operands = [_rounded(call, each, common) for each in operands]
    return call.compute(_TESTS[call.operator], *operands)


def _stand_in(operand: Any) -> Any:
    """Promotion asks only for an operand's type, and whether it has axes."""
    if isinstance(operand, Node):
        dtype = getattr(torch, operand.dtype.name)
        return torch.empty((0,) * bool(operand.rank), dtype=dtype, device="meta")
    return operand if isinstance(operand, int | float) else 0


def _rounded(call: AtenCall, operand: Any, dtype: dnn.DType) -> Node:
    """A conversion that no pass skips."""
    if isinstance(operand, Node) and operand.dtype != dtype and dtype.is_float and dtype.bits == 16:
        return call.compute(f"{dtype.name}(x0)", operand, dtype=dtype)
    return as_node(operand, dtype)


@converts("add sub subtract rsub")
def _sum(call: AtenCall, a: Any, b: Any, alpha: Any) -> Node:
    a, b = (b, a) if call.operator == "rsub" else (a, b)
    if b == 0 and isinstance(a, Node) and not call.dtype.is_float:  # as an offset of positions
        return ops.convert(a, call.dtype)
    b = b if alpha == 1 else _computed(call, "x0 * x1", b, alpha)
    return _computed(call, "x0 + x1" if call.operator == "add" else "x0 - x1", a, b)


@converts("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(call: AtenCall, a: Any, b: Any, rounding: str | None = "floor") -> Node:
    of_integers = "t = x0 // x1; t + int((t < 0) & (t * x1 != x0))"
    truncated = f"t = x0 / x1; {_TRUNCATED}" if call.dtype.is_float else of_integers
    return _computed(
        call, {None: "x0 / x1", "floor": "x0 // x1", "trunc": truncated}[rounding], a, b
    )


@converts("remainder fmod")
def _remainder(call: AtenCall, a: Any, b: Any) -> Node:
    of_integers = "r = x0 % x1; where((r != 0) & ((x0 < 0) != (x1 < 0)), r - x1, r)"
    truncated = "fmod(x0, x1)" if call.dtype.is_float else of_integers
    operands = (_rounded(call, each, call.dtype) for each in (a, b))
    return call.compute(truncated if call.operator == "fmod" else "x0 % x1", *operands)


@converts("pow")
def _power(call: AtenCall, base: Any, exponent: Any) -> Node:
    if call.dtype.is_float:
        return _computed(call, "x0 ** x1", base, exponent)
    require(fixed(exponent) in range(1, 9))
    return _computed(call, " * ".join(["x0"] * int(exponent)), base)


@converts("floor ceil round.default trunc")
def _whole(call: AtenCall, x: Node) -> Node:
    expression = f"t = x0; {_TRUNCATED}" if call.operator == "trunc" else f"{call.operator}(x0)"
    return call.compute(expression, x) if x.dtype.is_float else x


@converts("relu relu6")
def _relu(call: AtenCall, x: Node) -> Node:
    if x.dtype.is_float:
        return call.compute(f"{call.operator}(x0)", x)
    return _clamp(call, x, 0, 6 if call.operator == "relu6" else None)


@converts("abs")
def _abs(call: AtenCall, x: Node) -> Node:
    return call.compute("abs(x0)" if x.dtype.is_float else "max(x0, -x0)", x)


@converts("bitwise_not")
def _invert(call: AtenCall, x: Node) -> Node:
    return call.compute("not x0" if x.dtype == "bool" else "-1 - x0", x)


@converts("addcmul addcdiv")
def _add_product(call: AtenCall, x: Node, a: Node, b: Node, value: Any) -> Node:
    sign = "*" if call.operator == "addcmul" else "/"
    return _computed(call, f"x0 + x3 * x1 {sign} x2", x, a, b, value)


@converts("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def _where(call: AtenCall, condition: Node, a: Any, b: Any) -> Node:
    return call.compute("where(x0, x1, x2)", condition, promoted(call, a), promoted(call, b))


@converts("masked_fill")
def masked_fill(call: AtenCall, x: Node, mask: Node, value: Any) -> Node:
    return _where(call, mask, as_node(value, x.dtype), x)


@converts("clamp clip hardtanh")
def _clamp(call: AtenCall, x: Node, low: Any, high: Any) -> Node:
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    if (
        x.dtype.is_float
        and all(isinstance(b, int | float) for b in bounds)
        and bounds[0] <= bounds[1]
    ):
        return call.compute(f"clip(x0, {bounds[0]}, {bounds[1]})", x)
    x = x if low is None else _computed(call, "max(x0, x1)", x, low)
    return x if high is None else _computed(call, "min(x0, x1)", x, high)


@converts("nan_to_num")
def _nan_to_num(call: AtenCall, x: Node, nan: Any, highest: Any, lowest: Any) -> Node:
    if not x.dtype.is_float:
        return x
    largest = float(np.nextafter(*np.array([math.inf, 0], x.dtype.unpacked)))
    defaults = zip((nan, highest, lowest), (0.0, largest, -largest), strict=True)
    values = (default if given is None else given for given, default in defaults)
    expression = "where(x0 != x0, x1, where(x0 == inf, x2, where(x0 == -inf, x3, x0)))"
    return _computed(call, expression, x, *values)


@converts("gelu")
def _gelu(call: AtenCall, x: Node, approximate: str) -> Node:
    return call.compute("gelu_tanh(x0)" if approximate == "tanh" else "gelu(x0)", x)


@converts("leaky_relu")
def _leaky_relu(call: AtenCall, x: Node, slope: float) -> Node:
    return call.compute(f"leaky_relu(x0, {fixed(slope)})", x)


@converts("elu")
def _elu(call: AtenCall, x: Node, alpha: float, scale: float, input_scale: float) -> Node:
    require(fixed([alpha, scale, input_scale])[2] > 0)
    if scale == input_scale == 1:
        return call.compute(f"elu(x0, {alpha})", x)
    return call.compute(f"where(x0 > 0, x0, elu(x0 * {input_scale}, {alpha})) * {scale}", x)


@converts("celu")
def _celu(call: AtenCall, x: Node, alpha: float) -> Node:
    return _elu(call, x, alpha, 1, 1 / fixed(alpha))


@converts("softplus")
def _softplus(call: AtenCall, x: Node, beta: float, threshold: float) -> Node:
    smooth = f"softplus(x0, {fixed(beta)})"
    # From 17 on, float32 cannot tell the function from x.
    is_smooth = fixed(threshold) >= 17 and x.dtype.bits <= 32
    return call.compute(
        smooth if is_smooth else f"where(x0 * {beta} > {threshold}, x0, {smooth})", x
    )


@converts("prelu")
def _prelu(call: AtenCall, x: Node, slope: Node) -> Node:
    if slope.size == 1 and slope.is_constant:
        return _leaky_relu(call, x, float(slope.data.flat[0]))
    slope = ops.reshape(slope, (slope.size, *(1,) * (x.rank - 2)))
    return call.compute("where(x0 > 0, x0, x0 * x1)", x, slope)


@converts("glu")
def _glu(call: AtenCall, x: Node, axis: int) -> Node:
    half = x.shape[axis_in(x, axis)] // 2
    value, gate = (ops.sliced(x, axis, start, half) for start in (0, half))
    return call.compute("x0 * sigmoid(x1)", value, gate)


@converts("_to_copy to type_as")
def _cast(call: AtenCall, x: Node, *_: Any) -> Node:
    if _shows_rounding(call.source, call.dtype):
        return _rounded(call, x, call.dtype)
    return ops.convert(x, call.dtype)


def _shows_rounding(source: fx.Node, dtype: dnn.DType) -> bool:
    """Passes may skip a plain conversion's rounding. A wider result or a step would show that."""
    for user in source.users:
        name, result = str(user.target).removeprefix("aten.").split(".")[0], user.meta.get("val")
        is_step = name in _STEPS or (name == "div" and str(user.target).endswith("_mode"))
        if is_step or (isinstance(result, Tensor) and DTYPES.get(result.dtype) != dtype):
            return True
        is_same = name == "clone" or getattr(user.target, "is_view", False)
        if is_same and _shows_rounding(user, dtype):
            return True
    return False


@converts("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def _dropout(call: AtenCall, x: Node, probability: float, training: bool) -> Node:
    require(not training or probability == 0)
    return x
