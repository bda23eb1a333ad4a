"""What the x86 algorithms share: each makes a KernelConfig, and the rest follows from that."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from plugdnn.backend import (
    Algorithm,
    Context,
    Fused,
    Kernel,
    Launch,
    Layout,
    LruCache,
    Native,
    PackingKernel,
    Problem,
    Setup,
    cached_property,
)

from ..common.epilogue import CHANNEL_PADDING, EpilogueViews, positions_of
from ..common.job import F, Job, P, threads_for, unknown_dtypes, whole_bytes
from . import machine
from .sizes import ceil_div, round_up

_GRAIN = 1 << 19  # operations that are worth a thread
_MOST_SCALES = 8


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

    def new_struct(self, job: Job) -> Any:
        """A job's struct, with these fields filled in."""
        owner, template = self._template
        job.keep(owner)
        return job.new(f"struct {self.struct} *", template[0])

    @cached_property
    def _template(self) -> tuple[Job, Any]:
        job = Job(machine.current().module)
        fields = {"scratch": self.layout(), **self.fields}
        for name, (struct, items) in self.arrays.items():
            fields[name] = job.new(f"struct {struct}[]", items)
        return job, job.new(f"struct {self.struct} *", fields)

    @cached_property
    def workspace(self) -> int:
        layout = self.layout()
        on_stack = layout["bytes"] <= machine.current().lib.STACK_SCRATCH
        size = layout["shared"] + (0 if on_stack else self.threads * layout["bytes"])
        return size and size + 64


_configs: LruCache[Hashable, KernelConfig] = LruCache(256)


class X86Algorithm(Algorithm[P]):
    """Reads operands of any plain strides, and is fastest with channels last."""

    technique: str

    def __init__(self, operator: str) -> None:
        self.name = f"onednn_like.{operator}.{self.technique}"

    def unavailable(self) -> str | None:
        return machine.unavailable()

    def native(self, problem: P, context: Context) -> Native:
        return Native(dtypes=whole_bytes(problem))

    def preferred_layouts(
        self, problem: P, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return {name: Layout.channels_last(problem.operands[name].rank) for name in free}

    def objections(self, problem: P, context: Context) -> Iterator[str]:
        yield from unknown_dtypes(problem)
        if problem.x.dtype.name == "float64":
            yield "sums in float32 or int32; got float64"
        yield from self.shape_objections(problem)

    def shape_objections(self, problem: P) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def configure(self, problem: P, variant: str, context: Context) -> KernelConfig:
        """Its packed weights must not depend on the batch, or on operands that are not constant."""

    def config_for(self, problem: P, variant: str, context: Context) -> KernelConfig:
        """`configure`, once for the layers that share a form."""
        key = self, problem.form(), variant, context.options.key, machine.current()
        return _configs.get(key) or _configs.put(key, self.configure(key[1], variant, context))

    def workspace(self, problem: P, variant: str, context: Context) -> int:
        return self.config_for(problem, variant, context).workspace

    def remark(self, problem: P, variant: str, context: Context) -> str:
        return f"uses {machine.current().isa}"


def launch_of(config: KernelConfig, job: Job, runner: str, **fields: object) -> Launch:
    struct = config.new_struct(job)
    for name, value in fields.items():
        setattr(struct, name, value)
    return job.launch_on(getattr(machine.current().kernels, runner), struct)


class FusedAlgorithm(X86Algorithm[F]):
    """One that multiplies by weights, and applies an epilogue."""

    def build(self, setup: Setup[F]) -> Kernel[F]:
        return _FusedKernel(self, setup)


class _Numbers(NamedTuple):
    """The parts of a job that follow from the scales and strides, and so serve every batch size."""

    job: Job  # which owns them
    factors: Any
    epilogue: Any


class _FusedKernel(PackingKernel[F]):
    packs_itself = True

    def __init__(self, algorithm: FusedAlgorithm[F], setup: Setup[F]) -> None:
        self._configure = partial(
            algorithm.config_for, variant=setup.variant, context=setup.context
        )
        self._numbers: LruCache[Hashable, _Numbers] = LruCache(_MOST_SCALES)
        config = self._configure(setup.problem)
        super().__init__(setup, config.packed_bytes)
        if self.weights is not None and config.packs_halves:
            floats = self.weights.array.view(np.float32)
            self.weights = setup.context.device.allocate(config.packed_bytes // 2)
            self.weights.array.view(setup.problem.w.dtype.storage)[...] = floats

    def packers(self, problem: F) -> list[Launch]:
        config = self._configure(problem)
        return [self._launch(problem, config, f"pack_{config.runner}", 0)]

    def launches(self, problem: F, weights: int) -> list[Launch]:
        config = self._configure(problem)
        return [self._launch(problem, config, config.runner, weights)]

    def _launch(self, problem: Fused, config: KernelConfig, runner: str, weights: int) -> Launch:
        _, sizes, strides = positions_of(problem.form(), config.one_channel)
        dtypes = {name: operand.dtype for name, operand in problem.operands.items()}
        key = *dtypes.values(), strides, config.lane_type, weights
        numbers = self._numbers.get(key) or self._numbers.put(
            key, self._numbers_for(problem, config, weights)
        )
        job = Job(numbers.job.module, numbers.job)
        struct = config.new_struct(job)
        struct.factors, struct.epilogue = numbers.factors[0], numbers.epilogue[0]
        struct.epilogue.sizes = sizes
        for name, form in config.epilogues.items():
            setattr(struct, name, EpilogueViews(form.rescaled(dtypes), job).epilogue())
        return job.launch_on(getattr(machine.current().kernels, runner), struct)

    def _numbers_for(self, problem: Fused, config: KernelConfig, weights: int) -> _Numbers:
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
        if weights:
            factors["packed"] = job.module.ffi.cast("char *", weights)
            job.keep(self.weights)
        else:
            factors["w_slot"] = job.slot(w_name)
        epilogue = EpilogueViews(problem, job, config.one_channel).epilogue()
        return _Numbers(
            job, job.new("struct factors *", factors), job.new("struct epilogue *", epilogue)
        )
