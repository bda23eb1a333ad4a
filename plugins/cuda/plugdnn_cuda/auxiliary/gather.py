"""cuda.gather.vector: embeddings."""

from __future__ import annotations

from plugdnn.backend import GatherProblem, Kernel, Launch, Setup
from plugdnn_cuda.auxiliary import nibbles, walk
from plugdnn_cuda.auxiliary.base import (
    Arguments,
    AuxiliaryAlgorithm,
    Dispatch,
    grid_of,
    launch_of,
    only_moves,
    source_for,
)
from plugdnn_cuda.common.epilogue import ChannelScaling
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT, type_of
from plugdnn_cuda.runtime.device import Hardware, gpu_of


class Gather(AuxiliaryAlgorithm[GatherProblem]):
    name = "cuda.gather.vector"
    summary = "Moves entries as vectors, dequantising each with its own scale"

    def dispatches(
        self, problem: GatherProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        return [_dispatch(problem, ChannelScaling(1, 0))]

    def build(self, setup: Setup[GatherProblem]) -> Kernel[GatherProblem]:
        return _GatherKernel(setup)


class _GatherKernel(Kernel[GatherProblem]):
    def __init__(self, setup: Setup[GatherProblem]) -> None:
        self._gpu, self._dtype = gpu_of(setup.context), setup.problem.table.dtype
        self._scaling = ChannelScaling.of(self._dtype, self._gpu)

    def bind(self, problem: GatherProblem) -> Launch:
        dtype = problem.table.dtype
        scaling = self._scaling if dtype == self._dtype else ChannelScaling.of(dtype, self._gpu)
        dispatch = _dispatch(nibbles.counted(problem), scaling)
        return launch_of([dispatch], problem, self._gpu, scaling.tables)


def _dispatch(problem: GatherProblem, scaling: ChannelScaling) -> Dispatch:
    operands = indices, table, out = problem.x, problem.table, problem.out
    axis, within = problem.axis, table.logical_strides
    strides = (
        (0,) * axis + indices.logical_strides + (0,) * (table.rank - axis - 1),
        within[:axis] + (0,) * indices.rank + within[axis + 1 :],
        out.logical_strides,
    )
    inner, *outer = loops = walk.loops_over(range(out.rank), out.shape, strides, leader=-1)
    most = 1 if inner.strides[0] else walk.elements_in_vector(table, out)
    entries = inner._replace(strides=(0, within[axis], 0))
    width = walk.widest_vector([*loops, entries], operands, most)
    loops = [walk.in_steps(inner, width), *outer]
    threads = out.size // width

    arguments = Arguments()
    for i, name in enumerate(("indices", "table", "out")):
        arguments.view(name, operands[i], inner.strides[i], walk.strides_of(loops, i))
    arguments.divisors([loop.size for loop in loops])
    arguments.integers(threads, table.shape[axis], within[axis], scaling.scales, scaling.zeros)
    source = source_for(
        "auxiliary/gather.cu",
        out,
        SRC=type_of(table),
        INDEX=type_of(indices),
        ACCESSES=walk.accesses(inner, operands, width),
        VECTOR=width,
        LOOPS=len(loops),
        ENTRY_SCALES=table.dtype.per_channel,
        MOVES=only_moves(table, out),
        WIDE=threads >= NARROW_LIMIT,
    )
    return Dispatch(source, grid_of(threads), arguments)
