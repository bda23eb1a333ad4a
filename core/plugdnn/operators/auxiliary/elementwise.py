"""A whole expression over broadcast inputs, in one pass."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.auxiliary import program
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    batched_if,
    real_type,
    stored,
    with_rank,
)
from plugdnn.operators.auxiliary.expression import MAX_INPUTS, Expression, as_expression
from plugdnn.operators.base import Problem, named
from plugdnn.operators.post_ops import TRANSCENDENTAL
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_shape

INPUTS = tuple(f"x{index}" for index in range(MAX_INPUTS))


@dataclass(frozen=True, kw_only=True)
class ElementwiseProblem(Problem):
    """The inputs x0, x1, ... have the output's rank, with size 1 where they broadcast.

    Quantised inputs are dequantised. A real result is rounded or quantised, and an integer wraps.
    """

    operator: str = "elementwise"
    expression: Expression

    @property
    def program(self) -> program.Program:
        dtypes = [operand.dtype for _, operand in self.inputs]
        return elementwise_program(self.expression, dtypes, self.out.dtype)

    @property
    def operations(self) -> int:
        return self.out.size * len(self.expression.instructions)


def elementwise_program(expression: Expression, inputs: list[DType], out: DType) -> program.Program:
    return program.compiled(expression, tuple(map(program.kind_of, inputs)), program.kind_of(out))


def elementwise_dtype(expression: Expression, inputs: list[DType]) -> DType:
    """The widest input of the result's kind."""
    kind = program.result_kind(expression, tuple(map(program.kind_of, inputs)))
    alike = {d for d in inputs if program.kind_of(d) == kind and not d.is_quantised}
    bits = max((dtype.bits for dtype in alike), default=0)
    if len(widest := [dtype for dtype in alike if dtype.bits == bits]) == 1:
        return widest[0]
    return {"bool": dtypes.bool_, "integer": dtypes.int64, "real": dtypes.float32}[kind]


def _has_defined_activations(problem: ElementwiseProblem) -> bool:
    has_doubles = any(operand.dtype.name == "float64" for _, operand in problem.inputs)
    return problem.out.dtype.holds_integers and not has_doubles


class Elementwise(AuxiliaryOperator):
    """Compute an expression of the inputs x0, x1, ..., such as "relu(x0 * x1 + 0.5)"."""

    name = "elementwise"
    inputs = INPUTS
    integer_operands = (*INPUTS, "out")

    def describe(self, *x: Operand, expression: Any) -> ElementwiseProblem:
        parsed = as_expression(expression)
        if not x or max(parsed.inputs, default=0) >= len(x):
            raise ArgumentError(
                f"the expression reads x{max(parsed.inputs, default=0)}, but there are {len(x)} "
                "inputs. They are x0, x1 and so on, in order."
            )
        try:
            shape = as_shape(np.broadcast_shapes(*(operand.shape for operand in x)))
        except ValueError:
            shapes = ", ".join(str(operand.shape) for operand in x)
            raise ShapeError(f"the inputs' shapes do not broadcast: {shapes}.") from None
        is_batched = bool(shape) and x[0].shape[:1] == shape[:1] and x[0].rank == len(shape)
        inputs = {
            name: batched_if(
                with_rank(operand, name, shape),
                is_batched and operand.rank == len(shape) and operand.shape[0] == shape[0],
            )
            for name, operand in zip(INPUTS, x, strict=False)
        }
        largest = max(x, key=lambda operand: (operand.size, operand.rank))
        out = largest.like(shape, elementwise_dtype(parsed, [operand.dtype for operand in x]))
        return ElementwiseProblem(
            inputs=named(**inputs),
            outputs=named(out=batched_if(out, is_batched)),
            expression=parsed,
        )

    def reference(
        self, problem: ElementwiseProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        has_doubles = any(operand.dtype.name == "float64" for _, operand in problem.inputs)
        real, out = np.float64 if has_doubles else real_type(problem), problem.out
        inputs = [
            values[name]
            if operand.dtype.kind == "integer"
            else arithmetic.dequantise(values[name], operand.dtype, real)
            for name, operand in problem.inputs
        ]
        result = program.evaluate(problem.program, inputs, real, _has_defined_activations(problem))
        result = np.broadcast_to(result, out.shape)
        is_integer = out.dtype.kind == "integer"
        return {
            "out": result.astype(out.dtype.unpacked) if is_integer else stored(result, out.dtype)
        }

    def allowed_levels(self, problem: ElementwiseProblem) -> int:
        inexact = {
            *program.APPROXIMATE,
            *(() if _has_defined_activations(problem) else TRANSCENDENTAL),
        }
        return int(any(step.op in inexact for step in problem.program))
