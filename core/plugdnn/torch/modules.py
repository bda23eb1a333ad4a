"""PyTorch's layers with plugdnn's kernels. They add no state, so only a layer's class changes."""

from __future__ import annotations

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from plugdnn.torch import functional

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model) -> Model:
    """Put the model's Conv, ConvTranspose and Linear layers on plugdnn, in place, and return it.

    Subclasses of those layers are left alone, since they may compute something else.
    """
    return _with_classes(model, _ACCELERATED)


def decelerate(model: Model) -> Model:
    return _with_classes(model, {ours: own for own, ours in _ACCELERATED.items()})


def _with_classes(model: Model, classes: dict[type, type]) -> Model:
    for module in model.modules():
        if replacement := classes.get(parametrize.type_before_parametrizations(module)):
            if parametrize.is_parametrized(module):  # Its class is made for it alone.
                type(module).__bases__ = (replacement,)
            else:
                module.__class__ = replacement
    return model


def _convolve(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = self.padding
    if self.padding_mode != "zeros":
        input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
        padding = 0
    return functional.conv(input, weight, bias, self.stride, padding, self.dilation, self.groups)


def _transpose(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
    window, rank = (self.stride, self.padding), len(self.kernel_size)
    extra = self._output_padding(input, output_size, *window, self.kernel_size, rank, self.dilation)
    return functional.conv_transpose(
        input, self.weight, self.bias, *window, extra, self.groups, self.dilation
    )


class Conv1d(nn.Conv1d):
    _conv_forward = _convolve


class Conv2d(nn.Conv2d):
    _conv_forward = _convolve


class Conv3d(nn.Conv3d):
    _conv_forward = _convolve


class ConvTranspose1d(nn.ConvTranspose1d):
    forward = _transpose


class ConvTranspose2d(nn.ConvTranspose2d):
    forward = _transpose


class ConvTranspose3d(nn.ConvTranspose3d):
    forward = _transpose


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


_ACCELERATED: dict[type, type] = {
    ours.__bases__[0]: ours
    for ours in (Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Linear)
}
