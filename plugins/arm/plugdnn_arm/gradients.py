"""The gradients for weights and biases, and an inner product's for its data.

A convolution's gradient for its data is a transposed convolution, so igemm and depthwise run it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from plugdnn.backend import (
    Algorithm,
    Axis,
    Context,
    Fused,
    Kernel,
    Launch,
    Layout,
    MatrixProduct,
    Native,
    Operand,
    Rebind,
    Setup,
    Stage,
    WeightGradient,
    Wire,
    Wrapper,
    spatial_axes,
)

from . import machine
from .algorithm import threads
from .common.job import Job
from .common.rebinding import JobRebinder
from .geometry import LANES, Fields, axis_fields, has_gaps, in_three_dimensions


class _WeightGradient(Algorithm[WeightGradient]):
    runner: str  # its name in api.h

    def unavailable(self) -> str | None:
        return machine.unavailable()

    def preferred_layouts(
        self, problem: WeightGradient, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        ranks = {name: problem.operands[name].rank for name in free}
        return {name: Layout.channels_last(rank) for name, rank in ranks.items() if rank > 1}

    def objections(self, problem: WeightGradient, context: Context) -> Iterator[str]:
        for name, operand in problem.operands.items():
            if operand.dtype.name != "float32":
                yield f"needs {name} in float32; got {operand.dtype.name}"

    def build(self, setup: Setup[WeightGradient]) -> Kernel[WeightGradient]:
        return _GradientKernel(getattr(machine.load().lib, self.runner), setup.context)


class _GradientKernel(Kernel[WeightGradient]):
    def __init__(self, runner: Any, context: Context) -> None:
        self._runner, self._context = runner, context

    def bind(self, problem: WeightGradient) -> Launch:
        job, struct = self._job(problem)
        return job.launch_on(self._runner, struct)

    def rebinder(self, problem: WeightGradient) -> Rebind:
        return _Rebinder(problem, *self._job(problem), self._runner, self._context)

    def _job(self, problem: WeightGradient) -> tuple[Job, Any]:
        job, groups, axes = Job(machine.load()), problem.weight_groups, _axes(problem)
        fields = {
            "threads": threads(problem, self._context)(problem.x.shape[0]),
            "images": problem.x.shape[0],
            "groups": groups,
            "in_channels": problem.x.shape[1] // groups,
            "out_channels": problem.dy.shape[1] // groups,
            **axis_fields(axes),
            "x": _strided(job, "x", problem.x),
            "dy": _strided(job, "dy", problem.dy),
            "dw": _strided(job, "out", problem.out, axes),
            "dbias": _strided(job, "dbias", problem.dbias) if problem.dbias else {"slot": -1},
        }
        return job, job.new("struct gradient_job *", fields)


class _Rebinder(JobRebinder):
    def __init__(
        self, problem: WeightGradient, job: Job, struct: Any, runner: Any, context: Context
    ) -> None:
        super().__init__(problem, job, runner, struct, epilogues=())
        self._threads = threads(problem, context)

    def resize(self, struct: Any, batch: int, job: Job) -> int:
        struct.threads, struct.images = self._threads(batch), batch
        return 0


def _axes(problem: WeightGradient) -> list[Axis]:
    """An inner product is a convolution with one output, whose filter covers all of x."""
    space = problem.x.shape[2:]
    if problem.window is None:
        return in_three_dimensions([Axis(size, taps=size) for size in space])
    return in_three_dimensions(spatial_axes(problem.window, space, problem.dy.shape[2:]))


def _strided(job: Job, name: str, operand: Operand, taps: Sequence[Axis] = (Axis(),) * 3) -> Fields:
    """A `struct strided`. A filter's axes run in the order of its taps, which may be flipped."""
    strides = operand.logical_strides
    space = list(zip((0, 0, 0, *strides[2:])[-3:], taps, strict=True))
    steps = (stride * axis.tap_step for stride, axis in space)
    return {
        "slot": job.slot(name),
        "offset": sum(stride * axis.first_tap for stride, axis in space),
        "outer": strides[0],
        "channel": strides[1] if operand.rank > 1 else 0,
        **dict(zip(("depth", "height", "width"), steps, strict=True)),
    }


class GemmGradient(_WeightGradient):
    summary = (
        "The float32 weight and bias gradients in any strides, as a GEMM that sums over pixels"
    )
    priority = 60
    runner = "RUN_WEIGHT_GRADIENT"

    def __init__(self, operator: str) -> None:
        self.name = f"arm.{operator}.igemm"


class DepthwiseGradient(_WeightGradient):
    name = "arm.conv_backward_weights.depthwise"
    summary = "The float32 weight and bias gradients of a channels-last depthwise convolution"
    priority = 70
    runner = "RUN_DEPTHWISE_GRADIENT"

    def native(self, problem: WeightGradient, context: Context) -> Native:
        layout = Layout.channels_last(problem.x.rank)
        return Native({name: layout for name, each in problem.inputs if not has_gaps(each, 1)})

    def objections(self, problem: WeightGradient, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        ins, outs = (channels // problem.weight_groups for channels in problem.channels)
        if (ins, outs) != (1, 1):
            yield f"needs one input and one output channel in each group; got {ins} and {outs}"
        elif problem.weight_groups < LANES:
            yield f"needs at least {LANES} channels; got {problem.weight_groups}"


class InnerProductDataGradient(Wrapper[Fused]):
    name = "arm.inner_product_backward_data.gemm"
    summary = "dy times w, as one matmul"
    device = "cpu"
    passes_batch = True

    def unavailable(self) -> str | None:
        return machine.unavailable()

    def native(self, problem: Fused, context: Context) -> Native:
        """Features flatten alike in w and out if both lie in one order."""
        out = problem.out
        order = Layout((0, *(axis for axis in out.layout.order if 0 < axis < out.rank)))
        return Native({"w": order, "out": order} if out.rank > 2 else {})

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        product = MatrixProduct(
            operator="matmul",
            inputs=(("a", problem.x), ("b", _as_matrix(problem.w))),
            outputs=(("out", _as_matrix(problem.out)),),
            device=problem.device,
        )
        return [Stage("matmul", product, {"a": Wire("dy"), "b": Wire("w")}, main=True)]


def _as_matrix(operand: Operand) -> Operand:
    """(rows, features...) as (rows, features). With several axes of features, it is dense."""
    if operand.rank > 2:
        shape = operand.shape[0], math.prod(operand.shape[1:])
        operand = operand.viewed(shape, (operand.logical_strides[0], operand.itemsize))
    return operand.replace(layout=operand.layout.lettered(for_weights=False))
