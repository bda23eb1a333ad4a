"""Winograd F(2x2, 3x3) on 8-bit data, with the same bits as the direct sum."""

from __future__ import annotations

from collections.abc import Iterator

from plugdnn.backend import Context, Convolution, Fused, Layout

from . import machine
from .algorithm import NCHW, NCHW44, ConvolutionAlgorithm, square_window_objections
from .geometry import weight_reach

_TILES = {f"tiles{count}": count for count in (16, 8, 24, 32)}
_L2_BYTES = 256 << 10  # the least that a core has to itself


class Winograd(ConvolutionAlgorithm):
    name = "arm.conv.winograd_f23"
    summary = "Exact Winograd F(2,3) in int16 over an MK8 matmul, on NCHW or NHWC"
    family = "WINOGRAD"
    priority = 64
    _arithmetic = "smlal"

    def layout(self, problem: Fused) -> Layout:
        x, out, last = problem.x, problem.out, Layout.channels_last(4)
        is_planar = x.rank == 4 and x.is_dense_in(NCHW) and out.is_dense_in(NCHW)
        return NCHW if is_planar else last

    def settings(self, variant: str) -> tuple[str, int]:
        return self._arithmetic, _TILES[variant]

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        yield from square_window_objections(problem, (3,), 1)
        # The transforms give 4 times the sum, in int32.
        most = ((1 << 29) - 1) // (9 * 128 * weight_reach(problem))
        if (ins := problem.w.shape[1]) > most:
            yield f"needs at most {most} input channels in a group to stay exact; got {ins}"

    def rank(self, problem: Convolution, context: Context) -> float:
        """SMLAL does 9 of the direct sum's products, where SDOT does 16 with no transforms."""
        ins, outs = problem.w.shape[1], problem.out_channels // problem.window.groups
        # Transforming the filter costs about as much as multiplying it by 40 pixels.
        least_pixels = 16 if problem.w.constant else 256
        pays = min(ins, outs) >= 32 and problem.out.size >= least_pixels * problem.out_channels
        return self.priority if pays and not machine.has_dotprod() else self.priority - 25

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        """More tiles use each weight more often, so long as their transforms stay in L2."""
        batch, _, height, width = problem.out.shape
        share = batch * -(-height // 2) * -(-width // 2) // context.options.threads
        most = _L2_BYTES // (16 * 2 * problem.w.shape[1])
        best = max(min(share, most), 16)
        return sorted(_TILES, key=lambda name: (_TILES[name] > best, -_TILES[name]))


class WinogradNCHW44(Winograd):
    name = "arm.conv.winograd_f23_nchw44"
    summary = "Exact Winograd F(2,3) in int16 over an MK8 matmul, on NCHW44"
    priority = 63

    def layout(self, problem: Fused) -> Layout:
        return NCHW44

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        groups = problem.window.groups
        ins, outs = problem.w.shape[1], problem.out_channels // groups
        if groups > 1 and (ins % 4 or outs % 4):
            yield f"needs each group's channels in multiples of 4; got {ins} and {outs}"


class FloatWinograd(WinogradNCHW44):
    """Exact, since its sums move to int32 before float32 could round them; see winograd.c."""

    name = "arm.conv.winograd_f23_f32_nchw44"
    summary = "Exact Winograd F(2,3) of int8 data in float32 over an MK4 matmul, on NCHW44"
    priority = 62
    _arithmetic = "fmla"
