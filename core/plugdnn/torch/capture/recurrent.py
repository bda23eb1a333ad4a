"""Recurrent layers as one opaque operator. PyTorch would unroll them, and so fix their length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_KINDS = {getattr(torch, kind): kind for kind in ("gru", "lstm", "rnn_tanh", "rnn_relu")}


@torch.library.custom_op("plugdnn::recurrent", mutates_args=())
def _recurrent(
    x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str, has_biases: bool,
    layers: int, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    """The outputs at each step, and then the last states."""
    settings = has_biases, layers, 0.0, False, bidirectional, batch_first
    results = getattr(torch, kind)(x, states if kind == "lstm" else states[0], weights, *settings)
    return [each.contiguous() for each in results]


@_recurrent.register_fake
def _shapes(
    x: Tensor, states: list[Tensor], weights: list[Tensor], kind: str, has_biases: bool,
    layers: int, bidirectional: bool, batch_first: bool,
) -> list[Tensor]:  # fmt: skip
    outputs = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return [outputs, *(x.new_empty(state.shape) for state in states)]


class WholeRecurrentLayers(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A packed sequence has one more tensor among its arguments.
        if func not in _KINDS or len(args) != 9 or not isinstance(args[3], bool):
            return func(*args, **(kwargs or {}))
        x, states, weights, has_biases, layers, dropout, is_training, *order = args
        if dropout and is_training:
            return func(*args)
        states = [states] if isinstance(states, Tensor) else list(states)
        return tuple(_recurrent(x, states, list(weights), _KINDS[func], has_biases, layers, *order))
