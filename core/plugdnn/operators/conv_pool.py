"""An integer convolution and the max pooling after it, as one operator."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError
from plugdnn.operators import arithmetic, sliding
from plugdnn.operators.auxiliary.pool import Pool, PoolProblem, pooled
from plugdnn.operators.base import batched
from plugdnn.operators.convolution import Conv, Convolution
from plugdnn.operators.fused import FusedOperator, default_output, fuse
from plugdnn.operators.window import Sizes, Window
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values, as_dtype
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class PooledConvolution(Convolution):
    """The tail applies to the largest of the sums in each window of `pool`.

    With `x_dtype`, x is float, and is quantised to that dtype as it is read.
    """

    operator: str = "conv_pool"
    pool: Window
    x_dtype: DType | None = None

    @property
    def is_transposed(self) -> bool:
        return False

    @property
    def factor_dtype(self) -> DType:
        return self.x_dtype or self.x.dtype

    @property
    def sum_sizes(self) -> Sizes:
        """The convolution's own output sizes, before pooling."""
        return self.window.output_sizes(self.x.shape[2:])

    @property
    def operations(self) -> int:
        return 2 * math.prod((*self.out.shape[:2], *self.sum_sizes)) * self.terms

    def on_levels(self) -> Self:
        """The same problem once x has been quantised."""
        if self.x_dtype is None:
            return self
        x = replace(self.x.dense(), dtype=self.x_dtype)
        return replace(self, x_dtype=None).with_operands(x=x)


class ConvPool(FusedOperator):
    """Convolve integers, keep the largest sum in each pooling window, and apply the tail to it.

    With a tail that never falls, such as ReLU, that equals conv and then max pooling.
    """

    name = "conv_pool"

    def describe(
        self,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        *,
        pool_size: Any,
        pool_stride: Any = None,
        pool_padding: Any = 0,
        ceil_mode: bool = False,
        x_dtype: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> PooledConvolution:
        conv = Conv().describe(
            x, w, stride=stride, padding=padding, dilation=dilation, groups=groups, flip=flip
        )
        pooling = Pool().describe(
            conv.out,
            "max",
            pool_size,
            stride=pool_stride,
            padding=pool_padding,
            ceil_mode=ceil_mode,
        )
        if pooling.window is None:
            raise ArgumentError("conv_pool needs a pool_size; got None.")
        levels = None if x_dtype is None else _quantised_as(x, as_dtype(x_dtype))
        out = batched(default_output(x.like(x.shape, levels or x.dtype), w, pooling.out.shape))
        tail = fuse({"x": batched(x), "w": w}, out, 1, bias, z, activation, post_ops)
        return PooledConvolution(window=conv.window, pool=pooling.window, x_dtype=levels, **tail)

    def validate(self, problem: Any) -> None:
        if not problem.is_integer:
            raise DTypeError(
                f"conv_pool multiplies integers; got x in {problem.x.dtype.name}. Give an x_dtype "
                "such as dnn.qint8(scale), or call conv and then pool."
            )
        super().validate(problem.on_levels())

    def sums(self, problem: PooledConvolution, x: Values, w: Values) -> Values:
        shape = (*problem.out.shape[:2], *problem.sum_sizes)
        sums = sliding.forward(x, w, problem.window, shape).astype(np.int64).astype(np.int32)
        pooling = PoolProblem(
            inputs=(("x", problem.out.like(shape, dtypes.int32)),),
            outputs=problem.outputs,
            kind="max",
            window=problem.pool,
            count_padding=False,
        )
        return pooled(pooling, sums).astype(np.float64)

    def reference(self, problem: Any, values: Mapping[str, Values]) -> Mapping[str, Values]:
        if problem.x_dtype:
            values = {**values, "x": arithmetic.quantise(values["x"], problem.x_dtype)}
        return super().reference(problem.on_levels(), values)


def _quantised_as(x: Operand, dtype: DType) -> DType:
    is_bytes = dtype.name in ("qint8", "quint8") and not (dtype.per_channel or dtype.per_group)
    if not (x.dtype.is_float and is_bytes):
        raise DTypeError(
            f"x_dtype quantises a float x to qint8 or quint8 with one scale; got x in "
            f"{x.dtype.name} and x_dtype={dtype}. Convert x with dnn.relayout instead."
        )
    return dtype
