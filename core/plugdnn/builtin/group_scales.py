"""Generic wrappers for dtypes with a scale for each group, so that every device takes them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from plugdnn.builtin.wrappers import AnyForm
from plugdnn.extension.algorithm import Context, Stage, Wire
from plugdnn.operators.fused import Fused
from plugdnn.operators.relayout import Conversion, conversion
from plugdnn.selection import adaptation
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand

_ROWS = Layout.logical(2)


class GroupsAsChannels(AnyForm[Conversion]):
    name = "generic.relayout.group_scales"
    summary = "Converts a matrix with scales for groups as one with a row for each group"
    takes_group_scales = True

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        if not problem.has_group_scales:
            yield "needs a dtype with a group_size"

    def stages(self, problem: Conversion, variant: str, context: Context) -> Sequence[Stage]:
        x, out, device = problem.x, problem.out, problem.device
        # Within a run of this many columns, neither side changes its scale.
        run = min(math.gcd(x.dtype.group_size or 0, out.dtype.group_size or 0), x.shape[1])
        source, target = _in_whole_runs(x, run), _in_whole_runs(out, run)
        before, after, wires = [], [], {}
        if source is not x:
            wires["x"] = Wire("from")
            copy = conversion(_unscaled(x), _unscaled(source), device)
            before = [Stage("from", copy, {"out": wires["x"]})]
        if target is not out:
            wires["out"] = Wire("to")
            used = replace(target, shape=out.shape).with_strides(target.array_strides)
            copy = conversion(_unscaled(used), _unscaled(out), device)
            after = [Stage("to", copy, {"x": wires["out"]})]
        main = conversion(_runs_as_rows(source, run), _runs_as_rows(target, run), device)
        return [*before, Stage("main", main, wires, main=True), *after]


def _in_whole_runs(matrix: Operand, run: int) -> Operand:
    """Itself if its runs lie one after another in whole bytes, or else a copy in which they do."""
    rows, columns = matrix.shape
    if matrix.is_dense_in(_ROWS) and not (columns % run or run * matrix.dtype.bits % 8):
        return matrix
    wide = matrix.dtype.stored_as(matrix.dtype.name.replace("int4", "int8"))
    return Operand((rows, columns + -columns % run), wide, _ROWS, constant=matrix.constant)


def _unscaled(operand: Operand) -> Operand:
    return replace(operand, dtype=operand.dtype.unscaled, batched=False)


def _runs_as_rows(matrix: Operand, run: int) -> Operand:
    rows, columns = matrix.shape
    dtype = _for_each_run(matrix.dtype, np.arange(0, columns, run))
    shape = rows * columns // run, run
    return Operand(shape, dtype, _ROWS, alignment=matrix.alignment, constant=matrix.constant)


def _for_each_run(dtype: DType, starts: np.ndarray) -> DType:
    if np.ndim(dtype.scale) == 0:  # one scale, or a stand-in
        return replace(dtype, group_size=None)
    groups = starts // dtype.group_size if dtype.group_size else starts * 0
    scale, zero_point = (
        table.reshape(len(table), -1)[:, groups].ravel()
        for table in (dtype.scale, dtype.zero_point)
    )
    return replace(dtype, scale=scale, zero_point=zero_point.astype(np.int32), group_size=None)


class DequantisedWeights(AnyForm[Fused]):
    name = "generic.inner_product.dequantise"
    summary = "Converts weights with scales for groups to the data's float type, at its size"
    last_resort = takes_group_scales = True

    def penalty(self, problem: Fused) -> float:
        return 25

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        if not problem.has_group_scales:
            yield "needs weights with a group_size"

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        w = replace(problem.w.dense(_ROWS), dtype=problem.x.dtype, groups=1)
        return adaptation.staged(problem, problem.with_operands(w=w))
