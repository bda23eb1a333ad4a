"""What the x86 algorithms share: each makes a KernelConfig, and the rest follows from that."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from plugdnn.backend import (
    Algorithm,
    Context,
    Fused,
    Kernel,
    Launch,
    Layout,
    Native,
    Problem,
    Setup,
)

from ..common.epilogue import CHANNEL_PADDING, EpilogueViews
from ..common.job import Job, aligned_zeros, threads_for, unknown_dtypes, whole_bytes
from . import machine
from .sizes import ceil_div, round_up

_GRAIN = 1 << 19  # operations that are worth a thread


class LaneType(IntEnum):
    """`enum lane_type`."""

    FLOATS = 0
    WORDS = 1
    BYTES = 2

    def needed(self, values: int) -> int:
        return ceil_div(values, 1 << self)


def lane_type_for(problem: Fused) -> LaneType:
    """VNNI multiplies bytes, if the weights are signed and have no zero point."""
    if not problem.is_integer:
        return LaneType.FLOATS
    w = problem.w.dtype
    symmetric = w.is_signed and not w.has_zero_point
    return LaneType.BYTES if symmetric and machine.current().vnni else LaneType.WORDS


def threads(problem: Problem, context: Context, weight: int = 1) -> int:
    """`weight` is how much slower than a GEMM's its operations are."""
    return threads_for(problem.operations * weight, _GRAIN, context)


@dataclass(frozen=True)
class KernelConfig:
    """One job for the kernels, less the addresses and scales."""

    runner: str  # in `struct kernels`
    struct: str
    fields: Mapping[str, object]
    threads: int
    scratch: Mapping[str, int]  # the bytes of each part of a thread's scratch
    lane_type: LaneType = LaneType.FLOATS
    arrays: Mapping[str, tuple[str, list[Any]]] = field(default_factory=dict)  # struct, and items
    packed_bytes: int = 0
    packs_each_run: bool = False  # into the workspace
    packs_halves: bool = False  # The packed floats go back to their own 16-bit type.
    one_channel: bool = False
    epilogues: Mapping[str, Fused] = field(default_factory=dict)  # further ones, by the job's field

    def layout(self) -> dict[str, int]:
        """A `struct scratch`."""
        offsets, total = {}, 0
        for name, size in self.scratch.items():
            offsets[name], total = total, total + round_up(size, 64)
        shared = round_up(max(self.packed_bytes, 1), 64) * self.packs_each_run
        return {"threads": self.threads, "shared": shared, "bytes": total, **offsets}

    @property
    def workspace(self) -> int:
        layout = self.layout()
        on_stack = layout["bytes"] <= machine.current().lib.STACK_SCRATCH
        size = layout["shared"] + (0 if on_stack else self.threads * layout["bytes"])
        return size and size + 64


class X86Algorithm(Algorithm):
    """Reads operands of any plain strides, and is fastest with channels last."""

    technique: str

    def __init__(self, operator: str) -> None:
        self.name = f"onednn_like.{operator}.{self.technique}"

    def unavailable(self) -> str | None:
        return machine.unavailable()

    def native(self, problem: Problem, context: Context) -> Native:
        return Native(dtypes=whole_bytes(problem))

    def preferred_layouts(
        self, problem: Problem, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return {name: Layout.channels_last(problem.operands[name].rank) for name in free}

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        yield from unknown_dtypes(problem)
        if problem.x.dtype.name == "float64":
            yield "sums in float32 or int32; got float64"
        yield from self.shape_objections(problem)

    def shape_objections(self, problem: Any) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def configure(self, problem: Any, variant: str, context: Context) -> KernelConfig:
        """Its packed weights must not depend on the batch, or on operands that are not constant."""

    def workspace(self, problem: Problem, variant: str, context: Context) -> int:
        return self.configure(problem, variant, context).workspace

    def remark(self, problem: Problem, variant: str, context: Context) -> str:
        return f"uses {machine.current().isa}"

    def build(self, setup: Setup) -> Kernel:
        return FusedKernel(self, setup)


def launch_of(config: KernelConfig, job: Job, runner: str, **fields: object) -> Launch:
    fields |= {"scratch": config.layout(), **config.fields}
    for name, (struct, items) in config.arrays.items():
        fields[name] = job.new(f"struct {struct}[]", items)
    return job.launch(getattr(machine.current().kernels, runner), config.struct, fields)


class FusedKernel(Kernel):
    def __init__(self, algorithm: X86Algorithm, setup: Setup) -> None:
        self._algorithm, self._variant, self._context = algorithm, setup.variant, setup.context
        self._weights = None
        problem, name = setup.problem, setup.problem.inputs[1][0]
        assert isinstance(problem, Fused)
        config = algorithm.configure(problem, setup.variant, setup.context)
        if name in setup.constants and config.packed_bytes:
            weights = aligned_zeros(config.packed_bytes, np.uint8)
            pointers = dict.fromkeys(problem.operands, 0) | dict(setup.constants)
            self._launch(problem, config, f"pack_{config.runner}")(pointers, weights.ctypes.data, 0)
            if config.packs_halves:
                floats = weights.view(np.float32)
                weights = aligned_zeros(floats.size, problem.w.dtype.storage)
                weights[...] = floats
            self._weights, self.packed = weights, (name,)

    def bind(self, problem: Problem) -> Launch:
        assert isinstance(problem, Fused)
        config = self._algorithm.configure(problem, self._variant, self._context)
        return self._launch(problem, config, config.runner)

    def _launch(self, problem: Fused, config: KernelConfig, runner: str) -> Launch:
        job = Job(machine.current().module)
        (x_name, x), (w_name, w) = problem.inputs[:2]
        job.slot(x_name)
        zero_points = np.zeros(problem.out_channels + CHANNEL_PADDING, np.int32)
        zero_points[: problem.out_channels] = problem.per_channel(w.dtype.zero_point)
        factors = {
            "lane_type": config.lane_type,
            "x_element": job.module.element(x),
            "x_zero_point": x.dtype.zero_point,
            "w_element": job.module.element(w),
            "w_zero_points": job.pointer("int32_t", zero_points),
        }
        if self._weights is None:
            factors["w_slot"] = job.slot(w_name)
        else:
            factors["packed"] = job.pointer("char", self._weights)
        epilogue = EpilogueViews(problem, job, config.one_channel).epilogue()
        epilogues = {
            name: EpilogueViews(other, job).epilogue() for name, other in config.epilogues.items()
        }
        return launch_of(config, job, runner, factors=factors, epilogue=epilogue, **epilogues)
