"""What the operators' algorithms share: the dtypes that they take, and how axes become loops."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from plugdnn.backend import (
    Context,
    Kernel,
    Launch,
    Loop,
    Native,
    Operand,
    Problem,
    Setup,
    merge_axes,
)

from ..job import BoundAtAnyBatch, Job, JobLaunch, SharedAlgorithm, threads_for, whole_bytes

_GRAIN = 1 << 13  # values that are worth a thread
TASK_VALUES = 1 << 13
_ELEMENTS = {
    "float32": "F32", "float16": "F16", "bfloat16": "BF16", "qint8": "I8", "quint8": "U8",
    "int8": "I8", "uint8": "U8", "bool": "U8", "int32": "I32", "int64": "I64",
    "qfloat8_e4m3": "E4M3", "qfloat8_e5m2": "E5M2",
}  # fmt: skip
# cut(struct, length) rewrites a copy of a job for a shorter axis.
Cut = Callable[[Any, int], None]


class TiledOperator(SharedAlgorithm[Any]):
    """It packs nothing, so one kernel can be bound to any sizes, strides and scales."""

    def native(self, problem: Problem, context: Context) -> Native:
        return Native(dtypes=whole_bytes(problem))

    def objections(self, problem: Any, context: Context) -> Iterator[str]:
        for name, operand in problem.operands.items():
            if operand.dtype.name not in _ELEMENTS and operand.dtype.bits != 4:
                yield f"has no kernel for {name} in {operand.dtype.name}"

    def build(self, setup: Setup) -> Kernel:
        first, context = Job(self.load()), setup.context
        return TiledKernel(
            self,
            lambda problem: self.launch(Job(first.module, first), problem, context),
            lambda problem: self.workspace(problem, setup.variant, context),
        )

    def launch(self, job: Job, problem: Any, context: Context) -> JobLaunch:
        """Fill in the job for this problem."""
        raise NotImplementedError

    def finished(self, launch: JobLaunch, problem: Any) -> Launch:
        """With whatever Python must do around the job."""
        return launch

    def cut(self, struct: Any, problem: Any, axes: Mapping[str, int]) -> Cut | None:
        """For `Kernel.shortener`. A walk can be cut if the axis is the outermost of one loop."""
        name = "out" if "out" in axes else next(iter(axes))
        operand, sizes = problem.operands[name], list(struct.walk.sizes)
        whole = operand.shape[axes[name]]
        extent, strides = whole * operand.logical_strides[axes[name]], getattr(struct, name).strides
        loops = [
            loop
            for loop in self.free_loops(struct, axes)
            if sizes[loop] >= whole and sizes[loop] * strides[loop] == extent != 0
        ]

        def cut(copy: Any, length: int) -> None:
            copy.walk.sizes[loops[0]] = sizes[loops[0]] // whole * length

        return cut if len(loops) == 1 else None

    def free_loops(self, struct: Any, changed: Collection[str]) -> range:
        """Those of the job's walk that may be cut short, with its other fields as they are.

        `changed` names the operands that get shorter.
        """
        return range(0)


class TiledKernel(BoundAtAnyBatch[Any]):
    def __init__(
        self,
        operator: TiledOperator,
        launch: Callable[[Any], JobLaunch],
        workspace: Callable[[Any], int] | None = None,
    ) -> None:
        super().__init__(lambda problem: operator.finished(launch(problem), problem), workspace)
        self._operator, self._launch = operator, launch

    def shortener(self, problem: Any, axes: Mapping[str, int]) -> Callable[[int], Launch] | None:
        whole = self._launch(problem)
        if (cut := self._operator.cut(whole.struct, problem, axes)) is None:
            return None

        def shortened(length: int) -> Launch:
            cut((launch := whole.copy()).struct, length)
            return self._operator.finished(launch, problem)

        return shortened


def threads_of(values: int, context: Context) -> int:
    """For work that is like reading and writing so many values."""
    return threads_for(values, _GRAIN, context)


def described(job: Job, name: str, operand: Operand, strides: Sequence[int]) -> tuple[object, ...]:
    """A `struct operand`."""
    dtype = operand.dtype
    element = getattr(job.module.lib, _ELEMENTS[dtype.name])
    if dtype.per_channel:
        return job.slot(name), element, 0, 1.0, strides
    return job.slot(name), element, dtype.zero_point, dtype.scale, strides


def absent(job: Job, value: float = 0.0) -> tuple[object, ...]:
    """A `struct operand` that reads as this value."""
    return -1, job.module.lib.F32, 0, value


def loops_over(
    axes: Iterable[int], shape: Sequence[int], strides: Sequence[Sequence[int]], least: int = 1
) -> list[Loop]:
    """At least so many merged loops over these axes, in the first operand's memory order."""
    order = sorted([(-abs(strides[0][axis]), axis) for axis in axes if shape[axis] > 1])
    loops = merge_axes(*[[each[axis] for _, axis in order] for each in (shape, *strides)])
    return [Loop(1, (0,) * len(strides))] * (least - len(loops)) + loops


def walk_of(loops: Sequence[Loop], rows: int, columns: int) -> tuple[object, ...]:
    """A `struct walk`."""
    return len(loops), [loop.size for loop in loops], rows, columns


def strides_of(loops: Sequence[Loop]) -> list[tuple[int, ...]]:
    """For each operand."""
    return list(zip(*[loop.strides for loop in loops], strict=True))


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple
