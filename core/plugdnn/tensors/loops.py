"""Walking several strided tensors together, in as few loops as their strides allow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Loop(NamedTuple):
    """One axis of a walk, with a stride for each tensor."""

    size: int
    strides: tuple[int, ...]


def merge_axes(shape: Iterable[int], *strides: Iterable[int]) -> list[Loop]:
    """The same walk, outermost first, with neighbours joined where every tensor allows.

    Axes of size 1 are dropped, so one element gives no loop. To keep an axis apart and find it
    again, such as the channels, add strides that are 1 along it and 0 along the others.
    """
    loops: list[Loop] = []
    for axis in zip(shape, *strides, strict=True):
        size, steps = axis[0], axis[1:]
        if size == 1:
            continue
        if loops and loops[-1].strides == tuple([size * step for step in steps]):
            size *= loops.pop().size
        loops.append(Loop(size, steps))
    return loops


def merged_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these axes as one, or None if they cannot be walked as one."""
    loops = merge_axes(shape, strides) or [Loop(1, (0,))]
    return loops[0].strides[0] if len(loops) == 1 else None
