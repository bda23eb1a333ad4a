"""Layer: the shapes and parameters of one operator call, without data or device."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plugdnn import DType
from plugdnn.backend import cached_property

Sizes = tuple[int, ...]
DTypes = tuple[DType, DType, DType]  # of x, w and the output


@dataclass(frozen=True)
class Layer:
    """`count` is how often it occurs. Shapes are logical; padding is (before, after) by axis."""

    name: str
    operator: str  # conv, conv_transpose, inner_product or matmul
    x_shape: Sizes
    w_shape: Sizes
    stride: Sizes = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Sizes = ()
    groups: int = 1
    bias: bool = True
    residual: bool = False
    activation: str | None = None
    count: int = 1
    rows: int = 1  # of x for each sample, such as a sequence's tokens
    dtypes: DTypes | None = None  # their forms, if a model gives them

    @property
    def parameters(self) -> Mapping[str, Any]:
        """The keywords that give a convolution its geometry."""
        names = ("stride", "padding", "dilation", "groups") if self.stride else ()
        return {name: getattr(self, name) for name in names}

    @property
    def has_weights(self) -> bool:
        """False for a product of two activations, as in attention."""
        return self.operator != "matmul" or len(self.w_shape) == 2

    @cached_property
    def out_shape(self) -> Sizes:
        x, w = self.x_shape, self.w_shape
        if self.operator == "inner_product":
            return x[0], w[0]
        if self.operator == "matmul":
            return *np.broadcast_shapes(x[:-2], w[:-2]), x[-2], w[-1]
        extents = ((k - 1) * d + 1 for k, d in zip(w[2:], self.dilation, strict=True))
        axes = zip(x[2:], extents, self.stride, map(sum, self.padding), strict=True)
        if self.operator == "conv":
            return x[0], w[0], *((n + pad - extent) // s + 1 for n, extent, s, pad in axes)
        return x[0], w[1] * self.groups, *((n - 1) * s + extent - pad for n, extent, s, pad in axes)

    @property
    def terms(self) -> int:
        """Products in one output's sum, at most."""
        if self.operator == "conv_transpose":
            return self.w_shape[0] // self.groups * math.prod(self.w_shape[2:])
        return self.x_shape[-1] if self.operator == "matmul" else math.prod(self.w_shape[1:])

    @property
    def operations(self) -> int:
        """For one occurrence, a multiply-add counting as two."""
        if self.operator == "conv_transpose":
            return 2 * math.prod(self.x_shape) * math.prod(self.w_shape[1:])
        return 2 * math.prod(self.out_shape) * self.terms

    def at_batch(self, batch: int) -> Layer:
        x_shape, w_shape = (batch * self.rows, *self.x_shape[1:]), self.w_shape
        if not self.has_weights and len(w_shape) == len(x_shape):
            w_shape = (x_shape[0], *w_shape[1:])
        return replace(self, x_shape=x_shape, w_shape=w_shape)

    def __str__(self) -> str:
        """Its problem string or, for the operators that have none, its shapes."""
        x, w = self.x_shape, self.w_shape
        if self.operator not in ("conv", "inner_product"):
            return f"{self.operator}:{'x'.join(map(str, x))}:{'x'.join(map(str, w))}"
        axes = [self._axis_terms(axis) for axis in range(len(x) - 2)]
        letters = "dhw"[3 - len(axes) :]
        if all(terms == axes[0] for terms in axes):
            axes = axes[:1]  # The others are copied from the first.
        head = f"g{self.groups}" * (self.groups > 1) + f"mb{x[0]}ic{x[1]}oc{w[0]}"
        return head + "".join(
            f"{key}{letter}{value}"
            for letter, terms in zip(letters, axes, strict=False)
            for key, value in terms.items()
        )

    def _axis_terms(self, axis: int) -> dict[str, int]:
        terms = {"i": self.x_shape[2 + axis]}
        if self.operator == "inner_product":
            return terms
        before, after = self.padding[axis]
        terms |= {"o": self.out_shape[2 + axis]} if before != after or before < 0 else {}
        terms["k"] = self.w_shape[2 + axis]
        terms |= {"s": self.stride[axis]} if self.stride[axis] > 1 else {}
        terms |= {"p": before} if before > 0 or (before == 0 and after) else {}
        return terms | ({"d": self.dilation[axis] - 1} if self.dilation[axis] > 1 else {})


def merged(layers: Iterable[Layer]) -> list[Layer]:
    """Layers that differ only in name become one, with the first's name and their total count."""
    found: dict[Layer, Layer] = {}
    for layer in layers:
        key = replace(layer, name="", count=0)
        first = found.get(key)
        found[key] = replace(first, count=first.count + layer.count) if first else layer
    return list(found.values())
