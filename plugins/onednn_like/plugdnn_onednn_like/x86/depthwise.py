"""Depthwise convolution, and its transpose."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from plugdnn.backend import Context, Convolution, Layout

from . import geometry, machine
from .algorithm import FusedAlgorithm, KernelConfig, lane_type_for, threads
from .sizes import ceil_div, even_share, odd_lines, round_up

_RING_BYTES = 24 << 10  # most of L1
_PIXELS = 4  # in a tile
_STAGED_CHANNELS = 64  # a cache line of 8-bit values
_CHANNELS, _ROWS, _COLUMNS = 1024, 32, 256  # in a task
_LARGE_FILTER_CHANNELS = 48  # so that a task's weights, and the lines that they meet, stay in L1
_WAITING = 12  # pixels whose sums wait for the epilogue
_BAND_BYTES = 128 << 10
_IMAGE_IN_L2_BYTES = 1 << 20
_SLIDING_K_LANES = 6
_TRANSPOSED_BYTES = 512 << 10


def _stalls_sliding(problem: Convolution) -> bool:
    """Whether a Xeon would wait on x, which the float kernel reads a line of each pixel at a time.

    It does if the image is beyond L2, and its pixels are an even number of cache lines.
    """
    x = problem.x
    large = x.itemsize * math.prod(x.shape[1:]) > _IMAGE_IN_L2_BYTES
    return machine.current().is_xeon and not problem.is_integer and large and x.shape[1] % 32 == 0


def _sliding_rows(problem: Convolution, phases: Sequence[geometry.Geometry], team: int) -> int:
    """The lines in a task of the sliding kernels, or 0 if the filter does not suit them."""
    conv, (_, down, across) = phases[0], phases[0].axes
    whole = problem.window.kernel == (3, 3) and len(phases) == 1 and conv.taps == 9
    if not whole or conv.in_channels > 1 or across.dilation > 1 or across.stride > 2:
        return 0
    if _stalls_sliding(problem):
        return 0
    most = ceil_div(down.outputs, team)
    if problem.is_integer:  # Each panel of channels goes over all of the task's lines.
        most = min(most, _BAND_BYTES // (problem.x.shape[1] * across.inputs * down.stride))
    return even_share(down.outputs, most)


def _transpose_scratch(problem: Convolution, conv: geometry.Geometry, rows: int) -> dict[str, int]:
    """Room for nchw_transpose.h's bands of x and out, or nothing if it cannot take the layer."""
    (_, down, across), out = conv.axes, problem.out
    if not (rows and problem.operator == "conv" and problem.is_integer and out.itemsize == 1):
        return {}
    dense_planes = (down.x_stride, across.x_stride) == (across.inputs, 1)
    if not dense_planes or out.logical_strides != out.dense(Layout.logical(4)).logical_strides:
        return {}
    pixels = {"panel": down.sizes.span(rows) * across.inputs, "fresh": rows * across.outputs}
    scratch = {name: count * out.shape[1] for name, count in pixels.items()}
    return scratch if sum(scratch.values()) <= _TRANSPOSED_BYTES else {}


class Depthwise(FusedAlgorithm[Convolution]):
    technique = "depthwise"
    summary = "Groups of 1, 2, 4 or 8 channels with any filter, in float or exact 8-bit integers"
    priority = 60

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        members = [n for n in (1, 2, 4, 8) if n <= machine.current().lanes]
        yield from geometry.depthwise_objections(problem.window, problem.x, problem.out, members)
        yield from geometry.phase_objections(problem)

    def rank(self, problem: Convolution, context: Context) -> float:
        return self.priority if (problem.weight_groups or 1) > 1 else 45

    def configure(self, problem: Convolution, variant: str, context: Context) -> KernelConfig:
        cpu, phases, channels = machine.current(), geometry.of_phases(problem), problem.x.shape[1]
        members = phases[0].in_channels
        team = threads(problem, context, weight=3)
        in_place = problem.x.dtype.name == "float32" and problem.x.logical_strides[1] == 4
        staged = not in_place or channels < cpu.panel or members > 1
        lines = members * max(conv.axes[0].taps * conv.axes[1].taps for conv in phases)
        _, down, across = phases[0].axes

        widest = _CHANNELS if phases[0].taps <= 9 else _LARGE_FILTER_CHANNELS
        width = even_share(channels, _STAGED_CHANNELS // members if staged else widest, cpu.panel)
        while width < channels and 0 < channels % width < cpu.panel:
            width += cpu.panel
        most = _COLUMNS
        if staged:
            most = max(_RING_BYTES // (4 * width * max(lines, 1)), 32) // across.stride
        columns = min(even_share(across.outputs, most, _PIXELS), across.outputs)
        tasks = phases[0].pixels // down.outputs // across.outputs
        tasks *= ceil_div(channels, width) * ceil_div(across.outputs, columns)
        bands = 1 if tasks % team == 0 or tasks >= 8 * team else team
        tallest = _ROWS if len(phases) == 1 else max(2, _BAND_BYTES // (8 * width * columns))
        rows = even_share(down.outputs, min(ceil_div(down.outputs, bands), tallest))
        reach = max(min(conv.axes[2].sizes.span(columns), across.inputs) for conv in phases)
        line_bytes = odd_lines(4 * width * reach) * staged
        sliding_rows = _sliding_rows(problem, phases, team)
        fields = {
            "sliding_rows": sliding_rows,
            "phase_count": len(phases),
            "staged": staged,
            "channels": channels,
            "w_channel_stride": problem.w.logical_strides[0],
            "block_rows": rows,
            "block_columns": columns,
            "block_channels": width,
            "line_bytes": line_bytes,
        }
        scratch = {
            "table": 16 * lines,
            "positions": 8 * lines,
            "staged": lines * line_bytes,
            "sums": 4 * width * _WAITING,
        }
        epilogues, limit = {}, context.options.workspace_limit
        transposing = _transpose_scratch(problem, phases[0], sliding_rows)
        if transposing and (limit is None or limit >= 2 * team * _TRANSPOSED_BYTES):
            scratch |= transposing
            transposed = problem.out.dense(Layout.channels_last(4))
            epilogues["nhwc_epilogue"] = problem.with_operands(out=transposed)
        taps = members * sum(conv.taps for conv in phases)
        taps += _SLIDING_K_LANES if sliding_rows and problem.is_integer else 0
        return KernelConfig(
            "depthwise", "depthwise_job", fields, team, scratch, lane_type_for(problem),
            arrays={"phases": ("convolution", phases)},
            packed_bytes=4 * round_up(channels, cpu.panel) * max(taps, 1),
            packs_each_run=not problem.w.constant,
            epilogues=epilogues,
        )  # fmt: skip
