"""The sizes of a problem and the places of its weights, as api.h describes them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import Axis, Convolution, Fused, Operand, spatial_axes

from .common.job import Job

Offsets = NDArray[np.intp]
Fields = dict[str, Any]


def three_axes(problem: Convolution) -> list[Axis]:
    """A convolution in fewer than 3 dimensions has outer axes of size 1."""
    axes = spatial_axes(problem.window, problem.x.shape[2:], problem.out.shape[2:])
    return [*[Axis()] * (3 - len(axes)), *axes]


def axis_fields(axes: Sequence[Axis]) -> Fields:
    """A job's `depth`, `height` and `width`."""
    structs = [(a.size, a.outputs, a.taps, a.stride, a.dilation, a.before) for a in axes]
    return dict(zip(("depth", "height", "width"), structs, strict=True))


def convolution_sizes(problem: Convolution) -> Fields:
    window = problem.window
    return {
        "images": problem.x.shape[0],
        "groups": window.groups,
        "in_channels": problem.in_channels // window.groups,
        "out_channels": problem.out_channels // window.groups,
        **axis_fields(three_axes(problem)),
        "batch": {"matrices": 1},
    }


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
    taps = flattened(space)
    return filter_fields(problem, job, outs, ins, taps[::-1] if problem.window.flip else taps)
