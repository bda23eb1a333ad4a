"""How wgmma.cu divides a product among blocks and warpgroups, and which way is fastest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from plugdnn.backend import Fused
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.program import ceil_div
from plugdnn_cuda.weight_only.base import RESERVED_BYTES, run_of
from plugdnn_cuda.weight_only.panels import PANEL, STEP, panel_bytes

_CONTROL_BYTES, _MOST_STAGES = 1024, 32
_LOADER_REGISTERS = 24
_NAME = "{}x{}n{}s{}b{}"


class Sizes(NamedTuple):
    """All of a problem that its tiling depends on."""

    rows: int
    outputs: int
    steps: int
    panel_bytes: int
    run: int

    @staticmethod
    def of(problem: Fused) -> Sizes:
        (rows, outputs), w = problem.out.shape, problem.w
        return Sizes(rows, outputs, ceil_div(problem.terms, STEP), panel_bytes(w), run_of(w, STEP))


class Tiling(NamedTuple):
    """wgmma.cu's settings of the same names."""

    across: int  # warpgroups side by side
    parts: int  # teams of warpgroups that take the steps in turn
    rows: int
    split: int  # blocks that share a tile's steps
    blocks: int  # that fit a multiprocessor

    def __str__(self) -> str:
        return _NAME.format(*self)

    @staticmethod
    def parse(name: str) -> Tiling | None:
        found = re.fullmatch(_NAME.replace("{}", r"(\d+)"), name)
        return Tiling(*map(int, found.groups())) if found else None

    @property
    def columns(self) -> int:
        return self.across * PANEL

    @property
    def warpgroups(self) -> int:
        return self.across * self.parts

    @property
    def registers(self) -> tuple[int, int]:
        """Of a thread that loads and of one that multiplies, once the first has given some away."""
        at_launch = 512 // ((self.warpgroups + 1) * self.blocks) // 8 * 8
        most = ((self.warpgroups + 1) * at_launch - _LOADER_REGISTERS) // self.warpgroups // 8 * 8
        return _LOADER_REGISTERS, min(most, 240)

    @property
    def sums_bytes(self) -> int:
        pairs = self.split * self.parts * ceil_div(self.rows // 2, self.split)
        return pairs * (8 * self.columns + 32)

    @property
    def has_sums_in_ring(self) -> bool:
        """Small sums get a place of their own, so that no warp waits to write them."""
        return self.sums_bytes > 12 << 10

    def scales_sums(self, sizes: Sizes) -> bool:
        """Whether that takes fewer instructions than scaling the weights."""
        return 4 * self.rows <= sizes.run

    def stage_bytes(self, sizes: Sizes) -> int:
        return 2 * STEP * self.rows + self.across * sizes.panel_bytes

    def stages(self, sizes: Sizes, hardware: Hardware) -> int:
        """As many as fit, or 0 if that is too few."""
        room = hardware.shared_bytes // self.blocks - RESERVED_BYTES - _CONTROL_BYTES
        ring = room - self.sums_bytes * (not self.has_sums_in_ring)
        rounds = min(ring // self.stage_bytes(sizes), _MOST_STAGES) // self.parts
        return rounds * self.parts if rounds > 1 and self.sums_bytes <= room else 0

    def shared_bytes(self, sizes: Sizes, stages: int) -> int:
        both = stages * self.stage_bytes(sizes), self.sums_bytes
        return _CONTROL_BYTES + (max(both) if self.has_sums_in_ring else sum(both))

    def tile_rows(self, rows: int) -> int:
        return ceil_div(rows, ceil_div(rows, self.rows))

    def grid(self, sizes: Sizes) -> int:
        return ceil_div(sizes.rows, self.rows) * ceil_div(sizes.outputs, self.columns) * self.split


TILINGS = [
    Tiling(across, parts, rows, split, blocks)
    for across, parts, blocks, most_rows in (
        (1, 2, 1, 128),
        (2, 1, 1, 256),
        (2, 2, 1, 64),
        (3, 1, 1, 160),
        (1, 1, 2, 64),
        (1, 2, 2, 32),
        (2, 1, 2, 64),
    )
    for rows in (8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256)
    for split in (1, 2, 3, 4, 8)
    if rows <= most_rows
]


def cycles(tiling: Tiling, sizes: Sizes, hardware: Hardware) -> float:
    """An estimate. Its constants are fitted to times on an H100 and an H200."""
    split, scales_sums = tiling.split, tiling.scales_sums(sizes)
    # A cluster lies within one group of multiprocessors, so large ones leave some unused.
    usable = hardware.multiprocessors * (10 if split > 2 else 11) // 11
    blocks = ceil_div(tiling.grid(sizes), usable)  # of the busiest multiprocessor
    at_once, steps = min(blocks, tiling.blocks), ceil_div(sizes.steps, split)

    panel = max(4.12 * tiling.rows, 191 + 2.64 * tiling.rows + 10 * (not scales_sums))
    turn = _longer(at_once * tiling.warpgroups * panel, panel + 109, 3)
    products = blocks / at_once * ceil_div(steps, tiling.parts) * turn
    loaded = 2 * STEP * tiling.tile_rows(sizes.rows) + tiling.across * sizes.panel_bytes
    in_flight = tiling.stages(sizes, hardware) - tiling.parts * (not scales_sums)
    loads = blocks * steps * max(loaded / 61, 1200 / (at_once * in_flight))
    packed = ceil_div(sizes.outputs, PANEL) * sizes.steps * sizes.panel_bytes
    memory = packed / (0.84 * hardware.bytes_per_cycle * hardware.multiprocessors)

    ends = 2400 + 0.0145 * tiling.sums_bytes + (split > 1) * (228 + 0.04 * tiling.sums_bytes)
    head_start = 434 * (tiling.blocks > 1 and split <= 2)  # beside the kernel ahead
    waves = ceil_div(blocks, tiling.blocks)
    return _longer(max(products, loads), memory, 4) + waves * ends - head_start


def _longer(a: float, b: float, sharpness: int) -> float:
    """The time of two things that overlap, though less than fully when they take as long."""
    return float((a**sharpness + b**sharpness) ** (1 / sharpness))


@lru_cache(256)
def ranked(sizes: Sizes, hardware: Hardware) -> Sequence[Tiling]:
    """Those that fit, and whose tiles are neither half empty nor very many, fastest first."""
    least, most = min(sizes.rows // 8, 64), max(2 * sizes.rows - 1, 8)
    fitting = (t for t in TILINGS if least <= t.rows <= most and t.stages(sizes, hardware))
    return sorted(fitting, key=lambda each: cycles(each, sizes, hardware))
