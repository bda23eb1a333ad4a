"""A layer's three products by PyTorch's own operators, for tensors that ours cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plugdnn.torch.training.kernels import Geometry


def forward(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.stride:
        return x @ w.T
    return torch.convolution(nn.functional.pad(x, _pads(geometry)), w, None, *_window(geometry))


def backward_data(dy: Tensor, w: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    if not geometry.stride:
        return dy @ w
    pads = geometry.padding
    sizes = [size + pads[2 * axis] + pads[2 * axis + 1] for axis, size in enumerate(shape[2:])]
    x = w.new_zeros(()).expand(*shape[:2], *sizes)
    dx = _gradients(dy, x, w, None, *_window(geometry), (True, False, False))[0]
    return nn.functional.pad(dx, [-pad for pad in _pads(geometry)])


def backward_weights(x: Tensor, dy: Tensor, shape: Sequence[int], geometry: Geometry) -> Tensor:
    if not geometry.stride:
        return dy.T @ x
    x, w = nn.functional.pad(x, _pads(geometry)), x.new_zeros(()).expand(*shape)
    dw: Tensor = _gradients(dy, x, w, None, *_window(geometry), (False, True, False))[1]
    return dw


GRADIENTS = {"backward_data": backward_data, "backward_weights": backward_weights}
_gradients = torch.ops.aten.convolution_backward


def _pads(geometry: Geometry) -> list[int]:
    """For F.pad, which starts at the last axis. PyTorch's layers pad only evenly."""
    axes = reversed(range(len(geometry.stride)))
    return [pad for axis in axes for pad in geometry.padding[2 * axis : 2 * axis + 2]]


def _window(geometry: Geometry) -> tuple[Any, ...]:
    zeros = [0] * len(geometry.stride)
    return geometry.stride, zeros, geometry.dilation, False, zeros, geometry.groups
