"""cuda.relayout.strided: every relayout and conversion, in one pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from plugdnn import DType
from plugdnn.backend import (
    Context,
    Conversion,
    Kernel,
    Launch,
    Layout,
    Operand,
    Setup,
    merge_axes,
)
from plugdnn_cuda.common.epilogue import ChannelScaling, type_objections
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor, record, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer

_MOST_DIGITS = 18
_SECTOR_BYTES = 32


class Strided(CudaAlgorithm[Conversion]):
    name = "cuda.relayout.strided"
    summary = "Any layout, strides and conversion, in one pass with vector stores"
    takes_float8 = True

    def native(self, problem: Conversion, context: Context) -> None:
        return None

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        yield from type_objections(problem)
        for name, operand in problem.operands.items():
            if operand.layout.grouped:
                yield f"needs {name} in a layout without G; got {operand.layout}"
            if len(operand.digits) > _MOST_DIGITS:
                yield f"takes at most {_MOST_DIGITS} stored axes; {name} has {len(operand.digits)}"

    def build(self, setup: Setup[Conversion]) -> Kernel[Conversion]:
        return _StridedKernel(setup.problem, gpu_of(setup.context))


class _StridedKernel(Kernel[Conversion]):
    def __init__(self, problem: Conversion, gpu: Cuda) -> None:
        self._gpu = gpu
        self._scalings = {
            o.dtype: ChannelScaling.of(o.dtype, gpu) for o in problem.operands.values()
        }

    def _scaling(self, dtype: DType) -> ChannelScaling:
        return self._scalings.get(dtype) or ChannelScaling.of(dtype, self._gpu)

    def bind(self, problem: Conversion) -> Launch:
        source, values = program_for(problem)
        old, new = self._scaling(problem.x.dtype), self._scaling(problem.out.dtype)
        for field, scaling in (("from", old), ("to", new)):
            values[field] = {
                name: getattr(scaling, name) for name in ("scales", "zeros", "scale", "zero")
            }
        arguments = record("relayout/strided.cu", "RelayoutArguments", values)
        pointers = [Pointer(arguments[name], name) for name in ("x", "out")]
        grid = Grid.covering(values["count"])
        return Launcher(self._gpu, source, grid, arguments, pointers, old.tables + new.tables)


class _Digit(NamedTuple):
    """Part of a thread's index: it moves `step` along an axis and `stride` bytes in the output."""

    axis: int
    step: int
    extent: int
    stride: int


def _collapsed(x: Operand, out: Operand) -> tuple[Operand, Operand]:
    """The same copy with axes of size 1 dropped, and axes that are adjacent in both made one."""
    scaled = [operand.dtype.axis for operand in (x, out)]
    has_lone_scale = any(axis is not None and x.shape[axis] == 1 for axis in scaled)
    if not (x.is_plain and out.is_plain) or x.shape != out.shape or has_lone_scale:
        return x, out
    # Strides through the two tables of scales keep their axes apart.
    tables = ([int(axis == own) for axis in range(x.rank)] for own in scaled)
    walks = x.shape, x.logical_strides, out.logical_strides, *tables
    loops = merge_axes(*([each[axis] for axis in out.layout.order] for each in walks))
    shape = tuple(loop.size for loop in loops) or (1,)
    strides = [*zip(*(loop.strides for loop in loops), strict=True)] or [(0,)] * 4

    def view(operand: Operand, own: tuple[int, ...], table: tuple[int, ...]) -> Operand:
        dtype = operand.dtype.along(table.index(1)) if any(table) else operand.dtype
        layout = Layout.logical(len(shape))
        return replace(operand, shape=shape, dtype=dtype, layout=layout).with_strides(own)

    return view(x, *strides[::2]), view(out, *strides[1::2])


def _longest_run(operand: Operand, most: int) -> int:
    """How many values, up to `most`, along the last stored axis can move as aligned vectors."""
    bits, (*outer, inner) = operand.dtype.bits, operand.array_strides
    least = max(8 // bits, 1)
    if inner != operand.itemsize:
        return least
    moving = (stride for stride, size in zip(outer, operand.array_shape, strict=False) if size > 1)
    alignment = math.gcd(operand.alignment, *moving)
    run = math.gcd(most, operand.array_shape[-1] * least)
    return max(run if alignment == VECTOR_BYTES else min(run, 8 * alignment // bits), least)


def _source_stride(x: Operand, digit: _Digit) -> float:
    """How far the source moves with this digit, if that is a fixed distance."""
    for own, stride in zip(x.digits, x.array_strides, strict=True):
        if own.axis == digit.axis and own.step <= digit.step < own.step * own.extent:
            return abs(stride) * digit.step / own.step or math.inf
    return math.inf


def _thread_digits(x: Operand, out: Operand, run: int) -> list[_Digit]:
    """Fastest first: enough runs to fill a sector of the output, then the source's own order."""
    *outer, last = (_Digit(*d, s) for d, s in zip(out.digits, out.array_strides, strict=True))
    stored = run * out.dtype.bits // 8 // out.itemsize  # elements of the array in one run
    runs = _Digit(last.axis, last.step * run, out.array_shape[-1] // stored, last.stride * stored)
    others = [digit for digit in reversed(outer) if digit.extent > 1]
    nearest = min(others, key=lambda digit: _source_stride(x, digit), default=None)
    if (
        nearest is None
        or out.dtype.bits == 4
        or _source_stride(x, last) < _source_stride(x, nearest)
    ):
        return [runs, *others]
    others.remove(nearest)
    few = math.gcd(runs.extent, _SECTOR_BYTES // (stored * out.itemsize))
    if runs.extent * stored * out.itemsize <= 2 * _SECTOR_BYTES:
        few = runs.extent
    rest = _Digit(runs.axis, runs.step * few, runs.extent // few, runs.stride * few)
    return [runs._replace(extent=few), nearest, rest, *others]


def conversion_settings(problem: Conversion) -> dict[str, object]:
    """Those of conversion.cuh."""
    mode = "keep_levels" if problem.keeps_levels else "convert"
    return {
        "SRC": type_of(problem.x),
        "DST": type_of(problem.out),
        "MODE": "move_bits" if problem.keeps_bits else mode,
        "SRC_QUANTISED": problem.x.dtype.is_quantised,
    }


def program_for(problem: Conversion) -> tuple[Source, dict[str, Any]]:
    """The kernel for a conversion, and its arguments but for addresses and scales."""
    x, out = _collapsed(problem.x, problem.out)
    unaligned = not (x.is_element_aligned and out.is_element_aligned)
    run = _longest_run(out, min(16, 8 * VECTOR_BYTES // out.dtype.bits))
    last, source_last = out.digits[-1], x.digits[-1]
    stored_values = math.prod(out.array_shape) * max(8 // out.dtype.bits, 1)
    padded = x.shape != out.shape or stored_values != out.size
    along_run = source_last[:2] == last[:2] and last.step == 1 and source_last.extent % run == 0
    digits = _thread_digits(x, out, run)
    settings = conversion_settings(problem) | {
        "SRC_SCALE_AXIS": -1 if x.dtype.axis is None else x.dtype.axis,
        "DST_SCALE_AXIS": -1 if out.dtype.axis is None else out.dtype.axis,
        "AXES": out.rank,
        "THREAD_AXES": [digit.axis for digit in digits],
        "RUN": run,
        "RUN_AXIS": last.axis,
        "SOURCE_AXES": [digit.axis for digit in x.digits],
        "SOURCE_BLOCKED": [digit.axis in dict(x.layout.blocks) for digit in x.digits],
        "SOURCE_RUN": along_run
        and run > 1
        and not (padded or unaligned)
        and x.array_strides[-1] == x.itemsize
        and _longest_run(x, run) == run,
        "PADDED": padded,
        "UNALIGNED": unaligned,
        "WIDE": stored_values >= NARROW_LIMIT,
    }
    nibbles = 2 if x.dtype.bits == 4 else 1
    values = {
        "count": math.prod(digit.extent for digit in digits),
        "run_step": last.step,
        "run_extent": last.extent,
        "x_shape": x.shape,
        "out_shape": out.shape,
        "digits": [
            {"extent": divisor(d.extent), "step": d.step, "out_stride": d.stride} for d in digits
        ],
        "source": [
            {"step": divisor(d.step), "extent": divisor(d.extent), "stride": stride * nibbles}
            for d, stride in zip(x.digits, x.array_strides, strict=True)
        ],
    }
    return Source.of("relayout/strided.cu", "relayout", settings), values
