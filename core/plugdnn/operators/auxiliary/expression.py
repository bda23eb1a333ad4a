"""The expressions of `elementwise`: their text, and the straight-line code that it stands for."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from plugdnn.errors import ArgumentError
from plugdnn.operators.post_ops import ACTIVATIONS, Eltwise

MAX_INPUTS = 16
MAX_INSTRUCTIONS = 128
_MAX_TEXT = 1 << 14

# Each function's number of arguments. The activations are functions too, with constant parameters.
FUNCTIONS = {
    **dict.fromkeys(("neg", "floor", "ceil", "sin", "cos", "erf", "logical_not"), 1),
    **dict.fromkeys(("float", "int", "bool", "float16", "bfloat16"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "floor_div", "mod", "fmod", "power"), 2),
    **dict.fromkeys(("min", "max"), 2),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "bit_and", "bit_or", "bit_xor"), 2),
    "where": 3,
}
_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floor_div",
    ast.Mod: "mod", ast.Pow: "power", ast.BitAnd: "bit_and", ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le",
    ast.Gt: "gt", ast.GtE: "ge", ast.USub: "neg", ast.Not: "logical_not",
}  # fmt: skip
_CONSTANTS = {"inf": math.inf, "nan": math.nan}


class Instruction(NamedTuple):
    """`op` of the results of earlier instructions.

    "input" has its index as its parameter, "real" and "integer" their value, and an activation
    its alpha and beta.
    """

    op: str
    args: tuple[int, ...] = ()
    parameters: tuple[float, ...] = ()


@dataclass(frozen=True)
class Expression:
    """Instructions with no repeats and none unused. The last gives the result."""

    instructions: tuple[Instruction, ...]

    @property
    def inputs(self) -> list[int]:
        """The indices of the inputs that it reads."""
        return sorted(int(i.parameters[0]) for i in self.instructions if i.op == "input")

    def __str__(self) -> str:
        """A text that parses to it again."""
        texts: list[str] = []
        lines = []
        for op, args, parameters in self.instructions:
            if op == "input":
                texts.append(f"x{parameters[0]}")
            elif not args:
                texts.append(repr(parameters[0]))
            else:
                arguments = [*(texts[arg] for arg in args), *map(repr, parameters)]
                lines.append(f"{op}({', '.join(arguments)})")
                texts.append(f"t{len(lines) - 1}")
        if not lines:
            return texts[-1]
        return "; ".join([*(f"t{i} = {line}" for i, line in enumerate(lines[:-1])), lines[-1]])

    __repr__ = __str__


class ExpressionBuilder:
    """Collects instructions, each once. A result is its instruction's index."""

    def __init__(self) -> None:
        self._indices: dict[Instruction, int] = {}

    def add(self, op: str, *args: int, parameters: Sequence[float] = ()) -> int:
        instruction = Instruction(op, args, tuple(parameters))
        return self._indices.setdefault(instruction, len(self._indices))

    def input(self, index: int) -> int:
        return self.add("input", parameters=[index])

    def constant(self, value: float) -> int:
        if isinstance(value, float):
            return self.add("real", parameters=[math.nan if math.isnan(value) else value])
        if not -(1 << 63) <= value < 1 << 63:
            raise ArgumentError(f"the integer {value} does not fit in 64 bits.")
        return self.add("integer", parameters=[int(value)])

    def inline(self, expression: Expression, inputs: Sequence[int]) -> int:
        """Add another expression, with these results as its inputs."""
        results: list[int] = []
        for op, args, parameters in expression.instructions:
            if op == "input":
                results.append(inputs[int(parameters[0])])
            else:
                results.append(self.add(op, *(results[arg] for arg in args), parameters=parameters))
        return results[-1]

    def finish(self, result: int) -> Expression:
        instructions = list(self._indices)
        live = {result}
        for place in range(result, -1, -1):
            if place in live:
                live.update(instructions[place].args)
        moved = {old: new for new, old in enumerate(sorted(live))}
        kept = (instructions[old] for old in moved)
        return Expression(tuple(i._replace(args=tuple(moved[a] for a in i.args)) for i in kept))


def as_expression(given: object) -> Expression:
    if isinstance(given, Expression):
        return given
    if not isinstance(given, str):
        raise ArgumentError(f'expression must be a text such as "relu(x0 + x1)"; got {given!r}.')
    return _parse(given)


@lru_cache(maxsize=1024)
def _parse(text: str) -> Expression:
    if len(text) > _MAX_TEXT:
        raise ArgumentError(f"an expression may have {_MAX_TEXT} characters; got {len(text)}.")
    try:
        lines = "\n".join(line.strip() for line in text.splitlines())
        expression = _Parser().statements(ast.parse(lines).body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ArgumentError(f"the expression {text[:200]!r} cannot be read: {error}.") from None
    if len(expression.instructions) > MAX_INSTRUCTIONS:
        raise ArgumentError(
            f"an expression may have {MAX_INSTRUCTIONS} operations; got "
            f"{len(expression.instructions)}. Split it."
        )
    return expression


class _Parser:
    """Reads Python's syntax. Nothing is ever evaluated by Python, or pasted into a kernel."""

    def __init__(self) -> None:
        self._builder = ExpressionBuilder()
        self._names: dict[str, int] = {}

    def statements(self, body: list[ast.stmt]) -> Expression:
        if not body or not isinstance(last := body[-1], ast.Expr):
            raise SyntaxError("it must end with its result")
        for statement in body[:-1]:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._names[name] = self._value(value)
                case _:
                    raise SyntaxError("only `name = value` may come before the result")
        return self._builder.finish(self._value(last.value))

    def _value(self, node: ast.expr) -> int:
        builder = self._builder
        if isinstance(node, ast.Name) and node.id in self._names:
            return self._names[node.id]
        if (constant := _number(node)) is not None:
            return builder.constant(constant)
        match node:
            case ast.Name(id=name) if re.fullmatch(r"x(0|[1-9][0-9]?)", name):
                return builder.input(int(name[1:]))
            case ast.Name(id=name):
                raise SyntaxError(f"{name} is not defined. The inputs are x0, x1 and so on")
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return builder.add(_OPERATORS[type(op)], self._value(operand))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return builder.add(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
                return builder.add(_OPERATORS[type(op)], self._value(left), self._value(right))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return self._call(name, args)
        raise SyntaxError(f"{ast.unparse(node)[:80]!r} is not supported")

    def _call(self, name: str, args: list[ast.expr]) -> int:
        if name in FUNCTIONS:
            if len(args) != FUNCTIONS[name]:
                raise SyntaxError(f"{name} takes {FUNCTIONS[name]} arguments, not {len(args)}")
            return self._builder.add(name, *map(self._value, args))
        if name not in ACTIVATIONS:
            known = ", ".join(sorted({*FUNCTIONS, *ACTIVATIONS}))
            raise SyntaxError(f"there is no function {name}. Use one of: {known}")
        parameters = [_number(arg) for arg in args[1:]]
        if not 1 <= len(args) <= 3 or None in parameters:
            raise SyntaxError(f"{name} takes a value, and at most two numbers as its parameters")
        activation = Eltwise(name, *parameters)
        result = self._value(args[0])
        return self._builder.add(name, result, parameters=activation.parameters)


def _number(node: ast.expr) -> float | None:
    match node:
        case ast.Constant(value=int() | float() as value):
            return value
        case ast.Name(id=name):
            return _CONSTANTS.get(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            positive = _number(operand)
            return None if positive is None else -positive
    return None
