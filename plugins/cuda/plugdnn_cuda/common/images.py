"""The host's side of image.cuh: tensors whose channels lie in blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from plugdnn.backend import (
    Axis,
    Convolution,
    Operand,
    Problem,
    WeightGradient,
    Window,
    spatial_axes,
)
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor

VECTOR_BYTES = 16
_MOST_PIXELS = 1 << 30  # along one axis. With the next, positions fit 32 bits.
_MOST_REACH = 1 << 20
IMAGE_NAMES = ("x", "dy", "z", "out")
AnyConvolution = Convolution | WeightGradient


class Image(NamedTuple):
    """Strides are in bytes, and 0 along an axis of size 1. A 1-D tensor is one row.

    A 3-D tensor is a stack of slices, which only some kernels take.
    """

    block: int  # channels that are adjacent in memory: 1 for NCHW, all for NHWC
    image_stride: int
    block_stride: int
    slice_stride: int
    row_stride: int
    column_stride: int
    height: int
    width: int
    alignment: int
    bits: int

    @staticmethod
    def of(operand: Operand) -> Image | None:
        layout, bits = operand.layout, operand.dtype.bits
        if layout.grouped or operand.rank not in (3, 4, 5) or not operand.is_element_aligned:
            return None
        stored = zip(layout.order, operand.array_shape, operand.array_strides, strict=False)
        by_axis = {axis: stride * (extent > 1) for axis, extent, stride in stored}
        block = layout.block(1)
        if operand.is_plain and by_axis[1] == operand.itemsize:
            block, by_axis[1] = operand.shape[1], 0
        elif not operand.is_plain and (
            layout.blocks != ((1, block),) or operand.array_strides[-1] != operand.itemsize
        ):
            return None
        slice_stride, row, column = (0, 0, *map(by_axis.__getitem__, range(2, operand.rank)))[-3:]
        if max(abs(row), abs(column)) >= NARROW_LIMIT:
            return None
        height, width = (1, *operand.shape[2:])[-2:]
        strides = by_axis[0], by_axis[1], slice_stride, row, column
        return Image(block, *strides, height, width, operand.alignment, bits)

    def _longest(self, most: int, *strides: int) -> int:
        """The most elements, up to `most`, in a vector that these strides keep aligned."""
        outer = self.image_stride, self.block_stride, self.slice_stride
        aligned = math.gcd(self.alignment, *outer, *strides)
        return most if aligned == VECTOR_BYTES else math.gcd(most, 8 * aligned // self.bits)

    def channel_run(self, most: int) -> int:
        """How many channels, up to a power of two, can move as one vector."""
        return self._longest(math.gcd(most, self.block), self.row_stride, self.column_stride)

    def pixel_run(self, most: int) -> int:
        """How many pixels of a row, dividing `most`, can move as one vector."""
        if 8 * self.column_stride != self.bits:
            return 1
        most = math.gcd(most, self.width, 8 * VECTOR_BYTES // self.bits)
        return self._longest(most, self.row_stride)

    def arguments(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self._fields[1:8]}
        return {"block": divisor(self.block), **fields}


def pixel_strides(operand: Operand) -> dict[str, Any]:
    """The fields of a plain operand's Pixels, in operands.cuh."""
    image, channel, *space = operand.logical_strides
    return {"image_stride": image, "channel_stride": channel, "strides": space[::-1]}


def image_axes(window: Window, inputs: Sequence[int], outputs: Sequence[int]) -> tuple[Axis, ...]:
    """Down and across."""
    return (Axis(), *spatial_axes(window, inputs, outputs))[-2:]


def axis_arguments(axis: Axis) -> dict[str, int]:
    """For a kernel that walks the weights in order: a flipped filter has a negative dilation."""
    axis = axis.in_weight_order()
    return {"stride": axis.stride, "dilation": axis.dilation, "before": axis.before}


def image_of(operand: Operand) -> Image:
    """For an operand that is known to be one."""
    image = Image.of(operand)
    assert image is not None
    return image


def images_in(problem: Problem) -> dict[str, Operand]:
    """The operands that are batches of images, and not weights."""
    operands = problem.operands.items()
    return {n: o for n, o in operands if n in IMAGE_NAMES and not o.layout.for_weights}


def size_objections(problem: Problem, takes_volumes: bool = False) -> Iterator[str]:
    if problem.x.rank > 4 and not takes_volumes:
        yield f"convolves in 1 or 2 dimensions; got {problem.x.rank - 2}"
    for name, operand in images_in(problem).items():
        if operand.size >= NARROW_LIMIT:
            yield f"needs {name} below 2^31 elements; got {operand.shape}"
        yield from extent_objections(name, operand)


def extent_objections(name: str, operand: Operand) -> Iterator[str]:
    """Views with longer strides are copied, but that is no help where dense rows are as long."""
    dense = operand.dense()
    stored = zip(dense.digits, dense.array_strides, strict=True)
    strides = [stride for digit, stride in stored if digit.axis > 1 and digit.extent > 1]
    if max(operand.shape[2:]) > _MOST_PIXELS or max(strides, default=0) >= NARROW_LIMIT:
        yield f"needs {name}'s axes within 2^30 pixels, in rows below 2 GiB; got {operand}"


def window_objections(window: Window) -> Iterator[str]:
    sizes = (*window.stride, *window.extents, *(n for pair in window.padding for n in pair))
    if max(map(abs, sizes)) > _MOST_REACH:
        yield f"needs strides, padding and the filter's span within 2^20; got {window}"


def has_whole_chunks(operand: Operand) -> bool:
    """Whether its rows are contiguous, and start at multiples of 16 bytes."""
    if not operand.is_plain:
        return False
    *strides, step = operand.logical_strides
    return step == operand.itemsize and math.gcd(operand.alignment, *strides) == VECTOR_BYTES
