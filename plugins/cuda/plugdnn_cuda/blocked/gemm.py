"""One problem under one technique: the kernel's settings and arguments, and its filter."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from plugdnn.backend import Convolution, Operand
from plugdnn_cuda.blocked.techniques import UNROLLED_IMAGES, Technique, Tile
from plugdnn_cuda.common.image_convolution import epilogue_settings
from plugdnn_cuda.common.images import axis_arguments, image_axes, image_of
from plugdnn_cuda.runtime.arguments import address_strides, divisor, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div, round_up

_MOST_STAGES = 4
_RESERVED_BYTES = 1024  # of shared memory, by the system, for each block


class Filter(NamedTuple):
    """Where weights lie: in bytes or, with 4 bits, nibbles. `block` input channels are adjacent."""

    block: int
    channel_stride: int
    block_stride: int
    row_stride: int
    tap_stride: int

    @staticmethod
    def of(w: Operand) -> Filter | None:
        layout, block = w.layout, w.layout.block(1)
        if layout.grouped or not w.is_element_aligned:
            return None
        if not w.is_plain and w.array_strides[-1] != w.itemsize:
            return None
        if not layout.blocks:
            strides = address_strides(w)
        elif layout.blocks == ((1, block),):
            by_axis = dict(zip(layout.order, w.array_strides, strict=False))
            strides = tuple(
                by_axis[axis] * (2 if w.dtype.bits == 4 else 1) for axis in range(w.rank)
            )
        else:
            return None
        return Filter(block, strides[0], strides[1], *(0, *strides[2:])[-2:])


class Gemm:
    def __init__(self, technique: Technique, problem: Convolution) -> None:
        self.technique, self.problem = technique, problem
        self.down, self.across = image_axes(
            problem.window, problem.x.shape[2:], problem.out.shape[2:]
        )
        self.taps, self.batch = self.down.taps * self.across.taps, problem.x.shape[0]
        self.pixels = self.batch * self.down.outputs * self.across.outputs
        self.padded_channels = round_up(problem.out_channels, problem.out.layout.block(1))
        channel_bytes = ceil_div(problem.in_channels * technique.bits, 8)
        self.sum_bytes = self.taps * round_up(channel_bytes, technique.group_bytes)
        longest_step = max(self.chunks(tile) for tile in technique.tiles)
        self._packed_chunks = round_up(ceil_div(self.sum_bytes, 16), longest_step)

    def _filter(self) -> Filter:
        found = Filter.of(self.problem.w)
        assert found is not None
        return found

    def reads_in_place(self) -> bool:
        """Whether the filter already lies in aligned words of input channels."""
        w, found = self.problem.w, self._filter()
        per_word = 32 // w.dtype.bits
        in_words = found.block == per_word and self.problem.in_channels % per_word == 0
        return (
            self.technique.filter_piece == 4
            and in_words
            and math.gcd(w.alignment, *found[1:]) % 4 == 0
        )

    def packer(self) -> Packer | None:
        if self.reads_in_place():
            return None
        problem, found, piece = self.problem, self._filter(), self.technique.filter_piece
        pieces, channels = (
            (self._packed_chunks, 32)
            if piece == 16
            else (self.sum_bytes // 4, problem.out_channels)
        )
        count = pieces * piece // 4 * round_up(problem.out_channels, channels)
        values = found._asdict() | {
            "block_channels": divisor(channels),
            "pieces": divisor(pieces),
            "out_channels": problem.out_channels,
            "taps": divisor(self.taps),
            "row_taps": divisor(self.across.taps),
            "block": divisor(found.block),
            "count": count,
            "in_channels": problem.in_channels,
        }
        if problem.window.flip and self.technique.unrolled:
            values["origin"] = (self.across.taps - 1) * found.tap_stride
            values["tap_stride"] = -found.tap_stride
        settings = {"WEI": type_of(problem.w), "PIECE": piece, "GROUP": self.technique.group_bytes}
        source = Source.of("blocked/blocked_pack.cu", "pack_blocked", settings)
        return Packer(
            Program(source, "PackArguments", values, Grid(ceil_div(count, 256), 256)), 4 * count
        )

    def chunks(self, tile: Tile) -> int:
        return self.across.taps if self.technique.unrolled else tile.step_bytes // 16

    def steps(self, tile: Tile) -> int:
        return ceil_div(self.sum_bytes, 16 * self.chunks(tile))

    def input_columns(self, tile: Tile) -> int:
        """Those that an unrolled tile loads."""
        return self.across.span(tile.rows // UNROLLED_IMAGES)

    def pixel_digits(self, tile: Tile) -> tuple[int, int, int]:
        """The extents of a pixel's index or, unrolled, of a tile's, fastest first."""
        height, width = self.down.outputs, self.across.outputs
        if self.technique.unrolled:
            return (
                ceil_div(self.batch, UNROLLED_IMAGES),
                ceil_div(width, tile.rows // UNROLLED_IMAGES),
                height,
            )
        return (
            (self.batch, width, height)
            if self.technique.batch_first
            else (width, height, self.batch)
        )

    def blocks(self, tile: Tile) -> int:
        row_tiles = ceil_div(
            math.prod(self.pixel_digits(tile)), 1 if self.technique.unrolled else tile.rows
        )
        return row_tiles * ceil_div(self.padded_channels, tile.columns)

    def blocks_per_sm(self, tile: Tile) -> int:
        """As many as leave a thread registers for its sums, and as many again but at least 90."""
        sums = tile.warp_rows * tile.warp_columns // 32
        registers = 255 if sums > 64 else 128 if sums > 32 else 96
        return max(65536 // (registers * tile.threads), 1)

    def _shared_memory(self, tile: Tile, hardware: Hardware) -> tuple[int, int]:
        """The stages, and the bytes that they and the table take."""
        chunks, table = self.chunks(tile), 20 * tile.columns + 4 * tile.rows
        stage = chunks * 16 * tile.columns
        stage += (
            16 * UNROLLED_IMAGES * self.input_columns(tile)
            if self.technique.unrolled
            else chunks * 16 * tile.rows
        )
        room = hardware.shared_bytes // self.blocks_per_sm(tile) - _RESERVED_BYTES - table
        stages = max(min(room // stage, _MOST_STAGES), 2)
        scratch = tile.threads // 32 * tile.warp_rows * (tile.warp_columns + 8) * 4
        return stages, table + max(stages * stage, scratch * (self.technique.engine == "by_wmma"))

    def cycles(self, tile: Tile, hardware: Hardware) -> float:
        """Of the busiest multiprocessor, with weights fitted to times on an H100."""
        step_bytes, technique = 16 * self.chunks(tile), self.technique
        area, warps = tile.rows * tile.columns, tile.threads // 32
        rate = 2800 if technique.engine != "by_threads" and technique.bits == 8 else 200
        loading = tile.rows / (16 if technique.piece_bytes == 4 else 138)
        if technique.bits == 32:  # The filter is gathered word by word too.
            rate, loading = 300, (tile.rows + tile.columns) / 32
        step = step_bytes * (area / rate + loading) + 11 * warps
        lone_step = 210 + step_bytes * area / warps / (0.87 * rate)
        blocks = ceil_div(self.blocks(tile), hardware.multiprocessors)
        waves, steps = ceil_div(blocks, self.blocks_per_sm(tile)), self.steps(tile)
        return blocks * (steps * step + area / 10) + waves * (600 + steps * lone_step)

    def program(self, tile: Tile, wmma_rows: int, hardware: Hardware) -> Program:
        problem, technique, window = self.problem, self.technique, self.problem.window
        stages, shared_bytes = self._shared_memory(tile, hardware)
        run = min(
            image_of(operand).channel_run(8) for operand in (problem.out, problem.z) if operand
        )
        has_padding_lanes = problem.in_channels * technique.bits % (8 * technique.piece_bytes) != 0
        unpadded = all(max(pair) <= 0 for pair in window.padding)
        settings = epilogue_settings(problem) | {
            "ENGINE": technique.engine,
            "WMMA_ROWS": wmma_rows,
            "ROWS": tile.rows,
            "COLUMNS": tile.columns,
            "WARP_ROWS": tile.warp_rows,
            "WARP_COLUMNS": tile.warp_columns,
            "CHUNKS": self.chunks(tile),
            "STAGES": stages,
            "SHARED_BYTES": shared_bytes,
            "BLOCKS_PER_SM": self.blocks_per_sm(tile),
            "GROUP": technique.group_bytes,
            "X_BLOCK": technique.block_bytes,
            "X_PIECE": technique.piece_bytes,
            "W_PIECE": technique.filter_piece,
            "BATCH_FIRST": technique.batch_first,
            "UNROLLED": technique.unrolled,
            "WIDTH": tile.rows // UNROLLED_IMAGES if technique.unrolled else 1,
            "STRIDE": self.across.stride if technique.unrolled else 1,
            "DILATION": self.across.dilation if technique.unrolled else 1,
            "POINTWISE": self.taps == 1 and unpadded and not technique.unrolled,
            "X_ZERO": problem.x.dtype.has_zero_point,
            "MASKED": has_padding_lanes and problem.w.dtype.has_zero_point,
            "OUT_RUN": run,
            "RAGGED": self.padded_channels != problem.out_channels,
        }
        grid = Grid(self.blocks(tile), tile.threads, shared_bytes)
        return Program(
            Source.of("blocked/blocked.cu", "blocked", settings),
            "BlockedArguments",
            self._arguments(tile),
            grid,
        )

    def _arguments(self, tile: Tile) -> dict[str, Any]:
        problem, down, across = self.problem, self.down, self.across
        if self.technique.unrolled:  # Its loader sees one tap in a row, and its packing flips.
            across = across._replace(taps=1)
        x, plane = problem.x, 4 * problem.out_channels
        words = (
            self._filter()
            if self.reads_in_place()
            else Filter(4, 4, self.taps * plane, across.taps * plane, plane)
        )
        return {
            "down": axis_arguments(down),
            "across": axis_arguments(across),
            "column_tiles": divisor(ceil_div(self.padded_channels, tile.columns)),
            "pixel_digits": [divisor(extent) for extent in self.pixel_digits(tile)[:2]],
            "taps": divisor(down.taps * across.taps),
            "row_taps": divisor(across.taps),
            **{f"w_{name}": getattr(words, name) for name in Filter._fields[1:]},
            # An Image takes adjacent channels of a plain tensor for one block.
            "x_block_stride": x.logical_strides[1] if x.is_plain else image_of(x).block_stride,
            "pixels": self.pixels,
            "images": self.batch,
            "terms": problem.terms,
            "in_channels": problem.in_channels,
            "padded_out_channels": self.padded_channels,
            "steps": self.steps(tile),
            "packed_chunks": self._packed_chunks,
        }
