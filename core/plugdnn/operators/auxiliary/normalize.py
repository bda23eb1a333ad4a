"""Layer, RMS, group and instance normalisation, with a residual before and an activation after."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    axis_of,
    batched_if,
    number,
    one_of,
    real_dtype,
    real_type,
    stored,
)
from plugdnn.operators.base import Problem, named
from plugdnn.operators.post_ops import ELTWISE, Eltwise, PostOp
from plugdnn.operators.window import whole
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class NormalizeProblem(Problem):
    """out = activation((v - mean(v)) / sqrt(variance(v) + epsilon) * weight + bias), v = x + z.

    "layer" and "rms" (which has no mean) take their statistics over the axes from `axis` on, and
    weight and bias have those axes' shape. "group" takes them over each group of channels and all
    of space, and weight and bias have the shape (C,). Instance norm is one channel to a group.
    The variance must stay accurate where the mean is much larger than the spread.
    """

    operator: str = "normalize"
    kind: str  # "layer", "rms" or "group"
    axis: int  # 1 for "group"
    groups: int  # 1 but for "group"
    epsilon: float
    post_ops: tuple[PostOp, ...]  # none, or the activation

    @property
    def operations(self) -> int:
        return 8 * self.out.size


class Normalize(AuxiliaryOperator):
    """Layer or RMS norm over the axes from `axis` on, or group or instance norm of (N, C, ...)."""

    name = "normalize"
    inputs = ("x", "weight", "bias", "z")
    constants = ("weight", "bias")

    def describe(
        self,
        x: Operand,
        weight: Operand | None = None,
        bias: Operand | None = None,
        *,
        kind: str = "layer",
        axis: int = -1,
        groups: int = 1,
        epsilon: float = 1e-5,
        z: Operand | None = None,
        activation: Any = None,
    ) -> NormalizeProblem:
        kind = one_of("kind", kind, ("layer", "rms", "group", "instance"))
        groups = whole("groups", groups, 1)
        if groups != 1 and kind != "group":
            raise ArgumentError(f'groups={groups} needs kind="group"; got {kind!r}.')
        if kind in ("group", "instance"):
            axis = axis_of(1, x.rank)
            kind, groups = "group", groups if kind == "group" else max(x.shape[1], 1)
            if x.shape[1] % groups:
                raise ShapeError(f"x's {x.shape[1]} channels do not split into {groups} groups.")
        axis = axis_of(axis, x.rank)
        if 0 in x.shape[axis:]:
            raise ShapeError(f"x has shape {x.shape}, so there is nothing to normalise over.")
        affine = x.shape[1:2] if kind == "group" else x.shape[axis:]
        for name, operand, shape in (
            ("weight", weight, affine),
            ("bias", bias, affine),
            ("z", z, x.shape),
        ):
            if operand is not None and operand.shape != shape:
                raise ShapeError(
                    f"{name} has shape {operand.shape}, but x {x.shape} needs {shape}."
                )
        if number("epsilon", epsilon) < 0:
            raise ArgumentError(f"epsilon cannot be negative; got {epsilon}.")
        if not isinstance(activation, Eltwise):
            activation = Eltwise("identity" if activation is None else activation)
        return NormalizeProblem(
            inputs=named(
                x=batched_if(x, axis > 0), weight=weight, bias=bias, z=z and batched_if(z, axis > 0)
            ),
            outputs=named(out=batched_if(x.like(x.shape, real_dtype(x.dtype)), axis > 0)),
            kind=kind,
            axis=axis,
            groups=groups,
            epsilon=number("epsilon", epsilon),
            post_ops=activation.steps(),
        )

    def validate(self, problem: NormalizeProblem) -> None:
        super().validate(problem)
        for name in self.constants:
            if name in problem.operands and not problem.operands[name].dtype.is_float:
                raise DTypeError(
                    f"the {name} is {problem.operands[name].dtype.name}. Use a float type."
                )

    def reference(
        self, problem: NormalizeProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        real = {n: arithmetic.dequantise(values[n], o.dtype, np.float64) for n, o in problem.inputs}
        shape = problem.x.shape
        rows = (real["x"] + real.get("z", 0)).reshape(*shape[: problem.axis], problem.groups, -1)
        if problem.kind != "rms":
            rows = rows - rows.mean(-1, keepdims=True)
        rows = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + problem.epsilon)
        affine = (
            (-1, *(1,) * (len(shape) - 2)) if problem.kind == "group" else shape[problem.axis :]
        )
        result = rows.reshape(shape)
        if "weight" in real:
            result = result * real["weight"].reshape(affine)
        if "bias" in real:
            result = result + real["bias"].reshape(affine)
        for step in problem.post_ops:
            result = ELTWISE[step.name](result, step.alpha, step.beta)
        return {"out": stored(result.astype(real_type(problem)), problem.out.dtype)}

    def allowed_levels(self, problem: NormalizeProblem) -> int:
        return 1
