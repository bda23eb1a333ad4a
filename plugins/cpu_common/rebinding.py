"""A layer's job for another batch size or other scales: a copy, with a few fields rewritten."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from plugdnn import DType
from plugdnn.backend import Bound, Context, Fused, Problem, cached_property

from .epilogue import CHANNEL_PADDING, stays_finite
from .job import Job, threads_for

# Scales and their quotients in this range raise no floating-point error, and `stays_finite` holds.
_LOWEST_SCALE, _HIGHEST_SCALE = 2.0**-100, 2.0**80


def batch_of(problem: Problem) -> int:
    """A problem that has no batch counts as a batch of one."""
    return problem.x.shape[0] if problem.x.batched else 1


def threads_by_batch(
    problem: Problem, grain: int, context: Context, weight: int = 1
) -> Callable[[int], int]:
    """For each batch size, as many threads as have `grain` of the weighted operations each."""
    operations = weight * problem.operations // batch_of(problem)
    return lambda batch: threads_for(batch * operations, grain, context)


class JobRebinder(ABC):
    """A `Rebind`. `struct` is the job for `problem`, and `job` owns all that it points to.

    `epilogues` names the struct's fields that are a `struct epilogue`.
    """

    def __init__(
        self, problem: Problem, job: Job, runner: Any, struct: Any, epilogues: Sequence[str]
    ) -> None:
        self._problem, self._job, self._runner, self._struct = problem, job, runner, struct
        self._ctype, self._batch = job.module.ffi.typeof(struct), batch_of(problem)
        # The batch is part of the first position axis.
        self._positions = {n: getattr(struct, n).sizes[0] // self._batch for n in epilogues}

    @abstractmethod
    def resize(self, struct: Any, batch: int, job: Job) -> int | None:
        """Write all but the epilogues' sizes. Gives the workspace, or None if it cannot be done."""

    def set_zero_point(self, struct: Any, zero_point: int) -> None:
        """x's, for a job that has an epilogue."""
        raise NotImplementedError

    def __call__(self, batch: int | None, dtypes: Mapping[str, DType]) -> Bound | None:
        job = Job(self._job.module, self._job)
        struct = job.new(self._ctype, self._struct[0])
        workspace = self.resize(struct, batch, job) if batch else self._workspace
        if workspace is None:
            return None
        if batch:
            for name, positions in self._positions.items():
                getattr(struct, name).sizes[0] = batch * positions
        if dtypes and not self._rescale(struct, dtypes, job):
            return None
        return Bound(job.launch_on(self._runner, struct), workspace)

    def _rescale(self, struct: Any, dtypes: Mapping[str, DType], job: Job) -> bool:
        """False for scales so extreme that they may need another kind of epilogue."""
        if (scales := self._scales) is None:
            return False
        epilogues = [getattr(struct, name) for name in self._positions]
        for name, dtype in dtypes.items():
            if not scales.are_moderate(name, dtype):
                return False
            if name == scales.x_name:
                self.set_zero_point(struct, dtype.zero_point)
                job.keep(table := job.module.ffi.from_buffer("float[]", scales.table(dtype)))
                for epilogue in epilogues:
                    epilogue.scales = table
            else:
                for epilogue in epilogues:
                    view = epilogue.z if name == "z" else _own_operand(epilogue, name, job)
                    view.scale, view.zero_point = dtype.scale, dtype.zero_point
        return True

    @cached_property
    def _workspace(self) -> int | None:
        job = Job(self._job.module, self._job)
        return self.resize(job.new(self._ctype, self._struct[0]), self._batch, job)

    @cached_property
    def _scales(self) -> _Scales | None:
        problem = cast(Fused, self._problem)
        return _Scales(problem) if problem.is_raw or stays_finite(problem) else None


class _Scales:
    """What stays the same of an epilogue's scales, as the activations' change."""

    def __init__(self, problem: Fused) -> None:
        self.x_name, self._is_raw = problem.inputs[0][0], problem.is_raw
        self._out = np.float32(1) if self._is_raw else problem.out.dtype.scale
        weights = problem.per_channel(np.float32(1) if self._is_raw else problem.w.dtype.scale)
        self._weights: NDArray[np.float32] = np.pad(weights, (0, CHANNEL_PADDING), "edge")
        factors = [
            float(w) / y for w in (weights.min(), weights.max()) for y in (1, float(self._out))
        ]
        self._ranges = {
            self.x_name: (_LOWEST_SCALE / min(factors), _HIGHEST_SCALE / max(factors)),
            "z": (0, _HIGHEST_SCALE * float(self._out)),
        }

    def are_moderate(self, name: str, dtype: DType) -> bool:
        lowest, highest = self._ranges.get(name, (0, np.inf))
        return lowest < float(dtype.scale) < highest

    def table(self, x: DType) -> NDArray[np.float32]:
        """(sx * sw) / sy, or ones for raw sums."""
        return self._weights if self._is_raw else x.scale * self._weights / self._out


def _own_operand(epilogue: Any, name: str, job: Job) -> Any:
    """A post-op's `struct view`, in a copy of the post-ops that this epilogue now points to."""
    steps = list(epilogue.post_ops[0 : epilogue.post_op_count])
    epilogue.post_ops = copied = job.new("struct post_op[]", steps)
    return next(step.operand for step in copied if step.operand.slot == job.slot(name))
