"""Convolutions as the kernels see them: forward, in three dimensions, with strides in bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from plugdnn.backend import Convolution, Operand, Window

MOST_PHASES = 4096


class Axis(NamedTuple):
    """A `struct axis`."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    x_stride: int = 0
    w_stride: int = 0
    position_stride: int = 0

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.before, self.inputs) == (1, 1, 0, self.outputs)

    def reach(self, outputs: int) -> int:
        """How many inputs lie between the first and last that these outputs read."""
        return (outputs - 1) * self.stride + max(self.taps - 1, 0) * self.dilation + 1


class Geometry(NamedTuple):
    """A `struct convolution`. Channels are those of one group."""

    batch: int
    in_channels: int
    out_channels: int
    axes: tuple[Axis, ...]
    x_batch_stride: int
    x_channel_stride: int
    w_offset: int
    w_in_stride: int
    w_out_stride: int
    first_position: int
    position_batch_stride: int

    @property
    def pixels(self) -> int:
        return self.batch * math.prod(axis.outputs for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    def in_long_lines(self) -> Geometry:
        """With outer axes folded into the last, as far as a 1x1 filter and the strides allow."""
        whole = Axis(
            self.batch, self.batch,
            x_stride=self.x_batch_stride, position_stride=self.position_batch_stride,
        )  # fmt: skip
        *outer, line = whole, *self.axes
        for index, axis in reversed(list(enumerate(outer))):
            follows = (axis.x_stride, axis.position_stride) == (
                line.x_stride * line.inputs,
                line.position_stride * line.inputs,
            )
            if not (line.is_pointwise and axis.is_pointwise):
                break
            if line.inputs == 1 and axis.inputs > 1:
                line = axis
            elif follows or axis.inputs == 1:
                size = line.inputs * axis.inputs
                line = line._replace(inputs=size, outputs=size)
            else:
                break
            outer[index] = Axis()
        return self._replace(batch=outer[0].outputs, axes=(*outer[1:], line))


class Repeat(NamedTuple):
    """A `struct repeat`."""

    turns: int
    x: int = 0
    w: int = 0
    matrix: int = 0
    position: int = 0
    channel: int = 0


def forward(
    window: Window, x: Operand, w: Operand, out: Operand, positions: Sequence[int]
) -> Geometry:
    """The forward convolution. `positions` has out's strides for N and space."""
    x_strides, w_strides = x.logical_strides, w.logical_strides
    axes, w_offset = [], 0
    for a, taps in enumerate(window.kernel):
        step = w_strides[2 + a]
        w_offset += window.flip * (taps - 1) * step
        axes.append(
            Axis(
                x.shape[2 + a], out.shape[2 + a], taps, window.stride[a],
                window.dilation[a] if taps > 1 else 1, window.padding[a][0],
                x_strides[2 + a], -step if window.flip else step, positions[1 + a],
            )
        )  # fmt: skip
    return Geometry(
        x.shape[0], x.shape[1] // window.groups, out.shape[1] // window.groups,
        (*[Axis()] * (3 - len(axes)), *axes),
        x_strides[0], x_strides[1], w_offset, w_strides[1], w_strides[0], 0, positions[0],
    )  # fmt: skip


def phases(problem: Convolution) -> list[Geometry]:
    """The forward convolutions that make up a problem.

    A transposed convolution has one for each remainder of an output's coordinates by the stride,
    since all outputs with the same remainders meet the same taps.
    """
    space = problem.out.shape[2:]
    positions = [math.prod(space[a:]) for a in range(len(space) + 1)]
    whole = forward(problem.window, problem.x, problem.w, problem.out, positions)
    if not problem.is_transposed:
        return [whole]
    return [
        whole._replace(
            axes=tuple(axis for axis, _, _ in parts),
            w_offset=whole.w_offset + sum(offset for _, offset, _ in parts),
            first_position=sum(position for _, _, position in parts),
            w_in_stride=whole.w_out_stride,
            w_out_stride=whole.w_in_stride,
        )
        for parts in product(*map(_transposed, whole.axes))
    ]


def _transposed(axis: Axis) -> Iterator[tuple[Axis, int, int]]:
    """Each phase of an axis, with the offsets of its first tap and its first output."""
    stride, dilation = axis.stride, axis.dilation
    shared = math.gcd(stride, dilation)
    for phase in range(min(stride, axis.outputs)):
        shift = phase + axis.before
        taps = [k for k in range(axis.taps) if (shift - k * dilation) % stride == 0]
        last = taps[-1] if taps else 0  # It reads the earliest input, so it goes first.
        part = axis._replace(
            outputs=len(range(phase, axis.outputs, stride)),
            taps=len(taps),
            stride=1,
            dilation=dilation // shared if len(taps) > 1 else 1,
            before=(last * dilation - shift) // stride,
            w_stride=-axis.w_stride * (stride // shared),
            position_stride=axis.position_stride * stride,
        )
        yield part, last * axis.w_stride, phase * axis.position_stride


def phase_objections(problem: Convolution) -> Iterator[str]:
    count = math.prod(map(min, problem.window.stride, problem.out.shape[2:]))
    if problem.is_transposed and count > MOST_PHASES:
        yield f"needs strides whose product is at most {MOST_PHASES}; got {problem.window.stride}"


def groups(window: Window, x: Operand, w: Operand, out: Operand) -> Repeat:
    count = window.groups
    x_step, w_step = (o.logical_strides[a] * (o.shape[a] // count) for o, a in ((x, 1), (w, 0)))
    return Repeat(count, x_step, w_step, 1, 0, out.shape[1] // count)


def depthwise_objections(
    window: Window, x: Operand, out: Operand, members: Sequence[int] = (1,)
) -> Iterator[str]:
    """`members` is how many channels a group may have."""
    ins, outs = x.shape[1] // window.groups, out.shape[1] // window.groups
    if ins != outs or ins not in members:
        yield (
            f"needs as many input as output channels in a group, {' or '.join(map(str, members))}; "
            f"got {ins} and {outs}"
        )
    if window.extents[-1] > 1024:
        yield f"needs a filter that spans at most 1024 pixels across; got {window.extents[-1]}"
