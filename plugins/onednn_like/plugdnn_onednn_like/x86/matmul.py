"""matmul: a packed GEMM, and dot products for a few rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from plugdnn.backend import Context, Layout, MatrixProduct, Native, Operand

from ..common.job import whole_bytes
from ..common.rebinding import batch_of
from .algorithm import FusedAlgorithm, KernelConfig
from .blocking import TALL, USUAL, GemmAlgorithm
from .dots import FEW_ROWS, dots_config, for_many_rows
from .geometry import Geometry, Repeat, StridedAxis


def _as_matrices(problem: MatrixProduct) -> tuple[Operand, Operand]:
    """a and b with the same rank, at least 2."""
    a, b = problem.x, problem.w
    if a.rank == b.rank >= 2:
        return a, b
    b = b.with_unit_axes(1, 1) if b.rank == 1 else b
    rank = max(a.rank, b.rank)
    return a.with_unit_axes(0, rank - a.rank), b.with_unit_axes(0, rank - b.rank)


def _by_columns(b: Operand) -> Layout:
    order = list(range(b.rank))
    return Layout((*order[:-2], *order[:-3:-1]))


def _lies_by_rows(b: Operand) -> bool:
    """A plan's own weights are transposed once, since whole columns stream better."""
    return b.layout == Layout.logical(2) and b.shape[1] > 1 and not b.constant


def _gemm_geometry(problem: MatrixProduct) -> tuple[Geometry, list[Repeat]]:
    """Rows are the pixels of a 1x1 convolution, and batch axes are outer loops."""
    a, b = _as_matrices(problem)
    (*a_strides, a_step), (*b_strides, b_in, b_out) = a.logical_strides, b.logical_strides
    rows, row_stride = a.shape[-2], a_strides[-1]
    repeats: list[Repeat] = []
    positions, matrices = rows, 1
    for axis in reversed(range(a.rank - 2)):
        count, own = max(a.shape[axis], b.shape[axis]), b.shape[axis] > 1
        follows = rows == 1 or a_strides[axis] == rows * row_stride
        if not repeats and not own and follows:
            rows, row_stride = rows * count, row_stride if rows > 1 else a_strides[axis]
        elif count > 1:
            turn = Repeat(count, a_strides[axis], b_strides[axis], matrices * own, positions)
            repeats.insert(0, turn)
        positions, matrices = positions * count, matrices * b.shape[axis]
    line = StridedAxis(rows, rows, x_stride=row_stride, position_stride=1)
    axes = (StridedAxis(), StridedAxis(), line)
    return Geometry(1, b.shape[-2], b.shape[-1], axes, 0, a_step, 0, b_in, b_out, 0, 0), repeats


class PackedGemm(GemmAlgorithm[MatrixProduct]):
    technique = "gemm"
    summary = "Packed GEMM in float or exact 8-bit integers, with the tail fused"
    priority = 50
    keeps_halves = True

    def preferred_layouts(
        self, problem: MatrixProduct, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return {name: Layout.logical(problem.operands[name].rank) for name in free}

    def variants(self, problem: MatrixProduct, context: Context) -> list[str]:
        variants = self.blocks_for(problem, _gemm_geometry(problem)[0])
        # Where tasks pack a large b for themselves, more rows share that work.
        first = str(TALL) if problem.w.batched else variants[0]
        return sorted(variants, key=lambda variant: variant != first)

    def configure(self, problem: MatrixProduct, variant: str, context: Context) -> KernelConfig:
        conv, repeats = _gemm_geometry(problem)
        config = self.gemm(problem, [conv], repeats, variant, context)
        # Where a packed copy of b would grow with the batch, each task packs what it needs.
        grows = problem.w.batched or math.prod(problem.w.shape[:-2]) > 1
        packs = config.packs_each_run and not grows
        return replace(config, one_channel=problem.w.rank == 1, packs_each_run=packs)


class Dots(FusedAlgorithm[MatrixProduct]):
    technique = "dots"
    summary = "For 1 to 16 rows: streams the weights once, as narrow as they are stored"
    priority = 60

    def native(self, problem: MatrixProduct, context: Context) -> Native:
        b = problem.operands["b"]
        layout = Layout.logical(2) if _lies_by_rows(b) else _by_columns(b)
        return Native({"b": layout}, whole_bytes(problem))

    def preferred_layouts(
        self, problem: MatrixProduct, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        layouts = {name: Layout.logical(problem.operands[name].rank) for name in free}
        return layouts | {name: _by_columns(problem.operands[name]) for name in {"b"} & {*free}}

    def shape_objections(self, problem: MatrixProduct) -> Iterator[str]:
        if problem.w.rank != 2:
            yield f"needs b to be one matrix; got shape {problem.w.shape}"
        if problem.w.batched:
            yield "stages whole rows of a, and these are as long as the batch"

    def rank(self, problem: MatrixProduct, context: Context) -> float:
        rows, b = math.prod(problem.x.shape[:-1]), problem.w
        # Packed float32 is no larger, and its GEMM reuses each weight better.
        most = 8 if b.itemsize == 2 else 4
        if not b.constant:  # The GEMM would have to pack it, which is cheap only by rows.
            most = 8 if _lies_by_rows(b) else FEW_ROWS
        return self.priority if rows <= most and problem.terms >= 32 else 45

    def configure(self, problem: MatrixProduct, variant: str, context: Context) -> KernelConfig:
        conv, repeats = _gemm_geometry(problem)
        if repeats or conv.pixels > FEW_ROWS:  # A plan takes any batch, with b as it lies.
            loose = problem.with_operands(b=replace(problem.w, constant=False))
            config = PackedGemm(self.operator).configure(loose, str(USUAL), context)
            return for_many_rows(config, None if repeats else conv.pixels // batch_of(problem))
        return dots_config(problem, conv, context)
