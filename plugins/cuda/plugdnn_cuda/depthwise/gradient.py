"""The depthwise weight gradient. A variant is rows x columns x channels x filter rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from plugdnn.backend import Context, Kernel, Launch, Setup, WeightGradient, in_sequence
from plugdnn_cuda.common.image_convolution import common_objections
from plugdnn_cuda.depthwise.layer import MOST_PRODUCTS, Depthwise, DepthwiseLayer, parsed, spelt
from plugdnn_cuda.runtime.arguments import divisor, type_of
from plugdnn_cuda.runtime.compiler import Source, compile_all
from plugdnn_cuda.runtime.device import Cuda, Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Program, ceil_div

THREADS = 128
MOST_VARIANTS = 6
_MOST_SPAN = 96
_MOST_STRIDE = 8
_LONGEST_CHAIN = 4096  # terms that one thread adds in a row, which bounds the rounding error


class GradientTile(NamedTuple):
    rows: int
    columns: int
    channels: int
    band: int  # filter rows


class Division:
    """How the sums are divided among blocks."""

    def __init__(self, layer: DepthwiseLayer, tile: GradientTile, hardware: Hardware) -> None:
        channels = min(layer.x_channel_run(tile.channels), layer.y_channel_run(tile.channels))
        self.layer, self.tile = layer, tile._replace(channels=channels)
        self.band = layer.down._replace(taps=tile.band)
        self.bands = ceil_div(layer.down.taps, tile.band)
        self.values = tile.band * layer.across.taps + 1
        pixels = min(layer.across.extent(tile.columns), tile.columns * layer.across.taps)
        self.registers = 28 + channels * (self.values + tile.rows * tile.columns + 3 * pixels // 2)
        self.blocks_per_sm = 4 if self.registers <= 128 else 2
        vectors = layer.y.block // channels
        self.lanes = (
            min((32, 16, 8), key=lambda lanes: -vectors % lanes)
            if vectors > 4
            else 1 << vectors.bit_length() - 1
        )
        self.channel_groups = ceil_div(layer.channels, self.lanes * channels)
        self.tiles = layer.batch * layer.down.tiles(tile.rows) * layer.across.tiles(tile.columns)
        rounds = ceil_div(self.tiles, THREADS // self.lanes)
        filling = (
            self.blocks_per_sm * hardware.multiprocessors // (self.channel_groups * self.bands)
        )
        accurate = ceil_div(rounds * tile.rows * tile.columns, _LONGEST_CHAIN)
        self.rounds = ceil_div(rounds, max(filling, accurate))
        self.splits = ceil_div(rounds, self.rounds)
        self.blocks = self.splits * self.bands * self.channel_groups
        self.count = self.bands * self.values * layer.channels
        self.x_run = layer.x.pixel_run(tile.columns * layer.across.stride) if channels == 1 else 1
        self.dy_run = layer.y.pixel_run(tile.columns) if channels == 1 else 1

    @property
    def products(self) -> int:
        return math.prod(self.tile) * self.layer.across.taps

    def cost(self) -> float:
        tile, across = self.tile, self.layer.across
        rows = self.band.extent(tile.rows)
        loads = rows * ceil_div(across.extent(tile.columns, self.x_run), self.x_run)
        loads += tile.rows * tile.columns // self.dy_run
        conversions = tile.channels * (
            rows * across.extent(tile.columns) + 2 * tile.rows * tile.columns
        )
        per_tile = 60 + self.products + conversions + 8 * loads
        per_block = self.rounds * per_tile + 16 * self.values * tile.channels
        return per_block * self.blocks * math.sqrt(max(1, self.registers / 128))

    def programs(self) -> tuple[Program, Program]:
        layer, tile, problem = self.layer, self.tile, self.layer.problem
        settings = {
            "SRC": type_of(problem.x),
            "DOWN": self.band.setting(tile.rows, 1, layer.x.height * (self.bands == 1)),
            "ACROSS": layer.across.setting(tile.columns, self.x_run, layer.x.width),
            "CHANNELS": tile.channels,
            "X_RUN": self.x_run,
            "DY_RUN": self.dy_run,
            "X_STRIDE": layer.x.column_stride,
            "DY_STRIDE": layer.y.column_stride,
            "SURE_ROWS": layer.down.outputs % tile.rows or tile.rows,
            "SURE_COLUMNS": layer.across.outputs % tile.columns or tile.columns,
            "LANES": self.lanes,
            "THREADS": THREADS,
            "BLOCKS_PER_SM": self.blocks_per_sm,
        }
        values = {
            "x": layer.x.arguments(),
            "dy": layer.y.arguments(),
            "down": layer.down.tiling(tile.rows),
            "across": layer.across.tiling(tile.columns, self.x_run),
            "multiplier": divisor(layer.multiplier),
            "channel_groups": divisor(self.channel_groups),
            "bands": divisor(self.bands),
            "tiles": self.tiles,
            "splits": self.splits,
            "channels": layer.channels,
        }
        source = Source.of("depthwise/depthwise_gradient.cu", "depthwise_gradient", settings)
        return Program(
            source, "GradientArguments", values, Grid(self.blocks, THREADS)
        ), self._reduction()

    def _reduction(self) -> Program:
        layer, lanes = self.layer, 8 if self.splits > 16 else 1
        settings = {
            "DST": type_of(layer.w),
            "BIAS": "dbias" in layer.problem.operands,
            "LANES": lanes,
        }
        values = {
            "channels": divisor(layer.channels),
            "values": divisor(self.values),
            "row_taps": divisor(layer.across.taps),
            "channel_stride": layer.w.logical_strides[0],
            "count": self.count,
            "splits": self.splits,
            "band_rows": self.tile.band,
            "rows": layer.down.taps,
            **layer.tap_strides(),
        }
        source = Source.of("depthwise/depthwise_reduce.cu", "depthwise_reduce", settings)
        return Program(
            source, "ReduceArguments", values, Grid(ceil_div(self.count * lanes, 256), 256)
        )


def division_for(problem: WeightGradient, variant: str, hardware: Hardware) -> Division:
    return Division(DepthwiseLayer(problem), GradientTile(*parsed(variant)), hardware)


def tilings(problem: WeightGradient, hardware: Hardware) -> list[str]:
    layer = DepthwiseLayer(problem)
    bands = sorted({ceil_div(layer.down.taps, count) for count in range(1, layer.down.taps + 1)})
    tiles = map(GradientTile._make, product((1, 2, 4, 7), (1, 4, 7, 8), (1, 2, 4), bands))
    feasible = {
        division.tile: division.cost()
        for division in (Division(layer, tile, hardware) for tile in tiles)
        if division.tile == (1, 1, 1, 1)
        or (division.registers <= 220 and division.products <= MOST_PRODUCTS)
    }
    return [spelt(tile) for tile in sorted(feasible, key=feasible.__getitem__)[:MOST_VARIANTS]]


class ChanwiseGradient(Depthwise[WeightGradient]):
    technique = "chanwise"
    summary = "Depthwise weight and bias gradients: sums in registers, added up in a fixed order"
    priority = 80

    def objections(self, problem: WeightGradient, context: Context) -> Iterator[str]:
        yield from common_objections(problem)
        layer = DepthwiseLayer(problem)
        yield from layer.objections()
        for axis in (layer.down, layer.across):
            if (
                span := (axis.taps - 1) * axis.dilation + 1
            ) > _MOST_SPAN or axis.stride > _MOST_STRIDE:
                yield (
                    f"takes filters that span up to {_MOST_SPAN} and strides up to {_MOST_STRIDE}; "
                    f"got {span} and {axis.stride}"
                )

    def rank(self, problem: WeightGradient, context: Context) -> float:
        return self.priority - 25 * (DepthwiseLayer(problem).multiplier > 8)

    def variants(self, problem: WeightGradient, context: Context) -> list[str]:
        return tilings(problem, gpu_of(context).hardware)

    def workspace(self, problem: WeightGradient, variant: str, context: Context) -> int:
        division = division_for(problem, variant, gpu_of(context).hardware)
        return 4 * division.splits * division.count

    def precompile(
        self, problem: WeightGradient, variants: Sequence[str], context: Context
    ) -> None:
        hardware = gpu_of(context).hardware
        sources = (
            p.source for v in variants for p in division_for(problem, v, hardware).programs()
        )
        compile_all(sources, hardware.architecture)

    def build(self, setup: Setup[WeightGradient]) -> Kernel[WeightGradient]:
        return _GradientKernel(gpu_of(setup.context), setup.variant)


class _GradientKernel(Kernel[WeightGradient]):
    def __init__(self, gpu: Cuda, variant: str) -> None:
        self._gpu, self._variant = gpu, variant

    def bind(self, problem: WeightGradient) -> Launch:
        sums, reduction = division_for(problem, self._variant, self._gpu.hardware).programs()
        outputs = {name: name for name, _ in problem.outputs}
        first = sums.launcher(self._gpu, x="x", dy="dy", partials="workspace")
        return in_sequence([first, reduction.launcher(self._gpu, partials="workspace", **outputs)])
