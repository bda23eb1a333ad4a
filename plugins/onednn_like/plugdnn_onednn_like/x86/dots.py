"""Dot products for a few rows, where reading the weights takes the time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from plugdnn.backend import Context, Convolution, Fused, Layout, Native

from ..common.job import whole_bytes
from ..common.rebinding import batch_of
from . import geometry
from .algorithm import FusedAlgorithm, KernelConfig, LaneType, Tasks, threads
from .blocking import USUAL
from .igemm import ImplicitGemm
from .sizes import ceil_div, even_share, odd_lines, round_up

FEW_ROWS = 16
_DOT_COLUMNS = 1024  # in a task
_SUMS_IN_L1 = 4096
_DOTS_WEIGHT = 4


def dots_config(problem: Fused, conv: geometry.Geometry, context: Context) -> KernelConfig:
    """The rows are the pixels of `conv`, which lie on one line."""
    item_rows, depth, columns = (
        conv.pixels // batch_of(problem),
        conv.in_channels,
        conv.out_channels,
    )
    lane_type = LaneType.WORDS if problem.is_integer else LaneType.FLOATS
    team_for = threads(problem, context, _DOTS_WEIGHT)
    by_rows = conv.w_in_stride != problem.w.itemsize
    row_bytes = odd_lines(4 * lane_type.needed(depth))

    def tasks(batch: int) -> Tasks | None:
        if (rows := batch * item_rows) > FEW_ROWS:
            return None
        team, most = team_for(batch), _SUMS_IN_L1 // rows if by_rows else _DOT_COLUMNS
        width = even_share(columns, ceil_div(columns, round_up(ceil_div(columns, most), team)), 32)
        scratch = {"staged": rows * row_bytes, "sums": 2 * 4 * rows * width}
        return Tasks(team, {"rows": rows, "block_columns": width}, scratch)

    fields = {
        "depth": depth,
        "columns": columns,
        "x_row_stride": conv.axes[2].x_stride,
        "x_stride": conv.x_channel_stride,
        "by_rows": by_rows,
        "w_stride": conv.w_in_stride if by_rows else conv.w_out_stride,
        "row_bytes": row_bytes,
    }
    return KernelConfig("dots", "dots_job", fields, tasks, lane_type)


def for_many_rows(gemm: KernelConfig, item_rows: int | None) -> KernelConfig:
    """A GEMM that stands in, on the weights as they lie. With `item_rows`, not for a few rows."""

    def tasks(batch: int) -> Tasks | None:
        return None if item_rows and batch * item_rows <= FEW_ROWS else gemm.tasks(batch)

    return replace(gemm, tasks=tasks, packed_bytes=0, packs_each_run=False)


class PixelDots(FusedAlgorithm[Convolution]):
    technique = "dots"
    summary = "For a few images of one pixel, as in squeeze-and-excite: streams the weights once"
    priority = 60

    def native(self, problem: Convolution, context: Context) -> Native:
        return Native({"w": Layout.channels_last(problem.w.rank)}, whole_bytes(problem))

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        window = problem.window
        if {*problem.x.shape[2:], *window.kernel} != {1} or any(map(any, window.padding)):
            yield (
                f"needs images and a filter of one pixel, and no padding; got x "
                f"{problem.x.shape}, filter {window.kernel} and padding {window.padding}"
            )
        if window.groups != 1:
            yield f"needs one group; got {window.groups}"

    def rank(self, problem: Convolution, context: Context) -> float:
        return self.priority if problem.x.shape[0] <= 4 and problem.terms >= 64 else 45

    def configure(self, problem: Convolution, variant: str, context: Context) -> KernelConfig:
        conv = geometry.of_phases(problem)[0]
        if conv.batch > FEW_ROWS:  # A plan takes any batch, with the weights as they lie.
            loose = problem.with_operands(w=replace(problem.w, constant=False))
            config = ImplicitGemm(self.operator).configure(loose, str(USUAL), context)
            return for_many_rows(config, 1)
        line = geometry.StridedAxis(conv.batch, conv.batch, x_stride=conv.x_batch_stride)
        rows = conv._replace(batch=1, axes=(*conv.axes[:2], line), w_in_stride=problem.w.itemsize)
        return dots_config(problem, rows, context)
