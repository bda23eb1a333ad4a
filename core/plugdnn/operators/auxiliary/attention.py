"""Softmax, and scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    axis_of,
    batched_if,
    number,
    real_dtype,
    real_type,
    stored,
    with_rank,
)
from plugdnn.operators.base import Problem, batched, flag, named
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class SoftmaxProblem(Problem):
    """A row that holds NaN or +inf, or only -inf, gives NaN."""

    operator: str = "softmax"
    axis: int
    log: bool

    @property
    def operations(self) -> int:
        return 8 * self.out.size


class Softmax(AuxiliaryOperator):
    """The softmax of x along an axis or, with `log`, its logarithm."""

    name = "softmax"
    inputs = ("x",)

    def describe(self, x: Operand, axis: int = -1, *, log: bool = False) -> SoftmaxProblem:
        axis = axis_of(axis, x.rank)
        return SoftmaxProblem(
            inputs=named(x=batched_if(x, axis > 0)),
            outputs=named(out=batched_if(x.like(x.shape, real_dtype(x.dtype)), axis > 0)),
            axis=axis,
            log=flag("log", log),
        )

    def reference(
        self, problem: SoftmaxProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        x = arithmetic.dequantise(values["x"], problem.x.dtype, np.float64)
        shifted = x - x.max(problem.axis, keepdims=True)
        total = np.exp(shifted).sum(problem.axis, keepdims=True)
        result = shifted - np.log(total) if problem.log else np.exp(shifted) / total
        return {"out": stored(result.astype(real_type(problem)), problem.out.dtype)}

    def allowed_levels(self, problem: SoftmaxProblem) -> int:
        return 1


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(Problem):
    """out = softmax(scale * q @ k.T + mask) @ v, for each item of the batch and each head.

    q is (B, H, L, D), k (B, G, S, D), v (B, G, S, E) and out (B, H, L, E). Head h reads the keys
    and values of group h // (H / G). The mask has four axes, of size 1 where it broadcasts against
    (B, H, L, S). It is added if it is float, and a false bool adds -inf. With `causal`, query i
    sees only the keys up to i. A query whose scores are all -inf gives zeros.
    """

    operator: str = "attention"
    scale: float
    causal: bool

    @property
    def operations(self) -> int:
        return 2 * (self.x.size + self.out.size) * self.operands["k"].shape[2]


class Attention(AuxiliaryOperator):
    """PyTorch's scaled_dot_product_attention of q, k and v (batch, heads, length, head size)."""

    name = "attention"
    inputs = ("q", "k", "v", "mask")
    integer_operands = ("mask",)

    def describe(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        mask: Operand | None = None,
        *,
        scale: float | None = None,
        causal: bool = False,
    ) -> AttentionProblem:
        fits = (
            q.rank == k.rank == v.rank == 4
            and 0 not in k.shape[1:]
            and k.shape[:3] == v.shape[:3]
            and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
            and q.shape[1] % k.shape[1] == 0
        )
        if not fits:
            raise ShapeError(
                f"q has shape {q.shape}, k {k.shape} and v {v.shape}. They must be (B, H, L, D), "
                "(B, G, S, D) and (B, G, S, E), where G divides H, and S and D are at least 1."
            )
        if mask is not None:
            mask = with_rank(mask, "the mask", (*q.shape[:3], k.shape[2]))
            mask = batched_if(mask, mask.shape[0] != 1)
        out = q.like((*q.shape[:3], v.shape[3]), real_dtype(q.dtype))
        return AttentionProblem(
            inputs=named(q=batched(q), k=batched(k), v=batched(v), mask=mask),
            outputs=named(out=batched(out)),
            scale=number("scale", q.shape[3] ** -0.5 if scale is None else scale),
            causal=flag("causal", causal),
        )

    def validate(self, problem: AttentionProblem) -> None:
        super().validate(problem)
        mask = problem.operands.get("mask")
        if mask and not mask.dtype.is_float and mask.dtype.name != "bool":
            raise DTypeError(
                f"the mask is {mask.dtype.name}. Use bools, true where a key is seen, or floats "
                "to add to the scores."
            )

    def reference(
        self, problem: AttentionProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        q, k, v = (
            arithmetic.dequantise(values[n], o.dtype, np.float64) for n, o in problem.inputs[:3]
        )
        k, v = (each.repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = problem.scale * q @ k.swapaxes(2, 3)
        if (mask := values.get("mask")) is not None:
            scores = (
                np.where(mask, scores, -np.inf)
                if mask.dtype == bool
                else scores + mask.astype(np.float64)
            )
        if problem.causal:
            scores = np.where(np.tri(q.shape[2], k.shape[2]), scores, -np.inf)
        highest = scores.max(3, keepdims=True)
        is_blind = highest == -np.inf
        weights = np.exp(scores - np.where(is_blind, 0, highest))
        result = weights @ v / np.where(is_blind, 1, weights.sum(3, keepdims=True))
        return {"out": stored(result.astype(real_type(problem)), problem.out.dtype)}

    def allowed_levels(self, problem: AttentionProblem) -> int:
        return 1
