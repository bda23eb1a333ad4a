"""The operators as users call them. torch.compile traces this, so it is plain Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx
from torch.compiler import is_compiling

import plugdnn as dnn
from plugdnn.torch.internals import dual_level, saved_tensor_hooks
from plugdnn.torch.training import layer_cache
from plugdnn.torch.training.eager import EagerPlan
from plugdnn.torch.training.geometry import (
    Padding,
    PerAxis,
    conv_geometry,
    linear_geometry,
    transposed_geometry,
)
from plugdnn.torch.training.kernels import Geometry, output_shape
from plugdnn.torch.training.operators import Activation, call
from plugdnn.torch.training.routes import ORDINARY, is_eager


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
    settings = stride, padding, dilation, groups
    return _layer("conv", x, w, bias, z, activation, conv_geometry, settings)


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
    settings = stride, padding, output_padding, dilation, groups
    return _layer("conv_transpose", x, w, bias, z, activation, transposed_geometry, settings)


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    z: Tensor | None = None,
    activation: Activation = None,
) -> Tensor:
    """activation(x @ w.T + bias + z), for x (..., C) and w (OC, C)."""
    if not isinstance(x, Tensor) or not isinstance(w, Tensor):
        _check_operands(x, w, bias, z)
    rank = x.dim()
    if w.dim() != 2 or not rank or x.shape[-1] != w.shape[1]:
        raise dnn.ShapeError(
            f"x has shape {tuple(x.shape)} and w {tuple(w.shape)}. "
            "They must be (..., C) and (OC, C)."
        )
    if rank == 2:
        return _layer("linear", x, w, bias, z, activation, linear_geometry, ())
    shape = (*x.shape[:-1], w.shape[0])
    if z is not None and z.shape != shape:
        raise dnn.ShapeError(f"z has shape {tuple(z.shape)}, but the output has {shape}.")
    rows, z = x.reshape(-1, w.shape[1]), None if z is None else z.reshape(-1, w.shape[0])
    return linear(rows, w, bias, z=z, activation=activation).view(shape)


# An FX trace records these calls, and does not look inside.
fx.wrap("conv")
fx.wrap("conv_transpose")
fx.wrap("linear")


def _layer(
    name: str,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    z: Tensor | None,
    activation: Activation,
    geometry_of: Callable[..., Geometry],
    settings: tuple[Any, ...],
) -> Tensor:
    tensors = x, w, bias, z
    if dual_level() >= 0:
        raise dnn.ArgumentError(
            "plugdnn.torch has no forward-mode gradients. Use reverse mode, or PyTorch's layers."
        )
    key = None
    # Under checkpointing, a forward pass and its repetition must save the same tensors, though a
    # mode or a subclass may be active in only one of them. So both go through the dispatcher.
    if (
        not is_compiling()
        and type(x) in ORDINARY
        and type(w) in ORDINARY
        and not saved_tensor_hooks()
    ):
        key, layer = layer_cache.find(
            (name, activation, bias is None, z is None), tensors, settings
        )
        if layer:
            return layer.run(x, w, bias, z)

    _check_operands(x, w, bias, z)
    if x.dim() == w.dim() - 1:  # One sample with no batch axis, as PyTorch allows.
        z = None if z is None else z[None]
        return _layer(name, x[None], w, bias, z, activation, geometry_of, settings)[0]
    geometry = geometry_of(x.shape, w.shape, *settings)
    if z is not None and list(z.shape) != (shape := output_shape(name, x.shape, w.shape, geometry)):
        raise dnn.ShapeError(
            f"z has shape {tuple(z.shape)}, but the output has {tuple(shape)}. To broadcast it, "
            "pass z.expand(...)."
        )
    if key is None or not is_eager(*tensors):
        return call(name, tensors, geometry, activation)
    return layer_cache.add(key, EagerPlan(name, tensors, geometry, activation)).run(x, w, bias, z)


def _check_operands(x: Any, w: Any, bias: Any, z: Any) -> None:
    for name, operand in ("x", x), ("w", w), ("the bias", bias), ("z", z):
        if operand is None and name not in ("x", "w"):
            continue
        if not isinstance(operand, Tensor) or not operand.is_floating_point():
            kind = operand.dtype if isinstance(operand, Tensor) else type(operand).__name__
            raise dnn.DTypeError(
                f"{name} must be a PyTorch tensor of floats; got {kind}. For integers and other "
                "arrays, use plugdnn.conv or plugdnn.inner_product."
            )
    if bias is not None and bias.dim() != 1:
        raise dnn.ShapeError(
            f"the bias has shape {tuple(bias.shape)}. Give one value for each output channel, or "
            "pass it, in the output's shape, as z."
        )
