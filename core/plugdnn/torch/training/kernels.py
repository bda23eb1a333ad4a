"""A layer and its two gradients as plugdnn's functions, and the tensors that they write."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch.internals import suggest_memory_format

Tensors = Sequence[Any]  # Some, such as a bias or z, may be None.

MOST_REMEMBERED = 1024
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Geometry(NamedTuple):
    """Padding holds before and after for each axis. With no axes, it is an inner product's."""

    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1


def is_channels_last(tensor: Tensor) -> bool:
    """By PyTorch's own rule, since a model may `view` a result that PyTorch makes contiguous."""
    return suggest_memory_format(tensor) is not torch.contiguous_format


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


def layer(name: str, geometry: Geometry) -> partial[Any]:
    """It takes x, w and bias, and z, activation and out by name."""
    function = dnn.inner_product if name == "linear" else getattr(dnn, name)
    return partial(function, **_keywords(geometry))


def gradient(name: str, shape: Sequence[int], geometry: Geometry) -> partial[Any]:
    """It takes two factors, and out by name. A block's algo= is for the layer alone."""
    if not geometry.stride:
        return partial(getattr(dnn, f"inner_product_{name}"), algo=None)
    sizes = {"x_shape" if name == "backward_data" else "w_shape": tuple(shape)}
    return partial(getattr(dnn, f"conv_{name}"), algo=None, **sizes, **_keywords(geometry))
