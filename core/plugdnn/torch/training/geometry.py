"""A layer's stride, padding and dilation, from the ways in which PyTorch's users write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import plugdnn as dnn
from plugdnn.torch.training.kernels import Geometry

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]
Shape = Sequence[int]


def linear_geometry(x: Shape, w: Shape) -> Geometry:
    return Geometry()


def conv_geometry(
    x: Shape, w: Shape, stride: PerAxis, padding: Padding, dilation: PerAxis, groups: int
) -> Geometry:
    strides, dilations = _window(x, w, stride, dilation)
    same = [
        max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) if isinstance(padding, str) else 0
        for n, k, s, d in zip(x[2:], w[2:], strides, dilations, strict=True)
    ]
    return Geometry(tuple(strides), tuple(_pads(padding, same)), tuple(dilations), groups)


def transposed_geometry(
    x: Shape,
    w: Shape,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
) -> Geometry:
    strides, dilations = _window(x, w, stride, dilation)
    axes = list(zip(w[2:], strides, dilations, strict=True))
    pads = _pads(padding, [(k - 1) * d + 1 - s for k, s, d in axes])
    for axis, extra in enumerate(_per_axis("output_padding", output_padding, len(axes))):
        if not 0 <= extra < max(strides[axis], dilations[axis]):
            raise dnn.ShapeError(
                f"output_padding {output_padding} must be at least 0, and less than the stride, "
                f"{stride}, or the dilation, {dilation}."
            )
        pads[2 * axis + 1] -= extra
    return Geometry(tuple(strides), tuple(pads), tuple(dilations), groups)


def _window(x: Shape, w: Shape, stride: PerAxis, dilation: PerAxis) -> tuple[list[int], list[int]]:
    rank = len(w) - 2
    if not 1 <= rank <= 3 or len(x) != len(w):
        raise dnn.ShapeError(
            f"the data has shape {tuple(x)} and the weights {tuple(w)}. The weights "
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
    if any(isinstance(item, (float, str)) for item in items):
        raise dnn.ShapeError(f"{name} takes whole numbers; got {value!r}.")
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
