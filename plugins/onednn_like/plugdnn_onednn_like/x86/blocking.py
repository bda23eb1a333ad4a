"""Cutting a GEMM into blocks that fit the caches, and into tasks that keep every thread busy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from plugdnn.backend import Context, Fused, Operand

from ..common.job import F
from ..common.rebinding import batch_of
from . import machine
from .algorithm import FusedAlgorithm, KernelConfig, LaneType, Tasks, lane_type_for, threads
from .geometry import Geometry, Repeat
from .sizes import ceil_div, even_share, odd_lines, round_up

# Sized for 512 KiB of L2 cache, the least that a core with AVX2 is likely to have.
_SUMS_BYTES, _LEAN_SUMS_BYTES = 192 << 10, 8 << 10
_FRESH_BYTES = 136 << 10  # of panels that a task packs for itself
_RESIDENT_BYTES = 128 << 10  # of weights that stay in cache while x streams past
_XEON_RESIDENT_BYTES = 256 << 10  # Its L2 has at least 1 MiB.
# A thread with so many rows hides the reading of all the weights, and then finds its x in its own
# cache, where the layer before left it.
_OWN_ROWS = 48
_MOST_SEGMENTS = 64
_SHALLOW = 48  # terms of a sum, so few that a task needs more rows to pay for its start
_GROUP = 16  # values that gemm/screening.h checks together


class Feed(IntEnum):
    """`enum feed`."""

    DIRECT = 0
    STAGED = 1
    LINES = 2


class Blocks(NamedTuple):
    """At most how many rows, and how many K lanes of the sum, a task holds at once."""

    rows: int
    depth: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.depth}"


USUAL, DEEP, TALL = Blocks(96, 512), Blocks(48, 1024), Blocks(192, 256)
LARGE = Blocks(192, 1024)
LEAN = Blocks(24, 128)  # Its scratch fits on the stack, so it needs no workspace.
BLOCKS = {str(blocks): blocks for blocks in (LARGE, USUAL, DEEP, TALL, LEAN)}


class Product(NamedTuple):
    """A `struct product`."""

    conv: Geometry
    feed: Feed
    segments: int
    k_lanes: int
    block_segments: int
    block_k_lanes: int
    narrow: bool = False
    block_rows: int = 1
    block_panels: int = 1
    step_bytes: int = 0
    packed_offset: int = 0
    matrix_bytes: int = 0
    packed_together: int = 1
    fetches_x: bool = False
    fetches_out: bool = False

    @property
    def depth(self) -> int:
        """The K lanes in one block of the sum."""
        return self.block_segments * self.block_k_lanes

    @property
    def panel_bytes(self) -> int:
        """The most that one block of one panel takes."""
        return (self.depth + 1) * self.step_bytes

    @property
    def depth_blocks(self) -> int:
        segments = ceil_div(self.segments, self.block_segments)
        return max(1, segments * ceil_div(self.k_lanes, self.block_k_lanes))


def is_screened(lane_type: LaneType) -> bool:
    return lane_type is LaneType.BYTES and machine.current().screens


def gemm_lane_type(problem: Fused, channels: int) -> LaneType:
    """Without VNNI, bytes need a plan's symmetric weights, and channels that fill their groups."""
    w = problem.w
    symmetric = problem.is_integer and w.dtype.is_signed and not w.dtype.has_zero_point
    fills = channels >= _GROUP and 3 * round_up(channels, _GROUP) < 4 * channels
    screens = machine.current().screens and symmetric and w.constant and fills
    return LaneType.BYTES if screens else lane_type_for(problem)


def cut_sum(conv: Geometry, feed: Feed, lane_type: LaneType, depth: int) -> Product:
    line = conv.axes[2].taps if feed is Feed.LINES else 1
    segments, k_lanes = conv.taps // line, lane_type.needed(line * conv.in_channels)
    if is_screened(lane_type):  # A block must also fit as words.
        k_lanes, depth = round_up(k_lanes, _GROUP // 4), depth // 2
    if k_lanes > depth:
        return Product(conv, feed, segments, k_lanes, 1, even_share(k_lanes, depth, 16))
    # A segment's pointers take room too, however few its K lanes.
    together = even_share(max(segments, 1), min(depth // max(k_lanes, 4), _MOST_SEGMENTS))
    return Product(conv, feed, segments, k_lanes, together, k_lanes)


def share_out(
    rows: int, most_rows: int, panels: int, most_panels: int, repeats: int, team: int, bias: float
) -> tuple[int, int]:
    """A task's rows and panels. Rows are split first while they outnumber `bias` per panel."""
    together = machine.current().tile_panels
    spans = ceil_div(panels, together)
    most_spans = spans if most_panels >= panels else max(1, most_panels // together)
    down, across = ceil_div(rows, most_rows), ceil_div(spans, most_spans)
    while (tasks := repeats * down * across) % team and tasks < 8 * team:
        if across < spans and rows / down < bias * panels / across:
            across += 1
        elif down < rows:
            down += 1
        else:
            break
    return ceil_div(rows, down), min(panels, ceil_div(spans, across) * together)


def _is_narrow(conv: Geometry, feed: Feed, is_integer: bool) -> bool:
    """Whether narrow.h can take it, and would be faster."""
    lanes = machine.current().lanes
    if is_integer and lanes == 16 and machine.current().vnni:  # Half a panel of bytes is faster.
        return False
    whole_vectors = conv.in_channels % (lanes << is_integer) == 0 and feed is not Feed.LINES
    return whole_vectors and conv.out_channels <= min(lanes, 6)


def is_matrix(conv: Geometry, x: Operand) -> bool:
    """Whether the rows of the GEMM are all of x, in the order in which it lies."""
    line = conv.axes[2]
    dense = line.x_stride == conv.in_channels * x.itemsize
    return dense and conv.taps == 1 and line.sizes.is_pointwise and line.outputs == conv.pixels


def _with_weights(p: Product, problem: Fused, lane_type: LaneType) -> Product:
    """With the size of its packed weights, and what is fetched ahead."""
    steps = p.segments * p.k_lanes + p.depth_blocks * (lane_type is LaneType.BYTES)
    size = steps * ceil_div(p.conv.out_channels, machine.current().panel) * p.step_bytes
    if is_screened(lane_type):  # with a `struct limits`
        size += round_up(_GROUP + 12 * p.segments * p.k_lanes, 64)
    cpu, matrix = machine.current(), is_matrix(p.conv, problem.x)
    one_pass = p.depth_blocks == 1 and p.depth > 0
    widens = p.feed is Feed.LINES or (matrix and p.conv.out_channels >= p.conv.in_channels)
    return p._replace(
        matrix_bytes=size,
        fetches_x=one_pass and matrix and size <= _RESIDENT_BYTES,
        fetches_out=one_pass and widens and cpu.is_xeon and size <= _XEON_RESIDENT_BYTES,
    )


# cut(pixels, turns, team) gives a product's fields, and the parts of a thread's scratch.
Cut = Callable[[int, int, int], tuple[dict[str, Any], dict[str, int]]]


def _output_cutter(p: Product, problem: Fused, blocks: Blocks, widens: bool, screens: bool) -> Cut:
    """Finds a task's rows and panels. If the sum has several blocks, their sums wait in cache."""
    cpu, waits = machine.current(), p.depth_blocks > 1
    panels, span = ceil_div(p.conv.out_channels, cpu.panel), cpu.tile_panels
    room = (_LEAN_SUMS_BYTES if blocks is LEAN else _SUMS_BYTES) // cpu.panel_bytes
    lies_across = p.conv.w_out_stride == problem.w.itemsize and not problem.w.constant
    fresh = _FRESH_BYTES // p.panel_bytes if lies_across and blocks is not LEAN else 1
    most_together = max(1, fresh // span) * span
    panel_bytes = p.panel_bytes * (2 if screens else widens or not problem.w.constant)
    staged_bytes, screened_bytes = odd_lines(4 * p.depth), odd_lines(8 * p.depth) * screens
    is_direct = p.feed is Feed.DIRECT

    def cut(pixels: int, turns: int, team: int) -> tuple[dict[str, Any], dict[str, int]]:
        most_panels = max(1, room // min(blocks.rows, pixels)) if waits else panels
        bias = 0 if pixels >= _OWN_ROWS * team else cpu.panel
        rows, across = share_out(pixels, blocks.rows, panels, most_panels, turns, team, bias)
        # Whole tiles would leave the last of a few tasks short, and its thread idle.
        is_few = team > 1 and pixels < 8 * team * rows
        rows = min(blocks.rows, round_up(rows, 2 if is_few else cpu.tile_rows), pixels)
        together, even_rows = min(across, most_together), rows + rows % 2
        scratch = {
            "table": 8 * even_rows * p.block_segments,
            "positions": 16 * even_rows,
            "staged": (1 if is_direct else even_rows) * staged_bytes,
            "sums": even_rows * (across if waits else min(across, span)) * cpu.panel_bytes,
            "panel": together * panel_bytes,
            "fresh": (even_rows + 2) * screened_bytes,
        }
        return {"block_rows": rows, "block_panels": across, "packed_together": together}, scratch

    return cut


class GemmAlgorithm(FusedAlgorithm[F]):
    """Runs gemm.h. Its variants are Blocks."""

    keeps_halves = False  # A plan's 16-bit weights are widened on each run, not when packed.

    def blocks_for(self, problem: Fused, conv: Geometry) -> list[str]:
        """With AVX-512, a task's fixed costs count double, and L2 has room for more rows of x."""
        large = machine.current().lanes == 16 and self.feed(problem, conv) is not Feed.STAGED
        large &= not is_screened(self.lane_type(problem, conv))
        offered = [blocks for blocks in BLOCKS.values() if large or blocks is not LARGE]
        if not large and conv.taps * conv.in_channels <= _SHALLOW:
            offered.sort(key=lambda blocks: blocks is not TALL)
        return list(map(str, offered))

    def lane_type(self, problem: Fused, conv: Geometry) -> LaneType:
        lane_type = gemm_lane_type(problem, conv.in_channels)
        narrow = _is_narrow(conv, Feed.DIRECT, problem.is_integer)
        return min(lane_type, LaneType.WORDS) if narrow else lane_type

    def feed(self, problem: Fused, conv: Geometry) -> Feed:
        """x is read in place if it holds whole K lanes already, or if screening copies it."""
        x, lane_type = problem.x, self.lane_type(problem, conv)
        if lane_type is LaneType.BYTES:
            whole = not x.dtype.is_signed and conv.in_channels % 4 == 0
            as_k_lanes = whole or is_screened(lane_type)
        else:
            as_k_lanes = x.dtype.name == "float32"
        contiguous = conv.x_channel_stride == x.itemsize or conv.in_channels == 1
        return Feed.DIRECT if as_k_lanes and contiguous else Feed.STAGED

    def gemm(
        self,
        problem: Fused,
        convs: Sequence[Geometry],
        repeats: Sequence[Repeat],
        variant: str,
        context: Context,
    ) -> KernelConfig:
        cpu, lane_type, blocks = (
            machine.current(),
            self.lane_type(problem, convs[0]),
            BLOCKS[variant],
        )
        narrow = _is_narrow(convs[0], self.feed(problem, convs[0]), problem.is_integer)
        halves = self.keeps_halves and problem.w.constant and problem.w.dtype.bits == 16
        matrices = math.prod(r.turns for r in repeats if r.matrix)
        products, packed_bytes = [], 0
        for conv in convs:
            p = cut_sum(conv.in_long_lines(), self.feed(problem, conv), lane_type, blocks.depth)
            p = p._replace(
                narrow=narrow,
                step_bytes=4 * conv.out_channels if narrow else cpu.panel_bytes,
                packed_offset=packed_bytes,
            )
            products.append(p := _with_weights(p, problem, lane_type))
            packed_bytes += matrices * p.matrix_bytes
        own_batch, team_for = batch_of(problem), threads(problem, context)
        own_turns = math.prod(r.turns for r in repeats)
        # A matmul's batch is its outermost loop, if it has any. Otherwise it is among the rows.
        repeats_batch = convs[0].batch != own_batch and bool(repeats)
        conv_batch = 1 if repeats_batch else own_batch
        cutters = [
            (
                p.conv,
                p.conv.pixels // conv_batch,
                _output_cutter(p, problem, blocks, halves, is_screened(lane_type)),
            )
            for p in products
        ]

        def tasks(batch: int) -> Tasks:
            team, turns, fields = team_for(batch), own_turns, {}
            if repeats_batch:
                turns, fields = turns // own_batch * batch, {"repeats": [{"count": batch}]}
                batch = 1
            items, rereads = [], turns > matrices
            scratch: dict[str, int] = {}
            for conv, item_pixels, cut in cutters:
                item, needs = cut(pixels := batch * item_pixels, turns, team)
                item["conv"] = conv.resized(conv_batch, batch)
                items.append(item)
                scratch = {n: max(scratch[n], needs[n]) for n in needs} if scratch else needs
                rereads |= pixels > item["block_rows"]
            return Tasks(team, fields, scratch, items, rereads)

        counts = {"halves": halves, "repeat_count": len(repeats), "product_count": len(products)}
        return KernelConfig(
            "gemm", "gemm_job", {**counts, "repeats": list(repeats)}, tasks, lane_type,
            array=("products", "product", products),
            packs_halves=halves,
            packed_bytes=max(packed_bytes, 64),
            packs_each_run=not problem.w.constant and blocks is not LEAN,
        )  # fmt: skip
