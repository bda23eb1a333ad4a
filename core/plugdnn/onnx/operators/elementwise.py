"""Arithmetic, comparisons, activations and casts."""

from __future__ import annotations

import math
from functools import reduce

from plugdnn import DType
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import at_least
from plugdnn.onnx.call import Call, Unsupported, imports
from plugdnn.onnx.tensors import Value

# The result has the first input's type. Attributes go in the braces.
_EXPRESSIONS = {
    "Abs": "abs(x0)",
    "Add": "x0 + x1",
    "BitwiseAnd": "x0 & x1",
    "BitwiseNot": "x0 ^ -1",
    "BitwiseOr": "x0 | x1",
    "BitwiseXor": "x0 ^ x1",
    "Ceil": "ceil(x0)",
    "Celu": "t = x0 / {alpha}; where(x0 > 0, x0, {alpha} * tanh(t / 2) * (exp(t) + 1))",
    "Cos": "cos(x0)",
    "Cosh": "h = exp(abs(x0) / 2); h / 2 * h + 0.5 / h / h",
    "Elu": "elu(x0, {alpha})",
    "Erf": "erf(x0)",
    "Exp": "exp(x0)",
    "Floor": "floor(x0)",
    "HardSigmoid": "hardsigmoid(x0, {alpha}, {beta})",
    "HardSwish": "hardswish(x0)",
    "LeakyRelu": "leaky_relu(x0, {alpha})",
    "Log": "log(x0)",
    "Mish": "mish(x0)",
    "Mul": "x0 * x1",
    "Neg": "-x0",
    "PRelu": "where(x0 < 0, x0 * x1, x0)",
    "Reciprocal": "1.0 / x0",
    "Round": "round(x0)",
    "Selu": "{gamma} * elu(x0, {alpha})",
    "Shrink": "where(x0 < -{lambd}, x0 + {bias}, where(x0 > {lambd}, x0 - {bias}, 0))",
    "Sigmoid": "sigmoid(x0)",
    "Sign": "where(x0 > 0, 1, where(x0 < 0, -1, x0))",
    "Sin": "sin(x0)",
    "Sinh": "tanh(x0) * (exp(x0) + exp(-x0)) / 2",
    "Softplus": "softplus(x0)",
    "Softsign": "x0 / (1 + abs(x0))",
    "Sqrt": "sqrt(x0)",
    "Sub": "x0 - x1",
    "Swish": "silu(x0, {alpha})",
    "Tan": "sin(x0) / cos(x0)",
    "Tanh": "tanh(x0)",
    "ThresholdedRelu": "where(x0 > {alpha}, x0, 0)",
}
_PREDICATES = {
    "And": "min(x0, x1)",
    "Equal": "x0 == x1",
    "Greater": "x0 > x1",
    "GreaterOrEqual": "x0 >= x1",
    "IsInf": "(x0 == inf) & bool({detect_positive}) | (x0 == -inf) & bool({detect_negative})",
    "IsNaN": "x0 != x0",
    "Less": "x0 < x1",
    "LessOrEqual": "x0 <= x1",
    "Not": "not x0",
    "Or": "max(x0, x1)",
    "Xor": "x0 != x1",
}
_VARIADIC = {"Max": "max(x0, x1)", "Min": "min(x0, x1)", "Sum": "x0 + x1", "Mean": "x0 + x1"}
_TRUNCATED = "q = abs(x0) // abs(x1); t = where((x0 < 0) != (x1 < 0), -q, q)"


@imports(*_EXPRESSIONS)
def _expression(call: Call) -> Node:
    text = _EXPRESSIONS[call.op_type].format_map(call.attributes)
    return call.compute(text, *call.inputs, dtype=call.x.dtype)


@imports(*_PREDICATES)
def _predicate(call: Call) -> Node:
    text = _PREDICATES[call.op_type].format_map(call.attributes)
    return call.compute(text, *call.inputs)


@imports(*_VARIADIC)
def _variadic(call: Call) -> Node:
    def combine(a: Node, b: Node) -> Node:
        return call.arithmetic.settle(call.compute(_VARIADIC[call.op_type], a, b, dtype=a.dtype))

    total = reduce(combine, call.inputs)
    return call.compute("x0 / x1", total, len(call.values)) if call.op_type == "Mean" else total


@imports("Identity")
def _identity(call: Call) -> tuple[Value | None, ...]:
    return tuple(call.values)


@imports("Dropout")
def _dropout(call: Call) -> tuple[Node, Node]:
    is_training = call.has(2) and call.array(2).item()
    if is_training and (not call.has(1) or call.array(1).item()):
        raise Unsupported("in training it needs random numbers")
    return call.x, ops.broadcast(ops.constant(True), call.x.shape)


@imports("Relu")
def _relu(call: Call) -> Node:
    return call.compute("relu(x0)" if call.x.dtype.is_float else "max(x0, 0)", call.x)


@imports("Gelu")
def _gelu(call: Call) -> Node:
    is_tanh = call.choice("approximate", "none", "tanh") == "tanh"
    return call.compute("gelu_tanh(x0)" if is_tanh else "gelu(x0)", call.x)


@imports("Where")
def _where(call: Call) -> Node:
    return call.compute("where(x0, x1, x2)", *call.inputs, dtype=call.input(1).dtype)


@imports("Clip")
def _clip(call: Call) -> Node:
    x, bounds = call.x, [call.optional(1), call.optional(2)]
    if x.dtype.is_float and x.dtype.bits <= 32 and all(b is None or b.is_constant for b in bounds):
        low = float(bounds[0].data.item()) if bounds[0] else call.get("min", -math.inf)
        high = float(bounds[1].data.item()) if bounds[1] else call.get("max", math.inf)
        if low <= high:
            return call.compute(f"clip(x0, {low}, {high})", x)
    for function, bound, name in zip(("max", "min"), bounds, ("min", "max"), strict=True):
        if (limit := ops.reshape(bound, ()) if bound else call.get(name)) is not None:
            x = call.compute(f"{function}(x0, x1)", x, limit, dtype=x.dtype)
    return x


@imports("Div")
def _div(call: Call) -> Node:
    a, b = call.inputs
    if a.dtype.is_float:
        return call.compute("x0 / x1", a, b)
    text = "x0 // x1" if _are_sizes(call) else f"{_TRUNCATED}; t"
    return call.compute(text, a, b, dtype=a.dtype)


def _are_sizes(call: Call) -> bool:
    """Whether both inputs are known not to be negative. An open size is required not to be."""
    known = [call.arithmetic.values(each) for each in call.inputs]
    if any(values is None for values in known):
        return False
    sizes = [size for values in known for size in values.flat]  # type: ignore[union-attr]
    if any(at_least(-1, size) for size in sizes):
        return False
    for size in sizes:
        if not at_least(size, 0):
            call.require(size, f"the size {size} must not be negative")
    return True


@imports("Mod")
def _mod(call: Call) -> Node:
    if call.x.dtype.is_float:
        return call.compute("fmod(x0, x1)" if call["fmod"] else "x0 % x1", *call.inputs)
    text = f"{_TRUNCATED}; x0 - t * x1" if call["fmod"] and not _are_sizes(call) else "x0 % x1"
    return call.compute(text, *call.inputs, dtype=call.x.dtype)


@imports("Pow")
def _pow(call: Call) -> Node:
    base, exponent = call.inputs
    if base.dtype.is_float:
        return call.compute("x0 ** x1", base, exponent, dtype=base.dtype)
    if (powers := call.array(1)).size != 1 or powers.item() not in (1, 2, 3, 4):
        raise Unsupported("plugdnn has no exact power of integers")
    power = call.compute("x0 ** x1", base, int(powers.item()), dtype=base.dtype)
    return ops.with_rank(power, exponent.rank)


@imports("Cast", "CastLike")
def _cast(call: Call) -> Node:
    dtype = call.dtype("to") if call.op_type == "Cast" else call.input(1).dtype
    call.require_saturation(dtype)
    return cast(call, call.float_forms.get(call.x, call.x) if dtype == "float32" else call.x, dtype)


def cast(call: Call, x: Node, dtype: DType) -> Node:
    if dtype == x.dtype:
        return x
    # The passes may skip a plain conversion's rounding, and a model may rely on this one.
    is_narrow = dtype.is_float and dtype.bits == 16
    return call.compute(f"{dtype.name}(x0)" if is_narrow else "x0", x, dtype=dtype)
