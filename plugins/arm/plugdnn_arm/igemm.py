"""Implicit GEMM: any channels-last convolution, and matmul."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from plugdnn.backend import Axis, Context, Convolution, Fused, Layout, Native

from . import machine
from .algorithm import ArmAlgorithm, ConvolutionAlgorithm
from .common.job import F, Job, whole_bytes
from .epilogue import epilogue_fields
from .geometry import (
    Fields,
    Offsets,
    axis_fields,
    axis_offsets,
    filter_fields,
    flattened,
    has_gaps,
    phase_axes,
    row_pitch,
)


class _Gemm(ArmAlgorithm[F]):
    family = "IGEMM"
    priority = 60
    takes_floats = True

    def variants(self, problem: F, context: Context) -> Iterator[str]:
        if problem.x.dtype.is_float:
            yield "fmla"
            return
        if machine.has_i8mm():
            yield "smmla"
        if machine.has_dotprod():
            yield "sdot"
        yield "smlal"


class ImplicitGemm(_Gemm[Convolution], ConvolutionAlgorithm):
    summary = "Channels-last implicit GEMM of any geometry, on SMMLA, SDOT, plain NEON or float32"

    def __init__(self, operator: str) -> None:
        self.name = f"arm.{operator}.igemm"

    def layout(self, problem: Fused) -> Layout:
        return Layout.channels_last(problem.x.rank)

    def sizes(self, problem: Convolution, job: Job) -> Fields:
        sizes, (axes, *other_phases) = super().sizes(problem, job), phase_axes(problem)
        if not other_phases and all(axis.is_pointwise for axis in axes):
            # A pointwise filter: all pixels make one long row, whose windows are quick to find.
            sizes |= _one_row(problem.x.size // problem.in_channels) | {"phase_count": 0}
        return sizes


def _one_row(pixels: int, images: int = 1) -> Fields:
    return {"images": images, **axis_fields([Axis(), Axis(), Axis(pixels, pixels)])}


class Matmul(_Gemm[Fused]):
    """a's rows are the pixels of a pointwise convolution, and each of b's matrices is a filter."""

    name = "arm.matmul.gemm"
    summary = "Batched GEMM with the fused tail, on SMMLA, SDOT, plain NEON or float32"

    def layout(self, problem: Fused) -> Layout:
        return Layout.logical(problem.out.rank)

    def native(self, problem: Fused, context: Context) -> Native:
        dtypes = whole_bytes(problem) | ({"b": "float32"} if problem.x.dtype.is_float else {})
        ends = {"a": problem.x, "out": problem.out}
        layouts = {
            n: Layout.logical(end.rank)
            for n, end in ends.items()
            if not (end.rank and has_gaps(end, -1))
        }
        return Native(layouts, dtypes)

    def preferred_layouts(
        self, problem: Fused, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return {name: Layout.logical(problem.operands[name].rank) for name in free}

    def x_pitch(self, problem: Fused) -> int | None:
        return row_pitch(problem.x, -1)

    def sizes(self, problem: Fused, job: Job) -> Fields:
        a, b = problem.x.shape, problem.w.shape
        columns, matrices = b[-1] if len(b) > 1 else 1, math.prod(b[:-2])
        rows = math.prod(a[-2:-1] if matrices > 1 else a[:-1])
        return {
            "groups": 1,
            "in_channels": a[-1],
            "out_channels": columns,
            "batch": {"matrices": matrices},
            **_one_row(rows, images=problem.out.size // columns // rows),
        }

    def weights(self, problem: Fused, job: Job) -> Fields:
        a, b, origin = problem.x, problem.w, flattened([])
        *batch, ins, outs = axis_offsets(b) + [origin] * (b.rank == 1)
        fields = {"filter": filter_fields(problem, job, outs, ins, origin)}
        matrices = flattened(batch)
        if len(matrices) == 1:
            return fields
        shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

        def for_each_image(values: Offsets, own: tuple[int, ...]) -> object:
            return job.pointer("ptrdiff_t", np.broadcast_to(values.reshape(own), shape).flatten())

        fields["batch"] = {
            "matrices": len(matrices),
            "matrix_offsets": job.pointer("ptrdiff_t", matrices),
            "image_matrices": for_each_image(np.arange(len(matrices)), b.shape[:-2]),
            "image_offsets": for_each_image(flattened(axis_offsets(a)[:-2]), a.shape[:-2]),
        }
        return fields

    def epilogue(self, problem: Fused, job: Job) -> Fields:
        return epilogue_fields(problem, job, self.layout(problem), one_channel=problem.w.rank == 1)
