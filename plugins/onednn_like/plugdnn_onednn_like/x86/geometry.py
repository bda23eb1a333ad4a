"""Convolutions as the kernels see them: forward, in three dimensions, with strides in bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from plugdnn.backend import Axis, Convolution, Operand, Window, phases, spatial_axes

MOST_PHASES = 4096


class StridedAxis(NamedTuple):
    """A `struct axis`: the sizes of the core's Axis, and the strides of x, w and out along it."""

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
    def sizes(self) -> Axis:
        return Axis(*self[:6])


class Geometry(NamedTuple):
    """A `struct convolution`. Channels are those of one group."""

    batch: int
    in_channels: int
    out_channels: int
    axes: tuple[StridedAxis, ...]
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

    def resized(self, own_batch: int, batch: int) -> dict[str, object]:
        """The fields that differ at another batch size. The batch may be folded into the line."""
        if self.batch == own_batch:
            return {"batch": batch}
        size = self.axes[2].outputs // own_batch * batch
        return {"axes": [(), (), (size, size)]}

    def in_long_lines(self) -> Geometry:
        """With outer axes folded into the last, as far as a 1x1 filter and the strides allow."""
        whole = StridedAxis(
            self.batch, self.batch,
            x_stride=self.x_batch_stride, position_stride=self.position_batch_stride,
        )  # fmt: skip
        *outer, line = whole, *self.axes
        for index, axis in reversed(list(enumerate(outer))):
            follows = (axis.x_stride, axis.position_stride) == (
                line.x_stride * line.inputs,
                line.position_stride * line.inputs,
            )
            if not (line.sizes.is_pointwise and axis.sizes.is_pointwise):
                break
            if line.inputs == 1 and axis.inputs > 1:
                line = axis
            elif follows or axis.inputs == 1:
                size = line.inputs * axis.inputs
                line = line._replace(inputs=size, outputs=size)
            else:
                break
            outer[index] = StridedAxis()
        return self._replace(batch=outer[0].outputs, axes=(*outer[1:], line))


class Repeat(NamedTuple):
    """A `struct repeat`."""

    turns: int
    x: int = 0
    w: int = 0
    matrix: int = 0
    position: int = 0
    channel: int = 0


def _strided(
    axes: Sequence[Axis],
    groups: int,
    x: Operand,
    w: Operand,
    out: Operand,
    positions: Sequence[int],
) -> Geometry:
    """`positions` has out's strides for N and space."""
    x_strides, w_strides = x.logical_strides, w.logical_strides
    strided, w_offset, first_position = [StridedAxis()] * (3 - len(axes)), 0, 0
    for axis, x_step, w_step, step in zip(
        axes, x_strides[2:], w_strides[2:], positions[1:], strict=True
    ):
        w_offset += axis.first_tap * w_step
        first_position += axis.first_out * step
        strided.append(
            StridedAxis(
                axis.size, axis.outputs, axis.taps, axis.stride,
                axis.dilation if axis.taps > 1 else 1, axis.before,
                x_step, axis.tap_step * w_step, axis.out_step * step,
            )
        )  # fmt: skip
    return Geometry(
        x.shape[0], x.shape[1] // groups, out.shape[1] // groups, tuple(strided),
        x_strides[0], x_strides[1], w_offset, w_strides[1], w_strides[0],
        first_position, positions[0],
    )  # fmt: skip


def forward(
    window: Window, x: Operand, w: Operand, out: Operand, positions: Sequence[int]
) -> Geometry:
    """The forward convolution. `positions` has out's strides for N and space."""
    axes = spatial_axes(window, x.shape[2:], out.shape[2:])
    return _strided(axes, window.groups, x, w, out, positions)


def of_phases(problem: Convolution) -> list[Geometry]:
    """The forward convolutions that make up a problem."""
    space = problem.out.shape[2:]
    positions = [math.prod(space[a:]) for a in range(len(space) + 1)]
    convs = [
        _strided(axes, problem.window.groups, problem.x, problem.w, problem.out, positions)
        for axes in phases(problem)
    ]
    if not problem.is_transposed:
        return convs
    return [c._replace(w_in_stride=c.w_out_stride, w_out_stride=c.w_in_stride) for c in convs]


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
