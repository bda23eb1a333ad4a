"""cuda.epilogue.vector: the second pass after a kernel that cannot fuse its epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import plugdnn
from plugdnn.backend import Context, Kernel, Launch, Operand, Setup, Tail, merge_axes
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    epilogue_arguments,
    type_objections,
    types_and_steps,
)
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, divisor
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer
from plugdnn_cuda.runtime.program import Program, ceil_div

_LONGEST_RUN = 8
_MOST_AXES = 8


class _NamedLoop(NamedTuple):
    size: int
    strides: dict[str, int]  # of each operand in bytes, and of "channel" in channels


def _merged_axes(problem: Tail) -> list[_NamedLoop]:
    """The output's axes, innermost first, with those that are adjacent in all operands as one."""
    out = problem.out
    along_channels = [axis == problem.channel_axis for axis in range(out.rank)]
    strides = {name: list(operand.logical_strides) for name, operand in problem.operands.items()}
    if problem.bias and problem.bias.rank == 1:
        strides["bias"] = [strides["bias"][0] * moves for moves in along_channels]
    strides["channel"] = [problem.x.dtype.per_channel * moves for moves in along_channels]
    order = sorted(range(out.rank), key=lambda axis: abs(strides["out"][axis]))[::-1]
    loops = merge_axes(*([each[axis] for axis in order] for each in (out.shape, *strides.values())))
    merged = [_NamedLoop(size, dict(zip(strides, steps, strict=True))) for size, steps in loops]
    return merged[::-1] or [_NamedLoop(1, dict.fromkeys(strides, 0))]


def _longest_vector(name: str, operand: Operand, axes: list[_NamedLoop]) -> int:
    first, *others = (axis.strides[name] for axis in axes)
    if first != operand.itemsize:
        return 1
    aligned = math.gcd(operand.alignment, *others)
    return _LONGEST_RUN if aligned == VECTOR_BYTES else min(aligned // first, _LONGEST_RUN)


def program_for(problem: Tail) -> Program:
    operands, axes, steps = problem.operands, _merged_axes(problem), problem.post_ops
    run = math.gcd(axes[0].size, _longest_vector("out", problem.out, axes))

    def access(name: str) -> str:
        if name not in operands or not axes[0].strides[name]:
            return "broadcast"
        return "vector" if _longest_vector(name, operands[name], axes) >= run else "gather"

    def walk(name: str | None) -> dict[str, list[int]]:
        return {"strides": [axis.strides.get(name or "", 0) for axis in axes]}

    settings = types_and_steps(problem) | {
        "AXES": len(axes),
        "RUN": run,
        **{f"{name.upper()}_ACCESS": access(name) for name in ("x", "bias", "z")},
    }
    extents = [axes[0].size // run, *(axis.size for axis in axes[1:])]
    values = {
        **{name: walk(name) for name in ("x", "bias", "z", "out", "channel")},
        "operands": [walk(step.operand) for step in steps],
        "extents": [divisor(extent) for extent in extents],
        "count": (count := math.prod(extents)),
    }
    source = Source.of("epilogue/vector.cu", "vector_epilogue", settings)
    return Program(source, "VectorEpilogueArguments", values, Grid(ceil_div(count, 256), 256))


class VectorEpilogue(CudaAlgorithm[Tail]):
    name = "cuda.epilogue.vector"
    summary = "A thread for each vector of the output, with any epilogue and any strides"
    takes_float8 = True

    def objections(self, problem: Tail, context: Context) -> Iterator[str]:
        yield from type_objections(problem)
        if problem.out.size >= NARROW_LIMIT or problem.out.rank > _MOST_AXES:
            yield f"takes under 2^31 elements on up to {_MOST_AXES} axes; got {problem.out.shape}"

    def build(self, setup: Setup[Tail]) -> Kernel[Tail]:
        return _EpilogueKernel(setup.problem, gpu_of(setup.context))


class _EpilogueKernel(Kernel[Tail]):
    def __init__(self, problem: Tail, gpu: Cuda) -> None:
        self._gpu, self._sums = gpu, problem.x.dtype
        self._scaling = ChannelScaling.of(self._sums, gpu, problem.out_channels)

    def bind(self, problem: Tail) -> Launch:
        sums, program = problem.x.dtype, program_for(problem)
        scaling = self._scaling
        if sums != self._sums:
            scaling = ChannelScaling.of(sums, self._gpu, problem.out_channels)
        # The sums' scale stands in for the weights'.
        arguments = program.record(epilogue=epilogue_arguments(problem, scaling, plugdnn.float32))
        walks = {n: arguments[n] for n in ("x", "bias", "z", "out") if n in problem.operands}
        for index, step in enumerate(problem.post_ops):
            if step.operand:
                walks[step.operand] = arguments["operands"][index, ...]
        pointers = [Pointer(walk["base"], name) for name, walk in walks.items()]
        return Launcher(
            self._gpu, program.source, program.grid, arguments, pointers, scaling.tables
        )
