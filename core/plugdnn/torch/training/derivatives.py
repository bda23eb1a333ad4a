"""The derivatives of fused activations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plugdnn as dnn

_aten = torch.ops.aten


class Derivative(NamedTuple):
    """`apply(dy, value)` takes the activation's output if `takes_output`, or else its input."""

    takes_output: bool
    apply: Callable[[Tensor, Tensor], Any]


_WITH_DEFAULT_PARAMETERS = {
    "relu": Derivative(True, lambda dy, y: _aten.threshold_backward(dy, y, 0)),
    "relu6": Derivative(True, lambda dy, y: _aten.hardtanh_backward(dy, y, 0, 6)),
    "sigmoid": Derivative(True, _aten.sigmoid_backward),
    "tanh": Derivative(True, _aten.tanh_backward),
    "hardsigmoid": Derivative(True, lambda dy, y: _aten.hardtanh_backward(dy, y, 0, 1) / 6),
    "hardswish": Derivative(False, _aten.hardswish_backward),
    "gelu": Derivative(False, _aten.gelu_backward),
    "gelu_tanh": Derivative(False, lambda dy, x: _aten.gelu_backward(dy, x, approximate="tanh")),
    "silu": Derivative(False, _aten.silu_backward),
    "mish": Derivative(False, _aten.mish_backward),
    "softplus": Derivative(False, lambda dy, x: dy * x.sigmoid()),
}
_KNOWN = {dnn.Eltwise(name): found for name, found in _WITH_DEFAULT_PARAMETERS.items()}


def derivative(activation: dnn.Eltwise) -> Derivative | None:
    """None for the identity."""
    name, alpha, beta = activation.name, activation.alpha, activation.beta
    if activation in _KNOWN or name == "identity":
        return _KNOWN.get(activation)
    if name in ("relu", "leaky_relu"):  # A positive slope keeps the sign.
        return Derivative(alpha >= 0, lambda dy, value: torch.where(value > 0, dy, alpha * dy))
    if name == "clip":
        return Derivative(False, lambda dy, x: _aten.hardtanh_backward(dy, x, alpha, beta))
    if name == "elu":
        return Derivative(False, lambda dy, x: _aten.elu_backward(dy, alpha, 1, 1, False, x))
    raise dnn.ArgumentError(
        f"{activation} has no fused gradient. Apply it afterwards with PyTorch, or use one of: "
        f"clip, elu, leaky_relu, {', '.join(_WITH_DEFAULT_PARAMETERS)}."
    )
