"""Sums, means and extremes over any axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    axis_of,
    batched_if,
    one_of,
    real_type,
    stored,
    summands,
)
from plugdnn.operators.base import Problem, flag, named
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.operand import Operand

KINDS = ("sum", "mean", "max", "min", "max_abs")


@dataclass(frozen=True, kw_only=True)
class ReduceProblem(Problem):
    """Floats are summed in float32 or better, and integers in int64. NaN wins an extreme.

    Quantised values give float(r) * sx, where r is the reduction of x - zx; their mean is
    float(sum) * (sx / float(count)). Plain integers give plain integers, but for their mean.
    """

    operator: str = "reduce"
    kind: str
    axes: tuple[int, ...]  # ascending, and none of size 0

    @property
    def count(self) -> int:
        """The values that go into one output."""
        return math.prod(self.x.shape[axis] for axis in self.axes)

    @property
    def operations(self) -> int:
        return self.x.size

    @property
    def out_strides(self) -> tuple[int, ...]:
        """A plain output's byte strides for each of x's axes, whether it kept them or not."""
        if self.out.rank == self.x.rank:
            return self.out.logical_strides
        kept = iter(self.out.logical_strides)
        return tuple(0 if axis in self.axes else next(kept) for axis in range(self.x.rank))


def reduce_dtype(kind: str, x: DType) -> DType:
    if x.is_float or kind in ("max", "min") or (kind == "mean" and x.is_quantised):
        return x
    return dtypes.float32 if x.is_quantised or kind == "mean" else dtypes.int64


class Reduce(AuxiliaryOperator):
    """The sum, mean, max, min or max_abs of x over `axes`, or over all of it."""

    name = "reduce"
    inputs = ("x",)
    integer_operands = ("x", "out")

    def describe(
        self, x: Operand, kind: str = "sum", axes: Any = None, *, keepdims: bool = False
    ) -> ReduceProblem:
        kind = one_of("kind", kind, KINDS)
        given = range(x.rank) if axes is None else axes if np.ndim(axes) else [axes]
        reduced = tuple(sorted({axis_of(axis, x.rank) for axis in given}))
        if len(reduced) != len(given):
            raise ShapeError(f"axes names an axis twice: {tuple(given)}.")
        if any(x.shape[axis] == 0 for axis in reduced):
            raise ShapeError(
                f"x has shape {x.shape}, so there is nothing to reduce over {reduced}."
            )
        if flag("keepdims", keepdims):
            shape = tuple(1 if axis in reduced else n for axis, n in enumerate(x.shape))
        else:
            shape = tuple(n for axis, n in enumerate(x.shape) if axis not in reduced)
        is_batched = x.rank > 0 and 0 not in reduced
        return ReduceProblem(
            inputs=named(x=batched_if(x, is_batched)),
            outputs=named(out=batched_if(x.like(shape, reduce_dtype(kind, x.dtype)), is_batched)),
            kind=kind,
            axes=reduced,
        )

    def validate(self, problem: ReduceProblem) -> None:
        super().validate(problem)
        x, out = problem.x.dtype, problem.out.dtype
        if (x.kind == "integer" and problem.kind != "mean") != (out.kind == "integer"):
            raise DTypeError(
                f"the {problem.kind} of {x.name} cannot be written as {out.name}. Leave out_dtype "
                "out, and convert the result with elementwise."
            )

    def reference(
        self, problem: ReduceProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        dtype, kind, out = problem.x.dtype, problem.kind, problem.out
        x = (
            values["x"].astype(np.int64)
            if dtype.kind == "integer"
            else summands(values["x"], dtype)
        )
        function = {"sum": np.add, "mean": np.add, "min": np.minimum}.get(kind, np.maximum)
        result = np.reshape(
            function.reduce(np.abs(x) if kind == "max_abs" else x, problem.axes), out.shape
        )
        if out.dtype.kind == "integer":
            return {"out": result.astype(out.dtype.unpacked)}
        count = problem.count if kind == "mean" else 1
        if not dtype.holds_integers:
            result = result / count
        else:
            result = result.astype(np.float32) * (dtype.scale / np.float32(count))
        return {"out": stored(np.asarray(result, real_type(problem)), out.dtype)}

    def allowed_levels(self, problem: ReduceProblem) -> int:
        return int(problem.kind in ("sum", "mean") and not problem.x.dtype.holds_integers)
