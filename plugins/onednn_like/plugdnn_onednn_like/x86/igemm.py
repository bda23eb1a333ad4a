"""Convolution and its transpose as an implicit GEMM."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Convolution, Fused

from . import geometry
from .algorithm import KernelConfig
from .blocking import LEAN, Feed, GemmAlgorithm

_STEM_CHANNELS = 4


class ImplicitGemm(GemmAlgorithm[Convolution]):
    technique = "igemm"
    summary = "Any convolution in float or exact 8-bit integers, as a GEMM with the tail fused"
    priority = 50

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        yield from geometry.phase_objections(problem)

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        return self.blocks_for(problem, geometry.of_phases(problem)[0])

    def configure(self, problem: Convolution, variant: str, context: Context) -> KernelConfig:
        groups = geometry.groups(problem.window, problem.x, problem.w, problem.out)
        return self.gemm(problem, geometry.of_phases(problem), [groups], variant, context)


class Stem(ImplicitGemm):
    technique = "stem"
    summary = "For 1 to 4 input channels: each line of the filter is one run of the GEMM's sum"
    priority = 55

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        window, channels = problem.window, problem.w.shape[1]
        width, widest = window.kernel[-1], LEAN.depth // _STEM_CHANNELS
        if channels > _STEM_CHANNELS:
            yield f"needs at most {_STEM_CHANNELS} input channels in a group; got {channels}"
        if not max(2, window.stride[-1]) <= width <= widest:
            yield (
                f"needs a filter 2 to {widest} wide, and no narrower than its stride; "
                f"got {width} at stride {window.stride[-1]}"
            )
        if window.dilation[-1] != 1:
            yield f"needs dilation 1 along the last axis; got {window.dilation[-1]}"

    def feed(self, problem: Fused, conv: geometry.Geometry) -> Feed:
        return Feed.LINES
