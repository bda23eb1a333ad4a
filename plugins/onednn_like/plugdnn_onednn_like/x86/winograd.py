"""3x3 convolution by Winograd's minimal filtering."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from plugdnn.backend import Context, Convolution, Operand

from . import geometry, machine
from .algorithm import FusedAlgorithm, KernelConfig, LaneType, Tasks, threads
from .blocking import gemm_lane_type, is_screened, share_out
from .sizes import ceil_div, odd_lines, round_up

_SIDES = {"f4": 4, "f2": 2}
_MOST_FLOAT_CHANNELS = 2048  # Rounding error grows with their root; this keeps it under 2e-5.
_PLANES_BYTES = 256 << 10  # half of a small L2 cache
_LARGEST_F4_WEIGHT = 145  # Transformed, it is 225 times as large, and must fit int16.
_MOST_TILES = 48  # in a task, for the sake of L1
# Costs are in units of one vector multiply-add.
_PACK = 16  # a vector of weights that arrive with the call
_SCREENED_STEP = 1.4  # a K lane of bytes without VNNI, beside one of words
_PACK_POINT = 32  # the same, transformed


class _Costs(NamedTuple):
    fetch: int  # a vector of weights from beyond L2
    transform: int  # a vector at one point, in or out
    tiles: int  # enough in a task to hide the weights' fetch


def _costs() -> _Costs:
    return _Costs(24, 18, 30) if machine.current().is_xeon else _Costs(9, 6, 24)


def _largest(operand: Operand) -> int:
    """The largest magnitude of a value less its zero point."""
    dtype = operand.dtype
    if dtype.is_signed and operand.constant and not dtype.has_zero_point:
        return 1 << dtype.bits - 1
    return (1 << dtype.bits) - 1


class Winograd(FusedAlgorithm[Convolution]):
    technique = "winograd"
    summary = "3x3 in fewer multiplications: F(4,3) or F(2,3), in float or exactly in int16"
    priority = 60

    def shape_objections(self, problem: Convolution) -> Iterator[str]:
        window, channels = problem.window, problem.in_channels
        if window.kernel != (3, 3):
            yield f"needs a 3x3 filter; got {'x'.join(map(str, window.kernel))}"
        strides = [(1, 1)] if problem.is_transposed else [(1, 1), (2, 2)]
        if window.stride not in strides:
            yield f"needs stride {' or '.join(map(str, strides))}; got {window.stride}"
        if {*window.dilation} != {1}:
            yield f"needs dilation 1; got {window.dilation}"
        if window.groups != 1:
            yield f"needs one group; got {window.groups}"
        most, reason = _MOST_FLOAT_CHANNELS, "keep rounding error within bounds"
        if problem.is_integer:
            most = (1 << 29) // (9 * 255 * _largest(problem.w))
            reason = "stay exact in int32"
        if channels > most:
            yield f"needs at most {most} input channels to {reason}; got {channels}"

    def variants(self, problem: Convolution, context: Context) -> list[str]:
        overflows = problem.is_integer and _largest(problem.w) > _LARGEST_F4_WEIGHT
        if overflows or problem.window.stride != (1, 1):
            return ["f2"]
        return sorted(_SIDES, key=lambda variant: _cost(problem, _SIDES[variant]))

    def rank(self, problem: Convolution, context: Context) -> float:
        side = _SIDES[self.variants(problem, context)[0]]
        return self.priority if _cost(problem, side) < _direct_cost(problem) else 40

    def configure(self, problem: Convolution, variant: str, context: Context) -> KernelConfig:
        cpu, side, team_for = machine.current(), _SIDES[variant], threads(problem, context)
        lane_type = LaneType.WORDS if problem.is_integer else LaneType.FLOATS
        k_lanes, form = lane_type.needed(problem.in_channels), _form(problem, side)
        points, weights = form**2, (side + 2) ** 2
        panels = ceil_div(problem.out_channels, cpu.panel)
        row_bytes = round_up(4 * k_lanes, 64)
        most = _PLANES_BYTES // (points * row_bytes) // cpu.tile_rows * cpu.tile_rows
        most = min(max(most, _costs().tiles), _MOST_TILES)
        strip = 6 * (4 * cpu.lib.STRIP_TILES + 2) * 4 * cpu.lib.STRIP_K_LANES
        fresh = cpu.tile_panels * weights * (cpu.lib.FRESH_K_LANES + 1) * cpu.panel_bytes
        # Tiles with an outlier are summed directly, from the weights as they were given.
        keeps_taps = problem.w.constant and not problem.is_integer
        image_tiles, constant = _tiles(problem, side) // problem.x.shape[0], problem.w.constant

        def tasks(batch: int) -> Tasks:
            # Tasks that transform their own weights sum in another order, so the team has no say.
            team, rereads = team_for(batch), batch * image_tiles > most
            bias = 3 if rereads or constant else math.inf
            tiles, across = share_out(batch * image_tiles, most, panels, panels, 1, team, bias)
            plane_bytes = odd_lines(tiles * row_bytes)
            fields = {
                "conv": {"batch": batch},
                "block_tiles": tiles,
                "block_panels": across,
                "plane_bytes": plane_bytes,
            }
            scratch = {
                "table": 8 * tiles,
                "positions": 8 * tiles,
                "staged": points * plane_bytes,
                "sums": cpu.tile_panels * tiles * (points + 1) * cpu.panel_bytes,
                "panel": max(strip, tiles * side * side * cpu.panel_bytes),
                "fresh": 0 if constant or rereads else fresh,
            }
            return Tasks(team, fields, scratch, rereads=rereads)

        fields = {
            "conv": geometry.of_phases(problem)[0],
            "form": form,
            "keeps_taps": keeps_taps,
            "k_lanes": k_lanes,
            "row_bytes": row_bytes,
        }
        return KernelConfig(
            "winograd", "winograd_job", fields, tasks, lane_type,
            packed_bytes=panels * (weights + 9 * keeps_taps) * k_lanes * cpu.panel_bytes,
            packs_each_run=not constant,
        )  # fmt: skip


def _form(problem: Convolution, side: int) -> int:
    """An `enum form`: a tile's points along an axis."""
    return (side - 1) * problem.window.stride[0] + 3


def _tiles(problem: Convolution, side: int) -> int:
    batch, _, height, width = problem.out.shape
    return batch * ceil_div(height, side) * ceil_div(width, side)


def _cost(problem: Convolution, side: int) -> float:
    panel, form = machine.current().panel, _form(problem, side)
    k_lanes = (LaneType.WORDS if problem.is_integer else LaneType.FLOATS).needed(
        problem.in_channels
    )
    outs = round_up(problem.out_channels, panel)
    batch, _, *space = problem.out.shape
    skipped = problem.window.stride[0]  # points, by a tile that overhangs
    products = batch * math.prod(form * ceil_div(n, side) - skipped * (n % side > 0) for n in space)
    points, weights = _tiles(problem, side) * form**2, (side + 2) ** 2
    # The fetch overlaps only the products of the first point that meets each weight.
    uses = products + weights * max(0, _costs().fetch - products / form**2)
    uses += weights * _PACK_POINT * (not problem.w.constant)
    return k_lanes * outs * uses + _costs().transform * points * (max(k_lanes, panel) + outs)


def _direct_cost(problem: Convolution) -> float:
    outs = round_up(problem.out_channels, machine.current().panel)
    uses = max(_tiles(problem, 1), _costs().fetch) + _PACK * (not problem.w.constant)
    lane_type = gemm_lane_type(problem, problem.in_channels)
    step = _SCREENED_STEP if is_screened(lane_type) else 1
    return 9 * step * lane_type.needed(problem.in_channels) * outs * uses
