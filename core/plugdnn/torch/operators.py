"""torch.ops.plugdnn: kernels, shape rules, autograd and autocast.

A layer and its two gradients are each linear in both inputs, and the gradients of any of the three
are the other two. So gradients of any order work. Empty geometry means an inner product.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch.derivatives import derivative

Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]
_NO_GEOMETRY: Geometry = ([], [], [], 1)
# Padding holds before and after for each axis.
_GEOMETRY = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"
_FACTORS = "Tensor x, Tensor w, Tensor? bias, Tensor? z"
_TAIL = "str? activation=None, float? alpha=None, float? beta=None"
_RESULT = "SymInt[] shape, bool channels_last"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

_library = torch.library.Library("plugdnn", "DEF")  # type: ignore[no-untyped-call]
_ops = torch.ops.plugdnn
_eltwise = lru_cache(maxsize=256)(dnn.Eltwise)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and bool(tensor.stride(1) == 1) and not tensor.is_contiguous()


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = _CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def _keywords(geometry: Geometry) -> dict[str, Any]:
    stride, pads, dilation, groups = geometry
    padding = tuple(zip(pads[::2], pads[1::2], strict=True))
    keywords = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return keywords if stride else {}


def _split(name: str, rest: Sequence[Any]) -> tuple[Any, dnn.Eltwise | None]:
    """A layer's geometry and activation, from the arguments that follow its tensors."""
    geometry, tail = (_NO_GEOMETRY, rest) if name == "linear" else (rest[:4], rest[4:])
    return geometry, _eltwise(*tail) if tail and tail[0] is not None else None


def _layer_output(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    """As in PyTorch, it is channels-last if either factor is."""
    stride, pads, dilation, groups = _NO_GEOMETRY if name == "linear" else rest[:4]
    shape = [x.shape[0], w.shape[1] * groups if name == "conv_transpose" else w.shape[0]]
    for axis, step in enumerate(stride):
        size, padding = x.shape[2 + axis], pads[2 * axis] + pads[2 * axis + 1]
        overhang = (w.shape[2 + axis] - 1) * dilation[axis] + 1 - padding
        out = (size - overhang) // step + 1 if name == "conv" else (size - 1) * step + overhang
        shape.append(out if out > 0 else 0)  # plugdnn itself says what is wrong with such a size.
    return _empty(x, shape, _is_channels_last(x) or _is_channels_last(w))


def _layer(name: str, x: Tensor, w: Tensor, bias: Any, z: Any, *rest: Any) -> Tensor:
    out = _layer_output(name, x, w, bias, z, *rest)
    geometry, activation = _split(name, rest)
    function = dnn.inner_product if name == "linear" else getattr(dnn, name)
    with torch.no_grad():
        function(x, w, bias, z=z, activation=activation, out=out, **_keywords(geometry))
    return out


def _gradient_output(a: Tensor, b: Tensor, shape: Any, channels_last: bool, *_: Any) -> Tensor:
    return _empty(a, shape, channels_last)


def _gradient(name: str, a: Tensor, b: Tensor, shape: Any, last: bool, *geometry: Any) -> Tensor:
    out = _empty(a, shape, last)
    with torch.no_grad():
        if keywords := _keywords(geometry):
            getattr(dnn, f"conv_{name}")(a, b, shape, out=out, **keywords)
        else:
            getattr(dnn, f"inner_product_{name}")(a, b, out=out)
    return out


def _forward(x: Tensor, w: Tensor, geometry: Geometry) -> Any:
    return _ops.conv(x, w, None, None, *geometry) if geometry[0] else _ops.linear(x, w, None, None)


def _like(tensor: Tensor) -> tuple[Sequence[int], bool]:
    return tensor.shape, _is_channels_last(tensor)


def _save_layer(name: str, ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    x, w, bias, z, *rest = inputs
    ctx.geometry, activation = _split(name, rest)
    ctx.derivative = activation and derivative(activation)
    if not ctx.derivative:
        ctx.save_for_backward(x, w)
    elif ctx.derivative.takes_output:
        ctx.save_for_backward(x, w, output)
    else:
        ctx.save_for_backward(x, w, bias, z)


def _differentiate_layer(name: str, ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    x, w, *more = ctx.saved_tensors
    geometry, needs = ctx.geometry, ctx.needs_input_grad
    if ctx.derivative and ctx.derivative.takes_output:
        dy = ctx.derivative.apply(dy, *more)
    elif ctx.derivative:  # The activation's input was never stored, so it is computed again.
        before = getattr(_ops, name)(x, w, *more, *(geometry if geometry[0] else ()))
        dy = ctx.derivative.apply(dy, before)
    if name == "conv_transpose":
        dx = _forward(dy, w, geometry) if needs[0] else None
        dw = _ops.backward_weights(dy, x, *_like(w), *geometry) if needs[1] else None
    else:
        dx = _ops.backward_data(dy, w, *_like(x), *geometry) if needs[0] else None
        dw = _ops.backward_weights(x, dy, *_like(w), *geometry) if needs[1] else None
    dbias = dy.sum([0, *range(2, dy.dim())]) if needs[2] else None
    return dx, dw, dbias, dy if needs[3] else None, *(None for _ in needs[4:])


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.geometry = inputs[4:]


def _differentiate_gradient(name: str, ctx: Any, outer: Tensor) -> tuple[Any, ...]:
    (a, b), geometry = ctx.saved_tensors, ctx.geometry
    if name == "backward_data":  # a is dy, and b is w.
        pair = _forward(outer, b, geometry), _ops.backward_weights(outer, a, *_like(b), *geometry)
    else:  # a is x, and b is dy.
        pair = _ops.backward_data(b, outer, *_like(a), *geometry), _forward(a, outer, geometry)
    return *pair, *(None for _ in ctx.needs_input_grad[2:])


def _autocast(operator: Any, device_type: str, *arguments: Any) -> Any:
    """PyTorch's own helper fixes the dtype when it is registered; this takes the block's."""
    dtype = torch.get_autocast_dtype(device_type)
    tensors = (
        t.to(dtype) if t is not None and t.is_floating_point() and t.itemsize < 8 else t
        for t in arguments[:4]
    )
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(*tensors, *arguments[4:])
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
    torch.library.register_autograd(
        qualified, partial(differentiate, name), setup_context=save, lib=_library
    )
    operator: Callable[..., Any] = getattr(_ops, name).default
    return operator


def _register_all() -> None:
    for name in ("conv", "conv_transpose", "linear"):
        parts = (_FACTORS, _TAIL) if name == "linear" else (_FACTORS, _GEOMETRY, _TAIL)
        fake, save = partial(_layer_output, name), partial(_save_layer, name)
        operator = _register(name, ", ".join(parts), _layer, fake, save, _differentiate_layer)
        for device_type in ("cpu", "cuda"):
            cast, key = partial(_autocast, operator, device_type), f"Autocast{device_type.upper()}"
            torch.library.impl(f"plugdnn::{name}", key, cast, lib=_library)
    for name, factors in ("backward_data", "dy, Tensor w"), ("backward_weights", "x, Tensor dy"):
        parameters = f"Tensor {factors}, {_RESULT}, {_GEOMETRY}"
        _register(
            name, parameters, _gradient, _gradient_output, _save_gradient, _differentiate_gradient
        )


_register_all()
