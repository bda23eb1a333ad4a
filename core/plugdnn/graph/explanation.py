"""What a model runs for some inputs: its steps, their algorithms, its memory and their times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from plugdnn.backend import Device, Options, median_seconds, printable
from plugdnn.graph.execution.executor import Executor
from plugdnn.graph.execution.launching import LaunchList, NativeCall
from plugdnn.graph.ir import Node


class StepInfo(NamedTuple):
    name: str  # the model's own, of the layer that the step computes
    operator: str
    algorithms: tuple[str, ...]  # with wrappers' children; none if its framework runs it
    dtypes: str
    shape: tuple[int, ...]
    operations: int
    nbytes: int  # read and written
    seconds: float | None = None


@dataclass(frozen=True)
class ModelExplanation:
    """A text to print, which also has its figures."""

    steps: list[StepInfo]
    arena_bytes: int
    live_bytes: int  # the most that one step needs, which no arena can go below
    weight_bytes: int

    @property
    def seconds(self) -> float | None:
        """The sum of the steps' times, if they were measured."""
        times = [step.seconds for step in self.steps if step.seconds is not None]
        return sum(times) if times else None

    def __str__(self) -> str:
        is_timed = self.seconds is not None
        rows = [["step", "operator", "dtypes", "output", *["us"] * is_timed, "algorithms"]]
        for step in self.steps:
            time = ["" if step.seconds is None else f"{1e6 * step.seconds:.1f}"] * is_timed
            names = " ".join(name.partition(":")[0] for name in step.algorithms) or "(fallback)"
            output = "x".join(map(str, step.shape))
            rows.append(
                [
                    printable(step.name)[-48:],
                    printable(step.operator),
                    step.dtypes,
                    output,
                    *time,
                    names,
                ]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = f" in {1e3 * self.seconds:.3f} ms" if self.seconds is not None else ""
        lines.append(
            f"{len(self.steps)} steps{total}; weights {self.weight_bytes / 1e6:.1f} MB, arena "
            f"{self.arena_bytes / 1e6:.1f} MB, of which one step needs at most "
            f"{self.live_bytes / 1e6:.1f} MB"
        )
        return "\n".join(lines)

    __repr__ = __str__


def explain(
    executor: Executor, arrays: Sequence[Any], options: Options, timed: bool
) -> ModelExplanation:
    steps: list[StepInfo] = []
    memory = [(0, 0)]

    def observe(part: NativeCall | Node, addresses: list[int]) -> None:
        if isinstance(part, Node):
            steps.append(StepInfo(part.name, part["kind"], (), "", (), 0, 0))
            return
        memory.append((part.bound.arena_bytes, max(part.bound.live())))
        times = iter(_times(part, addresses, executor.device) if timed else ())
        for place, plan in enumerate(part.bound.plans):
            if plan is not None:
                step, problem = part.bound.steps[place], part.bound.problem(place)
                dtypes = f"{problem.x.dtype.name} -> {problem.out.dtype.name}"
                nbytes = sum(o.size * o.dtype.bits // 8 for o in problem.operands.values())
                labels, shape = tuple(plan.steps), problem.out.shape
                info = (
                    step.node.name,
                    step.operator,
                    labels,
                    dtypes,
                    shape,
                    problem.operations,
                    nbytes,
                )
                steps.append(StepInfo(*info, next(times, None)))

    executor.observe(arrays, options, observe)
    weights = sum(_bytes_held(node) for node in executor.graph.nodes if node.is_constant)
    return ModelExplanation(steps, *max(memory), weights)


def _times(call: NativeCall, addresses: list[int], device: Device) -> list[float]:
    """Each step runs after those before it, and so on its real data."""
    kept = call.allocate_results(addresses), call.new_arena()
    launch_list = LaunchList(call.bound, kept[1].address)
    device.synchronize()
    launch_list.run(addresses, 0)
    runs = [
        partial(launch, pointers, workspace) for launch, pointers, workspace in launch_list.calls
    ]
    if device.replays:
        return [device.seconds([run]) for run in runs]
    return median_seconds([partial(run, 0) for run in runs], seconds=0.5)


def _bytes_held(constant: Node) -> int:
    """Scales for groups are too many to leave out."""
    dtype = constant.dtype
    tables = dtype.scale.nbytes + dtype.zero_point.nbytes if dtype.per_group else 0
    return constant.array.nbytes + tables
