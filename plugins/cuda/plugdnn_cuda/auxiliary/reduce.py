"""cuda.reduce.blocks: sums, means and extremes. Global pooling runs on it too."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plugdnn.backend import Context, Operand, ReduceProblem
from plugdnn_cuda.auxiliary import nibbles, walk
from plugdnn_cuda.auxiliary.base import (
    THREADS,
    Arguments,
    AuxiliaryAlgorithm,
    Dispatch,
    grid_of,
    source_for,
)
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.device import Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import ceil_div

# The first may use a workspace to spread few outputs over the whole GPU. The second never does.
SPLIT_VARIANTS = ("split", "whole")
_UNROLL = 8
_BUSY_BLOCKS = 4  # on each multiprocessor
_LEAST_SPLIT_TERMS = 32  # of a thread: with fewer, a second launch costs more than it saves


def needs_long_sums(x: Operand, count: int, in_one_thread: int) -> bool:
    """Whether a sum would overflow int32, or drift in float32."""
    return x.itemsize > 1 or count >= 1 << 23 if x.dtype.holds_integers else in_one_thread > 2048


class Reduction:
    """How a reduction is shared out among threads and blocks."""

    def __init__(self, problem: ReduceProblem, variant: str, hardware: Hardware) -> None:
        self._problem, x, axes = problem, problem.x, problem.axes
        strides = x.logical_strides, problem.out_strides
        kept = walk.loops_over(set(range(x.rank)) - set(axes), x.shape, strides, leader=0)
        reduced = walk.loops_over(axes, x.shape, strides, leader=0)
        nearest = [abs(loops[0].strides[0]) or math.inf for loops in (kept, reduced)]
        self._across = nearest[0] < nearest[1]
        along, other = (kept, reduced) if self._across else (reduced, kept)
        self._inner = along[0]
        most = VECTOR_BYTES // x.itemsize if self._inner.strides[0] == x.itemsize else 1
        self._width = walk.widest_vector(along + other, [x], most)
        along[0] = walk.in_steps(along[0], self._width)
        self._kept, self._reduced = kept, reduced
        self._outputs, self._terms = outputs, terms = walk.count_of(kept), walk.count_of(reduced)

        busy = _BUSY_BLOCKS * hardware.multiprocessors
        wanted = walk.power_of_two_from(ceil_div(busy * THREADS, outputs))
        useful = walk.power_of_two_from(ceil_div(terms, _UNROLL))
        if self._across:  # Neighbours keep to whole lines of the cache.
            beside = min(
                walk.power_of_two_from(kept[0].size), 128 // (self._width * x.itemsize), 32
            )
            self._sharing = min(wanted, useful, THREADS // beside)
        else:
            self._sharing = min(max(wanted, 32), useful, THREADS)
        self._tiles = ceil_div(outputs * self._sharing, THREADS)
        in_one_thread = terms // self._sharing
        self._splits = 1
        if variant == "split" and in_one_thread >= _LEAST_SPLIT_TERMS:
            self._splits = max(1, min(busy // self._tiles, in_one_thread // _UNROLL))

    @property
    def _elements(self) -> int:
        return self._outputs * (self._width if self._across else 1)

    @property
    def workspace(self) -> int:
        return 8 * self._elements * self._splits if self._splits > 1 else 0

    def dispatches(self) -> list[Dispatch]:
        problem, kept, reduced, splits = self._problem, self._kept, self._reduced, self._splits
        x, out, count = problem.x, problem.out, problem.count
        is_sum = problem.kind in ("sum", "mean")
        scale = x.dtype.scale if x.dtype.holds_integers else 1
        factor = scale / np.float32(count if problem.kind == "mean" else 1)
        bits = (THREADS // self._sharing, THREADS) if self._across else (1, self._sharing)

        arguments = Arguments()
        arguments.view("x", x, self._inner.strides[0], walk.strides_of(kept, 0))
        arguments.view("out", out, self._inner.strides[1], walk.strides_of(kept, 1))
        arguments.divisors([*(loop.size for loop in kept + reduced), self._tiles])
        arguments.integers(*walk.strides_of(reduced, 0), self._outputs, self._terms)
        arguments.integers(count, splits, ceil_div(self._terms, splits), *bits)
        arguments.floats(float(factor)).pointer("workspace")
        summed = count if is_sum else 0
        source = source_for(
            "auxiliary/reduce.cu",
            out,
            SRC=type_of(x),
            HOW="by_sum" if is_sum else f"by_{problem.kind}",
            LONG=needs_long_sums(x, summed, summed // (self._sharing * splits)),
            KEPT=len(kept),
            REDUCED=len(reduced),
            ACROSS=self._across,
            VECTOR=self._width,
            PLAIN=out.dtype.kind == "integer",
            BOOLEAN=out.dtype.name == "bool",
            WIDE=max(self._outputs, self._terms) >= NARROW_LIMIT // 2,
        )
        first = Dispatch(source, Grid(self._tiles * splits, THREADS), arguments.in_phase(0))
        if splits == 1:
            return [first]
        return [first, Dispatch(source, grid_of(32 * self._elements), arguments.in_phase(1))]


class Reduce(AuxiliaryAlgorithm[ReduceProblem]):
    name = "cuda.reduce.blocks"
    summary = "Vectors along the contiguous axis, kept or reduced, combined in a fixed order"

    def variants(self, problem: ReduceProblem, context: Context) -> Sequence[str]:
        return SPLIT_VARIANTS

    def workspace(self, problem: ReduceProblem, variant: str, context: Context) -> int:
        return Reduction(nibbles.counted(problem), variant, gpu_of(context).hardware).workspace

    def dispatches(
        self, problem: ReduceProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        return Reduction(problem, variant, hardware).dispatches()
