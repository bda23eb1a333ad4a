"""What the depthwise kernels share: their geometry, their layouts and their packed filters."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from plugdnn.backend import (
    Axis,
    Context,
    Convolution,
    Layout,
    Native,
    Operand,
    WeightGradient,
    cached_property,
    spatial_axes,
)
from plugdnn_cuda.common.images import AnyConvolution, Image, image_axes, image_of, images_in
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import CudaAlgorithm, Hardware, P
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div, round_up

MOST_PRODUCTS = 1600  # Unrolling more would overflow the instruction cache, and halve the speed.
FILTER_BLOCK = 32  # channels, in the packed filters of the kernels that give each thread its own


def most_shared_bytes(hardware: Hardware) -> int:
    """For one block."""
    return min(96 << 10, hardware.shared_bytes)


class TiledAxis(NamedTuple):
    """The host's side of window.cuh. Unlike an Axis, it covers all phases of a transpose at once.

    Output o and tap k meet position o * stride - before + k * dilation of the input, in which
    `up` - 1 zeros follow each value.
    """

    outputs: int
    taps: int = 1
    stride: int = 1
    up: int = 1
    dilation: int = 1
    before: int = 0

    def shift(self, run: int = 1) -> int:
        return -self.before % (self.up * run)

    def extent(self, tile: int, run: int = 1) -> int:
        """The inputs that a tile loads, `run` at a time."""
        reach = (tile - 1) * self.stride + (self.taps - 1) * self.dilation
        return (self.shift(run) + reach) // self.up + 1

    def origin(self, run: int = 1) -> int:
        return (-self.before - self.shift(run)) // self.up

    def setting(self, tile: int, run: int = 1, inputs: int = 0) -> tuple[int, ...]:
        """A Window's. Given the number of `inputs`, it says which need no test."""
        last = self.origin(run) + (self.tiles(tile) - 1) * tile * self.stride // self.up
        first, end = max(-self.origin(run), 0), min(inputs - last, self.extent(tile, run))
        sure = (first, end) if inputs and first < end else (0, 0)
        return self.taps, self.stride, self.up, self.dilation, self.shift(run), tile, *sure

    def tiles(self, tile: int) -> int:
        return ceil_div(self.outputs, tile)

    def tiling(self, tile: int, run: int = 1) -> dict[str, Any]:
        return {"tiles": divisor(self.tiles(tile)), "origin": self.origin(run)}


class DepthwiseLayer:
    """A depthwise problem as a forward convolution in two dimensions, from x to y.

    In three, each slice of y is the sum of such convolutions over the taps of `depth`.
    """

    def __init__(self, problem: AnyConvolution) -> None:
        assert problem.window
        self.problem = problem
        self._window = window = problem.window
        self.is_transposed = isinstance(problem, Convolution) and problem.is_transposed
        is_gradient = isinstance(problem, WeightGradient)
        y = problem.operands["dy" if is_gradient else "out"]
        self.w = problem.operands["out" if is_gradient else "w"]
        self._written = [y, *([problem.operands["z"]] if "z" in problem.operands else [])]
        self.batch, self.channels = y.shape[:2]
        self.multiplier = self.channels // window.groups
        self.group_inputs = problem.x.shape[1] // window.groups
        self.is_flipped = window.flip != self.is_transposed
        self.down, self.across = map(
            self._tiled, image_axes(window, problem.x.shape[2:], y.shape[2:])
        )
        self.taps = self.down.taps * self.across.taps
        self.depth = (Axis(), Axis(), *spatial_axes(window, problem.x.shape[2:], y.shape[2:]))[-3]

    def _tiled(self, axis: Axis) -> TiledAxis:
        dilation = axis.dilation if axis.taps > 1 else 1
        if self.is_transposed:
            before = axis.reach - axis.before
            return TiledAxis(axis.outputs, axis.taps, 1, axis.stride, dilation, before)
        return TiledAxis(axis.outputs, axis.taps, axis.stride, 1, dilation, axis.before)

    @cached_property
    def x(self) -> Image:
        return image_of(self.problem.x)

    @cached_property
    def _images(self) -> list[Image]:
        return [image_of(operand) for operand in self._written]

    @property
    def y(self) -> Image:
        return self._images[0]

    def objections(self) -> Iterator[str]:
        if self.w.shape[1] != 1:
            yield f"needs a depthwise filter, with 1 on its second axis; got shape {self.w.shape}"
        if 64 * self.w.size >= NARROW_LIMIT:
            yield f"takes fewer than 2^25 weights; got {self.w.size}"

    def staging_objections(self, most_span: int, most_stride: int) -> Iterator[str]:
        """The limits of the kernels that hold their input, all floats, in shared memory."""
        window, most_stride = self._window, 1 if self.is_transposed else most_stride
        if not self.problem.x.dtype.is_float:
            yield f"needs float data; got {self.problem.x.dtype.name}"
        if self.is_transposed and self.group_inputs > 1:
            yield f"needs one input channel in each group; got {self.group_inputs}"
        if max(window.extents) > most_span:
            yield f"takes filters that span up to {most_span}; got {spelt(window.extents)}"
        if max(window.stride) > most_stride:
            yield f"takes strides up to {most_stride}; got {window.stride}"

    def x_channel_run(self, most: int) -> int:
        one_to_one = self.multiplier == self.group_inputs == 1
        return self.x.channel_run(math.gcd(most, self.channels)) if one_to_one else 1

    def y_channel_run(self, most: int) -> int:
        return min(image.channel_run(math.gcd(most, self.channels)) for image in self._images)

    def y_pixel_run(self, most: int) -> int:
        return min(image.pixel_run(most) for image in self._images)

    def tap_strides(self) -> dict[str, int]:
        """How to find tap (row, column) of a channel's filter."""
        row, column = (0, *self.w.logical_strides[2:])[-2:]
        last = (self.down.taps - 1) * row + (self.across.taps - 1) * column
        sign = -1 if self.is_flipped else 1
        return {
            "origin": last * self.is_flipped,
            "row_stride": sign * row,
            "tap_stride": sign * column,
        }

    def packer(
        self, words: int, block: int = 1, per_word: int = 1, advance: int = 1, margin: int = 0
    ) -> Packer:
        """See depthwise_pack.cu. A filter row takes `words` words."""
        inputs, filter_stride = self.group_inputs * self.depth.taps, self.w.logical_strides[0]
        count = round_up(self.channels, block) * inputs * self.down.taps * words
        taps, input_stride = self.tap_strides(), filter_stride
        if self.depth.taps > 1:  # Slices take the place of a group's inputs.
            input_stride = self.w.logical_strides[2] * (-1 if self.is_flipped else 1)
            taps["origin"] -= (self.depth.taps - 1) * input_stride * self.is_flipped
        values = {
            "words": divisor(words),
            "rows": divisor(self.down.taps),
            "inputs": divisor(inputs),
            "multiplier": divisor(self.multiplier),
            "group_stride": filter_stride * self.multiplier * self.group_inputs,
            "filter_stride": filter_stride,
            "input_stride": input_stride,
            "count": count,
            "channels": self.channels,
            "taps": self.across.taps,
            **taps,
        }
        settings = {
            "WEI": type_of(self.w),
            "BLOCK": block,
            "PER_WORD": per_word,
            "ADVANCE": advance,
            "MARGIN": margin,
        }
        source = Source.of("depthwise/depthwise_pack.cu", "depthwise_pack", settings)
        grid = Grid(ceil_div(count, 256), 256)
        return Packer(Program(source, "PackArguments", values, grid), 4 * count)


def _is_image(operand: Operand) -> bool:
    whole_blocks = operand.shape[1] % operand.layout.block(1) == 0
    return operand.dtype.bits >= 8 and Image.of(operand) is not None and whole_blocks


class Depthwise(CudaAlgorithm[P]):
    """Takes NCHW, NHWC and whole blocks of channels, with any strides."""

    technique: str

    def __init__(self, operator: str) -> None:
        self.name = f"cuda.{operator}.{self.technique}"

    def native(self, problem: P, context: Context) -> Native | None:
        images, operands = images_in(problem), problem.operands
        others = [operand for name, operand in operands.items() if name not in images]
        misfits = [name for name, operand in images.items() if not _is_image(operand)]
        if not misfits and all(o.is_plain and o.is_element_aligned for o in others):
            return None
        blocked = [name for name, operand in images.items() if not operand.is_plain]
        wider = {name: o.dtype.name.replace("int4", "int8") for name, o in operands.items()}
        return Native(dict.fromkeys(misfits + blocked, Layout.channels_last(problem.x.rank)), wider)

    def preferred_layouts(
        self, problem: P, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        return dict.fromkeys(images_in(problem), Layout.channels_last(problem.x.rank))


def spelt(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def parsed(variant: str) -> list[int]:
    return [int(size) for size in variant.split("x")]
