"""The host's side of stem.cu."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from plugdnn.backend import Convolution, Operand, PooledConvolution
from plugdnn_cuda.common.image_convolution import ImageConvolution, epilogue_settings
from plugdnn_cuda.common.images import image_of
from plugdnn_cuda.common.wgmma import wgmma_function
from plugdnn_cuda.runtime.arguments import (
    NARROW_LIMIT,
    divisor,
    has_fast_division,
    type_name,
    type_of,
)
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Packer, Program, ceil_div

_MOST_TAPS, _MOST_DEPTH, _THREADS, _TILE_CHANNELS = 7, 7, 128, 64
# wgmma's groups of 8 chunks lie this far apart, so that a warp's stores spread over the banks.
_GROUP_BYTES = 144
_RING_LINES, _STAGED_PIXEL_BYTES = 16, 80


class Stem(ImageConvolution):
    name = "cuda.conv_pool.stem"
    summary = "An image's quantisation, stride-2 convolution and 3x3 max pooling, in one pass"
    priority = 60

    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        stem = cast(PooledConvolution, problem)
        window, pool, x_dtype = stem.window, stem.pool, stem.x_dtype
        yield from hardware.hopper_objections()
        if (window.stride, window.dilation, window.groups) != ((2, 2), (1, 1), 1):
            yield f"needs a dense 2-D convolution with stride 2; got {window}"
        if stem.in_channels > 4 or max(window.kernel) > _MOST_TAPS:
            yield f"needs at most 4 input channels and 7x7 taps; got weights {stem.w.shape}"
        if (pool.kernel, pool.stride) != ((3, 3), (2, 2)) or max(p[0] for p in pool.padding) > 1:
            yield f"needs 3x3 pooling with stride 2 and padding up to 1; got {pool.kernel} {pool}"
        dtypes = stem.factor_dtype, stem.w.dtype, stem.out.dtype
        if not all(dtype.bits == 8 and dtype.holds_integers for dtype in dtypes):
            yield f"needs 8-bit integers throughout; got {', '.join(d.name for d in dtypes)}"
        if stem.w.dtype.has_zero_point:
            yield "needs weights with no zero point"
        if stem.operands.keys() - {"x", "w", "bias", "out"}:
            yield "takes no residual and no Binary post-op"
        if x_dtype and not has_fast_division(x_dtype):
            yield f"needs an x_dtype with a scale between 2^-60 and 2^60; got {x_dtype}"
        if max(map(_plane_bytes, (stem.x, stem.out))) >= NARROW_LIMIT:
            yield "needs the pixels of an image to lie within 2 GiB"

    def tilings(self, problem: Convolution, hardware: Hardware) -> Iterable[str]:
        return ("",)

    def packer(self, problem: Convolution) -> Packer:
        outputs, inputs, rows, columns = problem.w.shape
        out_stride, in_stride, down, across = problem.w.logical_strides
        flip = problem.window.flip
        values = {
            "origin": ((rows - 1) * down + (columns - 1) * across) * flip,
            "out_stride": out_stride,
            "in_stride": in_stride,
            "row_stride": -down if flip else down,
            "column_stride": -across if flip else across,
            "outputs": outputs,
            "inputs": inputs,
            "rows": rows,
            "columns": columns,
            "lead": problem.window.padding[1][0] % 2,
        }
        grid = Grid(ceil_div(outputs, _TILE_CHANNELS) * rows, 4 * _THREADS)
        source = Source.of("fused/stem_pack.cu", "pack", {})
        program = Program(source, "StemPackArguments", values, grid)
        return Packer(program, 4 * grid.blocks * grid.threads)

    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program:
        stem = cast(PooledConvolution, problem)
        images, outputs, rows, columns = stem.out.shape
        (above, _), (before, _) = stem.window.padding
        (pool_above, _), (pool_before, _) = stem.pool.padding
        # Strips overlap by a slot. They are as few as can be, and then as narrow.
        strips = max(ceil_div(columns - pool_before, 8 * _MOST_DEPTH - 1), 1)
        depth = ceil_div(ceil_div(columns - pool_before, strips) + 1, 8)
        tiles, work = ceil_div(outputs, _TILE_CHANNELS), images * strips * rows
        blocks = min(ceil_div(2 * hardware.multiprocessors, tiles), work)
        values = {
            "x_channel_stride": stem.x.logical_strides[1],
            "out_channel_stride": stem.out.logical_strides[1],
            "rows": divisor(rows),
            "strips": divisor(strips),
            "channel_tiles": divisor(tiles),
            "share": work // blocks,
            "longer_shares": work % blocks,
            "sum_rows": stem.sum_sizes[0],
            "sum_columns": stem.sum_sizes[1],
            "pool_above": pool_above,
            "pool_before": pool_before,
            "above": above,
            "before": before + before % 2,
            **_quantisation(stem),
        }
        ring_bytes = _RING_LINES * 2 * (depth + 1) * _GROUP_BYTES
        grid = Grid(blocks * tiles, 2 * _THREADS, ring_bytes + 2 * 8 * depth * _STAGED_PIXEL_BYTES)
        return Program(_source(stem, depth), "StemArguments", values, grid)


def _plane_bytes(images: Operand) -> int:
    """How far apart its rows and columns may lie."""
    if not images.is_plain:
        return 0
    along = zip(images.shape[2:], images.logical_strides[2:], strict=True)
    return sum(size * abs(stride) for size, stride in along)


def _source(stem: PooledConvolution, depth: int) -> Source:
    factor, constants = type_name(stem.factor_dtype), (stem.w, stem.bias or stem.w)
    last_column = 2 * stem.out.shape[3] - stem.pool.padding[1][0]
    settings = epilogue_settings(stem) | {
        "GIVEN": type_of(stem.x),
        "CHANNELS": stem.in_channels,
        "TAPS": stem.window.kernel[0],
        "DEPTH": depth,
        "GROUP_BYTES": _GROUP_BYTES,
        "ACCESS": _pair_access(stem),
        "RAGGED": last_column >= stem.sum_sizes[1],
        "VECTORS": image_of(stem.out).channel_run(16) == 16,
        "CONSTANT": all(operand.constant for operand in constants),
    }
    product = wgmma_function("wgmma", 16 * depth, type_of(stem.w), factor, a_in_registers=True)
    return Source.of("fused/stem.cu", "stem", settings, instructions=product)


def _pair_access(stem: PooledConvolution) -> str:
    """Whether two pixels come in aligned pieces of two elements, and how those lie."""
    x, size = stem.x, stem.x.itemsize
    image, channel, row, column = x.logical_strides
    if x.shape[3] % 2 or math.gcd(x.alignment, image, row) % (2 * size):
        return "elements"
    if column == size and channel % (2 * size) == 0:
        return "planes"
    return "pixels" if (channel, column) == (size, size * x.shape[1]) else "elements"


def _quantisation(stem: PooledConvolution) -> dict[str, Any]:
    if (dtype := stem.x_dtype) is None:
        return {}
    scale = np.float32(dtype.scale)
    return {
        "x_inverse": np.float32(1) / scale,
        "x_low": np.float32(dtype.lowest - dtype.zero_point) * scale,
        "x_high": np.float32(dtype.highest - dtype.zero_point) * scale,
    }
