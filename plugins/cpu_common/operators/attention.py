"""The jobs of softmax and attention."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from plugdnn.backend import AttentionProblem, Context, Problem, SoftmaxProblem

from ..job import Job, JobLaunch
from .base import (
    Cut,
    TiledOperator,
    absent,
    described,
    loops_over,
    rounded_up,
    strides_of,
    threads_of,
    walk_of,
)

_LONGEST_ROW, _SOFTMAX_TILE, _MOST_ROWS = 8192, 2048, 64
_PANEL = 64  # queries, of which every instruction set's panel is a divisor
_BLOCK_QUERIES, _TILE_KEYS = 256, 72
_OPERATIONS_PER_VALUE = 32  # that take as long as moving one


class Softmax(TiledOperator):
    summary = "Keeps each row in the L1 cache for its three passes"
    takes_any_sizes = True

    def launch(self, job: Job, problem: SoftmaxProblem, context: Context) -> JobLaunch:
        x, out, axis = problem.x, problem.out, problem.axis
        strides = (x.logical_strides, out.logical_strides)
        loops = loops_over((a for a in range(x.rank) if a != axis), x.shape, strides)
        loops += loops_over([axis], x.shape, strides)
        columns = min(x.shape[axis], _LONGEST_ROW)
        # Rows that lie across memory are transposed on the way, which takes many at once.
        tile = _SOFTMAX_TILE if strides[0][axis] == x.itemsize else _LONGEST_ROW
        rows = min(max(tile // rounded_up(columns, 16), 1), _MOST_ROWS)
        x_strides, out_strides = strides_of(loops)
        fields = {
            "threads": threads_of(x.size * 2, context),
            "log": problem.log,
            "walk": walk_of(loops, rows, columns),
            "x": described(job, "x", x, x_strides),
            "out": described(job, "out", out, out_strides),
        }
        return job.launch(job.module.operators.softmax, "softmax_job", fields)

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        return range(struct.walk.rank - 1)


class Attention(TiledOperator):
    summary = "Both products in registers, with an online softmax over tiles of keys"
    takes_any_sizes = True

    def workspace(self, problem: Problem, variant: str, context: Context) -> int:
        return attention_threads(problem, context) * self.runner(problem, context)[1]

    def runner(self, problem: Problem, context: Context) -> tuple[Any, int]:
        """The kernel, and the bytes that each thread needs for it."""
        return self.load().operators.attention, tile_bytes(problem)

    def launch(self, job: Job, problem: AttentionProblem, context: Context) -> JobLaunch:
        batch, heads, queries, head_size = problem.x.shape
        _, groups, keys, value_size = problem.operands["v"].shape
        threads = attention_threads(problem, context)
        runner, thread_bytes = self.runner(problem, context)
        blocks = max(
            -(-queries // _most_queries(problem)), -(-2 * (threads - 1) // (batch * heads))
        )
        fields: dict[str, object] = {
            "threads": threads,
            "causal": problem.causal,
            "scale": problem.scale,
            "batch": batch,
            "heads": heads,
            "groups": groups,
            "queries": queries,
            "keys": keys,
            "head_size": head_size,
            "value_size": value_size,
            "block_queries": rounded_up(-(-queries // blocks), _PANEL),
            "tile_keys": tile_keys(keys),
            "thread_bytes": thread_bytes,
            "packed_offset": tile_bytes(problem) - 64,
            "mask": absent(job),
        }
        for name, operand in problem.operands.items():
            fields[name] = described(job, name, operand, operand.logical_strides)
        return job.launch(runner, "attention_job", fields)

    def cut(self, struct: Any, problem: Any, axes: Mapping[str, int]) -> Cut | None:
        def cut(copy: Any, length: int) -> None:
            if "q" in axes:
                copy.queries = length
            if "k" in axes:
                copy.keys, copy.tile_keys = length, tile_keys(length)

        return cut if all(axes.get(name, -2) == -2 for name in "qkv") else None


def attention_threads(problem: Problem, context: Context) -> int:
    return threads_of(problem.operations // _OPERATIONS_PER_VALUE, context)


def tile_keys(keys: int) -> int:
    return rounded_up(-(-keys // -(-keys // _TILE_KEYS)), 6)


def _most_queries(problem: Problem) -> int:
    """Of a block, whose queries and sums should stay in the L2 cache."""
    features = problem.x.shape[3] + problem.out.shape[3]
    return min(max((64 << 10) // features // _PANEL, 1) * _PANEL, _BLOCK_QUERIES)


def tile_bytes(problem: Problem) -> int:
    """Tiles of k, v, the scores and the mask, and then the panels, as attention.h lays them out."""
    sizes = problem.x.shape[3], problem.out.shape[3]
    pitches = sum(rounded_up(size, 16) + 16 for size in sizes) + 2 * _PANEL
    queries = min(_most_queries(problem), rounded_up(problem.x.shape[2], _PANEL))
    return 4 * ((_TILE_KEYS + 4) * pitches + queries * (sum(sizes) + 6)) + 64
