"""chanwise_large: padded planes in shared memory.

A variant is a block's planes x rows x columns, then a thread's or warp's channels x columns,
then the block's warps.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

from plugdnn.backend import Context, Convolution, Layout
from plugdnn_cuda.common.image_convolution import ImageConvolution, epilogue_settings
from plugdnn_cuda.common.images import VECTOR_BYTES, images_in
from plugdnn_cuda.depthwise.layer import Depthwise, DepthwiseLayer, most_shared_bytes, parsed, spelt
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div, round_up

_MOST_SPAN = 64
_MOST_STRIDE = 4
_LONGEST_RUN = 8
_LEAST_PLANE = 128  # A smaller one leaves most of the smallest tile empty.
# Zeros around a filter row's pairs of taps: a band starts up to 7 early, and so may a row's loads.
_MARGIN = 7 + _LONGEST_RUN - 1


class BlockTile(NamedTuple):
    planes: int
    rows: int
    columns: int
    channels: int
    part: int
    warps: int = 8


class _Block:
    """How a block runs one tile of a layer."""

    def __init__(self, layer: DepthwiseLayer, tile: BlockTile, toeplitz: bool) -> None:
        self.layer, self.toeplitz = layer, toeplitz
        self.tile = tile = tile._replace(channels=layer.y_channel_run(tile.channels))
        self.x_channels = layer.x_channel_run(
            math.gcd(tile.planes, 8 * VECTOR_BYTES // layer.x.bits)
        )
        step = math.gcd(tile.columns * layer.across.stride, _LONGEST_RUN if toeplitz else 4)
        self.run = layer.x.pixel_run(step) if self.x_channels == 1 else 1
        self.height = layer.down.extent(tile.rows)
        self.width = layer.across.extent(tile.columns, self.run)
        vector = 8 if toeplitz else 4
        self.pitch = round_up(self.width, 16) + 8 if toeplitz else (ceil_div(self.width, 4) | 1) * 4
        self.shared_bytes = tile.planes * self.height * self.pitch * VECTOR_BYTES // vector
        jobs = tile.planes // tile.channels * (tile.columns // tile.part) * tile.rows
        self.wanted_threads = 2 * jobs if toeplitz else jobs
        rounds = ceil_div(self.wanted_threads, 32 * tile.warps)
        self.threads = round_up(ceil_div(self.wanted_threads, rounds), 32)
        self.tile = tile._replace(warps=self.threads // 32)
        self.channel_groups = ceil_div(layer.channels, tile.planes)
        tiles = layer.down.tiles(tile.rows) * layer.across.tiles(tile.columns)
        self.blocks = layer.batch * self.channel_groups * tiles
        self.loaded_rows = min(self.height, layer.x.height)
        self.loaded_runs = ceil_div(min(self.width, layer.x.width), self.run)

    def resident(self, hardware: Hardware) -> int:
        """Blocks on a multiprocessor, if a thread has registers for its sums and its operands."""
        tile = self.tile
        if self.toeplitz:
            registers = max(28 + tile.channels * (tile.part // 2 + 4), 64)
        else:
            across = self.layer.across
            registers = (
                36 + tile.channels * (tile.part + 4) + across.extent(tile.part) + across.taps
            )
        by_registers = 65536 // (self.threads * round_up(registers, 8))
        return max(min(hardware.shared_bytes // (self.shared_bytes + 1024), by_registers, 16), 1)

    def cycles(self, hardware: Hardware) -> float:
        """Of the busiest multiprocessor, in its L1 cache or its arithmetic units."""
        layer, tile = self.layer, self.tile
        rows = min(tile.rows, round_up(layer.down.outputs, 16 if self.toeplitz else 1))
        parts = min(tile.columns // tile.part, layer.across.tiles(tile.part))
        reach = layer.across.extent(tile.part, self.run)
        if self.toeplitz:
            bands = ceil_div(layer.across.extent(8, self.run), 8)
            line = max(4 * ceil_div(reach, 16) + bands, 0.12 * tile.part * bands + 2) / 16
        else:
            line = max(reach + layer.across.taps / 4, tile.part * layer.across.taps / 3.5) / 32
        compute = rows * parts * layer.down.taps * line
        if layer.x.block > 1:  # Each pixel is in a line of its own.
            per_pixel = 0.07 + 1 / tile.planes, 1 / tile.channels
        else:
            per_pixel = 0.3 / self.run, 0.1
        copying = self.loaded_rows * self.loaded_runs * self.run * per_pixel[0]
        copying += rows * parts * tile.part * per_pixel[1]
        block = 100 + tile.planes * (compute + copying) + self.shared_bytes / 128
        resident = self.resident(hardware)
        waiting = 1 + 0.5 / resident + 128 / (resident * self.threads)
        return block * waiting * (self.blocks / hardware.multiprocessors + 1)


class ChanwiseLarge(Depthwise[Convolution], ImageConvolution):
    summary = "Depthwise with large filters: banded matrices on tensor cores, or FFMA for float32"
    technique = "chanwise_large"
    priority = 82

    def _uses_tensor_cores(self, layer: DepthwiseLayer) -> bool:
        unit_steps = layer.down.stride == layer.across.stride == layer.across.dilation == 1
        return layer.w.dtype.bits == 16 and unit_steps and layer.down.outputs >= 4

    def rank(self, problem: Convolution, context: Context) -> float:
        layer = DepthwiseLayer(problem)
        is_planar, uses_tensor_cores = layer.x.block == 1, self._uses_tensor_cores(layer)
        # Below this, registers do better. Planes cost more to gather from NHWC.
        least_taps = (49 if is_planar else 81) if uses_tensor_cores else 100
        if is_planar and layer.down.outputs * layer.across.outputs < _LEAST_PLANE:
            least_taps = 100
        return self.priority if layer.taps >= least_taps and layer.multiplier <= 8 else 54

    def _tiles(self, layer: DepthwiseLayer) -> Iterator[BlockTile]:
        if self._uses_tensor_cores(layer):
            shapes = product((16, 32, 64), (16, 32, 64), (1, 2, 4, 8), (16, 32, 64))
            most_sums = 128
        else:
            heights = {min(rows, layer.down.outputs) for rows in (8, 14, 16, 28, 32)}
            shapes = product(sorted(heights), (8, 16, 32, 56, 64), (1, 2, 4), (8, 16))
            most_sums = 32
        for (rows, columns, channels, part), planes in product(shapes, (1, 2, 4, 8, 16)):
            if columns % part == 0 and channels <= planes and channels * part <= most_sums:
                yield BlockTile(planes, rows, columns, channels, part)

    def preferred_layouts(
        self, problem: Convolution, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        return dict.fromkeys(images_in(problem), Layout.logical(problem.x.rank))

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        layer = DepthwiseLayer(problem)
        yield from layer.objections()
        yield from layer.staging_objections(_MOST_SPAN, _MOST_STRIDE)
        if self._uses_tensor_cores(layer):
            yield from hardware.tensor_core_objections(problem.x.dtype)

    def tilings(self, problem: Convolution, hardware: Hardware) -> list[str]:
        layer = DepthwiseLayer(problem)
        blocks = (
            _Block(layer, tile, self._uses_tensor_cores(layer)) for tile in self._tiles(layer)
        )
        # There is room to spare, since other strides may shift the rows and so widen them.
        most = most_shared_bytes(hardware)
        feasible = {b.tile: b for b in blocks if b.shared_bytes * (1 + 16 / b.pitch) <= most}
        return [spelt(t) for t in sorted(feasible, key=lambda t: feasible[t].cycles(hardware))]

    def _filter_pitch(self, layer: DepthwiseLayer) -> int:
        taps = layer.across.taps
        return taps + 2 * _MARGIN + 8 if self._uses_tensor_cores(layer) else round_up(taps, 4)

    def packer(self, problem: Convolution) -> Packer:
        layer = DepthwiseLayer(problem)
        pairs = {"per_word": 2, "margin": _MARGIN} if self._uses_tensor_cores(layer) else {}
        return layer.packer(self._filter_pitch(layer), **pairs)

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        layer = DepthwiseLayer(problem)
        block = _Block(layer, BlockTile(*parsed(variant)), self._uses_tensor_cores(layer))
        tile, stored = block.tile, 2 if block.toeplitz else block.tile.part
        settings = epilogue_settings(problem, tile.channels) | {
            "DOWN": layer.down.setting(tile.rows),
            "ACROSS": layer.across.setting(tile.columns, block.run),
            "TOEPLITZ": block.toeplitz,
            "PLANES": tile.planes,
            "CHANNELS": tile.channels,
            "PART": tile.part,
            "X_CHANNELS": block.x_channels,
            "X_RUN": block.run,
            "OUT_RUN": layer.y_pixel_run(stored) if tile.channels == 1 else 1,
            "OUT_STRIDE": layer.y.column_stride,
            "PLANAR": layer.x.block == layer.multiplier == 1,
            "PITCH": block.pitch,
            "FILTER_PITCH": self._filter_pitch(layer),
            "MARGIN": _MARGIN,
            "THREADS": block.threads,
            "BLOCKS_PER_SM": block.resident(hardware),
        }
        # Blocks that share sectors of memory run at the same time.
        inner = block.channel_groups if layer.x.block > 1 else 1
        values = {
            "down": layer.down.tiling(tile.rows),
            "across": layer.across.tiling(tile.columns, block.run),
            "multiplier": divisor(layer.multiplier),
            "inner": divisor(inner),
            "outer": divisor(block.channel_groups // inner),
            "loaded_rows": divisor(block.loaded_rows),
            "loaded_runs": divisor(block.loaded_runs),
        }
        grid = Grid(block.blocks, block.threads, block.shared_bytes)
        return Program(
            Source.of("depthwise/depthwise_large.cu", "depthwise_large", settings),
            "DepthwiseArguments",
            values,
            grid,
        )
