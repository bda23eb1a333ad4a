"""The sizes of a problem and the places of its weights, as api.h describes them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import Axis, Convolution, Fused, Operand, merged_stride, phases

from .common.job import Job

Offsets = NDArray[np.intp]
Fields = dict[str, Any]
LANES = 16  # channels in a unit of a depthwise kernel


def in_three_dimensions(axes: Sequence[Axis]) -> list[Axis]:
    """A convolution in fewer than 3 dimensions has outer axes of size 1."""
    return [*[Axis()] * (3 - len(axes)), *axes]


def phase_axes(problem: Convolution) -> list[list[Axis]]:
    """The three axes of each phase. A forward convolution has one phase."""
    return [in_three_dimensions(axes) for axes in phases(problem)]


def axis_fields(axes: Sequence[Axis]) -> Fields:
    """A job's `depth`, `height` and `width`."""
    structs = [(a.size, a.outputs, a.taps, a.stride, a.dilation, a.before) for a in axes]
    return dict(zip(("depth", "height", "width"), structs, strict=True))


def convolution_sizes(problem: Convolution, job: Job) -> Fields:
    groups, all_axes = problem.window.groups, phase_axes(problem)
    sizes = {
        "images": problem.x.shape[0],
        "groups": groups,
        "in_channels": problem.in_channels // groups,
        "out_channels": problem.out_channels // groups,
        "batch": {"matrices": 1},
    }
    if not problem.is_transposed:
        return sizes | axis_fields(all_axes[0])
    structs, first_tap, space = [], 0, (1, 1, *problem.out.shape[2:])[-3:]
    for axes in all_axes:
        spreads = [(n, a.first_out, a.out_step) for n, a in zip(space, axes, strict=True)]
        structs.append({**axis_fields(axes), "spreads": spreads, "first_tap": first_tap})
        first_tap += math.prod(axis.taps for axis in axes)
    return sizes | {"phase_count": len(structs), "phases": job.new("struct phase[]", structs)}


def row_pitch(operand: Operand, channel_axis: int) -> int | None:
    """The bytes from one position to the next, if all are evenly spaced and their channels adjoin.

    That holds for a dense channels-last tensor, and for a slice of its channels.
    """
    if not operand.is_plain or not operand.is_element_aligned:
        return None
    shape, strides = list(operand.shape), list(operand.logical_strides)
    channels, step = shape.pop(channel_axis), strides.pop(channel_axis)
    if channels > 1 and step != operand.itemsize:
        return None
    width = channels * operand.itemsize
    pitch = merged_stride(shape, strides) if math.prod(shape) > 1 else width
    return pitch if pitch and pitch >= width else None


def has_gaps(operand: Operand, channel_axis: int) -> bool:
    """Whether it has a row pitch, and that is more than its channels fill."""
    return (row_pitch(operand, channel_axis) or 0) > operand.shape[channel_axis] * operand.itemsize


def axis_offsets(operand: Operand) -> list[Offsets]:
    """For each logical axis, each index's share of an element's byte offset, in any layout."""
    sizes = operand.layout.axis_sizes(operand.shape, operand.groups)
    offsets = [np.zeros(size, np.intp) for size in sizes]
    for (axis, step, extent), stride in zip(operand.digits, operand.array_strides, strict=True):
        offsets[axis] += np.arange(sizes[axis]) // step % extent * stride
    return [flattened(offsets[:2]), *offsets[2:]] if operand.layout.grouped else offsets


def flattened(axes: Sequence[Offsets]) -> Offsets:
    """The offsets of all indices of several axes, in row-major order."""
    return np.ravel(reduce(np.add.outer, axes, np.zeros(1, np.intp)))


def weight_reach(problem: Fused) -> int:
    """The most that |w - zw| can be."""
    return 128 if has_plain_weights(problem) else 255


def has_plain_weights(problem: Fused) -> bool:
    """Whether w - zw is sure to fit a signed byte."""
    return problem.w.dtype.is_signed and not problem.w.dtype.has_zero_point


def filter_fields(problem: Fused, job: Job, outs: Offsets, ins: Offsets, taps: Offsets) -> Fields:
    """A `struct filter`, less its slot."""
    w = problem.w
    zero_points = np.resize(w.dtype.zero_point, len(outs)).astype(np.int32)
    return {
        "element": job.module.element(w),
        "outs": job.pointer("ptrdiff_t", outs),
        "ins": job.pointer("ptrdiff_t", ins),
        "taps": job.pointer("ptrdiff_t", np.ascontiguousarray(taps)),
        "outs_adjoin": bool(np.all(np.diff(outs) == w.itemsize)),
        "ins_adjoin": bool(np.all(np.diff(ins) == w.itemsize)),
        "zero_points": job.pointer("int32_t", zero_points),
        "is_centred": bool(np.all(zero_points == (0 if w.dtype.is_signed else 128))),
        "reach": weight_reach(problem),
    }


def convolution_filter(problem: Convolution, job: Job) -> Fields:
    outs, ins, *space = axis_offsets(problem.w)
    if (
        problem.is_transposed
    ):  # Its first axis has all groups' inputs, and its second one's outputs.
        inputs = problem.in_channels // problem.window.groups
        outs, ins = flattened([outs[::inputs], ins]), outs[:inputs]
    taps = [flattened(list(map(_taps_along, space, axes))) for axes in phases(problem)]
    return filter_fields(problem, job, outs, ins, np.concatenate(taps))


def _taps_along(offsets: Offsets, axis: Axis) -> Offsets:
    return offsets[axis.first_tap :: axis.tap_step][: axis.taps]
