"""cuda.attention.flash and cuda.attention.general."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from plugdnn.backend import AttentionProblem, Context, Layout, Loop, Native, Operand
from plugdnn_cuda.auxiliary import nibbles, walk
from plugdnn_cuda.auxiliary.base import (
    Arguments,
    AuxiliaryAlgorithm,
    Dispatch,
    source_for,
)
from plugdnn_cuda.common.images import VECTOR_BYTES, has_whole_chunks
from plugdnn_cuda.runtime.arguments import type_of
from plugdnn_cuda.runtime.device import Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import ceil_div, round_up

_MOST_LENGTH = 1 << 30
_MOST_FLASH_HEAD = 128
_TILE = 64
_PANEL_BYTES = _TILE * 128
_RESERVED_BYTES = 1024  # of shared memory, for each block


def _arguments(problem: AttentionProblem, tiles: int) -> Arguments:
    arguments, operands = Arguments(), problem.operands
    for name in ("q", "k", "v", "mask", "out"):
        *strides, step = operands[name].logical_strides if name in operands else (0,) * 4
        arguments.view(name, operands.get(name), step, strides)
    _, heads, queries, head_size = problem.x.shape
    _, groups, keys, value_size = operands["v"].shape
    arguments.divisors((tiles, heads, heads // groups))
    return arguments.integers(queries, keys, head_size, value_size).floats(problem.scale)


class _Attention(AuxiliaryAlgorithm[AttentionProblem]):
    def objections(self, problem: AttentionProblem, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if (size := max(*problem.x.shape, *problem.operands["v"].shape)) > _MOST_LENGTH:
            yield f"takes sizes of up to 2^30; got {size}"


class General(_Attention):
    name = "cuda.attention.general"
    summary = "Tiles of float32 arithmetic, for any types and head sizes; stores no scores"
    priority = 30

    def dispatches(
        self, problem: AttentionProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        operands = problem.operands
        batch, heads, queries, value_size = problem.out.shape
        parts = min(ceil_div(value_size, _TILE), 2)
        tiles = ceil_div(queries, _TILE) * ceil_div(value_size, parts * _TILE)
        source = source_for(
            "attention/general.cu",
            problem.out,
            QUERY=type_of(operands["q"]),
            KEY=type_of(operands["k"]),
            VALUE=type_of(operands["v"]),
            MASK=type_of(operands.get("mask")),
            CAUSAL=problem.causal,
            PARTS=parts,
            WIDE=False,
        )
        return [Dispatch(source, Grid(batch * heads * tiles, 256), _arguments(problem, tiles))]


def _row_vectors(operand: Operand, most: int) -> tuple[int, str]:
    """How many elements of a row move at once, and their Access."""
    loops = [Loop(n, (s,)) for n, s in zip(operand.shape, operand.logical_strides, strict=True)]
    width = walk.widest_vector(loops[::-1], [operand], most)
    return width, walk.accesses(loops[-1], [operand], width)[0]


def tensor_core_objections(problem: AttentionProblem) -> Iterator[str]:
    types = [operand.dtype.name for _, operand in problem.inputs[:3]]
    if set(types) not in ({"float16"}, {"bfloat16"}):
        yield f"needs q, k and v all in float16 or all in bfloat16; got {', '.join(types)}"
    for size in sorted({problem.x.shape[3], problem.out.shape[3]}):
        if size % 8 or size > _MOST_FLASH_HEAD:
            yield f"needs head sizes in multiples of 8, up to {_MOST_FLASH_HEAD}; got {size}"


class Flash(_Attention):
    """A variant is the instruction, the queries of a block and the stages, as in wgmma-128x3."""

    name = "cuda.attention.flash"
    summary = "Fused on tensor cores with a running softmax, for 16-bit heads of up to 128"
    priority = 60

    def native(self, problem: AttentionProblem, context: Context) -> Native:
        scattered = (name for name, each in problem.inputs[:3] if not has_whole_chunks(each))
        layouts = dict.fromkeys(scattered, Layout.logical(4))
        return replace(nibbles.widened(problem), layouts=layouts, alignment=VECTOR_BYTES)

    def objections(self, problem: AttentionProblem, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        yield from tensor_core_objections(problem)
        yield from gpu_of(context).hardware.tensor_core_objections(problem.x.dtype)

    def variants(self, problem: AttentionProblem, context: Context) -> list[str]:
        hardware = gpu_of(context).hardware
        engines = ["wgmma"] * hardware.is_hopper + ["mma"]
        tiles = ("64x1", "128x1") if hardware.is_turing else ("64x2", "128x3")
        every = (f"{engine}-{tile}" for engine in engines for tile in tiles)
        limit = hardware.shared_bytes - _RESERVED_BYTES
        return [v for v in every if self.dispatches(problem, v, hardware)[0].grid[2] <= limit]

    def dispatches(
        self, problem: AttentionProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        engine, _, tile = variant.partition("-")
        rows, stages = map(int, tile.split("x"))
        q, out, mask = problem.x, problem.out, problem.operands.get("mask")
        batch, heads, queries, value_size = out.shape
        head, value = (
            round_up(q.shape[3], 16),
            round_up(value_size, 64 if engine == "wgmma" else 16),
        )
        stage_bytes = (ceil_div(head, 64) + ceil_div(value, 64)) * _PANEL_BYTES
        shared_bytes = stages * stage_bytes + rows * (max(2 * head, out.itemsize * value) + 16)
        threads_by_registers = 512 if head + value <= 128 and stages > 1 else 256
        blocks = hardware.shared_bytes // (shared_bytes + _RESERVED_BYTES)
        has_pairs = mask is not None and _row_vectors(mask, 2) == (2, "adjacent")
        out_vector, out_access = _row_vectors(out, walk.elements_in_vector(out))
        source = source_for(
            "attention/flash.cu",
            out,
            SRC=type_of(q),
            MASK=type_of(mask),
            CAUSAL=problem.causal,
            HEAD_SIZE=q.shape[3],
            VALUE_SIZE=value_size,
            HEAD=head,
            VALUE=value,
            WGMMA=engine == "wgmma",
            WARPS=rows // 16,
            STAGES=stages,
            BLOCKS=max(1, min(blocks, threads_by_registers // (2 * rows))),
            SCALES_FIRST=problem.scale < 2.0**-100 or bool(mask and mask.dtype.is_float),
            PRECISE=out.itemsize == 4 or (q.dtype.name, out.dtype.name) == ("bfloat16", "float16"),
            MASK_ACCESS="adjacent" if has_pairs else "scattered",
            MASK_ROWS=bool(mask and mask.logical_strides[2]),
            OUT_VECTOR=out_vector,
            TO=out_access,
            WIDE=False,
        )
        tiles = ceil_div(queries, rows)
        grid = Grid(batch * heads * tiles, 2 * rows, shared_bytes)
        return [Dispatch(source, grid, _arguments(problem, tiles))]
