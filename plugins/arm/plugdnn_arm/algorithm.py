"""What all the convolution and matmul algorithms share: from a problem to a `struct job`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from plugdnn.backend import (
    Algorithm,
    Context,
    Convolution,
    Fused,
    Kernel,
    Launch,
    Layout,
    Native,
    PackingKernel,
    Setup,
    packing_workspace,
)

from . import machine
from .common.job import F, Job, threads_for, unknown_dtypes, whole_bytes
from .epilogue import epilogue_fields
from .geometry import Fields, convolution_filter, convolution_sizes

# Parsing a name would load the plugins, and find this one half imported.
NCHW, NCHW44 = Layout((0, 1, 2, 3)), Layout((0, 1, 2, 3), ((1, 4),))
# The variants that name what multiplies, and their `enum arithmetic`.
ARITHMETIC = {"smlal": "ARM_NEON", "sdot": "ARM_DOTPROD", "smmla": "ARM_I8MM", "fmla": "ARM_FLOAT"}
_GRAIN = 1 << 17  # operations that are worth a thread


class ArmAlgorithm(Algorithm[F]):
    """An algorithm that one `struct family` of the library runs."""

    family: str  # its name in api.h
    takes_floats = False

    @abstractmethod
    def layout(self, problem: Fused) -> Layout:
        """In which x and out are dense."""

    @abstractmethod
    def sizes(self, problem: F) -> Fields:
        """The fields of a job from `images` to `width`, and `batch.matrices`."""

    @abstractmethod
    def weights(self, problem: F, job: Job) -> Fields:
        """The job's `filter` and, if it has many, its `batch`."""

    def settings(self, variant: str) -> tuple[str, int]:
        """A variant's key in ARITHMETIC, and its number for the family."""
        return variant, 0

    def epilogue(self, problem: Fused, job: Job) -> Fields:
        return epilogue_fields(problem, job, self.layout(problem))

    def unavailable(self) -> str | None:
        return machine.unavailable()

    def objections(self, problem: F, context: Context) -> Iterator[str]:
        name, dtype = problem.inputs[0][0], problem.x.dtype
        if dtype.is_float and not (self.takes_floats and dtype.name == "float32"):
            wanted = "8-bit integers" + " or float32" * self.takes_floats
            yield f"needs {name} in {wanted}; got {dtype.name}"
        else:
            yield from unknown_dtypes(problem)

    def shape(self, problem: F, variant: str, context: Context) -> Fields:
        """The fields of a job that its memory follows from. A problem's form is enough."""
        loaded, layout = machine.load(), self.layout(problem)
        arithmetic, number = self.settings(variant)
        is_planar = layout == NCHW and problem.operator == "conv"
        return {
            "family": getattr(loaded.lib, self.family),
            "arithmetic": getattr(loaded.lib, ARITHMETIC[arithmetic]),
            "layout": getattr(
                loaded.lib, "NCHW44" if layout.blocks else "NCHW" if is_planar else "NHWC"
            ),
            "threads": threads_for(problem.operations, _GRAIN, context),
            "variant": number,
            "x_element": loaded.element(problem.x),
            **self.sizes(problem),
        }

    def sized_job(self, problem: F, variant: str, context: Context) -> Any:
        """A `struct job` with only those fields."""
        return machine.load().ffi.new("struct job *", self.shape(problem, variant, context))

    def workspace(self, problem: F, variant: str, context: Context) -> int:
        lib, job = machine.load().lib, self.sized_job(problem, variant, context)
        return packing_workspace(problem, lib.packed_bytes(job)) + int(lib.scratch_bytes(job))

    def build(self, setup: Setup[F]) -> Kernel[F]:
        return _FamilyKernel(self, setup)


class _FamilyKernel(PackingKernel[F]):
    packs_itself = True

    def __init__(self, algorithm: ArmAlgorithm[F], setup: Setup[F]) -> None:
        self._algorithm, self._variant, self._context = algorithm, setup.variant, setup.context
        job = algorithm.sized_job(setup.problem, setup.variant, setup.context)
        super().__init__(setup, machine.load().lib.packed_bytes(job))

    def _fields(self, problem: F, job: Job) -> Fields:
        shape = self._algorithm.shape(problem, self._variant, self._context)
        return shape | self._algorithm.weights(problem, job)

    def packers(self, problem: F) -> list[Launch]:
        job = Job(machine.load())
        (x, _), (w, _) = problem.inputs[:2]
        fields = self._fields(problem, job)
        fields["x_slot"], fields["filter"]["slot"] = job.slot(x), job.slot(w)
        return [job.launch(job.module.lib.RUN_PACKING, "job", fields)]

    def launches(self, problem: F, weights: int) -> list[Launch]:
        job = Job(machine.load())
        (x, _), (w, _) = problem.inputs[:2]
        fields = self._fields(problem, job)
        fields |= {"x_slot": job.slot(x), "x_zero_point": problem.x.dtype.zero_point}
        if weights:
            fields["packed"] = job.module.ffi.cast("char *", weights)
            job.keep(self.weights)
        else:
            fields["filter"]["slot"] = job.slot(w)
        fields |= self._algorithm.epilogue(problem, job)
        return [job.launch(job.module.lib.RUN_CONVOLUTION, "job", fields)]


class ConvolutionAlgorithm(ArmAlgorithm[Convolution]):
    """Takes weights in any layout, the epilogue's operands in any strides, and z also like out."""

    def sizes(self, problem: Convolution) -> Fields:
        return convolution_sizes(problem)

    def weights(self, problem: Convolution, job: Job) -> Fields:
        return {"filter": convolution_filter(problem, job)}

    def native(self, problem: Convolution, context: Context) -> Native:
        layout, w = self.layout(problem), problem.w
        if layout.rank != problem.x.rank:  # It objects to that.
            return Native()
        layouts = {"x": layout, "out": layout}
        if problem.z and problem.z.shape == problem.out.shape and not problem.z.is_plain:
            layouts["z"] = layout
        if not w.is_plain and w.dtype.bits >= 8:
            layouts["w"] = w.layout
        block = layout.block(1)
        return Native(layouts, whole_bytes(problem), in_channels=block, out_channels=block)

    def preferred_layouts(
        self, problem: Convolution, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        layout = self.layout(problem)
        if layout.rank != problem.x.rank:  # It objects to that.
            return {}
        weights = Layout.channels_last(problem.w.rank)
        return {"w": weights, **dict.fromkeys(("x", "z", "out"), layout)}


def square_window_objections(
    problem: Convolution, sizes: Sequence[int], stride: int
) -> Iterator[str]:
    """For kernels that are compiled for a few square filters and one stride."""
    window = problem.window
    if len(window.kernel) != 2:
        yield f"needs a convolution in 2 dimensions; got {len(window.kernel)}"
        return
    if window.kernel not in [(size, size) for size in sizes]:
        wanted = ", ".join(f"{size}x{size}" for size in sizes)
        yield f"needs a filter of {wanted}; got {window.kernel[0]}x{window.kernel[1]}"
    if window.stride != (stride, stride):
        yield f"needs stride {stride}; got {window.stride}"
    if window.dilation != (1, 1):
        yield f"needs dilation 1; got {window.dilation}"
