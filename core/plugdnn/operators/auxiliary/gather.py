"""Embeddings: the slices of a table at given indices."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    axis_of,
    batched_if,
    real_type,
    stored,
)
from plugdnn.operators.base import Problem, named
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_shape

REFUSED_INDEX = -(2**62)  # An importer puts it in place of one that its framework would refuse.


@dataclass(frozen=True, kw_only=True)
class GatherProblem(Problem):
    """NumPy's take(table, indices, axis). A negative index counts from the end.

    On the CPU an index outside the table raises `index_error`, before anything is written. A GPU
    cannot tell the host without waiting, so there it gives NaN, or an integer type's lowest value.
    """

    operator: str = "gather"
    axis: int

    @property
    def table(self) -> Operand:
        return self.operands["table"]

    def index_error(self, index: int) -> ShapeError:
        which = "a negative or too large index" if index == REFUSED_INDEX else f"the index {index}"
        return ShapeError(
            f"{which} is outside the table, which has {self.table.shape[self.axis]} "
            f"entries along axis {self.axis}."
        )


class Gather(AuxiliaryOperator):
    """Look up int32 or int64 indices in a table, which may have a scale for each entry."""

    name = "gather"
    inputs = ("indices", "table")
    constants = ("table",)
    integer_operands = ("indices", "table", "out")

    def describe(self, indices: Operand, table: Operand, *, axis: int = 0) -> GatherProblem:
        axis = axis_of(axis, table.rank)
        if table.shape[axis] == 0:
            raise ShapeError(f"the table has shape {table.shape}, with no entry along axis {axis}.")
        shape = as_shape(
            (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), "the output's shape"
        )
        dtype = dtypes.float32 if table.dtype.is_quantised else table.dtype
        is_batched = axis == 0 and indices.rank > 0
        return GatherProblem(
            inputs=named(indices=batched_if(indices, is_batched), table=table),
            outputs=named(
                out=Operand(shape, dtype, Layout.logical(len(shape)), batched=is_batched)
            ),
            axis=axis,
        )

    def validate(self, problem: GatherProblem) -> None:
        table, out = problem.table, problem.out.dtype
        if problem.x.dtype.name not in ("int32", "int64"):
            raise DTypeError(f"the indices are {problem.x.dtype.name}. Use int32 or int64.")
        if table.dtype.per_group:
            raise DTypeError(
                "the table has scales for groups. Give it one scale for each entry, with "
                "dnn.relayout(..., dtype=...)."
            )
        if table.dtype.axis not in (None, problem.axis):
            raise DTypeError(
                f"the table has scales along axis {table.dtype.axis}, but is indexed along axis "
                f"{problem.axis}. Quantise it with axis={problem.axis}."
            )
        if "integer" in (table.dtype.kind, out.kind) and table.dtype != out:
            raise DTypeError(f"a table of {table.dtype.name} cannot be gathered into {out.name}.")
        super().validate(problem.with_operands(table=replace(table, dtype=dtypes.float32)))

    def reference(
        self, problem: GatherProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        indices, dtype, axis = values["indices"], problem.table.dtype, problem.axis
        entries = problem.table.shape[axis]
        if (outside := indices[(indices < -entries) | (indices >= entries)]).size:
            raise problem.index_error(int(outside[0]))
        taken = np.asarray(values["table"].take(indices, axis))
        if dtype.kind == "integer":
            return {"out": taken}
        if dtype.per_channel:
            scale, zero_point = (
                each.take(indices, axis) for each in dtype.broadcast(problem.table.rank)
            )
            real = (taken.astype(np.float64) - zero_point).astype(np.float32) * scale
        else:
            real = arithmetic.dequantise(taken, dtype, real_type(problem))
        return {"out": stored(real, problem.out.dtype)}
