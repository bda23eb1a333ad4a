"""The members of the family: each one's layout, instruction, filter and tiles."""

from __future__ import annotations

from typing import NamedTuple

from plugdnn.backend import Layout


class Tile(NamedTuple):
    """A block's pixels, channels and bytes of the sum per step; a warp's pixels and channels."""

    rows: int
    columns: int
    step_bytes: int
    warp_rows: int
    warp_columns: int

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    def __str__(self) -> str:
        return "{}x{}x{}_{}x{}".format(*self)


class Technique(NamedTuple):
    name: str
    summary: str
    engine: str  # by_threads, by_mma or by_wmma
    tiles: tuple[Tile, ...]
    priority: int
    bits: int = 8
    block: int = 4  # channels
    batch_first: bool = False
    group_bytes: int = 4  # of channels that the sum takes before the next tap
    filter_piece: int = 16  # 4 if it reads words of the filter in place, where they allow that
    unrolled: bool = False
    # With longer sums than this, converting to NHWC for cuda.conv.jit is faster on an H100.
    most_terms: int = 0

    def layout(self, rank: int) -> Layout:
        order = (*range(1, rank), 0) if self.batch_first else tuple(range(rank))
        return Layout(order, ((1, self.block),) if self.block > 1 else ())

    @property
    def block_bytes(self) -> int:
        return self.block * self.bits // 8

    @property
    def piece_bytes(self) -> int:
        return min(self.block_bytes, 16)


WMMA_SHAPES = {"16x16x16": 16, "32x8x16": 32, "8x32x16": 8}
UNROLLED_IMAGES = 32

_THREAD_TILES = (
    Tile(128, 128, 64, 64, 32),
    Tile(128, 64, 32, 64, 32),
    Tile(64, 128, 64, 64, 32),
    Tile(256, 32, 16, 64, 32),
    Tile(64, 64, 64, 32, 32),
    Tile(64, 32, 32, 32, 32),
    Tile(32, 64, 64, 16, 32),
    Tile(32, 32, 64, 8, 32),
)
_WMMA_TILES = (Tile(128, 128, 64, 64, 32), Tile(128, 64, 64, 32, 32), Tile(64, 64, 64, 32, 32))
_UNROLLED_TILES = (Tile(128, 128, 16, 64, 64), Tile(128, 64, 16, 64, 32), Tile(64, 64, 16, 32, 32))
_MMA_TILES = (
    Tile(128, 128, 64, 64, 64),
    Tile(128, 128, 128, 64, 64),
    Tile(256, 128, 64, 64, 64),
    Tile(128, 128, 64, 64, 32),
    Tile(256, 64, 64, 64, 64),
    Tile(128, 64, 64, 64, 32),
    Tile(64, 128, 64, 32, 64),
    Tile(64, 128, 128, 32, 64),
    Tile(64, 64, 64, 32, 32),
    Tile(128, 32, 64, 32, 32),
    Tile(32, 64, 128, 16, 32),
)
_NIBBLE_TILES = (
    Tile(128, 128, 32, 64, 32),
    Tile(128, 64, 32, 32, 32),
    Tile(64, 64, 32, 32, 32),
    Tile(32, 32, 32, 16, 32),
)

TECHNIQUES = (
    Technique(
        "dp4a_nchw4", "int8 implicit GEMM on dp4a, over NCHW4", "by_threads", _THREAD_TILES, 58
    ),
    Technique(
        "dp4a_chwn4",
        "int8 implicit GEMM on dp4a, over CHWN4, with the filter read in place",
        "by_threads", _THREAD_TILES, 58, batch_first=True, filter_piece=4,
    ),
    Technique(
        "imma_nchw4",
        "int8 implicit GEMM on WMMA, over NCHW4",
        "by_wmma", _WMMA_TILES, 67, most_terms=256,
    ),
    Technique(
        "imma_chwn4",
        "int8 implicit GEMM on WMMA, over CHWN4, with the filter read in place",
        "by_wmma", _WMMA_TILES, 64, batch_first=True, filter_piece=4,
    ),
    Technique(
        "imma_chwn4_reorder_filter",
        "int8 implicit GEMM on WMMA, over CHWN4, with the filter packed by 16 channels",
        "by_wmma", _WMMA_TILES, 67, batch_first=True, group_bytes=16, most_terms=256,
    ),
    Technique(
        "imma_chwn4_unroll_width",
        "int8 implicit GEMM on WMMA, over CHWN4; adjacent output columns share their inputs",
        "by_wmma", _UNROLLED_TILES, 63, batch_first=True, group_bytes=16, unrolled=True,
    ),
    Technique(
        "imma_nchw32",
        "int8 implicit GEMM on pipelined mma.sync, over NCHW32, with a packed filter",
        "by_mma", _MMA_TILES, 68, block=32, group_bytes=32, most_terms=1200,
    ),
    Technique(
        "wmma_uint4",
        "4-bit implicit GEMM on the 4-bit tensor-core instruction, over NCHW8",
        "by_mma", _NIBBLE_TILES, 66, bits=4, block=8,
    ),
    Technique(
        "inplace_matmul",
        "float32 implicit GEMM on FFMA, over NCHW, with no packing and no workspace",
        "by_threads", _THREAD_TILES, 66, bits=32, block=1, filter_piece=4, most_terms=64,
    ),
)  # fmt: skip
