"""chanwise_diagonal: channels last on tensor cores. A variant is a block's rows x warps."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from plugdnn.backend import Context, Convolution
from plugdnn_cuda.common.image_convolution import ImageConvolution, epilogue_settings
from plugdnn_cuda.common.images import VECTOR_BYTES, Image
from plugdnn_cuda.depthwise.layer import Depthwise, DepthwiseLayer, most_shared_bytes, parsed, spelt
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div, round_up

_OCTET = 8  # channels of a warp
_COLUMNS = 16
_MOST_SPAN = 32
_LEAST_TAPS = 25
_MOST_DEFAULT_TAPS = 17  # in a row


def _chunks(layer: DepthwiseLayer) -> int:
    """The pairs of pixels in a row that a pair of outputs meets."""
    return layer.across.taps // 2 + 1


class _Block:
    """How a block runs one tile of a layer. Shared memory is counted in 16-byte chunks."""

    def __init__(self, layer: DepthwiseLayer, rows: int, warps: int) -> None:
        self.layer, self.rows, self.warps = layer, rows, warps
        self.inputs = layer.down.extent(rows) * (_COLUMNS // 2 - 1 + _chunks(layer))
        self.plane = max(self.inputs, rows * _COLUMNS)
        # This remainder puts the chunks that eight threads move at once in different banks.
        self.warp_planes = 2 * self.plane + (8 // warps - 2 * self.plane) % 8
        self.shared_bytes = VECTOR_BYTES * warps * self.warp_planes
        self.channel_groups = ceil_div(layer.channels, _OCTET * warps)
        tiles = layer.down.tiles(rows) * layer.across.tiles(_COLUMNS)
        self.blocks = layer.batch * self.channel_groups * tiles

    def resident(self, hardware: Hardware) -> int:
        registers = max(30 + 2 * self.rows + 3 * self.layer.down.taps, 80)
        by_registers = 65536 // (32 * self.warps * round_up(registers, 8))
        return max(min(hardware.shared_bytes // (self.shared_bytes + 1024), by_registers, 16), 1)

    def cycles(self, hardware: Hardware) -> float:
        """Of the busiest multiprocessor, in its shared memory and its tensor cores."""
        down, rows = self.layer.down, self.rows
        products = _chunks(self.layer) * (2 * down.extent(rows // 2) + 0.8 * rows * down.taps)
        copies = (2 * self.inputs + rows * _COLUMNS) * (0.25 + 1.5 / min(self.warps, 4))
        waiting = 1 + 16 / (self.warps * self.resident(hardware))
        block = self.warps * (60 + products + copies + 4 * rows)
        return block * waiting * (self.blocks / hardware.multiprocessors + 1)


class ChanwiseDiagonal(Depthwise[Convolution], ImageConvolution):
    summary = "Depthwise on channels-last 16-bit floats: taps are diagonal blocks of a matrix"
    technique = "chanwise_diagonal"
    priority = 84

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        layer, window, x = DepthwiseLayer(problem), problem.window, problem.x
        yield from layer.objections()
        yield from layer.staging_objections(_MOST_SPAN, most_stride=1)
        yield from hardware.tensor_core_objections(x.dtype)
        if window.extents != window.kernel:
            yield f"needs dilation 1; got {window.dilation}"
        if x.dtype.bits != 16 or layer.w.dtype != x.dtype:
            yield f"needs x and w in one 16-bit type; got {x.dtype.name} and {layer.w.dtype.name}"
        if not x.shape[1] == layer.channels == window.groups:
            yield f"needs one output channel for each input; got {layer.channels} for {x.shape[1]}"
        elif Image.of(x) and layer.x_channel_run(_OCTET) < _OCTET:
            yield f"needs x's channels adjacent, in aligned runs of {_OCTET}; got {x}"

    def rank(self, problem: Convolution, context: Context) -> float:
        """Registers do better with few taps or narrow images, and whole bands with many taps."""
        layer = DepthwiseLayer(problem)
        columns, taps = layer.across.outputs, layer.across.taps
        is_wide = columns >= 0.7 * round_up(columns, _COLUMNS)
        suits = taps <= _MOST_DEFAULT_TAPS or columns <= _COLUMNS
        fills_matrices = taps >= 3 and layer.down.outputs > 1 and is_wide
        return self.priority if layer.taps >= _LEAST_TAPS and fills_matrices and suits else 52

    def tilings(self, problem: Convolution, hardware: Hardware) -> list[str]:
        layer = DepthwiseLayer(problem)
        tiles = product((2, 4, 8, 10, 12, 14, 16, 20, 28), (1, 2, 4, 8))
        blocks = {tile: _Block(layer, *tile) for tile in tiles}
        feasible = [t for t, b in blocks.items() if b.shared_bytes <= most_shared_bytes(hardware)]
        return [spelt(tile) for tile in sorted(feasible, key=lambda t: blocks[t].cycles(hardware))]

    def packer(self, problem: Convolution) -> Packer:
        layer = DepthwiseLayer(problem)
        return layer.packer(2 * _chunks(layer) + 1, _OCTET // 2, per_word=2, margin=1)

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        layer = DepthwiseLayer(problem)
        block = _Block(layer, *parsed(variant))
        settings = epilogue_settings(problem, layer.y_channel_run(_OCTET)) | {
            "DOWN": layer.down.setting(block.rows),
            "ACROSS": layer.across.setting(_COLUMNS),
            "CHANNELS": layer.y_channel_run(_OCTET),
            "OUT_RUN": 1,
            "OUT_STRIDE": 0,  # A thread writes one pixel at a time.
            "PLANE": block.plane,
            "WARP_PLANES": block.warp_planes,
            "THREADS": 32 * block.warps,
            "BLOCKS_PER_SM": block.resident(hardware),
        }
        values = {
            "down": layer.down.tiling(block.rows),
            "across": layer.across.tiling(_COLUMNS),
            "inner": divisor(block.channel_groups),
            "outer": divisor(1),
        }
        grid = Grid(block.blocks, 32 * block.warps, block.shared_bytes)
        source = Source.of("depthwise/depthwise_diagonal.cu", "depthwise_diagonal", settings)
        return Program(source, "DepthwiseArguments", values, grid)
