"""Arithmetic on sizes, and the conditions on them under which a trace holds."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, NamedTuple

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import OpenSize, Size, at_least, maximum, minimum, product
from plugdnn.torch.importer.converter import Unsupported, as_node, require

_FINEST_EXACT_FLOAT = 1 << 16  # A size times a finer fraction may be rounded.


class Ratio(NamedTuple):
    """A float that is a quotient of sizes. The denominator is positive."""

    numerator: Size
    denominator: Size

    def node(self) -> Node:
        parts = (as_node(each, dnn.float32) for each in self)
        return ops.elementwise("x0 / x1", *parts)


class Condition(NamedTuple):
    """It holds if the margin is at least 0."""

    margin: Size
    text: str


def from_sympy(expression: Any, known: Mapping[Any, Size]) -> Size:
    """`known` has the sizes of its symbols, and may have those of whole parts."""
    if expression in known:
        return known[expression]
    if expression.is_Integer:
        return int(expression)
    require(function := _SYMPY.get(type(expression).__name__))
    return reduce(function, (from_sympy(each, known) for each in expression.args))  # type: ignore[arg-type]


def from_guard(expression: Any, known: Mapping[Any, Size], rounded: Callable[[float], int]) -> Any:
    """Like `from_sympy`, but also for conditions, and for floats, which become exact fractions."""
    if expression.is_Float:
        return rounded(float(expression) * _FINEST_EXACT_FLOAT) / _FINEST_EXACT_FLOAT
    if (name := _GUARDS.get(type(expression).__name__)) is None:
        return from_sympy(expression, known)
    terms = [from_guard(each, known, rounded) for each in expression.args]
    return reduce(lambda *pair: apply(name, [*pair]), terms) if terms[1:] else apply(name, terms)


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, int) or exponent < 0:
        raise Unsupported
    return product([base] * exponent)


_SYMPY: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add, "Mul": operator.mul, "Max": maximum, "Min": minimum,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Pow": _power, "PowByNatural": _power,
}  # fmt: skip
_GUARDS = {
    "Add": "add", "Mul": "mul", "FloorDiv": "floordiv", "Mod": "mod", "PythonMod": "mod",
    "Max": "sym_max", "Min": "sym_min", "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv",
    "ToFloat": "sym_float", "TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil",
    "Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt",
    "GreaterThan": "ge", "StrictGreaterThan": "gt", "And": "and_", "Or": "or_", "Not": "sym_not",
}  # fmt: skip
_ON_SIZES: dict[str, Callable[..., Size]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg")},
    "sym_max": maximum, "sym_min": minimum, "abs": lambda a: maximum(a, -a), "pow": _power,
}  # fmt: skip
_ON_RATIOS: dict[str, Callable[..., Any]] = {
    "sym_float": Ratio,
    "neg": lambda a, b: Ratio(-a, b),
    "add": lambda a, b, c, d: Ratio(a * d + c * b, b * d),
    "sub": lambda a, b, c, d: Ratio(a * d - c * b, b * d),
    "mul": lambda a, b, c, d: Ratio(a * c, b * d),
    "truediv": lambda a, b, c, d: _quotient(a * d, b * c),
    "floor": lambda a, b: a // b,
    "ceil": lambda a, b: (a + b - 1) // b,
    **dict.fromkeys(("trunc", "sym_int"), lambda a, b: maximum(a, 0) // b - maximum(-a, 0) // b),
}  # fmt: skip
# Each comparison's sign, and its margin in terms of the difference between its sides
_COMPARISONS: dict[str, tuple[str, Callable[[Size], Size]]] = {
    "ge": (">=", lambda d: d), "gt": (">", lambda d: d - 1),
    "le": ("<=", lambda d: -d), "lt": ("<", lambda d: -d - 1),
    "eq": ("==", lambda d: -d * d), "ne": ("!=", lambda d: d * d - 1),
}  # fmt: skip
_ON_TENSORS = {
    "add": "x0 + x1", "sub": "x0 - x1", "mul": "x0 * x1", "truediv": "x0 / x1", "neg": "-x0",
    "pow": "float(x0) ** x1", "sym_sqrt": "sqrt(x0)", "_sym_sqrt": "sqrt(x0)", "sqrt": "sqrt(x0)",
    "sym_float": "float(x0)",
}  # fmt: skip


def apply(name: str, arguments: list[Any]) -> Any:
    """One of Python's operators on numbers. A float that is no Ratio becomes a node."""
    if name == "sym_sum":
        terms = arguments[0] if isinstance(arguments[0], list | tuple) else arguments
        return reduce(lambda a, b: apply("add", [a, b]), terms)
    if name in ("and_", "or_", "sym_not"):
        return _logic(name, [as_condition(each) for each in arguments])
    if name in _ON_SIZES and all(isinstance(each, int | OpenSize) for each in arguments):
        return _ON_SIZES[name](*arguments)
    parts = [part for each in arguments for part in _as_ratio(each)]
    if len(parts) == 2 * len(arguments) and name in _ON_RATIOS:
        return _ON_RATIOS[name](*parts)
    if len(parts) == 4 and name in _COMPARISONS:
        (sign, margin), (a, b, c, d) = _COMPARISONS[name], parts
        return Condition(margin(a * d - c * b), f"{a * d} {sign} {c * b}")
    require(name in _ON_TENSORS and not any(isinstance(each, Condition) for each in arguments))
    terms = [each.node() if isinstance(each, Ratio) else each for each in arguments]
    terms = [as_node(each) if isinstance(each, OpenSize) else each for each in terms]
    return ops.elementwise(_ON_TENSORS[name], *terms)


def as_condition(value: Any) -> Condition:
    if isinstance(value, bool):
        return Condition(value - 1, str(value))
    if not isinstance(value, Condition):
        raise Unsupported
    return value


def _logic(name: str, conditions: list[Condition]) -> Condition:
    margins, texts = zip(*conditions, strict=True)
    if name == "sym_not":
        return Condition(-margins[0] - 1, f"not ({texts[0]})")
    combined = minimum if name == "and_" else maximum
    return Condition(combined(*margins), f"({texts[0]}) {name.rstrip('_')} ({texts[1]})")


def _as_ratio(value: Any) -> tuple[Size, ...]:
    """Its numerator and denominator, or nothing."""
    if isinstance(value, int | OpenSize):
        return value, 1
    if isinstance(value, float) and (value * _FINEST_EXACT_FLOAT).is_integer():
        return value.as_integer_ratio()
    return value if isinstance(value, Ratio) else ()


def _quotient(a: Size, b: Size) -> Ratio:
    return Ratio(a, b) if at_least(b, 0) else Ratio(a * b, b * b)
