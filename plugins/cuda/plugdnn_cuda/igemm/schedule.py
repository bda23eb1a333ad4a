"""How one pass runs under a descriptor: its grid, and how its shared memory is divided."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from plugdnn_cuda.igemm.descriptors.config import GROUPED_PIXELS, MOST_RESIDENT_STEPS, SWIZZLE_BYTES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.gemm import Gemm, Pass
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT
from plugdnn_cuda.runtime.device import Hardware
from plugdnn_cuda.runtime.program import ceil_div, round_up

_RESERVED_BYTES = 1024  # of each block's shared memory, by the driver
_MOST_BOX_ROWS = 1024
_FEWEST_SPARED_ROWS = 8  # Fewer would not repay a second tensor map.
PANEL_BYTES = 128
# A cluster lies within one group of multiprocessors, so large ones leave some idle.
_USABLE = {3: 0.91, 4: 0.88, 5: 0.8, 6: 0.8, 7: 0.8, 8: 0.88}
_PRODUCT_BYTES = 4096  # that wgmma multiplies in a cycle
_FLAG_BYTES = 128  # before each warp's sums in Stream-K's workspace


class Schedule(NamedTuple):
    """In bwd_w, rows are dy's channels, columns x's taps and channels, and lanes split the sum."""

    row_tiles: int
    column_tiles: int
    lanes: int  # clusters that share the row tiles of one column tile
    blocks: int
    rounds: float  # tiles of the busiest block
    steps: int  # of one block on one tile
    shared_bytes: int
    k_tiles: int = 0
    x_loads: int = 0  # of one block on one tile
    x_load_bytes: int = 0
    x_stage_bytes: int = 0
    x_stages: int = 0
    w_stages: int = 0
    workspace: int = 0
    cluster: int = 1
    pace: int = 0


def schedule(desc: KernelDesc, gemm: Gemm, which: Pass, hardware: Hardware) -> Schedule:
    return _FAMILIES[desc.family](desc, gemm, which, hardware)


class Columns(NamedTuple):
    """How output channels are cut into tiles, which start afresh with each band."""

    bands: dict[str, int]  # the kernels' Bands
    tiles: int
    k_tiles: int  # that each reads for one tap


def columns_of(desc: KernelDesc, gemm: Gemm) -> Columns:
    """In one band, unless bands of whole groups spare enough products by zero."""

    def cut(band: int) -> Columns:
        bands = {"outputs": band, "tiles": ceil_div(band, desc.outputs)}
        k_tiles = ceil_div(gemm.width(desc.outputs, band), desc.iter.ic)
        return Columns(bands, bands["tiles"] * ceil_div(gemm.outputs, band), k_tiles)

    whole = cut(gemm.outputs)
    band = max(desc.outputs // gemm.group_outputs, 1) * gemm.group_outputs
    if band >= gemm.outputs or band % gemm.band_multiple:
        return whole
    return min(whole, cut(band), key=lambda columns: columns.tiles * columns.k_tiles)


def k_tiles_of(desc: KernelDesc, gemm: Gemm, which: Pass) -> int:
    """The K tiles of one tap or, in a patch, of them all."""
    if desc.family == "patch":
        return patch_k_tiles(desc, gemm.pixel_words, which)
    return columns_of(desc, gemm).k_tiles if which.taps else 0


def patch_k_tiles(desc: KernelDesc, pixel_words: int, which: Pass) -> int:
    across, *others = (axis.taps for axis in which.axes)
    words = pixel_words * ceil_div(across, desc.word_taps) * math.prod(others)
    return ceil_div(4 * words, desc.k_tile_bytes)


def room(hardware: Hardware, blocks: int = 1) -> int:
    return hardware.shared_bytes // blocks - _RESERVED_BYTES


@lru_cache(maxsize=4096)
def _lanes(row_units: int, column_tiles: int, slots: int) -> int:
    """The fewest that end soonest. Starting a block costs about as much as two tiles."""
    options = {min(max(slots * waves // column_tiles, 1), row_units) for waves in (1, 2, 3, 4)}
    return min(
        sorted(options),
        key=lambda n: ceil_div(n * column_tiles, slots) * (ceil_div(row_units, n) + 2),
    )


def _neighbours(blocks: int, column_tiles: int, multiprocessors: int) -> int:
    """How many blocks to launch as a cluster, only so that they run side by side.

    L2 answers their requests for the same line at once. Left alone, a block that overlaps the
    kernel before it goes to whichever multiprocessor comes free.
    """
    if column_tiles % 4 == 0 and blocks <= multiprocessors * _USABLE[4]:
        return 4
    return 2 - blocks % 2


def _pace(desc: KernelDesc, blocks: int, hardware: Hardware) -> int:
    """Cycles between a block's first loads of x: a little less than multiplying one takes.

    If all blocks asked for whole rings at once, one that starts late would queue behind all that,
    and stay microseconds behind.
    """
    if desc.resident or desc.has_halo or 2 * blocks < hardware.multiprocessors:
        return 0
    return desc.pixels * desc.outputs * desc.k_tile_bytes // _PRODUCT_BYTES * 7 // 8


def _hopper(desc: KernelDesc, gemm: Gemm, which: Pass, hardware: Hardware) -> Schedule:
    halo, multicast, split = desc.has_halo, desc.cluster.ow, desc.cluster.ic
    if desc.access == "box":
        counts, extents = rectangles(desc, which)
        row_tiles, loaded_rows = gemm.images * math.prod(counts), math.prod(extents)
    else:
        row_tiles = ceil_div(gemm.rows(which, halo), desc.pixels)
        loaded_rows = desc.pixels + which.halo_rows * halo
    column_tiles, k_tiles = columns_of(desc, gemm).tiles, k_tiles_of(desc, gemm, which)
    across = column_tiles * desc.phases
    x_loads = ceil_div(k_tiles if halo else k_tiles * which.taps, split)
    steps = x_loads * (which.taps // desc.step_taps if halo else 1)
    slots, workspace = hardware.multiprocessors * desc.blocks // multicast, 0
    if desc.stream_k and x_loads:
        lanes = max(min(slots // column_tiles, row_tiles * x_loads // (1 if halo else 2)), 1)
        rounds: float = ceil_div(row_tiles * x_loads, lanes) / x_loads
        workspace = lanes * column_tiles * desc.math_threads // 32
        workspace *= _FLAG_BYTES + 128 * desc.accumulators
    else:
        lanes = row_tiles if split > 1 else _lanes(ceil_div(row_tiles, multicast), across, slots)
        rounds = ceil_div(row_tiles, lanes * multicast)

    load_bytes = loaded_rows * desc.x_k_tile_bytes
    x_bytes = load_bytes + -load_bytes % SWIZZLE_BYTES
    w_bytes = desc.outputs * desc.k_tile_bytes * desc.step_taps
    fixed = desc.control_bytes + (split - 1) * desc.pixels * desc.outputs * 4
    free = room(hardware, desc.blocks) - fixed
    # Two stages at least, since those of one step are released during the next.
    most_x, most_w = (max(min(desc.prefetch, math.ceil(n * rounds)), 2) for n in (x_loads, steps))
    if desc.resident:
        w_stages = max(steps, 1)
    else:  # A halo stage lasts for all its taps, so two are enough.
        x_stages = min(most_x, 2 if halo else free // (x_bytes + w_bytes))
        w_stages = max(min(most_w, (free - x_stages * x_bytes) // w_bytes), 2)
    x_stages = max(min(most_x, (free - w_stages * w_bytes) // x_bytes), 2)
    shared_bytes = x_stages * x_bytes + w_stages * w_bytes + fixed
    blocks, cluster = lanes * across * multicast * split, multicast * split
    return Schedule(
        row_tiles, column_tiles, lanes, blocks, rounds, steps, shared_bytes, k_tiles, x_loads,
        load_bytes, x_bytes, x_stages, w_stages, workspace,
        cluster if cluster > 1 else _neighbours(blocks, across, hardware.multiprocessors),
        _pace(desc, blocks, hardware),
    )  # fmt: skip


def spared_rows(desc: KernelDesc, gemm: Gemm, which: Pass, planned: Schedule) -> int:
    """The rows past the end that hopper.cu's last tile does not load.

    TMA takes longer to fill such a row with zeros than to load a real one. That shows only
    where a block has few tiles.
    """
    beyond = -gemm.rows(which, desc.has_halo) % desc.pixels
    return beyond if beyond >= _FEWEST_SPARED_ROWS and planned.rounds <= 2 else 0


def _ampere(desc: KernelDesc, gemm: Gemm, which: Pass, hardware: Hardware) -> Schedule:
    row_tiles, column_tiles = ceil_div(gemm.rows(which), desc.pixels), columns_of(desc, gemm).tiles
    k_tiles, x_bytes = k_tiles_of(desc, gemm, which), desc.pixels * desc.k_tile_bytes
    steps = k_tiles * which.taps
    return Schedule(
        row_tiles, column_tiles, row_tiles, row_tiles * column_tiles, 1, steps,
        desc.control_bytes + desc.ring_bytes, k_tiles, steps, x_bytes, x_bytes, desc.prefetch,
        desc.prefetch,
    )  # fmt: skip


def rectangles(desc: KernelDesc, which: Pass) -> tuple[list[int], list[int]]:
    counts, extents = patch_shape(desc.pixels, desc.rectangle_width, which)
    if desc.src.tag in GROUPED_PIXELS:  # Its lines start and end on whole groups of pixels.
        group = 4 // desc.element_bytes
        extents[0] = round_up(extents[0] + group - 1, group)
    return counts, extents


def patch_shape(pixels: int, width: int, which: Pass) -> tuple[list[int], list[int]]:
    """Along each axis, how many rectangles of outputs there are, and how many inputs each reads."""
    sides = (width, pixels // width, 1) if len(which.axes) > 1 else (pixels,)
    along = list(zip(which.axes, sides, strict=False))
    counts = [ceil_div(axis.outputs, side) for axis, side in along]
    return counts, [(side - 1) * axis.stride + axis.reach + 1 for axis, side in along]


def _patch(desc: KernelDesc, gemm: Gemm, which: Pass, hardware: Hardware) -> Schedule:
    counts, extents = rectangles(desc, which)
    row_tiles, column_tiles = gemm.images * math.prod(counts), ceil_div(gemm.outputs, desc.outputs)
    k_tiles, patch_bytes = k_tiles_of(desc, gemm, which), 4 * gemm.pixel_words * math.prod(extents)
    shared_bytes = (
        desc.control_bytes + k_tiles * desc.k_tile_bytes * (desc.outputs + 1) + 16 + patch_bytes
    )
    lanes = _lanes(row_tiles, column_tiles, _slots(desc, shared_bytes, hardware))
    return Schedule(
        row_tiles, column_tiles, lanes, lanes * column_tiles, ceil_div(row_tiles, lanes), k_tiles,
        shared_bytes, k_tiles, 1, patch_bytes, patch_bytes, 1, max(k_tiles, 1),
    )  # fmt: skip


def gradient_width(desc: KernelDesc, gemm: Gemm) -> int:
    """The columns of each tap. TMA loads whole panels."""
    width = desc.outputs if desc.dw else gemm.width(desc.outputs)
    return width + -width % (PANEL_BYTES // desc.element_bytes) if desc.access == "tma" else width


def _gradient(desc: KernelDesc, gemm: Gemm, which: Pass, hardware: Hardware) -> Schedule:
    row_tiles, cluster = ceil_div(gemm.outputs, desc.outputs), desc.cluster.ow
    column_tiles = ceil_div(gradient_width(desc, gemm) * which.taps, desc.inputs)
    tiles, steps = row_tiles * column_tiles, ceil_div(gemm.rows(which), desc.pixels)
    shared_bytes = desc.control_bytes + desc.ring_bytes
    slots = int(_slots(desc, shared_bytes, hardware) * _USABLE.get(cluster, 1)) // cluster
    # Storing a block's sums and adding them up later costs about as much as 1024 more pixels.
    options = {max(min(slots * waves // tiles, steps // cluster), 1) for waves in (1, 2, 3)}
    splits = min(
        sorted(options | {1}),
        key=lambda n: (
            ceil_div(n * tiles, slots)
            * (ceil_div(steps, n * cluster) * desc.pixels + 512 * min(n, 2))
        ),
    )
    workspace = 4 * splits * row_tiles * desc.outputs * (column_tiles * desc.inputs + 1)
    x_bytes, steps = (
        desc.inputs * desc.pixels * desc.element_bytes,
        ceil_div(steps, splits * cluster),
    )
    blocks = tiles * splits * cluster
    if desc.access == "tma" and blocks == tiles:
        cluster = _neighbours(blocks, column_tiles, hardware.multiprocessors)
    return Schedule(
        row_tiles, column_tiles, splits, blocks, 1, steps, shared_bytes, 1, steps, x_bytes, x_bytes,
        desc.prefetch, desc.prefetch, workspace * (splits > 1), cluster,
    )  # fmt: skip


def resident_blocks(desc: KernelDesc, shared_bytes: int, hardware: Hardware) -> int:
    """Those that one multiprocessor runs at once."""
    return max(min(desc.blocks, hardware.shared_bytes // (shared_bytes + _RESERVED_BYTES)), 1)


def _slots(desc: KernelDesc, shared_bytes: int, hardware: Hardware) -> int:
    return hardware.multiprocessors * resident_blocks(desc, shared_bytes, hardware)


_FAMILIES = {"hopper": _hopper, "ampere": _ampere, "patch": _patch, "gradient": _gradient}


def schedule_objections(desc: KernelDesc, planned: Schedule, hardware: Hardware) -> Iterator[str]:
    hopper = desc.family == "hopper"
    most_shared = room(hardware, desc.blocks if hopper else 1)
    rows = planned.x_load_bytes // desc.x_k_tile_bytes
    if hopper and desc.access != "box" and rows > _MOST_BOX_ROWS:
        yield f"would load {rows} pixels at once; TMA takes {_MOST_BOX_ROWS}"
    elif desc.resident and planned.steps > MOST_RESIDENT_STEPS:
        yield f"keeps at most {MOST_RESIDENT_STEPS} steps resident; got {planned.steps}"
    elif planned.shared_bytes > most_shared:
        yield f"needs {planned.shared_bytes} bytes of shared memory; a block has {most_shared}"
    elif planned.blocks >= NARROW_LIMIT or planned.row_tiles * desc.pixels >= NARROW_LIMIT - 1024:
        yield f"takes fewer than 2^31 blocks and padded pixels; got {planned.row_tiles} tiles"
    elif desc.stream_k and not 0 < planned.row_tiles * planned.x_loads < NARROW_LIMIT:
        yield "needs a tap in every phase, and fewer than 2^31 loads, for stream_k"
