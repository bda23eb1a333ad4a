"""torch.ops.plugdnn, with their kernels, shape rules, autograd and autocast.

A layer and its two gradients are each linear in both inputs, and the gradients of any of the three
are the other two. So gradients of any order work.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch.training import fallback, kernels
from plugdnn.torch.training.derivatives import derivative
from plugdnn.torch.training.kernels import Geometry, Tensors, is_channels_last
from plugdnn.torch.training.routes import suit_the_operators

Form = tuple[Sequence[int], bool]  # a shape, and whether it is channels-last
Activation = str | dnn.Eltwise | None

_GEOMETRY = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
_FACTORS = "Tensor x, Tensor w, Tensor? bias, Tensor? z"
_ACTIVATION = "str? activation=None, float? alpha=None, float? beta=None"
_RESULT = "SymInt[] shape, bool channels_last"
AUTOCAST_DTYPES = {torch.float32, torch.float16, torch.bfloat16}

_library = torch.library.Library("plugdnn", "DEF")  # type: ignore[no-untyped-call]
own_operators = torch.ops.plugdnn
_eltwise = lru_cache(maxsize=256)(dnn.Eltwise)


def call(name: str, tensors: Tensors, geometry: Geometry, activation: Activation) -> Tensor:
    """The registered operator."""
    tail: tuple[Any, ...] = (activation,)
    if isinstance(activation, dnn.Eltwise):
        tail = activation.name, activation.alpha, activation.beta
    settings = () if name == "linear" else geometry
    y: Tensor = getattr(own_operators, name).default(*tensors, *settings, *tail)
    return y


def _gradient_of(name: str, a: Tensor, b: Tensor, form: Form, geometry: Geometry) -> Any:
    if not suit_the_operators(a, b):
        return fallback.GRADIENTS[name](a, b, form[0], geometry)
    return getattr(own_operators, name).default(a, b, *form, *geometry)


def _product(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    if not suit_the_operators(x, w):
        return fallback.forward(x, w, geometry)
    return call("conv" if geometry.stride else "linear", (x, w, None, None), geometry, None)


def form_of(tensor: Tensor) -> Form:
    return tensor.shape, is_channels_last(tensor)


def to_save(
    tensors: Tensors, y: Tensor, activation: dnn.Eltwise | None, needs: Sequence[bool]
) -> Tensors:
    """x, w and what the activation's gradient takes, with None for a factor that is not needed.

    As in PyTorch, the input of a frozen layer may then be freed, or changed in place.
    """
    rule = activation and derivative(activation)
    if rule and not rule.takes_output:  # Its input is never stored, but can be computed again.
        return tensors
    factors = tensors[0] if needs[1] else None, tensors[1] if needs[0] else None
    return (*factors, y) if rule else factors


def channel_sums(dy: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return dy.sum([0, *range(2, dy.dim())], dtype=dtype)


def layer_gradients(
    name: str,
    geometry: Geometry,
    activation: dnn.Eltwise | None,
    forms: tuple[Form, Form],
    saved: Tensors,
    needs: Sequence[bool],
    dy: Tensor,
) -> tuple[Any, ...]:
    """By operators that autograd records. `forms` are x's and w's, and `saved` is by `to_save`."""
    (x, w, *more), (x_form, w_form) = saved, forms
    if dy.layout is not torch.strided:
        dy = dy.to_dense()
    if rule := activation and derivative(activation):
        dy = rule.apply(dy, more[0] if rule.takes_output else call(name, saved, geometry, None))
    if name == "conv_transpose":
        dx = _product(dy, w, geometry) if needs[0] else None
        dw = _gradient_of("backward_weights", dy, x, w_form, geometry) if needs[1] else None
    else:
        dx = _gradient_of("backward_data", dy, w, x_form, geometry) if needs[0] else None
        dw = _gradient_of("backward_weights", x, dy, w_form, geometry) if needs[1] else None
    dbias = channel_sums(dy) if needs[2] else None
    return dx, dw, dbias, dy if needs[3] else None, *(None,) * (len(needs) - 4)


def _differentiate_layer(name: str, ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad
    return layer_gradients(name, ctx.geometry, ctx.activation, ctx.forms, saved, needs, dy)


def _differentiate_gradient(name: str, ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (a, b), geometry = ctx.saved_tensors, ctx.geometry
    if name == "backward_data":  # a is dy, and b is w.
        da = _product(outer, b, geometry)
        db = _gradient_of("backward_weights", outer, a, form_of(b), geometry)
    else:  # a is x, and b is dy.
        da = _gradient_of("backward_data", b, outer, form_of(a), geometry)
        db = _product(a, outer, geometry)
    return da, db, *(None for _ in ctx.needs_input_grad[2:])


def cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    others = AUTOCAST_DTYPES - {dtype}
    return [t.to(dtype) if t is not None and t.dtype in others else t for t in tensors]


# What follows takes the arguments as the operators' schemas have them.


def _geometry(stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    return Geometry(tuple(stride), tuple(padding), tuple(dilation), groups)


def _settings(name: str, rest: Sequence[Any]) -> tuple[Geometry, dnn.Eltwise | None]:
    geometry, tail = (Geometry(), rest) if name == "linear" else (_geometry(*rest[:4]), rest[4:])
    return geometry, _eltwise(*tail) if tail and tail[0] is not None else None


@torch.no_grad()
def _layer(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    (geometry, activation), y = _settings(name, rest), _fake_layer(name, x, w, bias, z, *rest)
    kernels.layer(name, geometry)(x, w, bias, z=z, activation=activation, out=y)
    return y


def _fake_layer(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    """As in PyTorch, the result is channels-last if either factor is."""
    shape = kernels.output_shape(name, x.shape, w.shape, _settings(name, rest)[0])
    return kernels.empty(x, shape, is_channels_last(x) or is_channels_last(w))


def _save_layer(name: str, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.geometry, ctx.activation = _settings(name, inputs[4:])
    ctx.forms = form_of(inputs[0]), form_of(inputs[1])
    ctx.save_for_backward(*to_save(inputs[:4], output, ctx.activation, ctx.needs_input_grad))


@torch.no_grad()
def _gradient(name: str, a: Tensor, b: Tensor, shape: Any, last: bool, *geometry: Any) -> Tensor:
    out = kernels.empty(a, shape, last)
    kernels.gradient(name, shape, _geometry(*geometry))(a, b, out=out)
    return out


def _fake_gradient(a: Tensor, b: Tensor, shape: Any, channels_last: bool, *_: Any) -> Tensor:
    return kernels.empty(a, shape, channels_last)


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = _geometry(*inputs[4:])


def _autocast(operator: Any, device_type: str, *arguments: Any) -> Any:
    """PyTorch's own helper fixes the dtype when it is registered; this takes the block's."""
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(*cast(arguments[:4], torch.get_autocast_dtype(device_type)), *arguments[4:])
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
    operator: Callable[..., Any] = getattr(own_operators, name).default
    return operator


def _register_all() -> None:
    for name in ("conv", "conv_transpose", "linear"):
        parts = (_FACTORS, _ACTIVATION) if name == "linear" else (_FACTORS, _GEOMETRY, _ACTIVATION)
        fake, save = partial(_fake_layer, name), partial(_save_layer, name)
        differentiate = partial(_differentiate_layer, name)
        operator = _register(name, ", ".join(parts), _layer, fake, save, differentiate)
        for device_type in ("cpu", "cuda"):
            rule, key = partial(_autocast, operator, device_type), f"Autocast{device_type.upper()}"
            torch.library.impl(f"plugdnn::{name}", key, rule, lib=_library)
    for name, factors in ("backward_data", "dy, Tensor w"), ("backward_weights", "x, Tensor dy"):
        parameters = f"Tensor {factors}, {_RESULT}, {_GEOMETRY}"
        differentiate = partial(_differentiate_gradient, name)
        _register(name, parameters, _gradient, _fake_gradient, _save_gradient, differentiate)


_register_all()
