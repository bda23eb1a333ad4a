"""cuda.resize.vector: nearest and linear resizing."""

from __future__ import annotations

from plugdnn.backend import ResizeProblem
from plugdnn_cuda.auxiliary.base import AuxiliaryAlgorithm, Dispatch
from plugdnn_cuda.auxiliary.pixels import PixelWalk
from plugdnn_cuda.runtime.device import Hardware

_MOST_ROWS = 16
_BUSY_BYTES = 16 << 10  # A thread takes several rows only once each multiprocessor has this many.
_ROUNDINGS = {
    "pytorch": "in_floats",
    "floor": "down",
    "ceil": "up",
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
}


class Resize(AuxiliaryAlgorithm[ResizeProblem]):
    name = "cuda.resize.vector"
    summary = "A vector of channels for each thread, with coordinates worked out in the kernel"

    def dispatches(
        self, problem: ResizeProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        is_linear, sizes, height = (
            problem.mode == "linear",
            problem.x.shape[2:],
            problem.out.shape[2],
        )
        rows = problem.out.nbytes // (_BUSY_BYTES * hardware.multiprocessors) if is_linear else 1
        rows = max(1, min(rows, _MOST_ROWS))
        pixels = PixelWalk(problem, rows)
        for axis, size in enumerate(sizes):
            centre, over, under, shift = problem.mapping(axis)
            pixels.arguments.doubles(centre, over, under, 1 / under, shift, size - 1)
            pixels.arguments.doubles(problem.rounds_quotient(axis))
            pixels.arguments.floats(centre, over / under)
        pixels.arguments.integers(rows, height)
        rounding = _ROUNDINGS["floor" if is_linear else problem.rounding]
        reach = max(*sizes, height + rows)
        return [pixels.dispatch("auxiliary/resize.cu", reach, LINEAR=is_linear, ROUNDING=rounding)]
