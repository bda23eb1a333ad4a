"""The operators as users call them. torch.compile traces this, so it is plain Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
import plugdnn.torch.operators  # It registers torch.ops.plugdnn.

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Activation = str | dnn.Eltwise | None


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    z: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """activation(conv(x, w) + bias + z) in 1 to 3 dimensions, as one differentiable operator."""
    strides, dilations = _window(x, w, stride, dilation)
    sizes = x.shape[2 - w.dim() :]
    same = [
        max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) if isinstance(padding, str) else 0
        for n, k, s, d in zip(sizes, w.shape[2:], strides, dilations, strict=True)
    ]
    geometry = strides, _pads(padding, same), dilations, groups
    return _call(torch.ops.plugdnn.conv.default, x, w, bias, z, geometry, activation)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    z: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """PyTorch's transposed convolution, then the bias, z and the activation."""
    strides, dilations = _window(x, w, stride, dilation)
    axes = list(zip(w.shape[2:], strides, dilations, strict=True))
    pads = _pads(padding, [(k - 1) * d + 1 - s for k, s, d in axes])
    for axis, extra in enumerate(_per_axis("output_padding", output_padding, len(axes))):
        if not 0 <= extra < max(strides[axis], dilations[axis]):
            raise dnn.ShapeError(
                f"output_padding {output_padding} must be at least 0, and less than the stride, "
                f"{stride}, or the dilation, {dilation}."
            )
        pads[2 * axis + 1] -= extra
    geometry = strides, pads, dilations, groups
    return _call(torch.ops.plugdnn.conv_transpose.default, x, w, bias, z, geometry, activation)


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    z: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """activation(x @ w.T + bias + z), for x (..., C) and w (OC, C)."""
    if w.dim() != 2 or x.shape[-1:] != w.shape[1:]:
        raise dnn.ShapeError(
            f"x has shape {tuple(x.shape)} and w {tuple(w.shape)}. "
            "They must be (..., C) and (OC, C)."
        )
    shape = (*x.shape[:-1], w.shape[0])
    if z is not None and z.shape != shape:
        raise dnn.ShapeError(f"z has shape {tuple(z.shape)}, but the output has {shape}.")
    rows, z = x.reshape(-1, w.shape[1]), None if z is None else z.reshape(-1, w.shape[0])
    return _call(torch.ops.plugdnn.linear.default, rows, w, bias, z, (), activation).view(shape)


def _call(
    operator: Any,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    geometry: tuple[Any, ...],
    activation: Activation,
) -> Tensor:
    if x.dim() < w.dim():  # One sample with no batch axis, as PyTorch allows.
        z = None if z is None else z[None]
        return _call(operator, x[None], w, bias, z, geometry, activation)[0]
    tail: tuple[Any, ...] = (activation,)
    if isinstance(activation, dnn.Eltwise):
        tail = activation.name, activation.alpha, activation.beta
    y: Tensor = operator(x, w, bias, z, *geometry, *tail)
    return y


def _window(
    x: Tensor, w: Tensor, stride: PerAxis, dilation: PerAxis
) -> tuple[list[int], list[int]]:
    rank = w.dim() - 2
    if not 1 <= rank <= 3 or w.dim() - x.dim() not in (0, 1):
        raise dnn.ShapeError(
            f"the data has shape {tuple(x.shape)} and the weights {tuple(w.shape)}. The weights "
            "need 3, 4 or 5 axes, and the data as many, or one fewer for a single sample."
        )
    strides, dilations = _per_axis("stride", stride, rank), _per_axis("dilation", dilation, rank)
    if min(strides + dilations) < 1:
        raise dnn.ShapeError(f"stride and dilation must be at least 1; got {stride}, {dilation}.")
    return strides, dilations


def _per_axis(name: str, value: Any, count: int) -> list[Any]:
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if len(items) not in (1, count):
        raise dnn.ShapeError(f"{name} has {len(items)} values, {value}. Give one, or {count}.")
    return items * (count // len(items))


def _pads(padding: Padding, same_totals: list[int]) -> list[int]:
    """Before and after for each axis, in one list. "same" puts the odd pixel after."""
    if not isinstance(padding, str):
        axes = _per_axis("padding", padding, len(same_totals))
        return [side for pair in axes for side in _per_axis("padding", pair, 2)]
    word = padding.strip().lower()
    if word not in ("same", "valid"):
        raise dnn.ShapeError(f'padding must be "same", "valid" or numbers; got {padding!r}.')
    totals = same_totals if word == "same" else [0] * len(same_totals)
    return [side for n in totals for side in (max(n, 0) // 2, n - max(n, 0) // 2)]
