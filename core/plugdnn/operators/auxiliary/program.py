"""An expression as kernels see it: typed, in a few primitive operations, with its definition."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np

from plugdnn.errors import DTypeError
from plugdnn.operators.auxiliary.expression import Expression, Instruction, as_expression
from plugdnn.operators.post_ops import ELTWISE, Eltwise, activate
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values

Kind = Literal["bool", "integer", "real"]
COMPARISONS: dict[str, Callable[..., Any]] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal,
}  # fmt: skip


class Primitive(NamedTuple):
    """One step of a program. Its result is an int64 if `integer`, and a float32 otherwise.

    `op` is "input" or "constant", with its index or value as the parameter; an activation of
    reals, named as in PostOp, with its alpha and beta; or a key of PRIMITIVES or COMPARISONS. Both
    arguments of a binary step have one type. A comparison gives the integer 1 or 0, and "where"
    tests an integer against 0.
    """

    op: str
    integer: bool
    args: tuple[int, ...] = ()
    parameters: tuple[float, ...] = ()


Program = tuple[Primitive, ...]


def _to_integer(x: Values) -> Values:
    """Towards zero and saturating, with NaN giving 0."""
    inside = np.where(np.abs(x) < 2.0**63, x, 0).astype(np.int64)
    limits = np.iinfo(np.int64)
    return np.where(x >= 2.0**63, limits.max, np.where(x <= -(2.0**63), limits.min, inside))


# Integers wrap, and dividing one by zero gives 0. min and max give NaN if either side is NaN.
_ON_BOTH = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative}
_ON_BOTH |= {"min": np.minimum, "max": np.maximum}
_ON_INTEGERS = {"bit_and": np.bitwise_and, "bit_or": np.bitwise_or, "bit_xor": np.bitwise_xor}
# These have no defined bits: each device has its own library's.
APPROXIMATE: dict[str, Callable[..., Any]] = {
    "sin": np.sin,
    "cos": np.cos,
    "power": np.power,
    "erf": lambda x: np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64),
}
PRIMITIVES: dict[str, Callable[..., Any]] = {
    **_ON_BOTH,
    **_ON_INTEGERS,
    **APPROXIMATE,
    "floor_div": np.floor_divide,  # of integers
    "div": np.divide,
    "fmod": np.fmod,  # C's, which is exact
    "floor": np.floor,
    "ceil": np.ceil,
    "float": lambda x: x,  # from an integer, rounded to nearest
    "int": _to_integer,
    "float16": lambda x: x.astype(np.float16),
    "bfloat16": lambda x: x.astype(dtypes.bfloat16.unpacked),
    "where": np.where,
}
# PyTorch's // and % of floats. 0.1 goes into 1.0 only 9 times, although 1.0 / 0.1 rounds to 10.
_REMAINDER = "r = fmod(x0, x1); signs_differ = (r != 0.0) & ((r < 0.0) != (x1 < 0.0))"
_DIVISIONS = {
    "mod": f"{_REMAINDER}; where(signs_differ, r + x1, r)",
    "floor_div": f"""{_REMAINDER}; q = (x0 - r) / x1 - signs_differ
        whole = where(q == 0.0, x0 / x1 * 0.0, floor(q) + (q - floor(q) > 0.5))
        where(x1 == 0.0, x0 / x1, whole)""",
}


def kind_of(dtype: DType) -> Kind:
    if dtype.kind != "integer":
        return "real"
    return "bool" if dtype.name == "bool" else "integer"


@lru_cache(maxsize=1024)
def result_kind(expression: Expression, inputs: tuple[Kind, ...]) -> Kind:
    return _Compiler(inputs).expression(expression).kind


@lru_cache(maxsize=1024)
def compiled(expression: Expression, inputs: tuple[Kind, ...], output: Kind) -> Program:
    """The program, whose last step gives a result of the output's kind."""
    compiler = _Compiler(inputs)
    return compiler.finish(compiler.convert(compiler.expression(expression), output))


def evaluate(
    program: Program, inputs: Sequence[Values], real: Any = np.float32, defined: bool = False
) -> Values:
    """The definition. Each step is rounded by itself, with no fused multiply-add.

    Transcendental activations have their defined bits if `defined`, and else their true values.
    """
    results: list[Values] = []
    for op, integer, places, parameters in program:
        args = [results[place] for place in places]
        if op == "input":
            result = inputs[int(parameters[0])]
        elif op == "constant":
            result = np.asarray(parameters[0])
        elif op in APPROXIMATE:
            result = APPROXIMATE[op](*(arg.astype(np.float64) for arg in args))
        elif op in ELTWISE:
            result = activate(op, args[0], parameters[0], parameters[1], defined)
        else:
            result = (COMPARISONS.get(op) or PRIMITIVES[op])(*args)
        results.append(np.asarray(result).astype(np.int64 if integer else real, copy=False))
    return results[-1]


class _Typed(NamedTuple):
    place: int
    kind: Kind


class _Compiler:
    def __init__(self, inputs: tuple[Kind, ...]) -> None:
        self._inputs = inputs
        self._steps: list[Primitive] = []

    def expression(self, expression: Expression, inputs: Sequence[_Typed] = ()) -> _Typed:
        """`inputs` stand for x0, x1 and so on, in place of the program's own."""
        results: list[_Typed] = []
        for instruction in expression.instructions:
            op, args, parameters = instruction
            if op == "input" and inputs:
                results.append(inputs[int(parameters[0])])
            else:
                results.append(self._instruction(instruction, [results[a] for a in args]))
        return results[-1]

    def finish(self, result: _Typed) -> Program:
        live = {result.place}
        for place in range(result.place, -1, -1):
            if place in live:
                live.update(self._steps[place].args)
        moved = {old: new for new, old in enumerate(sorted(live))}
        kept = (self._steps[old] for old in moved)
        return tuple(step._replace(args=tuple(moved[a] for a in step.args)) for step in kept)

    def convert(self, value: _Typed, kind: Kind) -> _Typed:
        if value.kind == kind or (value.kind, kind) == ("bool", "integer"):
            return _Typed(value.place, kind)
        if kind == "bool":
            return self._emit("ne", "bool", value, self._constant(0, value.kind))
        if kind == "real" and (constant := self._value_of(value)) is not None:
            return self._constant(constant, "real")
        return self._emit("float" if kind == "real" else "int", kind, value)

    def _emit(self, op: str, kind: Kind, *args: _Typed, parameters: Sequence[float] = ()) -> _Typed:
        places = tuple(arg.place for arg in args)
        self._steps.append(Primitive(op, kind != "real", places, tuple(parameters)))
        return _Typed(len(self._steps) - 1, kind)

    def _constant(self, value: float, kind: Kind) -> _Typed:
        return self._emit("constant", kind, parameters=[float(value) if kind == "real" else value])

    def _value_of(self, value: _Typed) -> float | None:
        step = self._steps[value.place]
        return step.parameters[0] if step.op == "constant" else None

    def _promoted(self, args: Sequence[_Typed], least: Kind) -> list[_Typed]:
        order: list[Kind] = ["bool", "integer", "real"]
        kind = max(least, *(arg.kind for arg in args), key=order.index)
        return [self.convert(arg, kind) for arg in args]

    def _instruction(self, instruction: Instruction, args: list[_Typed]) -> _Typed:
        op, _, parameters = instruction
        if op == "input":
            return self._emit(op, self._inputs[int(parameters[0])], parameters=parameters)
        if op in ("real", "integer"):
            return self._constant(parameters[0], "real" if op == "real" else "integer")
        if op in ("float", "int", "bool"):
            kinds: dict[str, Kind] = {"float": "real", "int": "integer", "bool": "bool"}
            return self.convert(args[0], kinds[op])
        if op == "logical_not":
            return self._emit("eq", "bool", args[0], self._constant(0, args[0].kind))
        if op in COMPARISONS:
            return self._emit(op, "bool", *self._promoted(args, "bool"))
        if op == "where":
            choices = self._promoted(args[1:], "bool")
            return self._emit(op, choices[0].kind, self.convert(args[0], "bool"), *choices)
        if op in _ON_INTEGERS or op in _ON_BOTH:
            args = self._promoted(
                args, "bool" if op in (*_ON_INTEGERS, "min", "max") else "integer"
            )
            if op in _ON_INTEGERS and args[0].kind == "real":
                raise DTypeError(
                    "&, | and ^ take integers or bools. Put comparisons in brackets, as in "
                    "(x0 > 0) & (x1 > 0)."
                )
            return self._emit(op, args[0].kind, *args)
        if op in ("floor_div", "mod"):
            return self._division(op, *self._promoted(args, "integer"))
        if op == "power":
            return self._power(*args)
        if op in ("floor", "ceil", "round") and args[0].kind != "real":
            return args[0]
        if op == "abs" and args[0].kind != "real":
            return self._emit("max", "integer", args[0], self._emit("neg", "integer", args[0]))
        args = self._promoted(args, "real")
        if op in PRIMITIVES:
            return self._emit(op, "real", *args)
        result = args[0]
        for step in Eltwise(op, *parameters).steps():
            result = self._emit(step.name, "real", result, parameters=[step.alpha, step.beta])
        return result

    def _division(self, op: str, a: _Typed, b: _Typed) -> _Typed:
        if a.kind == "real":
            return self.expression(as_expression(_DIVISIONS[op]), [a, b])
        quotient = self._emit("floor_div", "integer", a, b)
        if op == "floor_div":
            return quotient
        return self._emit("sub", a.kind, a, self._emit("mul", a.kind, quotient, b))

    def _power(self, base: _Typed, exponent: _Typed) -> _Typed:
        """The usual exponents need no library call, and so have defined bits."""
        constant = self._value_of(exponent)
        if constant in (1, 2, 3, 4):
            result = base = self._promoted([base, exponent], "integer")[0]
            for _ in range(int(constant or 0) - 1):
                result = self._emit("mul", base.kind, result, base)
            return result
        base, exponent = self._promoted([base, exponent], "real")
        if constant in (0.5, -0.5):
            base = self._emit("sqrt", "real", base, parameters=[0.0, 0.0])
        if constant in (-0.5, -1):
            return self._emit("div", "real", self._constant(1, "real"), base)
        return base if constant == 0.5 else self._emit("power", "real", base, exponent)
