"""The host's side of pixels.cuh."""

from __future__ import annotations

from typing import Any

from plugdnn.backend import Loop, Problem
from plugdnn_cuda.auxiliary import walk
from plugdnn_cuda.auxiliary.base import (
    Arguments,
    Dispatch,
    grid_of,
    only_moves,
    source_for,
)
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.program import ceil_div

_PLANES = 4  # Where channels are not adjacent, this many share the work of finding the pixel.


class PixelWalk:
    """The struct Images, to which a kernel adds its own arguments.

    A thread takes `rows` outputs along the first spatial axis.
    """

    def __init__(self, problem: Problem, rows: int = 1) -> None:
        self._x, self._out = operands = x, out = problem.x, problem.out
        strides = zip(x.logical_strides, out.logical_strides, strict=True)
        loops = list(map(Loop, out.shape, strides))
        channels = loops[1]
        most = walk.elements_in_vector(x, out) if channels.strides[0] == x.itemsize else _PLANES
        self._width = walk.widest_vector([channels, loops[0], *loops[2:]], operands, most)
        self._accesses = walk.accesses(channels, operands, self._width)
        loops[1] = walk.in_steps(channels, self._width)
        loops[2] = loops[2]._replace(size=ceil_div(loops[2].size, rows))
        self._threads = walk.count_of(loops)
        self.arguments = Arguments()
        for i, name in enumerate(("x", "out")):
            self.arguments.view(name, operands[i], channels.strides[i], walk.strides_of(loops, i))
        self.arguments.divisors([loop.size for loop in loops]).integers(self._threads)

    def dispatch(self, template: str, reach: int, **settings: Any) -> Dispatch:
        """`reach` is the largest number that the kernel meets in working out coordinates."""
        source = source_for(
            template,
            self._out,
            SRC=type_of(self._x),
            VECTOR=self._width,
            ACCESSES=self._accesses,
            ORDER=self._out.layout.order[::-1],
            MOVES=only_moves(self._x, self._out),
            WIDE=max(self._threads, reach) >= NARROW_LIMIT,
            **settings,
        )
        return Dispatch(source, grid_of(self._threads), self.arguments)
