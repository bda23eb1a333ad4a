"""The host's side of pair.cu."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from plugdnn.backend import (
    Context,
    Convolution,
    ConvolutionPair,
    Kernel,
    Launch,
    Layout,
    Native,
    Operand,
    Setup,
)
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    binary_operands,
    epilogue_arguments,
    operand_form,
)
from plugdnn_cuda.common.image_convolution import common_objections, epilogue_settings
from plugdnn_cuda.common.wgmma import wgmma_function
from plugdnn_cuda.igemm.gemm import has_vectors, pixel_pitch
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import MOST_SHARED_BYTES, Cuda, CudaAlgorithm, Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer, Reversal
from plugdnn_cuda.runtime.program import Program, ceil_div, round_up

_TILE_PIXELS = _SPAN = 64
_MOST_CHANNELS = 256  # of x and of out2, which stay in registers
# Below this, L2 holds much of what lies between the layers, and separate kernels are as quick.
_FEWEST_BYTES_SAVED = 24 << 20
_RING_SLOTS = 3
# What the layers' namespaces have in common.
_SHARED_HEADERS = ("common/activations.cuh", "common/bytes.cuh", "common/epilogue_arguments.cuh")


class Pair(CudaAlgorithm[ConvolutionPair]):
    """A variant is the number of warpgroups in a block."""

    name = "cuda.conv_pair.registers"
    summary = "Two 1x1 layers in one pass: the second takes the first's output from registers"
    priority = 75

    def native(self, problem: ConvolutionPair, context: Context) -> Native:
        layout = Layout.logical(problem.x.rank)
        return Native(dict.fromkeys(("w", "w2", "w0"), layout), alignment=16)

    def objections(self, problem: ConvolutionPair, context: Context) -> Iterator[str]:
        return limits(problem, gpu_of(context).hardware)

    def rank(self, problem: ConvolutionPair, context: Context) -> float:
        """Every multiprocessor starts by loading all the weights, which the saving must repay."""
        tensors = 2 - 1 / math.prod(_stored_strides(problem)) + 2 * (problem.shortcut is not None)
        weights = sum(layer.w.size for layer in problem.layers.values())
        loaded = weights * gpu_of(context).hardware.multiprocessors
        return self.priority if tensors * problem.out.size - loaded >= _FEWEST_BYTES_SAVED else 30

    def variants(self, problem: ConvolutionPair, context: Context) -> Iterable[str]:
        # The registers that a thread holds throughout a tile decide how many threads fit.
        inputs = sum(_tiled(each.in_channels) for each in (problem.first, problem.shortcut) if each)
        held = inputs // 8 + _tiled(problem.second.out_channels) // 2
        counts = (4, 3, 2)[(held > 48) + (held > 80) :]
        return [str(n) for n in counts if _shared_bytes(problem, n) <= MOST_SHARED_BYTES]

    def build(self, setup: Setup[ConvolutionPair]) -> Kernel[ConvolutionPair]:
        return _PairKernel(setup.problem, int(setup.variant), gpu_of(setup.context))


def limits(pair: ConvolutionPair, hardware: Hardware) -> Iterator[str]:
    first, second, window = pair.first, pair.second, pair.window
    yield from hardware.hopper_objections()
    if window != second.window:
        yield f"needs two dense 1x1 layers with stride 1 and no padding; got {window}"
    channels = first.in_channels, first.out_channels, second.out_channels
    ends = channels[::2]
    if channels[1] % _SPAN or any(n % 16 or n > _MOST_CHANNELS for n in ends):
        yield f"needs channels in 64s between the layers, and 16s up to 256 outside; got {channels}"
    elif pair.shortcut and ((n := pair.shortcut.in_channels) % 16 or n > _MOST_CHANNELS):
        yield f"needs a shortcut with input channels in 16s up to 256; got {n}"
    elif (nbytes := _shared_bytes(pair, 2)) > MOST_SHARED_BYTES:
        yield f"needs weights that fit in shared memory; got {nbytes} bytes"
    for layer in pair.layers.values():
        yield from common_objections(layer, takes_volumes=True)
        if layer.is_raw or any(o.dtype.bits < 8 for o in layer.operands.values()):
            yield "takes no 4-bit operand, and gives no int32"
        if layer.w.dtype.has_zero_point:
            yield "needs weights with no zero point"
        if not all(map(_has_rows, filter(None, (layer.x, layer.z, layer.out)))):
            yield "needs evenly spaced pixels, with channels last and aligned to 16 bytes"
    if any(operand_form(each, 0) != "per_oc" for each in binary_operands(first).values()):
        yield "needs Binary tensors that are the same in every pixel"


def _has_rows(images: Operand) -> bool:
    pitch = pixel_pitch(images) if has_vectors(images) else None
    return pitch is not None and 0 <= pitch < NARROW_LIMIT


def _tiled(channels: int) -> int:
    return round_up(channels, _SPAN)


def _stored_strides(pair: ConvolutionPair) -> list[int]:
    """Along rows and columns, and powers of two. Storing more than is wanted does no harm."""
    return [stride & -stride for stride in (1, *pair.out_stride)[-2:]]


def _shared_bytes(pair: ConvolutionPair, warpgroups: int) -> int:
    z = pair.operands.get("z")
    nbytes = warpgroups * _RING_SLOTS * _TILE_PIXELS * _SPAN * z.itemsize if z else 0
    for layer in pair.layers.values():
        # Each output channel has its weights, a multiplier, two biases and its Binary values.
        each = _tiled(layer.in_channels) + 12 + 4 * len(binary_operands(layer))
        nbytes += _tiled(layer.out_channels) * each + 128
    return nbytes


def program_for(pair: ConvolutionPair, warpgroups: int, hardware: Hardware) -> Program:
    layers = _layer_source("first", pair.first, _SPAN)
    layers += _layer_source("second", pair.second, _tiled(pair.second.out_channels))
    if pair.shortcut:
        layers += _layer_source("shortcut", pair.shortcut, _SPAN)
    else:
        layers += "namespace shortcut = first;\n"  # Its code must compile, though it never runs.
    tabled = (o for name, o in pair.inputs if name not in ("x", "x0", "z", "z2"))
    row_stride, column_stride = _stored_strides(pair)
    settings = {
        "WARPGROUPS": warpgroups,
        "SHARED_BYTES": (shared_bytes := _shared_bytes(pair, warpgroups)),
        "SHORTCUT": pair.shortcut is not None,
        "ROW_STRIDE": row_stride,
        "COLUMN_STRIDE": column_stride,
        "CONSTANT": all(operand.constant for operand in tabled),
    }
    pixels = pair.out.size // pair.out.shape[1]
    tiles = ceil_div(pixels, _TILE_PIXELS)
    *_, rows, columns = 1, *pair.out.shape[2:]
    values = {"rows": divisor(rows), "columns": divisor(columns), "pixels": pixels, "tiles": tiles}
    grid = Grid(min(tiles, hardware.multiprocessors), 128 * warpgroups, shared_bytes)
    source = Source.of("fused/pair.cu", "pair", settings, layers=layers)
    return Program(source, "PairArguments", values, grid)


def _layer_source(namespace: str, layer: Convolution, columns: int) -> str:
    settings = epilogue_settings(layer) | {
        "INPUTS": layer.in_channels,
        "OUTPUTS": layer.out_channels,
    }
    product = wgmma_function("wgmma", columns, type_of(layer.x), type_of(layer.w), True)
    source = Source.of("fused/pair_layer.cuh", "", settings, instructions=product)
    return f"namespace {namespace} {{\n{source.text(without=_SHARED_HEADERS)}}}\n"


class _PairKernel(Kernel[ConvolutionPair]):
    def __init__(self, pair: ConvolutionPair, warpgroups: int, gpu: Cuda) -> None:
        self._warpgroups, self._gpu = warpgroups, gpu
        self._scalings = {
            key: ChannelScaling.of(layer.w.dtype, gpu) for key, layer in pair.layers.items()
        }

    def bind(self, pair: ConvolutionPair) -> Launch:
        program = program_for(pair, self._warpgroups, self._gpu.hardware)
        layers = {k: _layer_arguments(each, self._scalings[k]) for k, each in pair.layers.items()}
        arguments = program.record(**layers)
        pointers = [p for key in pair.layers for p in _layer_pointers(pair, key, arguments[key])]
        tables = [table for scaling in self._scalings.values() for table in scaling.tables]
        reversal = Reversal(arguments["backwards"], "z" if "z" in pair.operands else "x")
        return Launcher(
            self._gpu, program.source, program.grid, arguments, pointers, tables, None, reversal
        )


def _layer_arguments(layer: Convolution, scaling: ChannelScaling) -> dict[str, Any]:
    return {
        "x": {"pitch": pixel_pitch(layer.x)},
        "z": {"pitch": pixel_pitch(layer.z) if layer.z else 0},
        "out": {"pitch": pixel_pitch(layer.out)},
        "bias_stride": layer.bias.logical_strides[0] if layer.bias else 0,
        "operand_strides": [each.logical_strides[1] for each in binary_operands(layer).values()],
        "epilogue": epilogue_arguments(layer, scaling, layer.x.dtype),
    }


def _layer_pointers(pair: ConvolutionPair, key: str, record: Any) -> Iterator[Pointer]:
    layer = pair.layers[key]
    fields = {name: record[name] for name in ("w", "bias")}
    fields |= {name: record[name]["base"] for name in ("x", "z", "out")}
    fields |= {name: record["operands"][k, ...] for k, name in enumerate(binary_operands(layer))}
    return (Pointer(fields[name], pair.operand_of(key, name)) for name in layer.operands)
