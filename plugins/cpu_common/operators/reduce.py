"""The job of a reduction, which global pooling shares."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from plugdnn.backend import Context, Problem, ReduceProblem

from ..job import Job, JobLaunch
from .base import (
    TASK_VALUES,
    TiledOperator,
    described,
    loops_over,
    rounded_up,
    strides_of,
    threads_of,
    walk_of,
)

_MOST_OUTPUTS = 1024  # of a task
_SHORT = 8  # Runs shorter than this waste the vectors.


class Reduce(TiledOperator):
    summary = "Vectorised along whichever axis is contiguous, with long sums in float64"
    takes_any_sizes = True

    def launch(self, job: Job, problem: ReduceProblem, context: Context) -> JobLaunch:
        return reduction(job, problem, problem.kind, problem.axes, problem.out_strides, context)

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        return range(struct.walk.rank if struct.divisor == 1 else struct.kept)


def reduction(
    job: Job,
    problem: Problem,
    kind: str,
    axes: Sequence[int],
    out_strides: Sequence[int],
    context: Context,
) -> JobLaunch:
    x, out = problem.x, problem.out
    strides = (x.logical_strides, out_strides)
    kept = loops_over((axis for axis in range(x.rank) if axis not in axes), x.shape, strides)
    reduced = loops_over(axes, x.shape, strides)
    outputs, run, count = kept[-1], reduced[-1], math.prod(loop.size for loop in reduced)
    integers, threads = x.dtype.kind == "integer", threads_of(x.size // 2, context)
    is_denser = abs(outputs.strides[0]) < abs(run.strides[0])
    across = not integers and outputs.size >= _SHORT // 2 and (is_denser or run.size < _SHORT)
    if across:  # Wide tasks read whole rows, so they are split only to give each thread one.
        shares = -(-threads * outputs.size // out.size)
        width = rounded_up(-(-outputs.size // shares), 32)
    else:
        width = max(TASK_VALUES // count, 1)
    x_strides, out_strides = strides_of(kept + reduced)
    fields = {
        "threads": threads,
        "kind": getattr(job.module.lib, "FOLD_SUM" if kind == "mean" else f"FOLD_{kind.upper()}"),
        "kept": len(kept),
        "across": across,
        "integers": integers,
        "to_integer": out.dtype.kind == "integer",
        "to_bool": out.dtype.name == "bool",
        "divisor": count if kind == "mean" else 1,
        "walk": walk_of(kept + reduced, 1, min(width, _MOST_OUTPUTS)),
        "x": described(job, "x", x, x_strides),
        "out": described(job, "out", out, out_strides),
    }
    return job.launch(job.module.operators.reduce, "reduce_job", fields)
