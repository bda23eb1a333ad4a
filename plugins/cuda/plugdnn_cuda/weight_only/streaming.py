"""cuda.inner_product.streaming: few rows, for which reading the weights is all of the time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import plugdnn
from plugdnn import DType
from plugdnn.backend import Context, Fused, Kernel, Launch, Operand, Setup
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    epilogue_arguments,
    types_and_steps,
)
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.runtime.arguments import divisor, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher
from plugdnn_cuda.runtime.program import Program, ceil_div, round_up
from plugdnn_cuda.weight_only.base import (
    RESERVED_BYTES,
    GroupedProduct,
    matrix,
    matrix_pointers,
    run_of,
    table_of_runs,
)

_OUTPUTS, _STEP_BYTES = 32, 64  # of a warp, and of each output's weights in one step
_MOST_ROWS = 32  # of a block
_MOST_DEFAULT_ROWS = 128  # With more, converting the weights once costs less than for each block.


class Tiling(NamedTuple):
    """A block's warps along the outputs and along the sum, and each warp's stages."""

    across: int
    parts: int
    stages: int

    def __str__(self) -> str:
        return "{}x{}x{}".format(*self)


_TILINGS = {
    str(tiling): tiling
    for across, parts in ((1, 16), (2, 8), (4, 4), (1, 8), (2, 4), (4, 2), (1, 4))
    for tiling in (Tiling(across, parts, 2), Tiling(across, parts, 3))
}


def _step_inputs(w: DType) -> int:
    return 8 * _STEP_BYTES // w.bits


def _run(w: Operand) -> int:
    return run_of(w, _step_inputs(w.dtype))


def _row_blocks(problem: Fused) -> int:
    rows = problem.x.shape[0]
    return 1 if rows <= 8 else 2 if rows <= 16 or problem.x.itemsize == 4 else _MOST_ROWS // 8


def _resident_threads(problem: Fused) -> int:
    """With 64 registers each, the next layer's block has room to start loading beside this one."""
    return 1024 if _row_blocks(problem) * problem.x.itemsize == 2 else 512


def _blocks(problem: Fused, tiling: Tiling) -> int:
    rows, outputs = problem.out.shape
    return ceil_div(rows, 8 * _row_blocks(problem)) * ceil_div(outputs, _OUTPUTS * tiling.across)


def _warp_bytes(w: Operand, scale: DType, stages: int, row_blocks: int) -> int:
    """Its stages, whose place its sums take at the end."""
    table = _step_inputs(w.dtype) // _run(w) * (scale.bits // 8 + w.dtype.has_zero_point)
    return max(stages * _OUTPUTS * (_STEP_BYTES + table), 4 * 8 * row_blocks * (_OUTPUTS + 4))


def tilings(problem: Fused, hardware: Hardware) -> list[str]:
    """Those that fit whatever the rows and the scales' type, best guess first."""
    steps, rows = ceil_div(problem.terms, _step_inputs(problem.w.dtype)), problem.x.shape[0]

    def shared_bytes(tiling: Tiling) -> int:
        each = _warp_bytes(problem.w, plugdnn.float32, tiling.stages, _MOST_ROWS // 8)
        return tiling.across * tiling.parts * each + RESERVED_BYTES

    def cost(tiling: Tiling) -> float:
        """The bytes that the busiest multiprocessor loads, and more if few warps hide the wait."""
        blocks = ceil_div(_blocks(problem, tiling), hardware.multiprocessors)
        at_once = min(blocks, hardware.shared_bytes // shared_bytes(tiling))
        x_bytes = min(rows, _MOST_ROWS) * problem.x.itemsize * _step_inputs(problem.w.dtype)
        # L2, which has x, is about three times as fast as the memory that has the weights.
        step_bytes = tiling.across * _OUTPUTS * _STEP_BYTES + x_bytes / 3
        warps = min(at_once * tiling.across * tiling.parts, _resident_threads(problem) // 32)
        return blocks * round_up(steps, tiling.parts) * step_bytes * (1 + 4 / warps)

    fitting = (each for each in _TILINGS.values() if shared_bytes(each) <= hardware.shared_bytes)
    return list(map(str, sorted(fitting, key=cost)))


def scale_type(w: DType) -> DType:
    """The narrowest that holds every scale exactly. Most models have theirs in 16 bits."""
    with np.errstate(over="ignore"):
        narrow = (plugdnn.float16, plugdnn.bfloat16)
        exact = (each for each in narrow if np.array_equal(w.scale.astype(each.unpacked), w.scale))
        return next(exact, plugdnn.float32)


def scale_table(w: Operand, scale: DType) -> NDArray[np.uint8]:
    """The kernel's `table`."""
    places = np.arange(round_up(w.shape[0], _OUTPUTS)).reshape(-1, 4, 8).transpose(0, 2, 1)
    scales = w.dtype.scale.astype(scale.unpacked)
    return table_of_runs(w, scales, _step_inputs(w.dtype), places.reshape(-1, _OUTPUTS))


def program_for(problem: Fused, variant: str, scale: DType, hardware: Hardware) -> Program:
    tiling, w, row_blocks = _TILINGS[variant], problem.w, _row_blocks(problem)
    (rows, outputs), operands = problem.out.shape, problem.operands
    warps = tiling.across * tiling.parts
    warp_bytes = _warp_bytes(w, scale, tiling.stages, row_blocks)
    blocks = hardware.shared_bytes // (warps * warp_bytes + RESERVED_BYTES)
    settings = types_and_steps(problem) | {
        "WEI": type_of(w),
        "SCALE": {"float16": "f16", "bfloat16": "bf16"}.get(scale.name, "f32"),
        "ZEROS": w.dtype.has_zero_point,
        "RUN": _run(w),
        "WHOLE_STEPS": problem.terms % _step_inputs(w.dtype) == 0,
        "ROW_BLOCKS": row_blocks,
        "ACROSS": tiling.across,
        "PARTS": tiling.parts,
        "STAGES": tiling.stages,
        "WARP_BYTES": warp_bytes,
        "BLOCKS": min(blocks, _resident_threads(problem) // (32 * warps)),
    }
    row_bytes = problem.terms * w.dtype.bits // 8
    values: dict[str, Any] = {
        **{name: matrix(operands.get(name)) for name in ("x", "bias", "z", "out")},
        "w": {"row_stride": row_bytes},
        "operands": [matrix(operands.get(step.operand or "")) for step in problem.post_ops],
        "epilogue": epilogue_arguments(problem, ChannelScaling(1, 0), problem.x.dtype),
        "row_tiles": divisor(ceil_div(rows, 8 * row_blocks)),
        "rows": rows,
        "outputs": outputs,
        "chunks": row_bytes // VECTOR_BYTES,
        "steps": ceil_div(row_bytes, _STEP_BYTES),
        "constant": w.constant,
    }
    source = Source.of("weight_only/streaming.cu", "streaming", settings)
    grid = Grid(_blocks(problem, tiling), 32 * warps, warps * warp_bytes)
    return Program(source, "StreamingArguments", values, grid)


class Streaming(GroupedProduct):
    name = "cuda.inner_product.streaming"
    summary = "Weights with scales for groups, widened in registers on their way to tensor cores"
    priority = 75

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if problem.has_group_scales and (name := problem.x.dtype.name) != "float16":
            yield from gpu_of(context).hardware.objections((8, 0), f" for {name}")

    def rank(self, problem: Fused, context: Context) -> float:
        return self.priority if problem.x.shape[0] <= _MOST_DEFAULT_ROWS else 35

    def variants(self, problem: Fused, context: Context) -> list[str]:
        return tilings(problem, gpu_of(context).hardware)

    def build(self, setup: Setup[Fused]) -> Kernel[Fused]:
        return _StreamingKernel(setup)


class _StreamingKernel(Kernel[Fused]):
    def __init__(self, setup: Setup[Fused]) -> None:
        self._gpu, self._variant, w = gpu_of(setup.context), setup.variant, setup.problem.w
        self._scale = scale_type(w.dtype)
        self._table = self._gpu.table(scale_table(w, self._scale))

    def bind(self, problem: Fused) -> Launch:
        program = program_for(problem, self._variant, self._scale, self._gpu.hardware)
        arguments = program.record(table=self._table.address)
        operands = [step.operand for step in problem.post_ops]
        pointers = matrix_pointers(problem, arguments, ("x", "w", "bias", "z", "out"), operands)
        return Launcher(self._gpu, program.source, program.grid, arguments, pointers, [self._table])
