"""The jobs of pooling and resizing, which see every image as N, D, H, W and C."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plugdnn.backend import Context, PoolProblem, Problem, ResizeProblem

from ..job import Job, JobLaunch
from .base import TiledOperator, described, threads_of
from .reduce import reduction

_POOL_TILE = 4096
_PLANAR_CHANNELS = 16  # of a tile, if they lie far apart
_ZERO, _ONE = np.zeros(1, np.int64), np.ones(1, np.int64)


def _in_job_order(values: Sequence[int], missing: int) -> tuple[int, ...]:
    return (values[0], *(missing,) * (5 - len(values)), *values[2:], values[1])


def _image_fields(job: Job, problem: Problem, rows: int, channels: int) -> dict[str, object]:
    fields: dict[str, object] = {
        name: described(job, name, operand, _in_job_order(operand.logical_strides, 0))
        for name, operand in problem.operands.items()
    }
    return fields | {"walk": (5, _in_job_order(problem.out.shape, 1), rows, channels)}


def _is_channels_last(problem: Problem) -> bool:
    return all(o.logical_strides[1] == o.itemsize for o in problem.operands.values())


class Pool(TiledOperator):
    summary = "Vectorised along the channels; a maximum with one scale in and out only moves bytes"

    def launch(self, job: Job, problem: PoolProblem, context: Context) -> JobLaunch:
        x, out, lib = problem.x, problem.out, job.module.lib
        is_max, space = problem.kind == "max", range(2, x.rank)
        if problem.window is None and math.prod(out.shape[2:]) == 1:
            kind = "max" if is_max else "mean"
            return reduction(job, problem, kind, space, out.logical_strides, context)
        spans = [(_ZERO, _ONE, _ONE, 1)] * (5 - x.rank) + [problem.spans(a - 2) for a in space]
        if problem.window:
            taps = math.prod(problem.window.kernel)
        else:
            taps = math.prod(-(-x.shape[a] // out.shape[a]) + 1 for a in space)
        channels = min(x.shape[1], 1024 if _is_channels_last(problem) else _PLANAR_CHANNELS)
        fields = _image_fields(job, problem, _POOL_TILE // channels, channels) | {
            "threads": threads_of(out.size * taps // 4, context),
            "kind": lib.FOLD_MAX if is_max else lib.FOLD_SUM,
            "keeps_levels": is_max and x.dtype.holds_integers and x.dtype == out.dtype,
            "most_taps": taps,
            "axes": [
                (*(job.pointer("int64_t", each) for each in span[:3]), span[3]) for span in spans
            ],
        }
        return job.launch(job.module.operators.pool, "pool_job", fields)


class Resize(TiledOperator):
    summary = "Resizes each source row once; nearest with one dtype in and out only moves bytes"

    def launch(self, job: Job, problem: ResizeProblem, context: Context) -> JobLaunch:
        x, out, null = problem.x, problem.out, job.module.ffi.NULL
        is_linear, is_last = problem.mode == "linear", _is_channels_last(problem)
        axes = [(job.pointer("int64_t", _ZERO),) * 2 + (null,)] * (5 - x.rank)
        for axis in range(x.rank - 2):
            lower, upper, weight = problem.taps(axis)
            weights = job.pointer("float", weight) if is_linear else null
            axes.append((job.pointer("int64_t", lower), job.pointer("int64_t", upper), weights))
        keeps_bits = not is_linear and is_last and x.dtype == out.dtype
        channels = (
            x.shape[1] if keeps_bits else min(x.shape[1], 128 if is_last else _PLANAR_CHANNELS)
        )
        fields = _image_fields(job, problem, 1, channels) | {
            "threads": threads_of(out.size, context),
            "keeps_bits": keeps_bits,
            "axes": axes,
        }
        return job.launch(job.module.operators.resize, "resize_job", fields)
