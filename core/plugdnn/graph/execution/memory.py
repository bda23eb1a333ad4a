"""The memory planner: offsets in one arena, such that buffers that are live together never meet."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

ALIGNMENT = 256


class Lifetimes:
    """Which buffers are live together. That is the same for all sizes."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        """Each buffer's first and last step."""
        self._spans = spans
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
        sizes = [size + -size % ALIGNMENT for size in sizes]
        largest_first = sorted(range(len(sizes)), key=lambda buffer: -sizes[buffer])
        best = self._place(largest_first, sizes)
        # That order is nearly always as good as any. Where it is not, the next may be.
        if best[1] > 1.1 * self.most_live(sizes):
            longest_first = sorted(largest_first, key=lambda buffer: -len(self._neighbours[buffer]))
            best = min(best, self._place(longest_first, sizes), key=lambda plan: plan[1])
        return best

    def most_live(self, sizes: Sequence[int]) -> int:
        """The most bytes that one step needs, which no arena can go below."""
        changes = [0] * (max((last for _, last in self._spans), default=0) + 2)
        for (first, last), size in zip(self._spans, sizes, strict=True):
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
