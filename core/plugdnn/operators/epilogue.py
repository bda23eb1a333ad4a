"""The epilogue as an operator of its own: a bias and a tail, applied to raw sums."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators.base import Operator, Problem, batched, sample_scales
from plugdnn.operators.fused import Fused, apply_tail, fuse
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class Tail(Fused):
    """The problem of epilogue. x holds the sums, and its scale is sx * sw. There is no w."""

    operator: str = "epilogue"
    axis: int = 1

    @property
    def channel_axis(self) -> int:
        return self.axis

    @property
    def terms(self) -> int:
        return 1

    @property
    def sum_scales(self) -> Values:
        return self.per_channel(self.x.dtype.scale)


class Epilogue(Operator):
    """Apply a bias and a tail to int32, qint32 or float32 sums, with channels along axis 1."""

    name = "epilogue"
    inputs = ("x", "bias", "z")
    constants = ("bias",)

    def describe(
        self,
        x: Operand,
        bias: Operand | None = None,
        *,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> Tail:
        if x.rank < 2:
            raise ShapeError(f"the sums need a batch axis and a channel axis; got shape {x.shape}.")
        out = batched(x.like(x.shape, dtypes.float32))
        return Tail(**fuse({"x": batched(x)}, out, 1, bias, z, activation, post_ops))

    def validate(self, problem: Tail) -> None:
        x = problem.x.dtype
        if x.bits != 32 or x.has_zero_point or x.axis not in (None, 1):
            raise DTypeError(f"the sums must be float32, int32 or qint32(scale, axis=1); got {x}.")
        others = [operand.dtype for name, operand in problem.operands.items() if name != "x"]
        if problem.is_raw or any(dtype.per_channel for dtype in others):
            raise DTypeError(
                "only the sums may be int32 or have a scale per channel. Convert the rest."
            )
        if problem.bias and not problem.bias.dtype.is_float:
            raise DTypeError(f"the bias is {problem.bias.dtype.name}. Use a float bias.")

    def reference(self, problem: Tail, values: Mapping[str, Values]) -> Mapping[str, Values]:
        return {"out": apply_tail(problem, values["x"].astype(np.float64), values)}

    def with_sample_scales(self, problem: Tail, rng: np.random.Generator) -> Problem:
        return problem.map(lambda o: sample_scales(o, rng, 4 / 2 ** min(o.dtype.bits, 14)))

    def allowed_levels(self, problem: Tail) -> int:
        return int(not problem.has_defined_epilogue)
