"""Choosing among the three methods of normalize.h."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from plugdnn.backend import Context, Loop, NormalizeProblem

from ..epilogue import opcode
from ..job import Job, JobLaunch
from .base import (
    TiledOperator,
    absent,
    described,
    loops_over,
    rounded_up,
    strides_of,
    threads_of,
    walk_of,
)

_TILE, _MOST_ROWS, _MOST_CHANNELS = 4096, 64, 512
_NAMES = ("x", "z", "weight", "bias", "out")
_Strides = Sequence[Sequence[int]]


class Normalize(TiledOperator):
    summary = "Finds the statistics, and applies them while the values are still in the cache"
    takes_any_sizes = True

    def launch(self, job: Job, problem: NormalizeProblem, context: Context) -> JobLaunch:
        lib, threads = job.module.lib, threads_of(problem.out.size, context)
        strides = [_strides(problem, name) for name in _NAMES]
        if by_channels := _channels_last(problem, strides, threads):
            method, outer, (loops, rows, columns) = lib.CHANNELS_LAST, 1, by_channels
        else:
            sets, values = _split(problem, strides)
            outer, columns = len(sets), min(values[-1].size, _TILE)
            shares_weights = not any(loop.strides[2] or loop.strides[3] for loop in sets)
            if len(values) == 1 and values[0].size <= _TILE and shares_weights:
                method, loops = lib.SHORT_ROWS, sets + values
                rows = min(max(_TILE // 2 // rounded_up(columns, 16), 1), _MOST_ROWS)
            else:
                padding = [Loop(1, (0,) * len(_NAMES))] * (len(values) == 1)
                method, loops, rows = lib.ANY_AXES, sets + padding + values, _TILE // columns
        fields: dict[str, object] = {
            "threads": threads,
            "method": method,
            "outer": outer,
            "centres": problem.kind != "rms",
            "group_channels": problem.x.shape[problem.axis] // problem.groups,
            "epsilon": problem.epsilon,
            "activation": -1,
            "walk": walk_of(loops, rows, columns),
        }
        for name, alpha, beta, _ in problem.post_ops:
            fields |= {
                "activation": opcode(job.module, f"OP_{name.upper()}", float_version=True),
                "alpha": alpha,
                "beta": beta,
            }
        for name, each in zip(_NAMES, strides_of(loops), strict=True):
            operand = problem.operands.get(name)
            fields[name] = (
                described(job, name, operand, each) if operand else absent(job, name == "weight")
            )
        return job.launch(job.module.operators.normalize, "normalize_job", fields)

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        return range(struct.outer)


def _strides(problem: NormalizeProblem, name: str) -> tuple[int, ...]:
    """Along each of x's axes."""
    rank, operand = problem.x.rank, problem.operands.get(name)
    if operand is None:
        return (0,) * rank
    before = problem.axis if name in ("weight", "bias") else 0
    return (0,) * before + operand.logical_strides + (0,) * (rank - before - operand.rank)


def _split(problem: NormalizeProblem, strides: _Strides) -> tuple[list[Loop], list[Loop]]:
    """The loops that choose a set of statistics, and those over its values."""
    shape, axis = problem.x.shape, problem.axis
    if problem.kind == "group":
        width = shape[1] // problem.groups
        shape, axis = (shape[0], problem.groups, width, *shape[2:]), 2
        strides = [(each[0], width * each[1], *each[1:]) for each in strides]
    return loops_over(range(axis), shape, strides), loops_over(
        range(axis, len(shape)), shape, strides
    )


def _channels_last(
    problem: NormalizeProblem, strides: _Strides, threads: int
) -> tuple[list[Loop], int, int] | None:
    """The loops and the tile, if this is a group norm whose groups are interleaved in memory."""
    if problem.kind != "group" or problem.groups == 1:
        return None
    batch, channels, *_ = shape = problem.x.shape
    *others, space = loops_over(range(2, len(shape)), shape, strides)
    width = channels // problem.groups
    if others or width > _MOST_CHANNELS or not abs(strides[0][1]) < abs(space.strides[0]):
        return None
    # The tile's height sets the order of the sums, so it must not depend on the threads.
    widest = min(channels, _MOST_CHANNELS // width * width)
    rows = min(_TILE // rounded_up(widest, 16), _MOST_ROWS)
    share = rounded_up(max(-(-channels // -(-threads // batch)), 16), width)
    images, across = (Loop(shape[a], tuple(each[a] for each in strides)) for a in (0, 1))
    return [images, space, across], rows, min(widest, share)
