"""Describing an epilogue to neon_epilogue.c, and deciding how much of it can stay in registers."""

from __future__ import annotations

import math
from dataclasses import replace

from plugdnn.backend import Fused, Layout, Operand

from .common.epilogue import EpilogueViews, clip_bounds, stays_finite
from .common.job import Job, stored_as
from .geometry import Fields, row_pitch


def epilogue_fields(problem: Fused, job: Job, layout: Layout, one_channel: bool = False) -> Fields:
    """The fields of a `struct job` from `bias` on.

    `layout` is out's. With `one_channel`, the kernel has a single column whatever out's shape.
    """
    blocked = {
        name: operand
        for name, operand in problem.operands.items()
        if layout.blocks and name not in ("x", "w") and _lies_like_out(operand, problem, layout)
    }
    plain = problem.with_operands(**{n: _first_block(o, layout) for n, o in blocked.items()})
    starts_with_bias = not one_channel and _is_vector(problem.bias, "int32")
    bias = EpilogueViews(plain, job).view("bias" if starts_with_bias else None)
    if starts_with_bias:
        problem, plain = _without_bias(problem), _without_bias(plain)
    epilogue = EpilogueViews(plain, job, one_channel).epilogue()

    skips = {
        job.slot(name): 4 * (math.prod(operand.shape[2:]) - 1) * operand.itemsize
        for name, operand in blocked.items()
    }
    slots = 1 + max(job.slot(name) for name, _ in (*problem.inputs[2:], *problem.outputs))
    return {
        "bias": bias,
        "epilogue": epilogue,
        "slots": slots,
        "block_skips": job.new("ptrdiff_t[]", [skips.get(slot, 0) for slot in range(slots)]),
        **({} if one_channel else _in_registers(problem, job, layout)),
    }


def _is_vector(operand: Operand | None, dtype: str) -> bool:
    return bool(operand and operand.rank == 1 and stored_as(operand) == dtype)


def _lies_like_out(operand: Operand, problem: Fused, layout: Layout) -> bool:
    return operand.shape == problem.out.shape and operand.is_dense_in(layout)


def _is_in_rows(operand: Operand, problem: Fused, layout: Layout) -> bool:
    """Whether the epilogues in registers can walk it, as z or out."""
    axis = problem.channel_axis
    if layout.blocks or layout.order[-1] != axis:
        return _lies_like_out(operand, problem, layout)
    return row_pitch(operand, axis) is not None


def _without_bias(problem: Fused) -> Fused:
    return replace(problem, inputs=tuple(each for each in problem.inputs if each[0] != "bias"))


def _first_block(operand: Operand, layout: Layout) -> Operand:
    """A dense NCHW44 operand, with plain strides that are right for its first 4 channels."""
    image, _, row, column, channel = operand.dense(layout).array_strides
    return operand.viewed(operand.shape, (image, channel, row, column))


def _in_registers(problem: Fused, job: Job, layout: Layout) -> Fields:
    """The fields for the quickest epilogue that serves, or none for EPILOGUE_GENERAL."""
    lib, out, bias, z = job.module.lib, problem.out.dtype, problem.bias, problem.z
    steps = problem.post_ops
    hardswish = problem.is_integer and bool(steps) and steps[0].name == "hardswish"
    clips = steps[hardswish:]
    residuals = ("int8", "uint8") if problem.is_integer else ("float32",)
    if (
        (out.bits == 16 if problem.is_integer else out.name != "float32")
        or any(step.name != "clip" for step in clips)
        or (bias and not (_is_vector(bias, "float32") and bias.strides is None))
        or (z and not (stored_as(z) in residuals and _is_in_rows(z, problem, layout)))
        or not _is_in_rows(problem.out, problem, layout)
    ):
        return {}
    if problem.is_raw:
        return {"epilogue_kind": lib.EPILOGUE_FLEXIBLE}

    lowest, highest = clip_bounds(clips, out)
    if not problem.is_integer:
        kind = lib.EPILOGUE_FLOAT
    elif out.is_float or hardswish or not stays_finite(problem):
        kind = lib.EPILOGUE_FLEXIBLE
    else:
        kind = lib.EPILOGUE_REQUANTISE
    return {"epilogue_kind": kind, "hardswish": hardswish, "lowest": lowest, "highest": highest}
