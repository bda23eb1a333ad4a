"""A layer and its two gradients on PyTorch's tensors, with no autograd. PyTorch allocates."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plugdnn as dnn

MOST_REMEMBERED = 4096
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """Padding holds before and after for each axis. With no axes, it is an inner product's."""

    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()


def empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = _CHANNELS_LAST.get(len(shape)) if channels_last else None
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def output_shape(name: str, x: Sequence[int], w: Sequence[int], geometry: Geometry) -> list[int]:
    stride, pads, dilation, groups = geometry
    shape = [x[0], w[1] * groups if name == "conv_transpose" else w[0]]
    for axis, step in enumerate(stride):
        size, padding = x[2 + axis], pads[2 * axis] + pads[2 * axis + 1]
        overhang = (w[2 + axis] - 1) * dilation[axis] + 1 - padding
        out = (size - overhang) // step + 1 if name == "conv" else (size - 1) * step + overhang
        shape.append(out if out > 0 else 0)  # plugdnn itself says what is wrong with such a size.
    return shape


_remembered_shape = lru_cache(MOST_REMEMBERED)(output_shape)


@lru_cache(MOST_REMEMBERED)
def _keywords(geometry: Geometry) -> dict[str, Any]:
    """As brief as they can be, since every call has to look them over."""
    stride, pads, dilation, groups = geometry
    given = (
        ("stride", stride, stride, 1),
        ("padding", pads, tuple(zip(pads[::2], pads[1::2], strict=True)), 0),
        ("dilation", dilation, dilation, 1),
        ("groups", (groups,), groups, 1),
    )
    return {
        name: values[0] if len(set(values)) == 1 else written_out
        for name, values, written_out, default in given
        if set(values) - {default}
    }


def layer(
    name: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    geometry: Geometry,
    activation: dnn.Eltwise | str | None,
) -> Tensor:
    """As in PyTorch, the result is channels-last if either factor is."""
    shape = _remembered_shape(name, x.shape, w.shape, geometry)
    out = empty(x, shape, is_channels_last(x) or is_channels_last(w))
    function = dnn.inner_product if name == "linear" else getattr(dnn, name)
    function(x, w, bias, z=z, activation=activation, out=out, **_keywords(geometry))
    return out


def gradient(
    name: str, a: Tensor, b: Tensor, shape: Sequence[int], channels_last: bool, geometry: Geometry
) -> Tensor:
    """`name` is backward_data or backward_weights. A block's algo= is for the layer alone."""
    out = empty(a, shape, channels_last)
    if geometry.stride:
        getattr(dnn, f"conv_{name}")(a, b, tuple(shape), out=out, algo=None, **_keywords(geometry))
    else:
        getattr(dnn, f"inner_product_{name}")(a, b, out=out, algo=None)
    return out
