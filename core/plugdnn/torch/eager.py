"""Calls that nothing is tracing, which go round the dispatcher.

Eager training on a GPU waits for the host, and a Python operator's trip through the dispatcher
takes longer than most kernels. So all that follows from shapes and strides is worked out once.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch import kernels, operators
from plugdnn.torch.derivatives import derivative
from plugdnn.torch.kernels import Geometry, is_channels_last
from plugdnn.torch.operators import AUTOCAST_DTYPES, Activation

# True for subclasses, meta and vmap's tensors, and under any dispatch mode.
_is_special = torch._C._dispatch_isTensorSubclassLike


def is_eager(*tensors: Any) -> bool:
    """Whether these are ordinary tensors, with no compiler, tracer or mode looking on."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    for tensor in tensors:
        if tensor is not None and (not isinstance(tensor, Tensor) or _is_special(tensor)):
            return False
    return not torch._C._is_tracing()


def _placed(shape: Sequence[int], channels_last: bool) -> tuple[Sequence[int], Sequence[int]]:
    return shape, kernels.empty(torch.empty(0, device="meta"), shape, channels_last).stride()


class Layer:
    """Runs all calls whose x and w have these shapes and strides."""

    def __init__(
        self, name: str, x: Tensor, w: Tensor, geometry: Geometry, activation: Activation
    ) -> None:
        self.name, self.geometry = name, geometry
        self.activation = dnn.Eltwise(activation) if isinstance(activation, str) else activation
        shape = kernels.output_shape(name, x.shape, w.shape, geometry)
        self.y = _placed(shape, is_channels_last(x) or is_channels_last(w))
        self.dx, self.dw = (_placed(t.shape, is_channels_last(t)) for t in (x, w))
        self.sum = kernels.layer(name, geometry)
        self.whole = partial(self.sum, activation=self.activation) if activation else self.sum
        self.find_dw = kernels.gradient("backward_weights", w.shape, geometry)
        self.find_dx: Callable[..., Any]
        if name == "conv_transpose":
            self.find_dx = partial(kernels.layer("conv", geometry), algo=None)
        else:
            self.find_dx = kernels.gradient("backward_data", x.shape, geometry)

    def __call__(self, x: Tensor, w: Tensor, bias: Any, z: Any) -> Tensor:
        w_dtype = w.dtype
        if torch.is_autocast_enabled(device_type := "cuda" if x.is_cuda else "cpu"):
            dtype = torch.get_autocast_dtype(device_type)
            w_dtype = dtype if w_dtype in AUTOCAST_DTYPES else w_dtype
            if x.dtype != dtype or bias is not None or z is not None:
                x, bias, z = operators.cast((x, bias, z), dtype)
        if torch.is_grad_enabled() and (
            w.requires_grad or any(t is not None and t.requires_grad for t in (x, bias, z))
        ):
            y: Tensor = _apply(x, w, bias, z, self, w_dtype)
            return y
        return self.run(self.whole, x, w.to(dtype=w_dtype), bias, z)

    def run(self, function: Any, x: Tensor, w: Tensor, bias: Any, z: Any) -> Tensor:
        y = x.new_empty_strided(*self.y)
        function(x, w, bias, out=y) if z is None else function(x, w, bias, z=z, out=y)
        return y


class PlugdnnLayer(torch.autograd.Function):
    """Casts w itself and writes dw in w's own dtype, which spares autocast a node and a kernel."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Any, z: Any, layer: Layer, w_dtype: torch.dtype
    ) -> Tensor:
        cast = w.to(dtype=w_dtype)
        y = layer.run(layer.whole, x, cast, bias, z)
        # A GPU's gradients run on another thread, which would not see `with dnn.options(...)`.
        ctx.layer, ctx.options = layer, contextvars.copy_context()
        more = operators.needed_later(bias, z, y, layer.activation) if layer.activation else ()
        ctx.save_for_backward(x, w, cast, *more)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return ctx.options.copy().run(_differentiate, ctx, dy)


# Function.apply first looks for functorch's tensors, which `is_eager` has ruled out.
_apply: Any = super(torch.autograd.Function, PlugdnnLayer).apply


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, w, cast, *more = ctx.saved_tensors
    layer, needs = ctx.layer, ctx.needs_input_grad
    if torch.is_grad_enabled() or not is_eager(dy):  # This pass is itself recorded or traced.
        saved, settings = (
            (x, w.to(cast.dtype), *more),
            (layer.name, layer.geometry, layer.activation),
        )
        return operators.layer_gradients(*settings, saved, needs, dy)
    if rule := layer.activation and derivative(layer.activation):
        dy = rule.apply(dy, more[0] if rule.takes_output else layer.run(layer.sum, x, cast, *more))
    dx = dw = None
    if needs[0]:
        layer.find_dx(dy, cast, out=(dx := x.new_empty_strided(*layer.dx)))
    if needs[1]:
        factors = (dy, x) if layer.name == "conv_transpose" else (x, dy)
        layer.find_dw(*factors, out=(dw := w.new_empty_strided(*layer.dw)))
    dbias = operators.channel_sums(dy) if needs[2] else None
    return dx, dw, dbias, dy if needs[3] else None, None, None
