"""Operand: where each element of a tensor lies in memory, without the memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plugdnn.caching import cached_property
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.frozen import Frozen
from plugdnn.tensors.layouts import Digit, Layout, as_layout

ALIGNMENT = 16


def alignment_of(address: int) -> int:
    """The largest power of two, up to ALIGNMENT, that divides an address or offset."""
    return math.gcd(address, ALIGNMENT)


def dense_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = [itemsize] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class Operand(Frozen):
    """One tensor of a Problem.

    `shape` is logical. `strides` are the stored array's, in bytes and in the layout's order, or
    None if it is dense. `alignment` is that of its address. `groups` goes with a grouped layout.
    A `constant` is known when the plan is built, and a `batched` operand's first axis is the batch.
    """

    shape: tuple[int, ...]
    dtype: DType
    layout: Layout
    strides: tuple[int, ...] | None = None
    alignment: int = ALIGNMENT
    groups: int = 1
    constant: bool = False
    batched: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.storage.itemsize

    @property
    def is_plain(self) -> bool:
        """Whether `logical_strides` address it: no blocks, no groups, no nibbles."""
        return self.layout.is_plain and self.dtype.bits >= 8

    @cached_property
    def digits(self) -> tuple[Digit, ...]:
        """The stored axes. With 4 bits, index i of the last one is nibble i % 2 of byte i // 2."""
        return self.layout.digits(self.shape, self.groups)

    @cached_property
    def array_shape(self) -> tuple[int, ...]:
        if self.is_plain:
            return tuple([self.shape[axis] for axis in self.layout.order])
        extents = [digit.extent for digit in self.digits]
        if self.dtype.bits == 4 and extents:
            extents[-1] = (extents[-1] + 1) // 2
        return tuple(extents)

    @cached_property
    def array_strides(self) -> tuple[int, ...]:
        return self.strides or dense_strides(self.array_shape, self.itemsize)

    @cached_property
    def logical_strides(self) -> tuple[int, ...]:
        """Byte strides of a plain operand in logical order, 0 where the size is 1."""
        strides = [0] * len(self.shape)
        for axis, stride in zip(self.layout.order, self.array_strides, strict=True):
            if self.shape[axis] > 1:
                strides[axis] = stride
        return tuple(strides)

    @cached_property
    def span(self) -> tuple[int, int]:
        """The bytes that it touches, as a half-open range relative to its address."""
        if self.size == 0:
            return 0, 0
        reaches = [(n - 1) * s for n, s in zip(self.array_shape, self.array_strides, strict=True)]
        return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + self.itemsize

    @property
    def nbytes(self) -> int:
        return self.span[1] - self.span[0]

    @property
    def is_element_aligned(self) -> bool:
        return math.gcd(self.alignment, *self.strides or ()) % self.itemsize == 0

    def form(self) -> Operand:
        """With stand-ins for its scales and zero points."""
        return self if self.dtype.form() is self.dtype else self._form

    @cached_property
    def _form(self) -> Operand:
        return self.rescaled(self.dtype.form())

    def rescaled(self, dtype: DType) -> Operand:
        """With other scales and zero points. What is known of its memory still holds."""
        other = object.__new__(Operand)
        state = other.__dict__
        state.update(self.__dict__, dtype=dtype)
        state.pop("_hash", None)
        state.pop("_form", None)
        return other

    @property
    def has_outermost_batch(self) -> bool:
        """Whether its first axis, of at least 2, can take another size and keep all strides."""
        is_first = self.layout.order[0] == 0 and not self.layout.grouped
        is_whole = self.array_shape[0] == self.shape[0] > 1
        return is_first and is_whole and (self.strides is None or self.is_plain)

    def at_batch(self, batch: int) -> Operand:
        """With another size for its first axis. One that is not dense keeps its strides."""
        return self.replace(shape=(batch, *self.shape[1:]))

    def dense(self, layout: str | None = None) -> Operand:
        """The same tensor in fresh memory, in its own layout or another."""
        chosen = self.layout if layout is None else self._spelt_alike(layout)
        if chosen is self.layout and self.strides is None and self.alignment == ALIGNMENT:
            return self
        return self.replace(layout=chosen, strides=None, alignment=ALIGNMENT)

    def like(self, shape: tuple[int, ...], dtype: DType | None = None) -> Operand:
        """A fresh tensor in this one's memory order, or in logical order if its rank differs."""
        fits = len(shape) == self.rank and not self.layout.grouped
        return Operand(
            shape, dtype or self.dtype, self.layout if fits else Layout.logical(len(shape))
        )

    def with_strides(self, strides: Sequence[int]) -> Operand:
        """With these array strides, less what cannot matter, so that like operands are equal."""
        dense = dense_strides(self.array_shape, self.itemsize)
        if self.strides is None and tuple(strides) == dense:
            return self
        kept = tuple(
            [s if n > 1 else d for n, s, d in zip(self.array_shape, strides, dense, strict=True)]
        )
        own = None if kept == dense or self.size == 0 else kept
        return self if own == self.strides else self.replace(strides=own)

    def viewed(self, shape: tuple[int, ...], strides: Sequence[int]) -> Operand:
        """The same memory as a plain tensor of this shape, with these logical byte strides."""
        layout = Layout.logical(len(shape)).lettered(self.layout.for_weights)
        same = shape == self.shape and layout is self.layout
        view = self if same else self.replace(shape=shape, layout=layout)
        return view.with_strides(strides).in_memory_order()

    def relabelled(self, layout: str) -> Operand | None:
        """The same memory described in another layout, or None if no strides can do that."""
        layout = self.layout if layout is self.layout else self._spelt_alike(layout)
        if layout is self.layout or layout == self.layout:
            return self
        other = self.replace(layout=layout, strides=None)
        if self.is_plain and layout.is_plain:
            return other.with_strides([self.logical_strides[axis] for axis in layout.order])
        comparable = self.dtype.bits >= 8 and self.layout.grouped == layout.grouped
        return other if comparable and other._addressing() == self._addressing() else None

    def is_dense_in(self, layout: str) -> bool:
        """Whether its bytes lie as that layout would have them, whatever it is called."""
        relabelled = self.relabelled(layout)
        return relabelled is not None and relabelled.strides is None

    def in_memory_order(self) -> Operand:
        """Relabelled so that strides fall along the layout. The present order wins a tie."""
        if self.strides is None or not self.is_plain:
            return self
        strides = [abs(stride) for stride in self.logical_strides]
        moving = sorted((a for a in self.layout.order if strides[a]), key=lambda a: -strides[a])
        by_stride = iter(moving)
        order = next(
            order
            for order in (
                self.layout.order,
                Layout.logical(self.rank).order,
                Layout.channels_last(self.rank).order,
                tuple(next(by_stride) if strides[axis] else axis for axis in self.layout.order),
            )
            if [axis for axis in order if strides[axis]] == moving
        )
        return self.relabelled(Layout(order)) or self

    def with_unit_axes(self, at: int, count: int) -> Operand:
        """With axes of size 1 inserted before axis `at`. It must be plain."""
        shape = (*self.shape[:at], *(1,) * count, *self.shape[at:])
        strides = (*self.logical_strides[:at], *(0,) * count, *self.logical_strides[at:])
        axis = self.dtype.axis or 0
        dtype = self.dtype.along(axis + count * (axis >= at))
        return self.viewed(shape, strides).replace(dtype=dtype)

    def sliced(self, axis: int, start: int, count: int) -> tuple[Operand, int] | None:
        """Part of an axis and its byte offset, or None if that would cut a block, byte or group."""
        position = self.layout.order.index(axis)
        in_bytes = self.dtype.bits == 4 and position == len(self.digits) - 1
        unit = 2 if in_bytes else self.layout.block(axis)
        ends_clean = count % unit == 0 or start + count == self.shape[axis]
        cuts_groups = self.dtype.per_group and axis == 1
        if self.layout.grouped or cuts_groups or start % unit or not ends_clean:
            return None
        offset = start // unit * self.array_strides[position]
        part = self.replace(
            shape=(*self.shape[:axis], count, *self.shape[axis + 1 :]),
            dtype=self.dtype.channels(start, count) if self.dtype.axis == axis else self.dtype,
            alignment=math.gcd(self.alignment, offset),
        )
        return part.with_strides(self.array_strides), offset

    def _spelt_alike(self, layout: str) -> Layout:
        return as_layout(layout, self.rank).lettered(self.layout.for_weights)

    def _addressing(self) -> list[tuple[int, int, int, int]]:
        """Each axis's (axis, step, extent, stride) runs, merged: equal for equal memory."""
        runs: list[tuple[int, int, int, int]] = []
        for (axis, step, extent), stride in sorted(
            zip(self.digits, self.array_strides, strict=True)
        ):
            if extent == 1:
                continue
            if runs and runs[-1][0] == axis and runs[-1][2] * runs[-1][3] == stride:
                _, step, inner, stride = runs.pop()
                extent *= inner
            runs.append((axis, step, extent, stride))
        return runs

    def __str__(self) -> str:
        notes = [
            "x".join(map(str, self.shape)) or "scalar",
            self.dtype.name,
            f"per-channel({self.dtype.axis})" * self.dtype.per_channel,
            f"group-size={self.dtype.group_size}" * self.dtype.per_group,
            "zero-point" * self.dtype.has_zero_point,
            str(self.layout),
            f"groups={self.groups}" * self.layout.grouped,
            f"strides={self.strides}" * (self.strides is not None),
            f"aligned={self.alignment}" * (self.alignment < ALIGNMENT),
            "constant" * self.constant,
        ]
        return " ".join(filter(None, notes))
