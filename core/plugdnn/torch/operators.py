"""torch.ops.plugdnn, with shape rules, autograd and autocast, and an eager way round them.

A layer and its two gradients are each linear in both inputs, and the gradients of any of the three
are the other two. So gradients of any order work.

A Python operator's trip through the dispatcher takes longer than most GPU kernels do. So a call
that nothing is tracing goes to the kernels by a plain autograd.Function, with the same formulas.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch import kernels
from plugdnn.torch.derivatives import derivative
from plugdnn.torch.kernels import Geometry, is_channels_last

Activation = str | dnn.Eltwise | None
Tensors = Sequence[Any]  # x, w, bias and z, of which the last two may be None

_GEOMETRY = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
_FACTORS = "Tensor x, Tensor w, Tensor? bias, Tensor? z"
_TAIL = "str? activation=None, float? alpha=None, float? beta=None"
_RESULT = "SymInt[] shape, bool channels_last"
_AUTOCAST_DTYPES = {torch.float32, torch.float16, torch.bfloat16}

_library = torch.library.Library("plugdnn", "DEF")  # type: ignore[no-untyped-call]
_ops = torch.ops.plugdnn
_eltwise = lru_cache(maxsize=256)(dnn.Eltwise)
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


def call(name: str, tensors: Tensors, geometry: Geometry, activation: Activation) -> Tensor:
    """The registered operator."""
    tail: tuple[Any, ...] = (activation,)
    if isinstance(activation, dnn.Eltwise):
        tail = activation.name, activation.alpha, activation.beta
    settings = () if name == "linear" else geometry
    y: Tensor = getattr(_ops, name).default(*tensors, *settings, *tail)
    return y


def call_eagerly(name: str, tensors: Tensors, geometry: Geometry, activation: Activation) -> Tensor:
    """The same result as `call`, for tensors that are `is_eager`."""
    if torch.is_autocast_enabled(device_type := "cuda" if tensors[0].is_cuda else "cpu"):
        tensors = _cast(tensors, device_type)
    x, w, bias, z = tensors
    eltwise = _eltwise(activation) if isinstance(activation, str) else activation
    if not (torch.is_grad_enabled() and any(t.requires_grad for t in tensors if t is not None)):
        return kernels.layer(name, x, w, bias, z, geometry, eltwise)
    y: Tensor = PlugdnnLayer.apply(x, w, bias, z, (name, geometry, eltwise))  # type: ignore[no-untyped-call]
    return y


class PlugdnnLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Any, z: Any, settings: Any) -> Tensor:
        ctx.layer, ctx.geometry, ctx.activation = name, geometry, activation = settings
        y = kernels.layer(name, x, w, bias, z, geometry, activation)
        # A GPU's gradients run on another thread, which would not see `with dnn.options(...)`.
        ctx.options = contextvars.copy_context()
        ctx.save_for_backward(*_needed_later((x, w, bias, z), y, activation))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        is_direct = not torch.is_grad_enabled() and is_eager(dy)
        route = (_direct_layer, kernels.gradient) if is_direct else (call, _dispatched_gradient)
        return ctx.options.copy().run(_differentiate_layer, *route, ctx, dy)


def _direct_layer(name: str, tensors: Tensors, geometry: Geometry, activation: None) -> Tensor:
    x, w, bias, z = tensors
    return kernels.layer(name, x, w, bias, z, geometry, activation)


def _dispatched_gradient(
    name: str, a: Tensor, b: Tensor, shape: Sequence[int], channels_last: bool, geometry: Geometry
) -> Any:
    return getattr(_ops, name).default(a, b, shape, channels_last, *geometry)


def _like(tensor: Tensor) -> tuple[Sequence[int], bool]:
    return tensor.shape, is_channels_last(tensor)


def _needed_later(tensors: Tensors, y: Tensor, activation: dnn.Eltwise | None) -> Tensors:
    rule = activation and derivative(activation)
    if not rule:
        return tensors[:2]
    return (*tensors[:2], y) if rule.takes_output else tensors


def _differentiate_layer(layer: Any, gradient: Any, ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, w, *more = saved = ctx.saved_tensors
    name, geometry, needs = ctx.layer, ctx.geometry, ctx.needs_input_grad
    if rule := ctx.activation and derivative(ctx.activation):
        # The activation's input was never stored, so if it is wanted it is computed again.
        dy = rule.apply(dy, more[0] if rule.takes_output else layer(name, saved, geometry, None))
    if name == "conv_transpose":
        dx = layer("conv", (dy, w, None, None), geometry, None) if needs[0] else None
        dw = gradient("backward_weights", dy, x, *_like(w), geometry) if needs[1] else None
    else:
        dx = gradient("backward_data", dy, w, *_like(x), geometry) if needs[0] else None
        dw = gradient("backward_weights", x, dy, *_like(w), geometry) if needs[1] else None
    dbias = dy.sum([0, *range(2, dy.dim())]) if needs[2] else None
    return dx, dw, dbias, dy if needs[3] else None, *(None,) * (len(needs) - 4)


def _differentiate_gradient(name: str, ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (a, b), geometry = ctx.saved_tensors, ctx.geometry
    forward = "conv" if geometry.stride else "linear"
    if name == "backward_data":  # a is dy, and b is w.
        da = call(forward, (outer, b, None, None), geometry, None)
        db = _dispatched_gradient("backward_weights", outer, a, *_like(b), geometry)
    else:  # a is x, and b is dy.
        da = _dispatched_gradient("backward_data", b, outer, *_like(a), geometry)
        db = call(forward, (a, outer, None, None), geometry, None)
    return da, db, *(None for _ in ctx.needs_input_grad[2:])


def _cast(tensors: Tensors, device_type: str) -> Tensors:
    dtype = torch.get_autocast_dtype(device_type)
    others = _AUTOCAST_DTYPES - {dtype}
    return [t.to(dtype) if t is not None and t.dtype in others else t for t in tensors]


# What follows takes the arguments as the operators' schemas have them.


def _geometry(stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    return Geometry(tuple(stride), tuple(padding), tuple(dilation), groups)


def _settings(name: str, rest: Sequence[Any]) -> tuple[Geometry, dnn.Eltwise | None]:
    geometry, tail = (Geometry(), rest) if name == "linear" else (_geometry(*rest[:4]), rest[4:])
    return geometry, _eltwise(*tail) if tail and tail[0] is not None else None


@torch.no_grad()
def _layer(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    return kernels.layer(name, x, w, bias, z, *_settings(name, rest))


def _fake_layer(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    shape = kernels.output_shape(name, x.shape, w.shape, _settings(name, rest)[0])
    return kernels.empty(x, shape, is_channels_last(x) or is_channels_last(w))


def _save_layer(name: str, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.layer, (ctx.geometry, ctx.activation) = name, _settings(name, inputs[4:])
    ctx.save_for_backward(*_needed_later(inputs[:4], output, ctx.activation))


@torch.no_grad()
def _gradient(name: str, a: Tensor, b: Tensor, shape: Any, last: bool, *geometry: Any) -> Tensor:
    return kernels.gradient(name, a, b, shape, last, _geometry(*geometry))


def _fake_gradient(a: Tensor, b: Tensor, shape: Any, channels_last: bool, *_: Any) -> Tensor:
    return kernels.empty(a, shape, channels_last)


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = _geometry(*inputs[4:])


def _autocast(operator: Any, device_type: str, *arguments: Any) -> Any:
    """PyTorch's own helper fixes the dtype when it is registered; this takes the block's."""
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(*_cast(arguments[:4], device_type), *arguments[4:])
    finally:
        torch.set_autocast_enabled(device_type, True)


def _register(
    name: str, parameters: str, run: Any, fake: Any, save: Any, differentiate: Any
) -> Callable[..., Any]:
    qualified = f"plugdnn::{name}"
    torch.library.define(
        qualified, f"({parameters}) -> Tensor", lib=_library, tags=[torch.Tag.pt2_compliant_tag]
    )
    torch.library.impl(qualified, "default", partial(run, name), lib=_library)
    torch.library.register_fake(qualified, fake, lib=_library)
    torch.library.register_autograd(qualified, differentiate, setup_context=save, lib=_library)
    operator: Callable[..., Any] = getattr(_ops, name).default
    return operator


def _register_all() -> None:
    differentiate = partial(_differentiate_layer, call, _dispatched_gradient)
    for name in ("conv", "conv_transpose", "linear"):
        parts = (_FACTORS, _TAIL) if name == "linear" else (_FACTORS, _GEOMETRY, _TAIL)
        fake, save = partial(_fake_layer, name), partial(_save_layer, name)
        operator = _register(name, ", ".join(parts), _layer, fake, save, differentiate)
        for device_type in ("cpu", "cuda"):
            cast, key = partial(_autocast, operator, device_type), f"Autocast{device_type.upper()}"
            torch.library.impl(f"plugdnn::{name}", key, cast, lib=_library)
    for name, factors in ("backward_data", "dy, Tensor w"), ("backward_weights", "x, Tensor dy"):
        parameters = f"Tensor {factors}, {_RESULT}, {_GEOMETRY}"
        differentiate = partial(_differentiate_gradient, name)
        _register(name, parameters, _gradient, _fake_gradient, _save_gradient, differentiate)


_register_all()
