"""What the kernels that read integer weights share: their needs, and their arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import Context, Fused, Layout, Native, Operand
from plugdnn_cuda.common.epilogue import type_objections
from plugdnn_cuda.common.images import VECTOR_BYTES, has_whole_chunks
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT
from plugdnn_cuda.runtime.device import CudaAlgorithm
from plugdnn_cuda.runtime.launcher import Pointer
from plugdnn_cuda.runtime.program import round_up

RESERVED_BYTES = 1024  # of shared memory, for each block


def run_of(w: Operand, step: int) -> int:
    """The inputs of a step that are sure to share a scale."""
    size = w.dtype.group_size
    return math.gcd(size, step) if size and size < w.shape[1] else step


def table_of_runs(
    w: Operand, scales: NDArray[Any], step: int, places: NDArray[Any]
) -> NDArray[np.uint8]:
    """For each row of `places` and each run, those outputs' scales and then their zero points.

    Zero points count from the lowest level. Past the last output and input, it repeats them.
    """
    (outputs, inputs), dtype = w.shape, w.dtype
    starts = np.arange(0, round_up(inputs, step), run_of(w, step))
    groups = np.minimum(starts, inputs - 1) // (dtype.group_size or inputs)
    rows = np.minimum(places, outputs - 1)[:, None]
    tables = [scales]
    if dtype.has_zero_point:
        tables.append((dtype.zero_point.astype(np.int16) - dtype.lowest).astype(np.uint8))
    runs = (np.ascontiguousarray(table[rows, groups[:, None]]) for table in tables)
    return np.concatenate([each.view(np.uint8) for each in runs], axis=-1)


def matrix(operand: Operand | None) -> dict[str, int]:
    """A Matrix of matrix.cuh, but for its address. A vector is the same in every row."""
    row_stride, column_stride = (0, 0, *(operand.logical_strides if operand else ()))[-2:]
    return {"row_stride": row_stride, "column_stride": column_stride}


def matrix_pointers(
    problem: Fused, arguments: Any, fields: Sequence[str], operands: Sequence[str | None]
) -> list[Pointer]:
    """For the matrices that are fields of the arguments, and for those in their `operands`."""
    matrices = {name: arguments[name] for name in fields if name in problem.operands}
    matrices |= {name: arguments["operands"][i, ...] for i, name in enumerate(operands) if name}
    return [Pointer(each["base"], name) for name, each in matrices.items()]


class GroupedProduct(CudaAlgorithm[Fused]):
    takes_group_scales = takes_float8 = True

    def reads_in_place(self, x: Operand) -> bool:
        return has_whole_chunks(x)

    def native(self, problem: Fused, context: Context) -> Native | None:
        if not problem.has_group_scales:
            return None
        dense = ("w",) if self.reads_in_place(problem.x) else ("w", "x")
        nibbles = {n: o for n, o in problem.operands.items() if n != "w" and o.dtype.bits == 4}
        wider = {name: each.dtype.name.replace("4", "8") for name, each in nibbles.items()}
        return Native(dict.fromkeys(dense, Layout.logical(2)), wider, VECTOR_BYTES)

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        if not problem.has_group_scales:
            yield "needs weights with a group_size"
            return
        yield from type_objections(problem)
        w = problem.w.dtype
        chunk = 8 * VECTOR_BYTES // w.bits
        if problem.terms % chunk or run_of(problem.w, chunk) < chunk:
            yield (
                f"needs inputs and groups in multiples of {chunk}; got {problem.terms} and "
                f"{w.group_size}"
            )
        if max(problem.out.size, problem.terms) >= NARROW_LIMIT // 2:
            yield f"takes under 2^30 results and inputs; got {problem.out.size} and {problem.terms}"
