"""The host's side of epilogue.cuh: its settings and its arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from plugdnn import DType
from plugdnn.backend import Buffer, Fused, Operand, PostOp, Problem
from plugdnn_cuda.runtime.arguments import type_name, type_of
from plugdnn_cuda.runtime.device import Cuda

MOST_POST_OPS = 32
MOST_OPERANDS = 6  # of Binary post-ops that are fused


def post_op_name(step: PostOp) -> str:
    return "relu" if step.is_relu else step.name


def types_and_steps(problem: Fused) -> dict[str, object]:
    """The settings that epilogue.cuh asks of the kernel that includes it.

    They depend on the output's scale, so a kernel asks for them each time that it is bound.
    """
    steps = problem.defined_post_ops
    return {
        "SRC": type_name(problem.factor_dtype),
        "DST": type_of(problem.out),
        "BIAS": type_of(problem.bias),
        "RESIDUAL": type_of(problem.z),
        "POST_OPS": [f"op_{post_op_name(step)}" for step in steps],
        "OPERAND_TYPES": [type_of(problem.operands.get(step.operand or "")) for step in steps],
    }


def binary_operands(problem: Problem) -> dict[str, Operand]:
    """The tensors of the Binary post-ops, in order."""
    steps = problem.post_ops if isinstance(problem, Fused) else ()
    return {step.operand: problem.operands[step.operand] for step in steps if step.operand}


def operand_form(operand: Operand, run: int) -> str:
    """An image's OperandForm in operands.cuh, if `run` channels would move at once, or none."""
    if not operand.is_plain:
        return "any"
    image, channel, *space = operand.logical_strides
    if not (image or any(space)):
        return "per_oc"
    if not channel:
        return "per_pixel"
    nbytes = min(run * operand.itemsize, 16)
    is_aligned = run and math.gcd(operand.alignment, image, *space) % nbytes == 0
    return "axb" if channel == operand.itemsize and is_aligned else "any"


def fusion_objections(problem: Fused) -> Iterator[str]:
    """Against the epilogue of epilogue_vector.cuh."""
    if problem.bias and problem.bias.rank > 1:
        yield f"needs a bias with one value for each channel; got shape {problem.bias.shape}"
    operands = binary_operands(problem)
    if len(operands) > MOST_OPERANDS:
        yield f"fuses at most {MOST_OPERANDS} Binary post-ops; got {len(operands)}"
    if "f64" in map(type_of, (problem.z, *operands.values())):
        yield "does not take a float64 residual or Binary tensor"


def type_objections(problem: Problem) -> Iterator[str]:
    is_copy = problem.operator == "relayout" and problem.x.dtype == problem.out.dtype
    for name, operand in problem.operands.items():
        if not type_of(operand) or (operand.dtype.name in ("int64", "bool") and not is_copy):
            yield f"has no kernel for {name} in {operand.dtype.name}"
    if problem.operator != "relayout" and "f64" in (type_of(problem.x), type_of(problem.out)):
        yield "does not compute in float64, which only the CPU does; convert to float32"
    if isinstance(problem, Fused) and len(problem.post_ops) > MOST_POST_OPS:
        yield f"takes at most {MOST_POST_OPS} post-ops; got {len(problem.post_ops)}"


class ChannelScaling(NamedTuple):
    """A dtype's scale and zero point: one of each or, on the GPU, one for each channel."""

    scale: float
    zero: int
    tables: tuple[Buffer, ...] = ()

    @staticmethod
    def of(dtype: DType, gpu: Cuda, channels: int = 0) -> ChannelScaling:
        """With `channels`, the values repeat up to that many, as groups of a transpose need."""
        if not dtype.per_channel:
            return ChannelScaling(dtype.scale, dtype.zero_point)
        count = channels or np.size(dtype.scale)
        scales = np.resize(dtype.scale, count).astype(np.float32).view(np.int32)
        return ChannelScaling(
            1,
            0,
            (gpu.table(np.stack([scales, np.resize(dtype.zero_point, count)]).astype(np.int32)),),
        )

    @property
    def scales(self) -> int:
        return self.tables[0].address if self.tables else 0

    @property
    def zeros(self) -> int:
        return self.scales + self.tables[0].array.size // 2 if self.tables else 0


def epilogue_arguments(problem: Fused, weights: ChannelScaling, x: DType) -> dict[str, Any]:
    out, z = problem.out.dtype, (problem.z or problem.x).dtype
    sy = np.float32(1 if problem.is_raw else out.scale)
    alphas, betas = [], []
    with np.errstate(all="ignore"):
        for step in problem.defined_post_ops:
            alpha, beta = np.float32(step.alpha), np.float32(step.beta)
            if step.operand:
                dtype = problem.operands[step.operand].dtype
                alpha, beta = dtype.scale, np.int32(dtype.zero_point).view(np.float32)
            elif step.name == "clip":
                alpha, beta = alpha / sy, beta / sy
            alphas.append(alpha)
            betas.append(beta)
        return {
            "weight_scales": weights.scales,
            "weight_zeros": weights.zeros,
            "weight_scale": weights.scale,
            "weight_zero": weights.zero,
            "x_scale": x.scale,
            "x_zero": x.zero_point,
            "out_scale": sy,
            "out_inverse": np.float32(1) / sy,
            "out_zero": 0 if problem.is_raw else out.zero_point,
            "z_multiplier": z.scale / sy if problem.z else 0,
            "z_zero": z.zero_point if problem.z else 0,
            "alpha": alphas,
            "beta": betas,
        }
