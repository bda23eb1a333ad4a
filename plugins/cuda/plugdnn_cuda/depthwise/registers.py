"""chanwise and chanwise_int8: a tile for each thread. A variant is rows x columns x channels."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from plugdnn.backend import Context, Convolution
from plugdnn_cuda.common.image_convolution import ImageConvolution, epilogue_settings
from plugdnn_cuda.depthwise.layer import (
    FILTER_BLOCK,
    MOST_PRODUCTS,
    Depthwise,
    DepthwiseLayer,
    parsed,
    spelt,
)
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div

THREADS = 128
_MOST_TAPS = 128  # The loops are unrolled whole.
_MOST_SPAN = 96
_MOST_UP = 8
_MOST_SUMS = 64
_DEPTH_FIELDS = "size", "taps", "stride", "dilation", "before"


class ThreadTile(NamedTuple):
    rows: int
    columns: int
    channels: int

    def fitted(self, layer: DepthwiseLayer) -> ThreadTile:
        """With no more channels than the operands' strides and alignment allow."""
        most = self.channels
        return self._replace(channels=min(layer.x_channel_run(most), layer.y_channel_run(most)))

    def x_run(self, layer: DepthwiseLayer) -> int:
        step = self.columns * layer.across.stride // layer.across.up
        return layer.x.pixel_run(step) if self.channels == 1 else 1

    def threads(self, layer: DepthwiseLayer) -> int:
        tiles = layer.down.tiles(self.rows) * layer.across.tiles(self.columns)
        return layer.batch * layer.depth.outputs * layer.channels // self.channels * tiles


def _row_words(layer: DepthwiseLayer) -> int:
    return ceil_div(layer.across.taps, 4) if layer.w.dtype.holds_integers else layer.across.taps


def _registers(tile: ThreadTile, layer: DepthwiseLayer) -> int:
    """For the sums, the filter rows in use, and two rows of input."""
    weights = min(layer.down.taps, tile.rows + 1) * _row_words(layer)
    pixels = min(layer.across.extent(tile.columns), tile.columns * layer.across.taps)
    inputs = pixels // 2 if layer.w.dtype.holds_integers else 2 * pixels
    return 24 + tile.channels * (tile.rows * tile.columns + weights + inputs)


def _resident_blocks(tile: ThreadTile, layer: DepthwiseLayer) -> int:
    if _registers(tile, layer) > 128:
        return 2
    # A loop over slices keeps more addresses. With 128 registers, each row of bytes is loaded only
    # when the one before has been used.
    return 3 if layer.depth.taps > 1 and layer.w.dtype.holds_integers else 4


def _cost(tile: ThreadTile, layer: DepthwiseLayer, hardware: Hardware) -> float:
    """In issue slots, with weights that were fitted to timings on an H100."""
    down, across, run = layer.down, layer.across, tile.x_run(layer)
    rows = min(down.extent(tile.rows), tile.rows * down.taps)
    pixels = min(across.extent(tile.columns), tile.columns * across.taps)
    loads = rows * min(pixels, ceil_div(across.extent(tile.columns, run), run))
    outputs, words = math.prod(tile), down.taps * _row_words(layer)
    stores = outputs // (layer.y_pixel_run(tile.columns) if tile.channels == 1 else tile.channels)
    arithmetic = outputs * (words / (down.up * across.up) + 3) + rows * pixels * tile.channels
    # L1 takes a warp's access one line at a time.
    own_bytes = layer.x.bits / 8 * tile.channels
    if layer.x.block == 1:  # A warp lies across several rows of tiles.
        row_bytes = layer.x.width * layer.x.bits / 8
        between = min((tile.rows * down.stride / down.up - 1) * row_bytes, 128)
        own_bytes = (row_bytes + between) / across.tiles(tile.columns)
    accesses = (loads + stores) * (4 + own_bytes) + 4 * words
    crowding = max(1, _registers(tile, layer) / 128)
    per_thread = (250 + arithmetic + accesses) * crowding
    return per_thread * (tile.threads(layer) + 384 * hardware.multiprocessors)


def _tiles(layer: DepthwiseLayer) -> Iterator[ThreadTile]:
    up = layer.down.up, layer.across.up
    yield ThreadTile(*up, 1)
    runs = (1, 2, 4, 8) if layer.w.dtype.is_float else (1, 2, 4)  # 8 bytes were always slower.
    for rows, columns, channels in product((1, 2, 4, 7), (2, 4, 7, 8, 14, 16), runs):
        tile = ThreadTile(math.lcm(rows, up[0]), math.lcm(columns, up[1]), channels).fitted(layer)
        products = math.prod(tile) * layer.down.taps * _row_words(layer)
        if (
            math.prod(tile) <= _MOST_SUMS
            and products <= MOST_PRODUCTS
            and _registers(tile, layer) < 200
        ):
            yield tile


class Chanwise(Depthwise[Convolution], ImageConvolution):
    summary = (
        "Depthwise, with any multiplier, stride and dilation: a tile in each thread's registers"
    )
    priority = 80
    technique = "chanwise"
    takes_volumes = takes_float8 = True

    def type_limits(self, problem: Convolution) -> Iterator[str]:
        if problem.is_integer:
            yield f"needs float data; got {problem.x.dtype.name}"

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        layer, window = DepthwiseLayer(problem), problem.window
        yield from layer.objections()
        yield from self.type_limits(problem)
        if layer.down.taps * _row_words(layer) > _MOST_TAPS or max(window.extents) > _MOST_SPAN:
            yield (
                f"takes filters of up to {_MOST_TAPS} words that span up to {_MOST_SPAN}; "
                f"got {spelt(window.kernel)} spanning {spelt(window.extents)}"
            )
        if problem.is_transposed and problem.x.rank > 4:
            yield "transposes in 1 or 2 dimensions; got 3"
        if max(window.stride) > _MOST_UP:
            yield f"takes strides up to {_MOST_UP}; got {window.stride}"

    def rank(self, problem: Convolution, context: Context) -> float:
        # One channel with many outputs is a dense convolution, and suits tensor cores.
        layer = DepthwiseLayer(problem)
        return self.priority - 25 * (layer.multiplier * layer.group_inputs > 8)

    def tilings(self, problem: Convolution, hardware: Hardware) -> list[str]:
        layer = DepthwiseLayer(problem)
        ranked = sorted(dict.fromkeys(_tiles(layer)), key=lambda tile: _cost(tile, layer, hardware))
        return [spelt(tile) for tile in ranked]

    def packer(self, problem: Convolution) -> Packer:
        layer, taps = DepthwiseLayer(problem), 4 if problem.is_integer else 1
        return layer.packer(_row_words(layer), FILTER_BLOCK, per_word=taps, advance=taps)

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        layer = DepthwiseLayer(problem)
        tile = ThreadTile(*parsed(variant)).fitted(layer)
        run, count = tile.x_run(layer), tile.threads(layer)
        settings = epilogue_settings(problem, tile.channels) | {
            "DOWN": layer.down.setting(tile.rows, 1, layer.x.height),
            "ACROSS": layer.across.setting(tile.columns, run, layer.x.width),
            "CHANNELS": tile.channels,
            "X_RUN": run,
            "X_STRIDE": layer.x.column_stride,
            "OUT_STRIDE": layer.y.column_stride,
            "W_BLOCK": FILTER_BLOCK,
            "OUT_RUN": layer.y_pixel_run(tile.columns) if tile.channels == 1 else 1,
            "ONE_INPUT": layer.group_inputs == 1,
            "VOLUME": problem.x.rank > 4,
            "X_ZERO": problem.x.dtype.has_zero_point,
            "THREADS": THREADS,
            "BLOCKS_PER_SM": _resident_blocks(tile, layer),
        }
        values = {
            "down": layer.down.tiling(tile.rows),
            "across": layer.across.tiling(tile.columns, run),
            "depth": {name: getattr(layer.depth, name) for name in _DEPTH_FIELDS}
            | {"outputs": divisor(layer.depth.outputs)},
            "multiplier": divisor(layer.multiplier),
            "inner": divisor(layer.y.block // tile.channels),
            "outer": divisor(layer.channels // layer.y.block),
            "count": count,
            "group_inputs": layer.group_inputs,
        }
        source = Source.of("depthwise/depthwise_registers.cu", "depthwise_registers", settings)
        return Program(
            source, "DepthwiseArguments", values, Grid(ceil_div(count, THREADS), THREADS)
        )


class ChanwiseInt8(Chanwise):
    summary = "Depthwise in 8 bits: four taps of a filter row in each dp4a"
    technique = "chanwise_int8"

    def type_limits(self, problem: Convolution) -> Iterator[str]:
        if not problem.is_integer or max(problem.x.dtype.bits, problem.w.dtype.bits) > 8:
            yield f"needs 8-bit integer data; got {problem.x.dtype.name}"
