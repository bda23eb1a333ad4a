"""What the x86 algorithms share: each makes a KernelConfig, and the rest follows from that."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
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
    Rebind,
    Setup,
    cached_property,
)

from ..common.epilogue import CHANNEL_PADDING, EpilogueViews, positions_of
from ..common.job import F, Job, P, unknown_dtypes, whole_bytes
from ..common.rebinding import JobRebinder, batch_of, threads_by_batch
from . import machine
from .sizes import ceil_div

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


def threads(problem: Problem, context: Context, weight: int = 1) -> Callable[[int], int]:
    """For each batch size. `weight` is how much slower than a GEMM's its operations are."""
    return threads_by_batch(problem, _GRAIN, context, weight)


class Tasks(NamedTuple):
    """How a job is cut up at one batch size. A nested dict names only the members that change."""

    threads: int
    fields: Mapping[str, object]
    scratch: Mapping[str, int]  # the bytes of each part of a thread's scratch
    items: Sequence[Mapping[str, object]] = ()  # the fields of those in the job's array
    rereads: bool = True  # whether several tasks read the same weights


class _Sized(NamedTuple):
    batch: int
    fields: Mapping[str, object]  # It owns the array that one of them points to.
    workspace: int


@dataclass
class KernelConfig:
    """One job for the kernels, less the addresses and scales. Only `tasks` depends on the batch."""

    runner: str  # in `struct kernels`
    struct: str
    fields: Mapping[str, object]
    tasks: Callable[[int], Tasks | None]  # None for a batch size that needs another config
    lane_type: LaneType = LaneType.FLOATS
    array: tuple[str, str, Sequence[Any]] | None = None  # its field, its items' struct, and those
    packed_bytes: int = 0
    packs_each_run: bool = False  # into the workspace, if the tasks reread the weights
    packs_halves: bool = False  # The packed floats go back to their own 16-bit type.
    one_channel: bool = False
    epilogues: Mapping[str, Fused] = field(default_factory=dict)  # further ones, by the job's field
    _latest: _Sized | None = field(default=None, init=False)  # A network's layers ask in turn.

    def new_struct(self, job: Job, batch: int) -> Any:
        """A job's struct, with these fields filled in."""
        struct = job.new(f"struct {self.struct} *", self._template[0])
        self.resize(struct, batch, job)
        return struct

    def resize(self, struct: Any, batch: int, job: Job) -> int | None:
        """Write the fields that depend on the batch size, and give the workspace."""
        if (sized := self.sized(batch)) is None:
            return None
        struct[0] = sized.fields
        job.keep(sized)
        return sized.workspace

    def sized(self, batch: int) -> _Sized | None:
        if (latest := self._latest) and latest.batch == batch:
            return latest
        if (tasks := self.tasks(batch)) is None:
            return None
        cpu, total = machine.current(), 0
        shared = (self.packed_bytes + 63 & -64 or 64) * (self.packs_each_run and tasks.rereads)
        scratch = {"threads": tasks.threads, "shared": shared}
        for name, size in tasks.scratch.items():
            scratch[name] = total
            total += size + 63 & -64  # whole cache lines
        scratch["bytes"] = total
        fields = {"scratch": scratch, **tasks.fields}
        if self.array:
            fields[self.array[0]] = array = cpu.module.ffi.new(*self._array)
            array[0 : len(array)] = tasks.items
        size = shared + (0 if total <= cpu.stack_scratch else tasks.threads * total)
        self._latest = latest = _Sized(batch, fields, size and size + 64)
        return latest

    @cached_property
    def _template(self) -> Any:
        return machine.current().module.ffi.new(f"struct {self.struct} *", self.fields)

    @cached_property
    def _array(self) -> tuple[str, list[Any]]:
        """The array's C type, and its items as structs, which are quick to copy."""
        assert self.array
        (_, struct, items), ffi = self.array, machine.current().module.ffi
        return f"struct {struct}[]", [ffi.new(f"struct {struct} *", item)[0] for item in items]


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
        sized = self.config_for(problem, variant, context).sized(batch_of(problem))
        assert sized is not None
        return sized.workspace

    def remark(self, problem: P, variant: str, context: Context) -> str:
        return f"uses {machine.current().isa}"


class Rebinder(JobRebinder):
    def __init__(
        self,
        problem: Problem,
        config: KernelConfig,
        job: Job,
        struct: Any,
        epilogues: Sequence[str],
    ) -> None:
        runner = getattr(machine.current().kernels, config.runner)
        super().__init__(problem, job, runner, struct, epilogues)
        self._config = config

    def resize(self, struct: Any, batch: int, job: Job) -> int | None:
        return self._config.resize(struct, batch, job)

    def set_zero_point(self, struct: Any, zero_point: int) -> None:
        struct.factors.x_zero_point = zero_point


class FusedAlgorithm(X86Algorithm[F]):
    """One that multiplies by weights, and applies an epilogue."""

    takes_float8 = True  # It is widened as it is staged, like any narrow float.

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

    def rebinder(self, problem: F) -> Rebind:
        config = self._configure(problem)
        job, struct = self._job(problem, config, self.weights.address if self.weights else 0)
        return Rebinder(problem, config, job, struct, ("epilogue", *config.epilogues))

    def _launch(self, problem: Fused, config: KernelConfig, runner: str, weights: int) -> Launch:
        job, struct = self._job(problem, config, weights)
        return job.launch_on(getattr(machine.current().kernels, runner), struct)

    def _job(self, problem: Fused, config: KernelConfig, weights: int) -> tuple[Job, Any]:
        _, sizes, strides = positions_of(problem.form(), config.one_channel)
        dtypes = {name: operand.dtype for name, operand in problem.operands.items()}
        key = *dtypes.values(), strides, config.lane_type, weights
        numbers = self._numbers.get(key) or self._numbers.put(
            key, self._numbers_for(problem, config, weights)
        )
        job = Job(numbers.job.module, numbers.job)
        struct = config.new_struct(job, batch_of(problem))
        struct.factors, struct.epilogue = numbers.factors[0], numbers.epilogue[0]
        struct.epilogue.sizes = sizes
        for name, form in config.epilogues.items():
            setattr(struct, name, EpilogueViews(form.rescaled(dtypes), job).epilogue())
        return job, struct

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
