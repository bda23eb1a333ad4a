"""Cutting a conversion into the boxes of strided loops that relayout.h runs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from plugdnn.backend import Context, Conversion, Kernel, Launch, Operand, Setup, merge_axes

from .job import BoundAtAnyBatch, Job, SharedAlgorithm, threads_for, unknown_dtypes

_GRAIN = 1 << 16  # elements that are worth a thread
_MOST_DIGITS = 16  # of each side, so that a box has at most MAX_LOOPS
_MOST_BOXES = 4096
_SHORT = 8  # Rows shorter than this waste the vectors.


class Loop(NamedTuple):
    """A `struct loop`."""

    length: int
    source: int = 0
    target: int = 0
    source_channel: int = 0
    target_channel: int = 0


Box = tuple[Loop, list[Loop]]  # the first element's offsets, and the loops


class Relayout(SharedAlgorithm[Conversion]):
    summary = "Reorders, converts and quantises in one vectorised pass over cache-sized tiles"

    def native(self, problem: Conversion, context: Context) -> None:
        return None

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        if not _only_moves(problem):
            yield from unknown_dtypes(problem)
        for name, operand in problem.operands.items():
            if operand.layout.grouped or len(operand.digits) > _MOST_DIGITS:
                yield f"needs {name} without G, in {_MOST_DIGITS} axes or fewer; got {operand}"
                return
            if operand.dtype.bits == 32 and operand.dtype.has_zero_point:
                yield f"needs no zero point in a 32-bit type; got {name} in {operand.dtype}"
        steps = [_steps(axis, problem.x, problem.out) for axis in range(problem.x.rank)]
        nested = all(outer % inner == 0 for each in steps for outer, inner in pairwise(each))
        if not nested or math.prod(map(len, steps)) > _MOST_BOXES:
            layouts = f"{problem.x.layout} and {problem.out.layout}"
            yield f"needs a few blocks that divide one another; got {layouts}"

    def build(self, setup: Setup[Conversion]) -> Kernel[Conversion]:
        return BoundAtAnyBatch(lambda problem: self._bind(problem, setup.context))

    def _bind(self, problem: Conversion, context: Context) -> Launch:
        job, out = Job(self.load()), problem.out
        lib = job.module.lib
        halves = [Loop(2, 4, 4)] * (out.itemsize == 8)
        boxes = [
            (getattr(lib, kind), len(tiled := _tiled(loops + halves)), start, tiled)
            for kind, (start, loops) in _boxes(problem)
        ]
        # Two threads must not write the halves of one byte.
        threads = 1 if out.dtype.bits == 4 else threads_for(out.size, _GRAIN, context)
        fields = {
            "threads": threads,
            "box_count": len(boxes),
            "boxes": job.new("struct box[]", boxes),
            "from": _side(problem, "x", job),
            "to": _side(problem, "out", job),
        }
        return job.launch(job.module.relayout, "relayout_job", fields)


def _only_moves(problem: Conversion) -> bool:
    """Whether it copies a dtype that it cannot convert. One of 64 bits moves as two halves."""
    name = problem.x.dtype.name
    return name == problem.out.dtype.name and name in ("bool", "int64", "float64")


def _side(problem: Conversion, name: str, job: Job) -> tuple[object, ...]:
    operand, lib = problem.operands[name], job.module.lib
    job.slot(name)
    moved_as = lib.I32 if operand.itemsize == 8 else lib.U8
    element = moved_as if _only_moves(problem) else job.module.element(operand)
    if problem.keeps_bits and (operand.dtype.bits == 16 or operand.dtype.is_float8):
        element = lib.U16 if operand.itemsize == 2 else lib.U8
    scales = np.array(operand.dtype.scale, np.float32, ndmin=1)
    zero_points = np.array(operand.dtype.zero_point, np.int32, ndmin=1)
    return element, job.pointer("float", scales), job.pointer("int32_t", zero_points)


def _boxes(problem: Conversion) -> Iterator[tuple[str, Box]]:
    x, out = problem.x, problem.out
    per_byte = 2 if out.dtype.bits == 4 else 1
    if math.prod(out.array_shape) * per_byte != x.size:
        axes = zip(out.array_shape, out.array_strides, strict=True)
        stored = [Loop(size, target=stride * per_byte) for size, stride in axes]
        yield "FILL_ZERO", (Loop(0), [*stored, Loop(per_byte, target=1)])
    if out.shape != x.shape and out.dtype.has_zero_point:
        yield from (("FILL_ZERO_POINT", box) for box in _cover(out, out))
    kind = "BITS" if problem.keeps_bits else "LEVELS" if problem.keeps_levels else "REAL"
    yield from ((f"COPY_{kind}", box) for box in _cover(x, out))


def _steps(axis: int, *operands: Operand) -> list[int]:
    """The strides, in logical coordinates, at which either side's addressing changes."""
    found = {digit.step for operand in operands for digit in operand.digits if digit.axis == axis}
    if any(o.dtype.bits == 4 and o.digits[-1].axis == axis for o in operands):
        # Bytes that are not adjacent make the pair of nibbles a block of its own.
        found |= {2 for o in operands if o.dtype.bits == 4 and o.array_strides[-1] != 1}
    return sorted(found, reverse=True)


def _offset(operand: Operand, axis: int, coordinate: int) -> int:
    """In bytes, or for 4-bit values in nibbles."""
    offset, last = 0, len(operand.digits) - 1
    for place, (digit, stride) in enumerate(
        zip(operand.digits, operand.array_strides, strict=True)
    ):
        index = coordinate // digit.step % digit.extent if digit.axis == axis else 0
        if operand.dtype.bits != 4:
            offset += index * stride
        else:
            offset += index // 2 * 2 * stride + index % 2 if place == last else index * 2 * stride
    return offset


def _cover(x: Operand, out: Operand) -> Iterator[Box]:
    """Boxes that visit each of x's elements once. A ragged block adds boxes for its remainder."""

    def moved(length: int, axis: int, by: int) -> Loop:
        channels = (by * (operand.dtype.axis == axis) for operand in (x, out))
        return Loop(length, _offset(x, axis, by), _offset(out, axis, by), *channels)

    def pieces(axis: int) -> Iterator[Box]:
        steps, done = _steps(axis, x, out), 0
        for level, step in enumerate(steps):
            if count := (x.shape[axis] - done) // step:
                inner = [moved(a // b, axis, b) for a, b in pairwise(steps[level:])]
                yield moved(0, axis, done), [moved(count, axis, step), *inner]
                done += count * step

    for parts in product(*map(pieces, range(x.rank))):
        start = Loop(*map(sum, zip(Loop(0), *(first for first, _ in parts), strict=True)))
        yield start, [loop for _, loops in parts for loop in loops]


def _tiled(loops: Sequence[Loop]) -> list[Loop]:
    """Merged and in out's order, ending with the loops along which each side is densest."""
    lengths, *strides = zip(
        Loop(1), *sorted(loops, key=lambda loop: -abs(loop.target)), strict=True
    )
    merged = [Loop(length, *steps) for length, steps in merge_axes(lengths, *strides)]
    *outer, columns = [Loop(1)] * (2 - len(merged)) + merged
    read = min(reversed(outer), key=lambda loop: abs(loop.source) or math.inf)
    rows = read if 0 < abs(read.source) < abs(columns.source) else outer[-1]
    outer.remove(rows)
    if columns.length < min(_SHORT, rows.length):
        rows, columns = columns, rows
    return [*outer, rows, columns]
