"""The layout grammar: axes outermost first, then inner blocks, as in NHWC or OIHW4i4o."""

from __future__ import annotations

import math
import re
from functools import cache, lru_cache
from typing import NamedTuple

from plugdnn.errors import LayoutError, ShapeError
from plugdnn.tensors.names import tables

MAX_RANK = 8
MAX_BLOCK = 1 << 16
_SPELLING = re.compile(r"([A-Z]*)((?:[0-9]{1,9}[A-Z])*)")
_POSITIONAL = "ABCDEFGH"
_SPACE = ("", "W", "HW", "DHW")

Blocks = tuple[tuple[int, int], ...]


class Digit(NamedTuple):
    """One axis of a stored array. Logical coordinate c of `axis` sits at c // step % extent."""

    axis: int
    step: int
    extent: int


class Layout(str):
    """A parsed layout. It is its own canonical spelling, and equals every other spelling.

    `order` holds the logical axes, outermost first, and `blocks` the inner (axis, size) pairs.
    In a grouped layout these count the axes of (G, O, I, ...), with O within a group.
    """

    order: tuple[int, ...]
    blocks: Blocks
    grouped: bool
    for_weights: bool
    rank: int
    is_plain: bool  # whether it only orders the logical axes

    def __new__(
        cls,
        order: tuple[int, ...],
        blocks: Blocks = (),
        grouped: bool = False,
        for_weights: bool = False,
    ) -> Layout:
        return cls._shared(order, blocks, grouped, for_weights)

    @classmethod
    @lru_cache(maxsize=1024)
    def _shared(
        cls, order: tuple[int, ...], blocks: Blocks, grouped: bool, for_weights: bool
    ) -> Layout:
        """Equal layouts are then nearly always one object, which is quick to compare."""
        letters = _letters(len(order) - grouped, grouped, for_weights)
        outer = "".join(letters[axis] for axis in order)
        inner = "".join(f"{size}{letters[axis].lower()}" for axis, size in blocks)
        self = super().__new__(cls, outer + inner)
        self.order, self.blocks = order, blocks
        self.grouped, self.for_weights = grouped, for_weights
        self.rank, self.is_plain = len(order) - grouped, not blocks and not grouped
        return self

    def __reduce__(self) -> tuple[type[Layout], tuple[object, ...]]:
        return Layout, (self.order, self.blocks, self.grouped, self.for_weights)

    @staticmethod
    @cache
    def logical(rank: int) -> Layout:
        """NCHW and its like."""
        return Layout(tuple(range(rank)))

    @staticmethod
    @cache
    def channels_last(rank: int) -> Layout:
        """NHWC and its like. For weights it means OHWI."""
        return Layout((0, *range(2, rank), 1)) if rank > 2 else Layout.logical(rank)

    def lettered(self, for_weights: bool) -> Layout:
        """The same layout, spelt with O and I or with N and C."""
        if self.for_weights == (for_weights or self.grouped):
            return self
        return Layout(self.order, self.blocks, self.grouped, for_weights or self.grouped)

    def block(self, axis: int) -> int:
        """The multiple to which this axis is padded."""
        return math.prod([size for blocked, size in self.blocks if blocked == axis])

    def axis_sizes(self, shape: tuple[int, ...], groups: int) -> tuple[int, ...]:
        """The sizes of the axes that `order` counts."""
        if not self.grouped:
            return shape
        if groups < 1 or shape[0] % groups:
            raise ShapeError(
                f"layout {self} cannot split {shape[0]} output channels into {groups} groups. "
                "Use a number of groups that divides them."
            )
        return (groups, shape[0] // groups, *shape[1:])

    @lru_cache(maxsize=1024)  # noqa: B019 (a Layout is a small value)
    def digits(self, shape: tuple[int, ...], groups: int = 1) -> tuple[Digit, ...]:
        """The stored axes of a tensor of this logical shape, outermost first."""
        sizes = self.axis_sizes(shape, groups)
        steps = [self.block(axis) for axis in range(len(sizes))]
        digits = [Digit(axis, steps[axis], -(-sizes[axis] // steps[axis])) for axis in self.order]
        for axis, size in self.blocks:
            steps[axis] //= size
            digits.append(Digit(axis, steps[axis], size))
        return tuple(digits)

    def __eq__(self, other: object) -> bool:
        if other is self:
            return True
        if not isinstance(other, str):
            return NotImplemented
        try:
            layout = as_layout(other, self.rank)
        except LayoutError:
            return False
        return (self.order, self.blocks, self.grouped) == (
            layout.order,
            layout.blocks,
            layout.grouped,
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _letters(rank: int, grouped: bool, for_weights: bool) -> str:
    if rank > 5 or rank == 0:
        return _POSITIONAL[:rank].lower()
    if rank == 1:
        return "G" * grouped + ("O" if for_weights else "C")
    return "G" * grouped + ("OI" if for_weights else "NC") + _SPACE[rank - 2]


def as_layout(layout: object, rank: int | None = None) -> Layout:
    """A Layout from any spelling. With `rank`, it must have that many logical axes."""
    if not isinstance(layout, str):
        raise LayoutError(
            f'a layout is a string such as "NHWC"; got {layout!r}.{_if_dtype(layout)}'
        )
    parsed = layout if isinstance(layout, Layout) else _parse(layout, rank)
    if rank is not None and parsed.rank != rank:
        raise LayoutError(
            f"layout {parsed} has {parsed.rank} axes, but the tensor has {rank}. "
            f"Use one such as {Layout.logical(min(rank, MAX_RANK))}."
        )
    return parsed


def _if_dtype(given: object) -> str:
    """The layout comes before the dtype in Tensor and relayout, so one is given for the other."""
    is_dtype = any(name in str(given) for name in tables().dtypes)
    return " Give a dtype by keyword, as dtype=." * is_dtype


@lru_cache(maxsize=512)
def _parse(text: str, rank: int | None) -> Layout:
    spelling = text.strip().upper()
    match = _SPELLING.fullmatch(tables().layouts.get(spelling, spelling).upper())
    if not match or not (match[1] or rank == 0):
        raise LayoutError(
            f"{text!r} is not a layout. Write the axes outermost first, then any inner blocks, "
            f"as in NHWC, OHWI or NCHW4c.{_if_dtype(text)}"
        )
    outer = match[1]
    if "X" in outer and rank is not None:  # oneDNN's shorthand for all the spatial axes
        outer = outer.replace("X", _POSITIONAL[2:rank])
    grouped = "G" in outer and "O" in outer
    for_weights = "O" in outer
    named = _letters(len(outer) - grouped, grouped, for_weights).upper()
    letters = next(
        (s for s in (_POSITIONAL[: len(outer)], named) if sorted(s) == sorted(outer)), None
    )
    if letters is None:
        raise LayoutError(
            f"layout {text!r} must name each axis once: N and C for data, or O and I (and G) for "
            "weights, with W, HW or DHW for space."
        )
    blocks: list[tuple[int, int]] = []
    for size, letter in re.findall(r"([0-9]+)([A-Z])", match[2]):
        if letter not in letters or not 1 <= int(size) <= MAX_BLOCK:
            raise LayoutError(
                f"layout {text!r} has the block {size}{letter.lower()}. A block is a size from 1 "
                f"to {MAX_BLOCK}, then one of the axes {letters}."
            )
        blocks.append((letters.index(letter), int(size)))
    if len(blocks) > MAX_RANK or math.prod(size for _, size in blocks) > MAX_BLOCK:
        raise LayoutError(
            f"layout {text!r} has too many blocks. It may have {MAX_RANK}, whose sizes multiply "
            f"to at most {MAX_BLOCK}."
        )
    return Layout(tuple(map(letters.index, outer)), tuple(blocks), grouped, for_weights)
