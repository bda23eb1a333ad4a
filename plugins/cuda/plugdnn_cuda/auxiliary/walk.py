"""How threads walk strided operands: in which order, and how many elements at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from plugdnn.backend import Loop, Operand, merge_axes
from plugdnn_cuda.common.images import VECTOR_BYTES


def loops_over(
    axes: Iterable[int], shape: Sequence[int], strides: Sequence[Sequence[int]], leader: int
) -> list[Loop]:
    """At least one loop over these axes, innermost first in the memory of operand `leader`."""
    leading = strides[leader]
    order = sorted(axes, key=lambda axis: -(abs(leading[axis]) or math.inf))
    loops = merge_axes([shape[a] for a in order], *([each[a] for a in order] for each in strides))
    return loops[::-1] or [Loop(1, (0,) * len(strides))]


def widest_vector(loops: Sequence[Loop], operands: Sequence[Operand | None], most: int) -> int:
    """How many elements of the first loop, up to a power of two, can move as aligned vectors."""
    width = math.gcd(most, loops[0].size)
    for index, operand in enumerate(operands):
        if operand and loops[0].strides[index] == operand.itemsize:
            alignment = math.gcd(operand.alignment, *[loop.strides[index] for loop in loops[1:]])
            if alignment < VECTOR_BYTES:
                width = min(width, alignment // operand.itemsize)
    return width


def elements_in_vector(*operands: Operand | None) -> int:
    """As many as fill one access to the widest operand, so that a warp's accesses are adjacent."""
    return VECTOR_BYTES // max(operand.itemsize for operand in operands if operand)


def accesses(loop: Loop, operands: Sequence[Operand | None], width: int) -> tuple[str, ...]:
    """Each operand's Access for vectors along this loop."""

    def access(stride: int, operand: Operand | None) -> str:
        if width == 1 or operand is None or stride == 0:
            return "repeated"
        return "adjacent" if stride == operand.itemsize and width & width - 1 == 0 else "scattered"

    return tuple(map(access, loop.strides, operands))


def in_steps(loop: Loop, step: int) -> Loop:
    """Every `step`-th place of a loop."""
    return Loop(loop.size // step, tuple([stride * step for stride in loop.strides]))


def strides_of(loops: Sequence[Loop], operand: int) -> list[int]:
    return [loop.strides[operand] for loop in loops]


def count_of(loops: Sequence[Loop]) -> int:
    return math.prod([loop.size for loop in loops])


def power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()
