"""The host's side of rows.cuh."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from plugdnn.backend import Problem
from plugdnn_cuda.auxiliary import walk
from plugdnn_cuda.auxiliary.base import Arguments, Dispatch, source_for
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import ceil_div

_HELD_VALUES, _MOST_HELD = 32, 8  # of a thread: in all, and in vectors
_LEAST_THREADS, _MOST_THREADS = 128, 512


def row_dispatch(
    template: str,
    problem: Problem,
    shape: Sequence[int],
    strides: Mapping[str, Sequence[int]],
    axes: Collection[int],
    epsilon: float = 0,
    **settings: Any,
) -> Dispatch:
    """A row runs along `axes` of `shape`. `strides` are by operand, in the order of Role."""
    operands = [problem.operands.get(name) for name in strides]
    every = list(strides.values())
    first, *others = inner = walk.loops_over(axes, shape, every, leader=0)
    outer = walk.loops_over(set(range(len(shape))) - set(axes), shape, every, leader=0)
    rows, length = walk.count_of(outer), walk.count_of(inner)
    if 0 < abs(outer[0].strides[0]) < (abs(first.strides[0]) or math.inf):
        width, beside = 1, min(32, walk.power_of_two_from(outer[0].size))
    else:
        most = walk.elements_in_vector(*operands[:3])
        width, beside = walk.widest_vector(inner + outer, operands, most), 1
    loops = [walk.in_steps(first, width), *others, *outer]

    vectors, most_held = length // width, min(_HELD_VALUES // width, _MOST_HELD)
    lanes = min(walk.power_of_two_from(ceil_div(vectors, most_held)), _MOST_THREADS // beside)
    held = min(ceil_div(vectors, lanes), most_held)
    if problem.operator == "softmax":  # Its rows are often as long as the input, so vary.
        held = walk.power_of_two_from(held)
    threads = max(_LEAST_THREADS, lanes * beside)

    arguments = Arguments()
    for i, name in enumerate(strides):
        arguments.view(name, operands[i], first.strides[i], walk.strides_of(loops, i))
    arguments.divisors([loop.size for loop in loops])
    arguments.integers(vectors, rows).floats(1 / length, epsilon)
    source = source_for(
        template,
        problem.out,
        TYPES=tuple(map(type_of, operands)),
        ACCESSES=walk.accesses(first, operands, width),
        INNER=len(inner),
        OUTER=len(outer),
        VECTOR=width,
        LANES=lanes,
        HELD=held,
        BESIDE=beside,
        THREADS=threads,
        STREAMS=vectors > lanes * held,
        WIDE=max(rows * lanes, vectors) >= NARROW_LIMIT // 2,
        **settings,
    )
    return Dispatch(source, Grid(ceil_div(rows, threads // lanes), threads), arguments)
