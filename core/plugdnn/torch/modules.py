"""PyTorch's layers with plugdnn's kernels. They add no state, so only a layer's class changes.

Pickles of accelerated models name these classes and `_new_layer`, so they keep their place.
"""

from __future__ import annotations

from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

import plugdnn as dnn
from plugdnn.torch import internals
from plugdnn.torch.training import accelerated
from plugdnn.torch.training.geometry import conv_geometry, linear_geometry, transposed_geometry
from plugdnn.torch.training.routes import ORDINARY

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Put the model's Conv, ConvTranspose and Linear layers on plugdnn, in place, and return it.

    A subclass keeps its own methods, and reaches plugdnn where it calls its base class's. Any
    call that plugdnn cannot take, or would run slowly, goes to PyTorch's own layer.
    """
    check_model(model)
    for module in model.modules():
        if isinstance(module, tuple(_ACCELERATED)) and all(map(_suits, module.parameters())):
            _accelerate_class(module)
    return model


def decelerate(model: Model) -> Model:
    """Undo `accelerate`, in place, for tools that know only PyTorch's own layers."""
    check_model(model)
    for module in model.modules():
        if isinstance(module, tuple(_ACCELERATED.values())):
            module.__class__ = _decelerated(type(module))
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise dnn.ArgumentError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    if isinstance(model, torch.jit.ScriptModule):
        raise dnn.ArgumentError(
            "the model is TorchScript, whose layers cannot be changed. Pass the torch.nn.Module "
            "that it was made from."
        )


def _suits(parameter: Tensor) -> bool:
    return not parameter.is_complex() and (is_lazy(parameter) or parameter.numel() > 0)


def _accelerate_class(module: nn.Module) -> None:
    own: Any = type(module)
    if issubclass(own, tuple(_ACCELERATED.values())):
        return
    if parametrize.is_parametrized(module) and own.__module__ == parametrize.__name__:
        # PyTorch needs the class that it made to stay on top. Copies share it, so it is made anew.
        module.__class__ = _rebased(own, (_accelerated(own.__bases__[0]),))
    else:
        module.__class__ = _accelerated(own)


def _decelerated(kind: type) -> type:
    if not issubclass(kind, tuple(_ACCELERATED.values())):
        return kind
    if kind in _ACCELERATED.values() or "_is_accelerated_subclass" in vars(kind):
        return kind.__bases__[0]
    # Another tool has put a class on top since, as parametrisations and fully_shard do.
    return _rebased(kind, tuple(map(_decelerated, kind.__bases__)))


def _rebased(kind: type, bases: tuple[type, ...]) -> type:
    return type(kind.__name__, bases, dict(vars(kind)))


@cache
def _accelerated(own: type) -> type:
    if issubclass(own, tuple(_ACCELERATED.values())):
        return own
    if own in _ACCELERATED:
        return _ACCELERATED[own]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """pickle cannot find a class that was made here by its name."""
        return _new_layer, (own,), self.__getstate__()  # type: ignore[no-untyped-call]

    members: dict[str, Any] = {"__reduce_ex__": reduce, "_is_accelerated_subclass": True}
    if final := getattr(own, "cls_to_become", None):  # A lazy layer changes its class once more.
        members["cls_to_become"] = _accelerated(final)
    ours = next(_ACCELERATED[base] for base in own.__mro__ if base in _ACCELERATED)
    return type(own.__name__, (own, ours), members)


def _new_layer(own: type) -> object:
    return object.__new__(_accelerated(own))


def _convolve(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    padding = self.padding
    if self.padding_mode != "zeros":
        if (pads := internals.explicit_padding(self)) is None:
            return self._pytorch_class._conv_forward(self, input, weight, bias)
        input, padding = nn.functional.pad(input, pads, self.padding_mode), 0
    settings = self.stride, padding, self.dilation, self.groups
    if (y := accelerated.run("conv", input, weight, bias, conv_geometry, settings)) is not None:
        return y
    is_traced = isinstance(input, fx.Proxy) or isinstance(weight, fx.Proxy)
    return (_conv if is_traced else _pytorch_conv)(input, weight, bias, settings)


def _transpose(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
    window, extra = (self.stride, self.padding), self.output_padding
    if self.padding_mode != "zeros" or (output_size is not None and not internals.output_padding):
        return self._pytorch_class.forward(self, input, output_size)
    if output_size is not None:
        sizes = self.kernel_size, len(self.kernel_size), self.dilation
        extra = tuple(internals.output_padding(self, input, output_size, *window, *sizes))
    settings = *window, extra, self.dilation, self.groups
    return _conv_transpose(input, self.weight, self.bias, settings)


def _conv(x: Tensor, w: Tensor, bias: Tensor | None, settings: Any) -> Any:
    """For FX traces. `_convolve` does this itself, to save the host a call."""
    y = accelerated.run("conv", x, w, bias, conv_geometry, settings)
    return _pytorch_conv(x, w, bias, settings) if y is None else y


def _pytorch_conv(x: Tensor, w: Tensor, bias: Tensor | None, settings: Any) -> Any:
    return getattr(nn.functional, f"conv{w.dim() - 2}d")(x, w, bias, *settings)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor | None, settings: Any) -> Any:
    y = accelerated.run("conv_transpose", x, w, bias, transposed_geometry, settings)
    if y is not None:
        return y
    *window, dilation, groups = settings
    function = getattr(nn.functional, f"conv_transpose{w.dim() - 2}d")
    return function(x, w, bias, *window, groups, dilation)


def _multiply(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    if type(x) not in ORDINARY or x.is_nested:
        y = None
    elif x.dim() > 2 and x.layout is torch.strided:
        y = accelerated.run("linear", x.flatten(0, -2), w, bias, linear_geometry, ())
        y = None if y is None else y.view(*x.shape[:-1], y.shape[1])
    else:
        y = accelerated.run("linear", x, w, bias, linear_geometry, ())
    return nn.functional.linear(x, w, bias) if y is None else y


def _for_torchscript(self: nn.Module) -> nn.Module:
    """torch.jit.script calls this first. It can compile only PyTorch's own layers."""
    self.__class__ = _decelerated(type(self))
    return self


# An FX trace records these calls, and does not look inside.
fx.wrap("_conv")
fx.wrap("_conv_transpose")
fx.wrap("_multiply")


class Conv1d(nn.Conv1d):
    _pytorch_class = nn.Conv1d
    _conv_forward = _convolve
    __prepare_scriptable__ = _for_torchscript


class Conv2d(nn.Conv2d):
    _pytorch_class = nn.Conv2d
    _conv_forward = _convolve
    __prepare_scriptable__ = _for_torchscript


class Conv3d(nn.Conv3d):
    _pytorch_class = nn.Conv3d
    _conv_forward = _convolve
    __prepare_scriptable__ = _for_torchscript


class ConvTranspose1d(nn.ConvTranspose1d):
    _pytorch_class = nn.ConvTranspose1d
    forward = _transpose
    __prepare_scriptable__ = _for_torchscript


class ConvTranspose2d(nn.ConvTranspose2d):
    _pytorch_class = nn.ConvTranspose2d
    forward = _transpose
    __prepare_scriptable__ = _for_torchscript


class ConvTranspose3d(nn.ConvTranspose3d):
    _pytorch_class = nn.ConvTranspose3d
    forward = _transpose
    __prepare_scriptable__ = _for_torchscript


class Linear(nn.Linear):
    __prepare_scriptable__ = _for_torchscript

    def forward(self, input: Tensor) -> Tensor:
        return _multiply(input, self.weight, self.bias)


_ACCELERATED: dict[type, type] = {
    ours.__bases__[0]: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Linear)
}
