"""Convolutions with one input channel in each group: channels-last, and NCHW44."""

from __future__ import annotations

import math
from collections.abc import Iterator

from plugdnn.backend import Axis, Context, Convolution, Fused, Layout

from . import machine
from .algorithm import NCHW44, ConvolutionAlgorithm, square_window_objections
from .geometry import LANES, has_plain_weights, phase_axes

_MOST_STAGED_PIXELS = 1 << 22  # 256 MiB for each thread
# Staging copies the pixels that a window steps over. igemm, with one channel in each group, spends
# more on a product than staging this many costs.
_PIXELS_FOR_A_PRODUCT = 64


class Depthwise(ConvolutionAlgorithm):
    summary = "Channels-last depthwise with any filter and multiplier, in int8 or float32"
    family = "DEPTHWISE"
    priority = 70
    takes_floats = True

    def __init__(self, operator: str) -> None:
        self.name = f"arm.{operator}.depthwise"

    def layout(self, problem: Fused) -> Layout:
        return Layout.channels_last(problem.x.rank)

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if (ins := problem.in_channels // problem.window.groups) != 1:
            yield f"needs one input channel in each group; got {ins}"
        if problem.x.rank == 5:
            yield "needs a convolution in 1 or 2 dimensions; got 3"
        elif (pixels := _patch(_fullest_phase(problem))[1]) > _MOST_STAGED_PIXELS:
            yield (
                f"needs strides and dilations under which a patch reads at most "
                f"{_MOST_STAGED_PIXELS} pixels; got {pixels}"
            )

    def rank(self, problem: Convolution, context: Context) -> float:
        multiplier = problem.out_channels // problem.window.groups
        outputs, pixels = _patch(axes := _fullest_phase(problem))
        if multiplier >= LANES or pixels > _PIXELS_FOR_A_PRODUCT * outputs * _taps(axes):
            return 55  # below igemm
        if multiplier > 1 or problem.out_channels < LANES:
            # Staging goes byte by byte, or lanes idle. On NCHW, direct then beats a relayout.
            return self.priority - 4
        return self.priority

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        if not problem.is_integer:
            return ["fmla"]
        if not machine.has_dotprod() or not has_plain_weights(problem):
            return ["smlal"]
        # One SDOT covers 4 rows of x, and one SMLAL covers a row of the filter.
        height = _fullest_phase(problem)[1]
        sdot_leads = height.reach + 4 < 4 * height.taps
        return ["sdot", "smlal"] if sdot_leads else ["smlal", "sdot"]


def _taps(axes: list[Axis]) -> int:
    return math.prod(axis.taps for axis in axes)


def _fullest_phase(problem: Convolution) -> list[Axis]:
    return max(phase_axes(problem), key=_taps)


def _patch(axes: list[Axis]) -> tuple[int, int]:
    """The outputs of the smallest patch that family.h cuts, and about how many pixels it stages."""
    _, height, width = axes
    rows = min(height.outputs, max(height.reach // height.stride, 4))
    columns = min(width.outputs, 64)
    return rows * columns, height.span(rows) * width.span(-(-columns // 8) * 8)


class Depthwise3x3(ConvolutionAlgorithm):
    name = "arm.conv.depthwise_3x3"
    summary = "Channels-last int8 depthwise 3x3 at any stride and dilation, with no staging"
    family = "DEPTHWISE_3X3"
    priority = 71

    def layout(self, problem: Fused) -> Layout:
        return Layout.channels_last(4)

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        yield from _one_to_one_objections(problem)
        if problem.window.kernel != (3, 3):
            yield f"needs a filter of 3x3; got {'x'.join(map(str, problem.window.kernel))}"
        if problem.in_channels < LANES:
            yield f"needs at least {LANES} channels; got {problem.in_channels}"
        if problem.is_integer and not has_plain_weights(problem):
            yield f"needs signed weights without a zero point; got {problem.w}"

    def rank(self, problem: Convolution, context: Context) -> float:
        """Staging pays where each staged pixel serves nine products of SDOT, in long rows."""
        window = problem.window
        is_dense = window.stride == window.dilation == (1, 1)
        staging_pays = is_dense and machine.has_dotprod() and problem.out.shape[3] >= 28
        return 69 if staging_pays else self.priority

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        return ["sdot", "smlal"] if machine.has_dotprod() else ["smlal"]


def _one_to_one_objections(problem: Convolution) -> Iterator[str]:
    ins, outs = problem.w.shape[1], problem.out_channels // problem.window.groups
    if (ins, outs) != (1, 1):
        yield f"needs one input and one output channel in each group; got {ins} and {outs}"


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
        yield from _one_to_one_objections(problem)
