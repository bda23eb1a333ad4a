"""The memory planner: offsets in one arena, such that buffers that are live together never meet."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

ALIGNMENT = 256
_SLACK = 1.1  # An arena within this factor of the live bytes is good enough.
# The buffers from the lowest up, each with its neighbours below it.
Stack = list[tuple[int, list[int]]]


class _Order(NamedTuple):
    """What later plans keep of one that was searched for."""

    stack: Stack
    empty: list[int]  # the buffers that have no place in it
    fullest: list[int]  # those of the step that needed most


class Lifetimes:
    """Which buffers are live together. That is the same for all sizes."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        """Each buffer's first and last step."""
        self._spans = spans
        self._last: _Order | None = None
        self._steps = max((last + 1 for _, last in spans), default=0)
        self._neighbours: list[list[int]] = [[] for _ in spans]
        live: list[int] = []
        for buffer in sorted(range(len(spans)), key=spans.__getitem__):
            live = [other for other in live if spans[other][1] >= spans[buffer][0]]
            for other in live:
                self._neighbours[other].append(buffer)
            self._neighbours[buffer] += live
            live.append(buffer)

    def plan(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each buffer's offset, and the arena's size."""
        padded = [size and size + -size % ALIGNMENT for size in sizes]
        # Buffers that keep their order from the last plan mostly pack as well, with no search.
        if (last := self._last) and not any(map(sizes.__getitem__, last.empty)):
            best = _stacked(last.stack, padded)
            if best[1] <= _SLACK * sum(map(sizes.__getitem__, last.fullest)):
                return best
        live = self.live(sizes)
        largest_first = sorted(range(len(sizes)), key=lambda buffer: -padded[buffer])
        best = self._place(largest_first, padded)
        # That order is nearly always as good as any. Where it is not, the next may be.
        if best[1] > _SLACK * max(live):
            longest_first = sorted(largest_first, key=lambda buffer: -len(self._neighbours[buffer]))
            best = min(best, self._place(longest_first, padded), key=lambda plan: plan[1])
        self._last = self._order_of(best[0], sizes, live.index(max(live)))
        return best

    def _order_of(self, offsets: Sequence[int], sizes: Sequence[int], fullest: int) -> _Order:
        lowest_first = sorted(filter(sizes.__getitem__, range(len(sizes))), key=offsets.__getitem__)
        below = {
            b: {n for n in self._neighbours[b] if sizes[n] and offsets[n] < offsets[b]}
            for b in lowest_first
        }
        # Those below its highest neighbour need no look of their own.
        stack = [
            (buffer, list(own and own - below[max(own, key=offsets.__getitem__)]))
            for buffer, own in below.items()
        ]
        empty = [buffer for buffer, size in enumerate(sizes) if not size]
        at_once = [b for b, (first, last) in enumerate(self._spans) if first <= fullest <= last]
        return _Order(stack, empty, at_once)

    def live(self, sizes: Sequence[int]) -> list[int]:
        """The bytes that each step needs. No arena can go below the most."""
        changes = [0] * (self._steps + 1)
        for (first, last), size in zip(self._spans, sizes, strict=True):
            if size:
                changes[first] += size
                changes[last + 1] -= size
        return list(accumulate(changes))

    def _place(self, buffers: Sequence[int], sizes: Sequence[int]) -> tuple[list[int], int]:
        """Each goes into the lowest gap between its neighbours."""
        offsets, end = [-1] * len(sizes), 0
        for buffer in buffers:
            size, offset = sizes[buffer], 0
            if size:
                placed = (
                    (offsets[n], sizes[n]) for n in self._neighbours[buffer] if offsets[n] >= 0
                )
                for start, length in sorted(placed):
                    if offset + size <= start:
                        break
                    offset = max(offset, start + length)
            offsets[buffer], end = offset, max(end, offset + size)
        return offsets, end


def _stacked(stack: Stack, sizes: Sequence[int]) -> tuple[list[int], int]:
    """Each buffer lies on the highest of its neighbours below."""
    offsets, ends = [0] * len(sizes), [0] * len(sizes)
    for buffer, below in stack:
        offset = 0
        for other in below:
            if ends[other] > offset:
                offset = ends[other]
        offsets[buffer], ends[buffer] = offset, offset + sizes[buffer]
    return offsets, max(ends)
