"""A plugin's compiled library, and the jobs that it runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from plugdnn import DType
from plugdnn.backend import (
    Algorithm,
    Bound,
    Context,
    Fused,
    JoinableLaunch,
    Kernel,
    Launch,
    Operand,
    Problem,
    Rebind,
    usable_cpus,
)

P = TypeVar("P", bound=Problem)
F = TypeVar("F", bound=Fused)
_ELEMENTS = {
    "float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64",
    "int32": "I32", "int8": "I8", "uint8": "U8", "int4": "I4", "uint4": "U4",
    "float8_e4m3": "E4M3", "float8_e5m2": "E5M2",
}  # fmt: skip


class KernelModule(NamedTuple):
    """A cffi module that declares jobs.h, and its job_runners for the shared jobs."""

    ffi: Any
    lib: Any
    relayout: Any
    epilogue: Any
    operators: Any  # a `struct operator_kernels`

    def element(self, operand: Operand) -> int:
        return int(getattr(self.lib, _ELEMENTS[stored_as(operand)]))


class Job:
    """Builds one launch. It numbers the operands, and owns all that its C struct points to."""

    __slots__ = ("_names", "_owned", "module")

    def __init__(self, module: KernelModule, parent: Job | None = None) -> None:
        """With a `parent`, it has that job's slots, and may point to all that it owns."""
        self.module = module
        self._names: list[str] = parent._names.copy() if parent else []
        self._owned: list[object] = [parent]
        if parent is None:
            cpus = list(usable_cpus())
            module.lib.set_usable_cpus(cpus, len(cpus))

    def slot(self, name: str) -> int:
        """Where a run's `pointers` holds this operand's address."""
        if name not in self._names:
            self._names.append(name)
        return self._names.index(name)

    def new(self, ctype: str, fields: object) -> Any:
        self._owned.append(made := self.module.ffi.new(ctype, fields))
        return made

    def keep(self, owner: object) -> None:
        """Has it live as long as the launch."""
        self._owned.append(owner)

    def pointer(self, ctype: str, values: NDArray[Any]) -> Any:
        """A pointer to a contiguous array, which then lives as long as the launch."""
        self._owned.append(values)
        return self.module.ffi.cast(f"{ctype} *", values.ctypes.data)

    def launch(self, runner: Any, struct: str, fields: Mapping[str, object]) -> JobLaunch:
        """One cffi call of `runner`, on a struct with these fields and at least two slots."""
        return self.launch_on(runner, self.new(f"struct {struct} *", fields))

    def launch_on(self, runner: Any, job: Any) -> JobLaunch:
        """The same, on a struct from `new`."""
        return JobLaunch(self.module, runner, job, tuple(self._names), self._owned)


@lru_cache(maxsize=256)
def _shared(names: tuple[str, ...]) -> tuple[tuple[str, ...], Any]:
    """With what picks their addresses. Fewer objects make less work for the garbage collector."""
    return names, itemgetter(*names)


class JobLaunch(JoinableLaunch):
    __slots__ = ("_addresses", "_module", "_owned", "_run", "_runner", "names", "struct")

    def __init__(
        self, module: KernelModule, runner: Any, struct: Any, names: tuple[str, ...], owned: object
    ) -> None:
        self._module, self._run, self._runner = module, module.lib.run_job, runner
        self.struct, self._owned = struct, owned
        self.names, self._addresses = _shared(names)

    def __call__(self, pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        self._run(self._runner, self.struct, self._addresses(pointers), workspace)

    def copy(self) -> JobLaunch:
        """With a struct of its own, which points to the same tables."""
        ffi = self._module.ffi
        struct = ffi.new(ffi.typeof(self.struct), self.struct[0])
        return JobLaunch(self._module, self._runner, struct, tuple(self.names), self)

    @staticmethod
    def join(
        launches: Sequence[JobLaunch], pointers: Sequence[int], workspaces: Sequence[int]
    ) -> Launch:
        ffi, lib, *_ = launches[0]._module
        jobs, first_slot = [], 0
        for launch, workspace in zip(launches, workspaces, strict=True):
            jobs.append((launch._runner, launch.struct, first_slot, workspace))
            first_slot += len(launch.names)
        queue, addresses = ffi.new("struct queued_job[]", jobs), ffi.new("uintptr_t[]", pointers)
        count = len(jobs)
        return lambda pointers, workspace, stream: lib.run_jobs(queue, count, addresses)


class BoundOnDemand(Kernel[P]):
    """A kernel that packs nothing, so that binding is all there is to do."""

    def __init__(self, bind: Callable[[P], Launch]) -> None:
        self._bind = bind

    def bind(self, problem: P) -> Launch:
        return self._bind(problem)


class BoundAtAnyBatch(BoundOnDemand[P]):
    """The same, where no batch size is objected to, so that a new one need not be checked."""

    def __init__(
        self, bind: Callable[[P], Launch], workspace: Callable[[P], int] | None = None
    ) -> None:
        super().__init__(bind)
        self._workspace = workspace

    def rebinder(self, problem: P) -> Rebind:
        def rebind(batch: int | None, dtypes: Mapping[str, DType]) -> Bound:
            other = (problem.at_batch(batch) if batch else problem).rescaled(dtypes)
            return Bound(self.bind(other), self._workspace(other) if self._workspace else 0)

        return rebind


class SharedAlgorithm(Algorithm[P]):
    """An algorithm that both plugins offer. `load` is not called until a kernel is built."""

    takes_float8 = True

    def __init__(
        self, name: str, load: Callable[[], KernelModule], unavailable: Callable[[], str | None]
    ) -> None:
        self.name, self.load, self._unavailable = name, load, unavailable

    def unavailable(self) -> str | None:
        return self._unavailable()


def stored_as(operand: Operand) -> str:
    """The name of its dtype, quantised or not."""
    return operand.dtype.name.removeprefix("q")


def whole_bytes(problem: Problem) -> dict[str, str]:
    """For `Native.dtypes`: 4-bit operands are widened to 8 bits."""
    return {
        name: operand.dtype.name.replace("int4", "int8")
        for name, operand in problem.operands.items()
        if operand.dtype.bits == 4
    }


def unknown_dtypes(problem: Problem) -> list[str]:
    """Objections to dtypes that the kernels cannot read, or cannot write."""
    written = dict(problem.outputs)
    return [
        f"cannot {'write' if name in written else 'read'} {name} in {operand.dtype.name}"
        for name, operand in problem.operands.items()
        if stored_as(operand) not in _ELEMENTS or (name in written and operand.dtype.bits == 64)
    ]


def threads_for(work: int, grain: int, context: Context) -> int:
    """As many threads as have `grain` of the work each."""
    return max(1, min(context.options.threads, work // grain))
