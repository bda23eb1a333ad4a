"""The job of an embedding, and its report of an invalid index."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from plugdnn.backend import Context, GatherProblem, Launch, Loop, merge_axes

from ..job import Job, JobLaunch
from .base import TASK_VALUES, TiledOperator, described, strides_of, threads_of, walk_of


class Gather(TiledOperator):
    summary = "Checks the indices, and then copies or dequantises their rows"
    takes_any_sizes = True

    def launch(self, job: Job, problem: GatherProblem, context: Context) -> JobLaunch:
        indices, table, out, axis = problem.x, problem.table, problem.out, problem.axis
        before, after = table.logical_strides[:axis], table.logical_strides[axis + 1 :]
        loops = merge_axes(
            out.shape,
            (0,) * len(before) + indices.logical_strides + (0,) * len(after),
            before + (0,) * indices.rank + after,
            out.logical_strides,
        )
        single = [Loop(1, (0, 0, 0))]
        loops = single + loops + single * (not loops or loops[-1].strides[0] != 0)
        fields: dict[str, object] = {
            "threads": threads_of(out.size // 2, context),
            "keeps_bits": table.dtype == out.dtype,
            "entries": table.shape[axis],
            "entry_stride": table.logical_strides[axis],
            "walk": walk_of(loops, max(TASK_VALUES // loops[-1].size, 1), 1),
        }
        if table.dtype.per_channel:
            scales = np.ascontiguousarray(table.dtype.scale, np.float32)
            zero_points = np.ascontiguousarray(table.dtype.zero_point, np.int32)
            fields["scales"] = job.pointer("float", scales)
            fields["zero_points"] = job.pointer("int32_t", zero_points)
        for (name, operand), each in zip(problem.operands.items(), strides_of(loops), strict=True):
            fields[name] = described(job, name, operand, each)
        return job.launch(job.module.operators.gather, "gather_job", fields)

    def finished(self, launch: JobLaunch, problem: GatherProblem) -> Launch:
        ffi = self.load().ffi

        def checked(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
            invalid = ffi.new("int64_t *")  # It stays 0, which is in every table.
            launch(pointers, int(ffi.cast("uintptr_t", invalid)), stream)
            if invalid[0]:
                raise problem.index_error(invalid[0])

        return checked

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        return range(0 if "table" in changed else struct.walk.rank)
