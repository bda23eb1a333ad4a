"""chanwise_small: whole planes in shared memory. A variant is planes x a thread's rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

from plugdnn.backend import Context, Convolution, Layout, Operand
from plugdnn_cuda.common.image_convolution import ImageConvolution, epilogue_settings
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.depthwise.layer import (
    FILTER_BLOCK,
    MOST_PRODUCTS,
    Depthwise,
    DepthwiseLayer,
    most_shared_bytes,
    parsed,
    spelt,
)
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div, round_up

_MOST_SIZE = 32
_MOST_TAPS = 81
_MOST_STRIDE = 4
_MOST_THREADS = 256
_BEST_INPUTS, _BEST_THREADS = 32, 128  # of a thread, and of a block


def _is_one_run(operand: Operand) -> bool:
    return operand.is_dense_in(Layout.logical(operand.rank)) and operand.alignment == VECTOR_BYTES


def _plane_bytes(operand: Operand) -> int:
    return math.prod(operand.shape[2:]) * operand.itemsize


def _pitch(nbytes: int) -> int:
    """An odd number of vectors, so that adjacent planes start in different banks."""
    return nbytes + VECTOR_BYTES * (nbytes % (2 * VECTOR_BYTES) == 0)


class _Block:
    def __init__(self, layer: DepthwiseLayer, planes: int, rows: int) -> None:
        self.layer, self.planes, self.rows = layer, planes, rows
        self.threads = round_up(planes * layer.down.tiles(rows), 32)
        self.products = rows * layer.across.outputs * layer.taps
        self.x_pitch = _pitch(_plane_bytes(layer.problem.x))
        self.out_pitch = _pitch(_plane_bytes(layer.problem.out))
        self.shared_bytes = planes * (self.x_pitch + self.out_pitch)
        self.blocks = ceil_div(layer.batch * layer.channels, planes)

    def cost(self) -> float:
        """How far it is from the shares that were fastest on an H100."""
        down = self.layer.down
        inputs = self.rows * down.stride * self.layer.x.width
        busy = self.planes * down.outputs / (self.threads * self.rows)
        misfit = (
            abs(math.log(inputs / _BEST_INPUTS)) + abs(math.log(self.threads / _BEST_THREADS)) / 2
        )
        return misfit - 2 * math.log(busy)


class ChanwiseSmall(Depthwise[Convolution], ImageConvolution):
    summary = "Depthwise on planes of up to 32x32, several of them whole in shared memory"
    technique = "chanwise_small"
    priority = 81

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        layer = DepthwiseLayer(problem)
        yield from layer.objections()
        yield from layer.staging_objections(_MOST_SIZE, _MOST_STRIDE)
        if layer.taps > _MOST_TAPS:
            yield f"takes up to {_MOST_TAPS} taps; got {spelt(problem.window.kernel)}"
        if max(problem.x.shape[2:] + problem.out.shape[2:]) > _MOST_SIZE:
            sizes = f"{spelt(problem.x.shape[2:])} to {spelt(problem.out.shape[2:])}"
            yield f"takes planes of up to {_MOST_SIZE}x{_MOST_SIZE}; got {sizes}"

    def rank(self, problem: Convolution, context: Context) -> float:
        """It is ahead where rows are too short for the others' vectors."""
        is_ragged = problem.x.shape[-1] * problem.x.itemsize % VECTOR_BYTES != 0
        is_dense = _is_one_run(problem.x) and _is_one_run(problem.out)
        is_plain = DepthwiseLayer(problem).multiplier == 1 and "z" not in problem.operands
        return self.priority if is_ragged and is_dense and is_plain else 53

    def tilings(self, problem: Convolution, hardware: Hardware) -> list[str]:
        layer = DepthwiseLayer(problem)
        heights = sorted({layer.down.tiles(strips) for strips in range(1, _MOST_SIZE + 1)})
        blocks = [_Block(layer, *tile) for tile in product((8, 16, 32), heights)]
        feasible = [
            block
            for block in blocks
            if block.threads <= _MOST_THREADS
            and block.shared_bytes <= most_shared_bytes(hardware)
            and (block.products <= MOST_PRODUCTS or block.rows == 1)
        ]
        feasible.sort(key=_Block.cost)
        return [spelt((block.planes, block.rows)) for block in feasible]

    def packer(self, problem: Convolution) -> Packer:
        layer = DepthwiseLayer(problem)
        return layer.packer(layer.across.taps, FILTER_BLOCK)

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        layer, x, out = DepthwiseLayer(problem), problem.x, problem.out
        block, width = _Block(layer, *parsed(variant)), layer.across.outputs
        settings = epilogue_settings(problem) | {
            "DOWN": layer.down.setting(block.rows),
            "ACROSS": layer.across.setting(width),
            "HEIGHT": layer.x.height,
            "WIDTH": layer.x.width,
            "LEFT": layer.across.origin(),
            "PLANES": block.planes,
            "CHANNELS": 1,
            "DENSE": _is_one_run(x) and layer.multiplier == 1,
            "X_RUN": math.gcd(layer.x.width, VECTOR_BYTES // x.itemsize),
            "X_PITCH": block.x_pitch,
            "OUT_BYTES": _plane_bytes(out) * (_is_one_run(out) and out.itemsize > 1),
            "OUT_RUN": layer.y_pixel_run(width),
            "OUT_STRIDE": layer.y.column_stride,
            "OUT_PITCH": block.out_pitch,
            "W_BLOCK": FILTER_BLOCK,
            "THREADS": block.threads,
        }
        values = {
            "down": layer.down.tiling(block.rows),
            "multiplier": divisor(layer.multiplier),
            "inner": divisor(layer.channels),
            "count": layer.batch * layer.channels,
        }
        grid = Grid(block.blocks, block.threads, block.shared_bytes)
        return Program(
            Source.of("depthwise/depthwise_small.cu", "depthwise_small", settings),
            "DepthwiseArguments",
            values,
            grid,
        )
