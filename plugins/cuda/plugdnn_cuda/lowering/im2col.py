"""The im2col operator, and its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from plugdnn import DTypeError, ShapeError
from plugdnn.backend import (
    Context,
    Convolution,
    Kernel,
    Launch,
    Layout,
    Operand,
    Operator,
    Problem,
    Setup,
    Window,
    get_operator,
)
from plugdnn_cuda.common.images import (
    VECTOR_BYTES,
    Image,
    axis_arguments,
    extent_objections,
    image_axes,
    image_of,
    window_objections,
)
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, gpu_of
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Program, ceil_div

_CARRIERS = {1: "u8", 2: "f16", 4: "f32"}  # Only the size of an element matters.


@dataclass(frozen=True, kw_only=True)
class Unfolding(Problem):
    window: Window
    operator: str = "im2col"


class Im2col(Operator):
    """Unfold x (N, C, space...) into (N, C, taps..., outputs...), padding with its zero point."""

    name = "im2col"
    inputs = ("x",)

    def describe(
        self,
        x: Operand,
        kernel: Any,
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        flip: bool = False,
    ) -> Unfolding:
        if x.rank not in (3, 4):
            raise ShapeError(f"x has shape {x.shape}. It must be (N, C, W) or (N, C, H, W).")
        taps = tuple(kernel) if np.ndim(kernel) else (kernel,) * (x.rank - 2)
        w = Operand((1, x.shape[1], *taps), x.dtype, Layout.logical(2 + len(taps)))
        conv = get_operator("conv").describe(
            x, w, stride=stride, padding=padding, dilation=dilation, flip=flip
        )
        window = cast(Convolution, conv).window
        shape = (*x.shape[:2], *taps, *conv.out.shape[2:])
        out = replace(x.like(shape), batched=True)
        return Unfolding(inputs=(("x", conv.x),), outputs=(("out", out),), window=window)

    def validate(self, problem: Unfolding) -> None:
        if problem.out.dtype != problem.x.dtype or problem.x.dtype.per_channel:
            raise DTypeError(
                f"im2col only moves values, so x and the output need one dtype with one scale; got "
                f"{problem.x.dtype} and {problem.out.dtype}. Convert with dnn.relayout."
            )

    def with_sample_scales(self, problem: Unfolding, rng: np.random.Generator) -> Problem:
        return problem

    def reference(self, problem: Unfolding, values: Mapping[str, Any]) -> Mapping[str, Any]:
        x, out = values["x"], problem.out
        columns = np.full(out.shape, problem.x.dtype.zero_point, x.dtype)
        for tap, inputs, outputs in problem.window.taps(x.shape[2:], out.shape[x.ndim :]):
            columns[(..., *tap, *outputs)] = x[(..., *inputs)]
        return {"out": columns}


def program_for(problem: Unfolding) -> Program:
    x, out, window = image_of(problem.x), problem.out, problem.window
    if out.rank == 4:
        out = out.with_unit_axes(2, 1).with_unit_axes(4, 1)
    sizes, strides = list(out.shape), out.logical_strides
    order = sorted(range(out.rank), key=lambda axis: abs(strides[axis]) or math.inf)
    run = 1
    if strides[order[0]] == out.itemsize:
        aligned = math.gcd(
            out.alignment, sizes[order[0]] * out.itemsize, *(strides[a] for a in order[1:])
        )
        run = min(aligned, VECTOR_BYTES) // out.itemsize
    sizes[order[0]] //= run
    down, across = image_axes(window, problem.x.shape[2:], problem.out.shape[problem.x.rank :])
    settings = {
        "SRC": _CARRIERS[out.itemsize],
        "ORDER": order,
        "RUN": run,
        "WHOLE_RUNS": order[0] == 1 and x.channel_run(run) == run,
    }
    values = {
        "x": x.arguments(),
        "down": axis_arguments(down),
        "across": axis_arguments(across),
        "extents": [divisor(sizes[axis]) for axis in order],
        "out_strides": [strides[axis] for axis in order],
        "count": (count := math.prod(sizes)),
        "padding": problem.x.dtype.zero_point % 2**x.bits,
    }
    return Program(
        Source.of("lowering/im2col.cu", "im2col", settings),
        "Im2colArguments",
        values,
        Grid(ceil_div(count, 256), 256),
    )


class Gather(CudaAlgorithm[Unfolding]):
    name = "cuda.im2col.gather"
    summary = "A thread for each vector of the output, in any order of its axes"

    def objections(self, problem: Unfolding, context: Context) -> Iterator[str]:
        if problem.x.itemsize not in _CARRIERS or Image.of(problem.x) is None:
            yield f"needs elements of up to 4 bytes, in rows less than 2 GiB apart; got {problem.x}"
        if problem.out.size >= NARROW_LIMIT:
            yield f"writes fewer than 2^31 elements; got {problem.out.size}"
        yield from extent_objections("x", problem.x)
        yield from window_objections(problem.window)

    def build(self, setup: Setup[Unfolding]) -> Kernel[Unfolding]:
        return _GatherKernel(gpu_of(setup.context))


class _GatherKernel(Kernel[Unfolding]):
    def __init__(self, gpu: Cuda) -> None:
        self._gpu = gpu

    def bind(self, problem: Unfolding) -> Launch:
        return program_for(problem).launcher(self._gpu, x="x", out="out")
