"""Inner product, its two gradients, and matmul."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plugdnn.errors import ShapeError
from plugdnn.operators.base import batched, named
from plugdnn.operators.convolution import (
    BackwardWeights,
    WeightGradient,
    unblocked,
    weight_gradients,
)
from plugdnn.operators.fused import (
    Fused,
    FusedOperator,
    check_gradient_dtypes,
    default_output,
    fuse,
)
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_shape


def _check_weights(w: tuple[int, ...]) -> None:
    if not 2 <= len(w) <= 5 or 0 in w:
        raise ShapeError(
            f"the weights have shape {w}. They need 2 to 5 axes, (OC, C, space...), none empty."
        )


class InnerProduct(FusedOperator):
    """Multiply x (N, C, space...) by w (OC, C, space...) to give (N, OC), and apply the tail."""

    name = "inner_product"
    takes_half_weights = takes_group_scales = True

    def describe(
        self,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        *,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> Fused:
        _check_weights(w.shape)
        if x.shape[1:] != w.shape[1:]:
            raise ShapeError(
                f"x has shape {x.shape} and w {w.shape}, but they must agree after the first "
                "axis: (N, C, ...) and (OC, C, ...). For weights (C, OC), pass w.T or use matmul."
            )
        out = batched(
            default_output(x, w, as_shape((x.shape[0], w.shape[0]), "the output's shape"))
        )
        tail = fuse({"x": batched(x), "w": w}, out, 1, bias, z, activation, post_ops)
        return Fused(operator=self.name, **tail)

    def sums(self, problem: Fused, x: Values, w: Values) -> Values:
        return x.reshape(len(x), -1) @ w.reshape(len(w), -1).T


@dataclass(frozen=True, kw_only=True)
class InnerProductDataGradient(Fused):
    """The problem of inner_product_backward_data (dy, w)."""

    @property
    def terms(self) -> int:
        return self.w.shape[0]


class InnerProductBackwardData(FusedOperator):
    """The gradient of inner_product for x."""

    name = "inner_product_backward_data"
    inputs = ("dy", "w")

    def describe(self, dy: Operand, w: Operand) -> Fused:
        _check_weights(w.shape)
        if dy.shape[1:] != w.shape[:1]:
            raise ShapeError(
                f"dy has shape {dy.shape}, but weights {w.shape} need (N, {w.shape[0]})."
            )
        out = batched(dy.like(as_shape((dy.shape[0], *w.shape[1:]), "the output's shape")))
        tail = fuse({"dy": batched(dy), "w": w}, out, 1, None)
        return InnerProductDataGradient(operator=self.name, **tail)

    def validate(self, problem: Fused) -> None:
        check_gradient_dtypes(problem)

    def sums(self, problem: Fused, x: Values, w: Values) -> Values:
        return np.tensordot(x, w, 1)


class InnerProductBackwardWeights(BackwardWeights):
    """The gradient of inner_product for w or, `with_bias`, (dw, dbias)."""

    name = "inner_product_backward_weights"

    def describe(self, x: Operand, dy: Operand, *, with_bias: bool = False) -> WeightGradient:
        if dy.rank != 2 or dy.shape[:1] != x.shape[:1]:
            raise ShapeError(
                f"x has shape {x.shape} and dy {dy.shape}. They must be (N, C, ...) and (N, OC)."
            )
        shape = as_shape((dy.shape[1], *x.shape[1:]), "the output's shape")
        _check_weights(shape)
        return WeightGradient(
            operator=self.name,
            inputs=named(x=batched(x), dy=batched(dy)),
            outputs=weight_gradients(unblocked(x).like(shape), with_bias),
        )


@dataclass(frozen=True, kw_only=True)
class MatrixProduct(Fused):
    """The problem of matmul (a, b). Shapes are NumPy's: either may be a vector."""

    @property
    def channel_axis(self) -> int:
        return max(self.out.rank - 1, 0)

    @property
    def terms(self) -> int:
        return self.x.shape[-1]


class Matmul(FusedOperator):
    """NumPy's matmul, with a bias and scales for b's columns, and the tail."""

    name = "matmul"
    inputs = ("a", "b", "bias", "z")
    constants = ("b", "bias")
    weights = ()
    takes_half_weights = True

    def describe(
        self,
        a: Operand,
        b: Operand,
        bias: Operand | None = None,
        *,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> MatrixProduct:
        if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)] or not a.shape[-1]:
            raise ShapeError(
                f"a has shape {a.shape} and b {b.shape}. They must be (..., M, K) and "
                "(..., K, N), with the same K, at least 1."
            )
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ShapeError(
                f"the batch axes of a, {a.shape[:-2]}, and of b, {b.shape[:-2]}, do not "
                "broadcast. Make each pair equal, or one of them 1."
            ) from None
        rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
        out = default_output(a, b, as_shape((*batch, *rows, *columns), "the output's shape"))
        if a.rank > 1 and b.rank > 1 and (b.rank == 2 or a.rank > b.rank):
            a, out = batched(a), batched(out)
        tail = fuse({"a": a, "b": b}, out, out.rank - 1, bias, z, activation, post_ops)
        return MatrixProduct(operator=self.name, **tail)

    def weight_channel_axis(self, problem: MatrixProduct) -> int:
        return max(problem.w.rank - 1, 1)

    def sums(self, problem: MatrixProduct, x: Values, w: Values) -> Values:
        return np.asarray(x @ w)
