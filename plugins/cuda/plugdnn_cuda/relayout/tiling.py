"""Two layouts cut into the same digits, and the tile of them that a block transposes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from plugdnn.backend import Conversion, Loop, merge_axes
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.relayout.strided import conversion_settings
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Program, ceil_div, round_up

_X, _OUT = 0, 1


def _merged(digits: Sequence[Loop]) -> list[Loop]:
    """In the output's order, fastest first, with digits that are adjacent in both made one."""
    ordered = sorted(digits, key=lambda digit: abs(digit.strides[_OUT]))[::-1]
    sides = ([digit.strides[side] for digit in ordered] for side in (_X, _OUT))
    return merge_axes([digit.size for digit in ordered], *sides)[::-1]


def common_digits(problem: Conversion) -> list[Loop] | None:
    """Both layouts cut alike, or None if there are nibbles or padding, or blocks do not nest."""
    sides = problem.x, problem.out
    for side in sides:
        whole = side.shape == problem.x.shape and math.prod(side.array_shape) == side.size
        if not whole or side.layout.grouped or side.dtype.bits < 8 or not side.is_element_aligned:
            return None
    digits = []
    for axis, size in enumerate(problem.x.shape):
        steps = {digit.step for side in sides for digit in side.digits if digit.axis == axis}
        for step, end in pairwise(sorted(steps | {size})):
            if end % step:
                return None
            x_stride, out_stride = (
                stride * step // own.step
                for side in sides
                for own, stride in zip(side.digits, side.array_strides, strict=True)
                if own.axis == axis and own.step <= step < own.step * own.extent
            )
            digits.append(Loop(end // step, (x_stride, out_stride)))
    return _merged(digits)


class Tiling:
    """A tile of about `tile_bytes`, whose runs are as long in x as in the output."""

    def __init__(self, problem: Conversion, tile_bytes: int) -> None:
        self._problem, self.sizes = problem, (problem.x.itemsize, problem.out.itemsize)
        self.digits = common_digits(problem) or [Loop(1, self.sizes)]
        if problem.keeps_bits and self.digits[0].strides == self.sizes:
            self._widen_elements()
        self.chains = self._chain(_X), self._chain(_OUT)
        self.tile = [1] * len(self.digits)
        most, run_bytes = tile_bytes // max(self.sizes), [VECTOR_BYTES, VECTOR_BYTES]
        for side in (_X, _OUT) * 12:
            longer = [size * (2 if s == side else 1) for s, size in enumerate(run_bytes)]
            if (
                math.prod(tile := self._tile_with(longer)) <= most * 3 // 2
                and math.prod(self.tile) < most * 3 // 4
            ):
                self.tile, run_bytes = tile, longer
        self.runs = self._vector(_X), self._vector(_OUT)
        self.x_order = sorted(
            range(len(self.digits)),
            key=lambda i: (i not in self.chains[_X], abs(self.digits[i].strides[_X])),
        )

    def _widen_elements(self) -> None:
        """What is adjacent in both moves as one element, of up to 16 bytes."""
        (extent, (size, _)), *others = self.digits
        alignments = self._problem.x.alignment, self._problem.out.alignment
        width = math.gcd(
            extent * size, *alignments, *(s for digit in others for s in digit.strides)
        )
        self.sizes = width, width
        self.digits = _merged([Loop(extent * size // width, self.sizes), *others]) or [
            Loop(1, self.sizes)
        ]

    def _chain(self, side: int) -> list[int]:
        """The digits that run through adjacent elements, fastest first."""
        by_stride = {digit.strides[side]: i for i, digit in enumerate(self.digits)}
        chain, stride = [], self.sizes[side]
        while stride in by_stride:
            chain.append(index := by_stride.pop(stride))
            stride *= self.digits[index].size
        return chain

    def _tile_with(self, run_bytes: Sequence[int]) -> list[int]:
        tile = [1] * len(self.digits)
        for chain, wanted, size in zip(self.chains, run_bytes, self.sizes, strict=True):
            for i in chain:
                needed, extent = (
                    1 << (ceil_div(wanted, size) - 1).bit_length(),
                    self.digits[i].size,
                )
                tile[i] = max(tile[i], extent if extent < 2 * needed else needed)
                if (size := size * extent) >= wanted:
                    break
        return tile

    def _vector(self, side: int) -> int:
        """The most elements that are adjacent and aligned, wherever the tile lies."""
        size, inside, ends = self.sizes[side], [], [self.sizes[side]]
        for i in self.chains[side]:
            inside.append(i)
            ends = [ends[0] * self.tile[i], ends[0] * self.digits[i].size]
            if self.tile[i] < self.digits[i].size:
                break
        outside = (d.strides[side] for i, d in enumerate(self.digits) if i not in inside)
        alignment = (self._problem.x, self._problem.out)[side].alignment
        return math.gcd(alignment, *ends, *outside) // size

    def _gathered(self) -> list[list[int]]:
        """For each of the first warp's gathers, the indices that its lanes read."""
        weights = {
            i: math.prod(self.tile[j] for j in self.x_order[:place])
            for place, i in enumerate(self.x_order)
        }

        def source_index(index: int) -> int:
            total = 0
            for i, extent in enumerate(self.tile):
                index, along = divmod(index, extent)
                total += along * weights[i]
            return total

        run, lanes = self.runs[_OUT], min(32, 128 // self.sizes[_X])
        return [
            [source_index(lane * run + i) for lane in range(lanes)] for i in {0, run // 2, run - 1}
        ]

    def _gaps(self) -> tuple[int, int]:
        """The period and the gap, in elements, with the fewest bank conflicts."""
        size, run, gathers = self.sizes[_X], self.runs[_X], self._gathered()
        gap = max(run, 4 // size)
        distances = {abs(b - a) for a, b in pairwise(gathers[0])} | {
            1 << shift for shift in range(16)
        }

        def conflicts(period: int) -> int:
            words = ({(i + i // period * gap) * size // 4 for i in lanes} for lanes in gathers)
            return sum(max(Counter(word % 32 for word in each).values()) for each in words)

        periods = sorted((p for p in distances if p % run == 0 and p >= 4 * gap), reverse=True)
        return min(periods, key=conflicts), gap

    @property
    def transposes(self) -> bool:
        """Whether the two sides run along different digits, or share only short runs."""
        is_short = self.digits[0].size * self.sizes[_X] < 128
        return self.chains[_X][:1] != self.chains[_OUT][:1] or is_short

    @property
    def blocks(self) -> int:
        return math.prod(
            ceil_div(d.size, size) for d, size in zip(self.digits, self.tile, strict=True)
        )

    def program(self) -> Program:
        problem, elements, (period, gap) = self._problem, math.prod(self.tile), self._gaps()
        vectors = elements // min(self.runs)
        threads = round_up(ceil_div(vectors, max(4, ceil_div(vectors, 256))), 32)
        settings = conversion_settings(problem) | {
            "TILE": self.tile,
            "X_ORDER": self.x_order,
            "RAGGED": [d.size % size != 0 for d, size in zip(self.digits, self.tile, strict=True)],
            "ELEMENT_BYTES": self.sizes[_X],
            "X_RUN": self.runs[_X],
            "OUT_RUN": self.runs[_OUT],
            "PERIOD": period,
            "GAP": gap,
            "THREADS": threads,
        }
        if problem.keeps_bits:
            settings["SRC"] = settings["DST"] = "u8" if self.sizes[_X] == 1 else "f16"
        old, new = problem.x.dtype, problem.out.dtype
        values = {
            "from": {"scale": old.scale, "zero": old.zero_point},
            "to": {"scale": new.scale, "zero": new.zero_point},
            "digits": [
                {
                    "tiles": divisor(ceil_div(extent, size)),
                    "extent": extent,
                    "x_stride": x,
                    "out_stride": out,
                }
                for (extent, (x, out)), size in zip(self.digits, self.tile, strict=True)
            ],
        }
        shared_bytes = round_up((elements + elements // period * gap) * self.sizes[_X], 16)
        source = Source.of("relayout/tiled.cu", "transpose", settings)
        return Program(
            source, "TransposeArguments", values, Grid(self.blocks, threads, shared_bytes)
        )
