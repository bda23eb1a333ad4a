"""Direct convolution on NCHW, which needs no change of layout and suits few channels."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Convolution, Fused, Layout

from . import machine
from .algorithm import NCHW, ConvolutionAlgorithm, square_window_objections


class Direct(ConvolutionAlgorithm):
    family = "DIRECT"
    priority = 62  # For channels-last data, igemm is quicker than a relayout and this.
    _technique, _arithmetic = "direct", "smlal"

    def __init__(self, stride: int) -> None:
        self.name = f"arm.conv.{self._technique}_s{stride}"
        self.summary = (
            f"Direct int8 on NCHW at stride {stride}, for filters of 2, 3, 5 and 7, "
            f"on {self._arithmetic.upper()}"
        )
        self._stride = stride

    def layout(self, problem: Fused) -> Layout:
        return NCHW

    def settings(self, variant: str) -> tuple[str, int]:
        return self._arithmetic, variant == "large_group"

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        yield from square_window_objections(problem, (2, 3, 5, 7), self._stride)

    def rank(self, problem: Convolution, context: Context) -> float:
        ins, outs = problem.w.shape[1], problem.out_channels // problem.window.groups
        has_few_channels = min(ins, outs) <= 4 or ins * outs <= 128
        return self.priority if has_few_channels else self.priority - 20

    def variants(self, problem: Convolution, context: Context) -> tuple[str, str]:
        if problem.window.groups >= context.options.threads:
            return "large_group", "small_group"
        return "small_group", "large_group"


class DotDirect(Direct):
    priority = 63
    _technique, _arithmetic = "dot_direct", "sdot"

    def unavailable(self) -> str | None:
        if (reason := super().unavailable()) or machine.has_dotprod():
            return reason
        return "needs a CPU with the dotprod extension (SDOT); this one has none"
