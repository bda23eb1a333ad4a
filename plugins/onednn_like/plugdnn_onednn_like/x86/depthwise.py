"""Depthwise convolution, and its transpose."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache

from plugdnn.backend import Context, Convolution, Layout

from ..common.job import stored_as
from . import geometry, machine
from .algorithm import FusedAlgorithm, KernelConfig, LaneType, Tasks, lane_type_for, threads
from .depthwise_ring import ring_for, suits_ring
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
_LARGE_BAND_LINES = {(16, 5): 4, (16, 7): 3, (8, 5): 2}  # by lanes and taps
_LARGE_BAND_BYTES = 48 << 10  # of sums that wait for the epilogue, on the stack
_LEAST_GEMM_PIXELS = 100  # of an image, to repay a GEMM's set-up for each group


def _stalls_sliding(problem: Convolution) -> bool:
    """Whether a Xeon would wait on x, which the float kernel reads a line of each pixel at a time.

    It does if the image is beyond L2, and its pixels are an even number of cache lines.
    """
    x = problem.x
    large = x.itemsize * math.prod(x.shape[1:]) > _IMAGE_IN_L2_BYTES
    return machine.current().is_xeon and not problem.is_integer and large and x.shape[1] % 32 == 0


def _most_sliding_rows(problem: Convolution, phases: Sequence[geometry.Geometry]) -> int:
    """The most lines in a task of the sliding kernels, or 0 if the filter does not suit them."""
    conv, (_, down, across) = phases[0], phases[0].axes
    whole = problem.window.kernel == (3, 3) and len(phases) == 1 and conv.taps == 9
    if not whole or conv.in_channels > 1 or across.dilation > 1 or across.stride > 2:
        return 0
    if _stalls_sliding(problem):
        return 0
    if problem.is_integer:  # Each panel of channels goes over all of the task's lines.
        return max(_BAND_BYTES // (problem.x.shape[1] * across.inputs * down.stride), 1)
    return down.outputs


def _large_bands(phases: Sequence[geometry.Geometry]) -> int:
    """How many bands sliding_large.h cuts an image into, or 0 if it cannot take the geometry."""
    deep, down, across = phases[0].axes
    taps = across.taps
    lines = _LARGE_BAND_LINES.get((machine.current().lanes, taps))
    if not lines or len(phases) > 1 or down.taps != taps:
        return 0
    is_flat = deep.inputs == deep.outputs == deep.taps == 1 and not deep.before
    is_dense = all(axis.stride == axis.dilation == 1 for axis in (down, across))
    is_same = across.before == taps // 2 and across.outputs == across.inputs >= taps - 1
    bands = ceil_div(down.outputs, lines)
    return bands if is_flat and is_dense and is_same and down.outputs // bands >= lines - 1 else 0


def _can_transpose(problem: Convolution, conv: geometry.Geometry) -> bool:
    """Whether nchw_transpose.h can take a layer that suits the sliding kernels."""
    (_, down, across), out = conv.axes, problem.out
    if not (problem.operator == "conv" and problem.is_integer and out.itemsize == 1):
        return False
    dense_planes = (down.x_stride, across.x_stride) == (across.inputs, 1)
    return dense_planes and out.logical_strides == out.dense(Layout.logical(4)).logical_strides


def _is_faster_as_gemm(problem: Convolution) -> bool:
    """Groups are multiplied here as floats. At 8 channels VNNI wins, if it can read x in place."""
    x = problem.x
    if problem.operator != "conv" or problem.w.shape[1] < 8 or not x.is_plain:
        return False
    in_place = stored_as(x) == "uint8" and x.logical_strides[1] == 1
    is_large = math.prod(problem.out.shape[2:]) >= _LEAST_GEMM_PIXELS
    return lane_type_for(problem) is LaneType.BYTES and in_place and is_large


class Depthwise(FusedAlgorithm[Convolution]):
    technique = "depthwise"
    summary = "Groups of 1, 2, 4 or 8 channels with any filter, in float or exact 8-bit integers"
    priority = 60

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        members = [n for n in (1, 2, 4, 8) if n <= machine.current().lanes]
        yield from geometry.depthwise_objections(problem.window, problem.x, problem.out, members)
        yield from geometry.phase_objections(problem)

    def rank(self, problem: Convolution, context: Context) -> float:
        is_grouped = (problem.weight_groups or 1) > 1
        return self.priority if is_grouped and not _is_faster_as_gemm(problem) else 45

    def configure(self, problem: Convolution, variant: str, context: Context) -> KernelConfig:
        cpu, phases, channels = machine.current(), geometry.of_phases(problem), problem.x.shape[1]
        members = phases[0].in_channels
        team_for = threads(problem, context, weight=3)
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
        image_tasks = phases[0].axes[0].outputs
        image_tasks *= ceil_div(channels, width) * ceil_div(across.outputs, columns)
        tallest = _ROWS if len(phases) == 1 else max(2, _BAND_BYTES // (8 * width * columns))
        reach = max(min(conv.axes[2].sizes.span(columns), across.inputs) for conv in phases)
        line_bytes = odd_lines(4 * width * reach) * staged
        most_sliding, limit = _most_sliding_rows(problem, phases), context.options.workspace_limit
        scratch = {
            "table": 16 * lines,
            "positions": 8 * lines,
            "staged": lines * line_bytes,
            "sums": 4 * width * _WAITING,
        }
        lane_type, has_ring_filter = lane_type_for(problem), suits_ring(problem, phases)
        packs_ring = has_ring_filter and problem.is_integer
        if ring := ring_for(problem, phases[0]) if has_ring_filter else None:
            scratch = ring.scratch
        large_bands, band_bytes = 0 if staged else _large_bands(phases), 0
        if large_bands:
            band_bytes = ceil_div(down.outputs, large_bands) * across.outputs * cpu.panel_bytes
        if holds_band := 0 < band_bytes <= _LARGE_BAND_BYTES:
            scratch = {"sums": band_bytes}

        @cache
        def sliding(team: int) -> tuple[int, dict[str, int]]:
            """The lines in a task, and room for the bands of x and out if they are transposed."""
            if not most_sliding:
                return 0, {}
            rows = even_share(down.outputs, min(ceil_div(down.outputs, team), most_sliding))
            pixels = {
                "panel": down.sizes.span(rows) * across.inputs,
                "fresh": rows * across.outputs,
            }
            bands = {name: count * channels for name, count in pixels.items()}
            fits = sum(bands.values()) <= _TRANSPOSED_BYTES
            is_allowed = limit is None or limit >= 2 * team * _TRANSPOSED_BYTES
            return rows, bands if fits and is_allowed and _can_transpose(problem, phases[0]) else {}

        epilogues = {}
        if sliding(team_for(phases[0].batch))[1]:
            transposed = problem.out.dense(Layout.channels_last(4))
            epilogues["nhwc_epilogue"] = problem.with_operands(out=transposed)

        def tasks(batch: int) -> Tasks | None:
            team, count = team_for(batch), batch * image_tasks
            sliding_rows, transposing = sliding(team)
            if bool(transposing) != bool(epilogues):
                return None
            bands = 1 if count % team == 0 or count >= 8 * team else team
            rows = even_share(down.outputs, min(ceil_div(down.outputs, bands), tallest))
            fields: dict[str, object] = {"sliding_rows": sliding_rows, "block_rows": rows}
            if ring:
                fields["ring"] = ring.blocks(batch, team)
            return Tasks(team, fields, scratch | transposing, [{"batch": batch}] * len(phases))

        fields = {
            "phase_count": len(phases),
            "staged": staged,
            "channels": channels,
            "w_channel_stride": problem.w.logical_strides[0],
            "block_columns": columns,
            "block_channels": width,
            "line_bytes": line_bytes,
            "large_bands": large_bands,
            "holds_band": holds_band,
            "packs_ring": packs_ring,
        }
        taps = members * sum(conv.taps for conv in phases)
        taps += _SLIDING_K_LANES if most_sliding and problem.is_integer else 0
        taps += down.taps * lane_type.needed(across.taps) + 1 if packs_ring else 0
        return KernelConfig(
            "depthwise", "depthwise_job", fields, tasks, lane_type,
            array=("phases", "convolution", phases),
            packed_bytes=4 * round_up(channels, cpu.panel) * max(taps, 1),
            packs_each_run=not problem.w.constant,
            epilogues=epilogues,
        )  # fmt: skip
