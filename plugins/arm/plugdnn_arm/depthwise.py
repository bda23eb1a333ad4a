"""Convolutions with one input channel in each group: channels-last, and NCHW44."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Convolution, Fused, Layout

from . import machine
from .algorithm import NCHW44, ConvolutionAlgorithm, square_window_objections
from .geometry import has_plain_weights, three_axes

_MOST_STAGED_PIXELS = 1 << 22  # 256 MiB for each thread
# Staging copies the pixels that a window steps over. igemm, with one channel in each group, spends
# more on a product than staging this many costs.
_PIXELS_FOR_A_PRODUCT = 64
_LANES = 16


class Depthwise(ConvolutionAlgorithm):
    name = "arm.conv.depthwise"
    summary = "Channels-last depthwise with any filter and multiplier, in int8 or float32"
    family = "DEPTHWISE"
    priority = 70
    takes_floats = True

    def layout(self, problem: Fused) -> Layout:
        return Layout.channels_last(problem.x.rank)

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if problem.w.shape[1] != 1:
            yield f"needs one input channel in each group; got {problem.w.shape[1]}"
        if problem.x.rank == 5:
            yield "needs a convolution in 1 or 2 dimensions; got 3"
        elif (pixels := _patch(problem)[1]) > _MOST_STAGED_PIXELS:
            yield (
                f"needs strides and dilations under which a patch reads at most "
                f"{_MOST_STAGED_PIXELS} pixels; got {pixels}"
            )

    def rank(self, problem: Convolution, context: Context) -> float:
        multiplier = problem.out_channels // problem.window.groups
        outputs, pixels = _patch(problem)
        if multiplier >= _LANES or pixels > _PIXELS_FOR_A_PRODUCT * outputs * problem.terms:
            return 55  # below igemm
        if multiplier > 1 or problem.out_channels < _LANES:
            # Staging goes byte by byte, or lanes idle. On NCHW, direct then beats a relayout.
            return self.priority - 4
        return self.priority

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        if not problem.is_integer:
            return ["fmla"]
        if not machine.has_dotprod() or not has_plain_weights(problem):
            return ["smlal"]
        # One SDOT covers 4 rows of x, and one SMLAL covers a row of the filter.
        window = problem.window
        sdot_leads = problem.x.rank == 4 and window.extents[0] + 3 < 4 * window.kernel[0]
        return ["sdot", "smlal"] if sdot_leads else ["smlal", "sdot"]


def _patch(problem: Convolution) -> tuple[int, int]:
    """The outputs of the smallest patch that family.h cuts, and about how many pixels it stages."""
    _, height, width = three_axes(problem)
    rows = min(height.outputs, max(height.reach // height.stride, 4))
    columns = min(width.outputs, 64)
    return rows * columns, height.span(rows) * width.span(-(-columns // 8) * 8)


class Chanwise(ConvolutionAlgorithm):
    family = "CHANWISE"
    priority = 66  # For other layouts, depthwise or direct comes first.

    def __init__(self, stride: int) -> None:
        self.name = f"arm.conv.chanwise_s{stride}_nchw44"
        self.summary = f"int8 depthwise on NCHW44 at stride {stride}, for filters of 2, 3 and 5"
        self._stride = stride

    def layout(self, problem: Fused) -> Layout:
        return NCHW44

    def settings(self, variant: str) -> tuple[str, int]:
        return "smlal", 0

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        yield from square_window_objections(problem, (2, 3, 5), self._stride)
        ins, outs = problem.w.shape[1], problem.out_channels // problem.window.groups
        if (ins, outs) != (1, 1):
            yield f"needs one input and one output channel in each group; got {ins} and {outs}"
