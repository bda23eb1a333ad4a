"""cuda.pool.vector: max and average pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from plugdnn.backend import Context, PoolProblem, ReduceProblem
from plugdnn_cuda.auxiliary import nibbles
from plugdnn_cuda.auxiliary.base import AuxiliaryAlgorithm, Dispatch
from plugdnn_cuda.auxiliary.pixels import PixelWalk
from plugdnn_cuda.auxiliary.reduce import SPLIT_VARIANTS, Reduction, needs_long_sums
from plugdnn_cuda.runtime.device import Hardware, gpu_of

_MOST_UNROLLED_TAPS = 27


def _as_reduction(problem: PoolProblem) -> ReduceProblem | None:
    """The same problem, if its one window is the whole image."""
    x, window = problem.x, problem.window
    if max(problem.out.shape[2:]) > 1:
        return None
    if window and (
        any(map(any, window.padding)) or {window.kernel, window.extents} != {x.shape[2:]}
    ):
        return None
    return ReduceProblem(
        inputs=problem.inputs,
        outputs=problem.outputs,
        kind="max" if problem.kind == "max" else "mean",
        axes=tuple(range(2, x.rank)),
    )


class Pool(AuxiliaryAlgorithm[PoolProblem]):
    name = "cuda.pool.vector"
    summary = "A vector of channels for each thread; a global window is a reduction"

    def variants(self, problem: PoolProblem, context: Context) -> Sequence[str]:
        return SPLIT_VARIANTS if _as_reduction(problem) else ("",)

    def workspace(self, problem: PoolProblem, variant: str, context: Context) -> int:
        whole = _as_reduction(nibbles.counted(problem))
        return Reduction(whole, variant, gpu_of(context).hardware).workspace if whole else 0

    def dispatches(self, problem: PoolProblem, variant: str, hardware: Hardware) -> list[Dispatch]:
        if whole := _as_reduction(problem):
            return Reduction(whole, variant, hardware).dispatches()
        pixels, window, sizes = PixelWalk(problem), problem.window, problem.x.shape[2:]
        padding = window.padding if window else ((0, 0),) * len(sizes)
        for size, pair in zip(sizes, padding, strict=True):
            pixels.arguments.integers(size, *pair)
        if window:
            taps = math.prod(window.kernel)
            reach = max(sizes) + 2 * max(*map(sum, padding), *window.extents, *window.stride)
        else:
            axes = list(zip(sizes, problem.out.shape[2:], strict=True))
            taps = math.prod(size // outputs + 2 for size, outputs in axes)
            reach = max((size + 1) * outputs for size, outputs in axes)
        summed = taps if problem.kind == "average" else 0
        dispatch = pixels.dispatch(
            "auxiliary/pool.cu",
            reach,
            HOW="by_sum" if summed else "by_max",
            LONG=needs_long_sums(problem.x, summed, summed),
            KERNEL=window.kernel if window else (),
            STRIDE=window.stride if window else (),
            DILATION=window.dilation if window else (),
            UNROLLED=bool(window) and taps <= _MOST_UNROLLED_TAPS,
            COUNT_PADDING=problem.count_padding,
        )
        return [dispatch]
