"""Convolutions with one input channel in each group: channels-last, and NCHW44."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Convolution, Fused, Layout, Problem

from . import library
from .geometry import has_plain_weights
from .method import NCHW44, ConvolutionMethod, square_window_objections

_MOST_STAGED_PIXELS = 1 << 22  # 256 MiB for each thread


class Depthwise(ConvolutionMethod):
    name = "arm.conv.depthwise"
    summary = "Channels-last depthwise with any filter and multiplier, in int8 or float32"
    method = "DEPTHWISE"
    priority = 70
    takes_floats = True

    def layout(self, problem: Fused) -> Layout:
        return Layout.channels_last(problem.x.rank)

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        assert isinstance(problem, Convolution)
        yield from super().objections(problem, context)
        if problem.w.shape[1] != 1:
            yield f"needs one input channel in each group; got {problem.w.shape[1]}"
        if problem.x.rank == 5:
            yield "needs a convolution in 1 or 2 dimensions; got 3"
        elif (pixels := _staged_pixels(problem)) > _MOST_STAGED_PIXELS:
            yield (
                f"needs strides and dilations under which a patch reads at most "
                f"{_MOST_STAGED_PIXELS} pixels; got {pixels}"
            )

    def rank(self, problem: Problem, context: Context) -> float:
        assert isinstance(problem, Convolution)
        window = problem.window
        # Staging copies the pixels that a window steps over, and a multiplier goes byte by byte.
        axes = zip(window.stride, window.extents, strict=True)
        is_sparse = any(stride > 2 * extent for stride, extent in axes)
        return 55 if is_sparse or problem.out_channels >= 16 * window.groups else self.priority

    def variants(self, problem: Problem, context: Context) -> list[str]:
        assert isinstance(problem, Convolution)
        if not problem.is_integer:
            return ["fmla"]
        if not library.has_dotprod() or not has_plain_weights(problem):
            return ["smlal"]
        # One SDOT covers 4 rows of x, and one SMLAL covers a row of the filter.
        window = problem.window
        sdot_leads = problem.x.rank == 4 and window.extents[0] + 3 < 4 * window.kernel[0]
        return ["sdot", "smlal"] if sdot_leads else ["smlal", "sdot"]


def _staged_pixels(problem: Convolution) -> int:
    """At least as many as the smallest patch reads: 64 columns by 4 rows of outputs."""
    pixels, window = 1, problem.window
    for outputs, stride, extent in zip(
        (64, 4), window.stride[::-1], window.extents[::-1], strict=False
    ):
        pixels *= outputs * stride + extent
    return pixels


class Chanwise(ConvolutionMethod):
    method = "CHANWISE"
    priority = 68  # For other layouts, converting to channels-last comes first.

    def __init__(self, stride: int) -> None:
        self.name = f"arm.conv.chanwise_s{stride}_nchw44"
        self.summary = f"int8 depthwise on NCHW44 at stride {stride}, for filters of 2, 3 and 5"
        self._stride = stride

    def layout(self, problem: Fused) -> Layout:
        return NCHW44

    def settings(self, variant: str) -> tuple[str, int]:
        return "smlal", 0

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        assert isinstance(problem, Convolution)
        yield from super().objections(problem, context)
        yield from square_window_objections(problem, (2, 3, 5), self._stride)
        ins, outs = problem.w.shape[1], problem.out_channels // problem.window.groups
        if (ins, outs) != (1, 1):
            yield f"needs one input and one output channel in each group; got {ins} and {outs}"
