"""The host's side of panels.cuh: the size of packed weights, their scales, and their packer."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn import DType
from plugdnn.backend import Fused, Operand
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.runtime.arguments import divisor, type_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.launcher import Grid
from plugdnn_cuda.runtime.program import Program, ceil_div, round_up
from plugdnn_cuda.weight_only.base import run_of, table_of_runs

PANEL, STEP = 64, 128  # outputs and inputs
_LEVEL_UNITS = {"float16": 2.0**-9, "bfloat16": 2.0**-6}  # as in factors.cuh
_TOP_EXPONENT = 6  # A scale below 2^6, over the unit, is finite in float16 even if it rounds up.


def panel_bytes(w: Operand) -> int:
    table = STEP // run_of(w, STEP) * (2 + w.dtype.has_zero_point)
    return PANEL * (STEP * w.dtype.bits // 8 + table)


def packed_bytes(w: Operand) -> int:
    return ceil_div(w.shape[0], PANEL) * ceil_div(w.shape[1], STEP) * panel_bytes(w)


def settings(w: Operand) -> dict[str, object]:
    return {"WEI": type_of(w), "ZEROS": w.dtype.has_zero_point, "RUN": run_of(w, STEP)}


def tables(w: Operand, data: DType) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """The panels' scales and zero points, and the factor that each output's sums still need.

    float16 is too narrow for scales, so a power of two brings each output's near its top.
    """
    scales, places = w.dtype.scale, np.arange(round_up(w.shape[0], PANEL))
    exponents = np.frexp(scales.max(axis=1))[1] - _TOP_EXPONENT
    factors = np.ldexp(np.float32(1), exponents.clip(-126) * (data.name == "float16"))
    narrowed: NDArray[Any] = (scales / factors[:, None] / _LEVEL_UNITS[data.name]).astype(
        data.unpacked
    )
    table = table_of_runs(w, narrowed, STEP, places.reshape(-1, PANEL))
    return table, np.resize(factors, places.size)


def packer(problem: Fused) -> Program:
    (outputs, inputs), bits = problem.w.shape, problem.w.dtype.bits
    steps, per_chunk = ceil_div(inputs, STEP), 8 * VECTOR_BYTES // bits
    values = {"steps": divisor(steps), "outputs": outputs, "chunks": inputs // per_chunk}
    source = Source.of("weight_only/pack.cu", "pack", settings(problem.w))
    grid = Grid(ceil_div(outputs, PANEL) * steps, PANEL * STEP // per_chunk)
    return Program(source, "PackArguments", values, grid)
