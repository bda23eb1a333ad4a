"""The algorithm that applies an epilogue by itself, for wrappers that leave it unfused."""

from __future__ import annotations

import math
from collections.abc import Iterator

from plugdnn.backend import Context, Fused, Kernel, Launch, Native, Setup

from .epilogue import EpilogueViews
from .job import BoundAtAnyBatch, Job, SharedAlgorithm, threads_for, unknown_dtypes, whole_bytes

_GRAIN = 1 << 15  # outputs that are worth a thread


class StandaloneEpilogue(SharedAlgorithm[Fused]):
    summary = "Applies a bias and a tail to sums, in one vectorised pass"

    def native(self, problem: Fused, context: Context) -> Native:
        return Native(dtypes=whole_bytes(problem))

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        yield from unknown_dtypes(problem)

    def build(self, setup: Setup[Fused]) -> Kernel[Fused]:
        def bind(problem: Fused) -> Launch:
            job = Job(self.load())
            views = EpilogueViews(problem, job, extra=("x",))
            fields = {
                "threads": threads_for(problem.out.size, _GRAIN, setup.context),
                "positions": math.prod(views.sizes),
                "channels": views.channels,
                "sums": views.view("x"),
                "epilogue": views.epilogue(),
            }
            return job.launch(job.module.epilogue, "epilogue_job", fields)

        return BoundAtAnyBatch(bind)
