"""What all the convolution and matmul algorithms share: from a problem to a `struct job`."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    Problem,
    Rebind,
    Setup,
    packing_workspace,
)

from . import machine
from .common.job import F, Job, unknown_dtypes, whole_bytes
from .common.rebinding import JobRebinder, batch_of, threads_by_batch
from .epilogue import epilogue_fields
from .geometry import Fields, convolution_filter, convolution_sizes, has_gaps, row_pitch

# Parsing a name would load the plugins, and find this one half imported.
NCHW, NCHW44 = Layout((0, 1, 2, 3)), Layout((0, 1, 2, 3), ((1, 4),))
# The variants that name what multiplies, and their `enum arithmetic`.
ARITHMETIC = {"smlal": "ARM_NEON", "sdot": "ARM_DOTPROD", "smmla": "ARM_I8MM", "fmla": "ARM_FLOAT"}
_GRAIN = 1 << 17  # operations that are worth a thread


def threads(problem: Problem, context: Context) -> Callable[[int], int]:
    """For each batch size."""
    return threads_by_batch(problem, _GRAIN, context)


class ArmAlgorithm(Algorithm[F]):
    """An algorithm that one `struct family` of the library runs."""

    family: str  # its name in api.h
    takes_floats = False

    @abstractmethod
    def layout(self, problem: Fused) -> Layout:
        """Of x and out. They are dense in it, except that channels-last pixels may have gaps."""

    @abstractmethod
    def sizes(self, problem: F, job: Job) -> Fields:
        """The fields of a job from `images` to `phases`, and `batch.matrices`."""

    @abstractmethod
    def x_pitch(self, problem: F) -> int | None:
        """The bytes from one pixel of a channels-last x to the next."""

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

    def shape(self, problem: F, variant: str, context: Context, job: Job) -> Fields:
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
            "threads": threads(problem, context)(batch_of(problem)),
            "variant": number,
            "x_element": loaded.element(problem.x),
            **self.sizes(problem, job),
        }

    def memory(self, problem: F, variant: str, context: Context) -> tuple[int, int]:
        """The bytes of its packed weights, and of its scratch."""
        job = Job(machine.load())
        sized = job.new("struct job *", self.shape(problem, variant, context, job))
        return job.module.lib.packed_bytes(sized), job.module.lib.scratch_bytes(sized)

    def workspace(self, problem: F, variant: str, context: Context) -> int:
        packed, scratch = self.memory(problem, variant, context)
        return packing_workspace(problem, packed) + scratch

    def build(self, setup: Setup[F]) -> Kernel[F]:
        return _FamilyKernel(self, setup)


class _FamilyKernel(PackingKernel[F]):
    packs_itself = True

    def __init__(self, algorithm: ArmAlgorithm[F], setup: Setup[F]) -> None:
        self._algorithm, self._variant, self._context = algorithm, setup.variant, setup.context
        packed, _ = algorithm.memory(setup.problem, setup.variant, setup.context)
        # The tables of a lone constant filter serve all batch sizes, so they are made once.
        self._owner = Job(machine.load())
        fields = algorithm.weights(setup.problem, self._owner) if setup.problem.w.constant else {}
        self._filter: Fields | None = None if "batch" in fields else fields.get("filter")
        super().__init__(setup, packed)

    def _fields(self, problem: F, job: Job) -> Fields:
        shape = self._algorithm.shape(problem, self._variant, self._context, job)
        if self._filter is not None:
            return shape | {"filter": dict(self._filter)}
        return shape | self._algorithm.weights(problem, job)

    def packers(self, problem: F) -> list[Launch]:
        job = Job(machine.load(), self._owner)
        (x, _), (w, _) = problem.inputs[:2]
        fields = self._fields(problem, job)
        fields["x_slot"], fields["filter"]["slot"] = job.slot(x), job.slot(w)
        return [job.launch(job.module.lib.RUN_PACKING, "job", fields)]

    def launches(self, problem: F, weights: int) -> list[Launch]:
        job, struct = self._job(problem, weights)
        return [job.launch_on(job.module.lib.RUN_CONVOLUTION, struct)]

    def rebinder(self, problem: F) -> Rebind | None:
        job, struct = self._job(problem, self.weights.address if self.weights else 0)
        # With many matrices, tables list the images.
        return (
            _Rebinder(problem, job, struct, self._context) if struct.batch.matrices == 1 else None
        )

    def _job(self, problem: F, weights: int) -> tuple[Job, Any]:
        job = Job(machine.load(), self._owner)
        (x, _), (w, _) = problem.inputs[:2]
        fields = self._fields(problem, job)
        fields |= {"x_slot": job.slot(x), "x_zero_point": problem.x.dtype.zero_point}
        fields["x_pitch"] = self._algorithm.x_pitch(problem) or 0
        if weights:
            fields["packed"] = job.module.ffi.cast("char *", weights)
            job.keep(self.weights)
        else:
            fields["filter"]["slot"] = job.slot(w)
        fields |= self._algorithm.epilogue(problem, job)
        return job, job.new("struct job *", fields)


class _Rebinder(JobRebinder):
    def __init__(self, problem: Fused, job: Job, struct: Any, context: Context) -> None:
        super().__init__(problem, job, job.module.lib.RUN_CONVOLUTION, struct, ("epilogue",))
        self._threads, batch = threads(problem, context), batch_of(problem)
        self._packed_bytes = packing_workspace(problem, job.module.lib.packed_bytes(struct))
        # Unless it counts the images, the batch is part of one long row.
        self._row_pixels = 0 if struct.images == batch else struct.width.out // batch

    def resize(self, struct: Any, batch: int, job: Job) -> int:
        struct.threads = self._threads(batch)
        if self._row_pixels:
            struct.width = (batch * self._row_pixels,) * 2  # its inputs and outputs
        else:
            struct.images = batch
        return self._packed_bytes + int(job.module.lib.scratch_bytes(struct))

    def set_zero_point(self, struct: Any, zero_point: int) -> None:
        struct.x_zero_point = zero_point


class ConvolutionAlgorithm(ArmAlgorithm[Convolution]):
    """Takes weights in any layout, the epilogue's operands in any strides, and z also like out."""

    def sizes(self, problem: Convolution, job: Job) -> Fields:
        return convolution_sizes(problem, job)

    def x_pitch(self, problem: Convolution) -> int | None:
        return row_pitch(problem.x, 1)

    def weights(self, problem: Convolution, job: Job) -> Fields:
        return {"filter": convolution_filter(problem, job)}

    def native(self, problem: Convolution, context: Context) -> Native:
        layout, w = self.layout(problem), problem.w
        if layout.rank != problem.x.rank:  # It objects to that.
            return Native()
        ends = problem.inputs[0], *problem.outputs
        takes_gaps = layout == Layout.channels_last(layout.rank)
        layouts = {name: layout for name, end in ends if not (takes_gaps and has_gaps(end, 1))}
        if problem.z and problem.z.shape == problem.out.shape and not problem.z.is_plain:
            layouts["z"] = layout
        # A block of a transposed filter's first axis could span two groups.
        if (
            not w.is_plain
            and w.dtype.bits >= 8
            and not (problem.is_transposed and problem.window.groups > 1)
        ):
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
        return {"w": weights, **dict.fromkeys((problem.inputs[0][0], "z", "out"), layout)}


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
