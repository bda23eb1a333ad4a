"""The memory planner: offsets in one arena, such that buffers that are live together never meet."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

ALIGNMENT = 256
_SLACK = 1.1  # An arena within this factor of the live bytes is good enough.
# The buffers from the lowest up, each with its neighbours below it.
Stack = list[tuple[int, list[int]]]


class Lifetimes:
    """Which buffers are live together. That is the same for all sizes."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        """Each buffer's first and last step."""
        self._spans, self._stack = spans, Stack()
        self._steps = max((last + 1 for _, last in spans), default=0)
        self._neighbours: list[list[int]] = [[] for _ in spans]
        live: list[int] = []
        for buffer in sorted(range(len(spans)), key=spans.__getitem__):
            live = [other for other in live if spans[other][1] >= spans[buffer][0]]
            for other in live:
                self._neighbours[other].append(buffer)
            self._neighbours[buffer] += live
            live.append(buffer)

    def plan(self, sizes: Sequence[int]) -> tuple[list[int], int, int]:
        """Each buffer's offset, the arena's size, and `most_live`."""
        live, sizes = self.most_live(sizes), [size + -size % ALIGNMENT for size in sizes]
        enough = _SLACK * live
        # Buffers that keep their order from the last plan mostly pack as well, with no search.
        if (stack := self._stack) and (best := _stacked(stack, sizes))[1] <= enough:
            return *best, live
        largest_first = sorted(range(len(sizes)), key=lambda buffer: -sizes[buffer])
        best = self._place(largest_first, sizes)
        # That order is nearly always as good as any. Where it is not, the next may be.
        if best[1] > enough:
            longest_first = sorted(largest_first, key=lambda buffer: -len(self._neighbours[buffer]))
            best = min(best, self._place(longest_first, sizes), key=lambda plan: plan[1])
        self._stack = self._stack_of(best[0])
        return *best, live

    def _stack_of(self, offsets: Sequence[int]) -> Stack:
        lowest_first = sorted(range(len(offsets)), key=offsets.__getitem__)
        level = {buffer: level for level, buffer in enumerate(lowest_first)}
        return [(b, [n for n in self._neighbours[b] if level[n] < level[b]]) for b in lowest_first]

    def most_live(self, sizes: Sequence[int]) -> int:
        """The most bytes that one step needs, which no arena can go below."""
        changes = [0] * (self._steps + 1)
        for (first, last), size in zip(self._spans, sizes, strict=True):
            if size:
                changes[first] += size
                changes[last + 1] -= size
        return max(accumulate(changes))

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
        if size := sizes[buffer]:
            offset = 0
            for other in below:
                if ends[other] > offset:
                    offset = ends[other]
            offsets[buffer], ends[buffer] = offset, offset + size
    return offsets, max(ends)
