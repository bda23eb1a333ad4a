"""The model inside its wrappers, and where and in what type it computes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

import plugdnn as dnn
from plugdnn.torch.internals import tree_leaves, uncompiled
from plugdnn.torch.modules import check_model
from plugdnn.torch.quantized.migration import Unconverted
from plugdnn.torch.quantized.module import QuantizedModule


def unwrapped(model: nn.Module) -> nn.Module:
    check_model(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if isinstance(model, Unconverted):
        raise dnn.ArgumentError(
            "this model was quantised by release 0.1. Call it once, which converts it."
        )
    return model if (inner := uncompiled(model)) is model else unwrapped(inner)


def float_model(model: nn.Module) -> nn.Module:
    model = unwrapped(model)
    if isinstance(model, QuantizedModule):
        raise dnn.ArgumentError("the model is quantised already. Start from the float model.")
    if any(map(is_lazy, model.parameters())):
        raise dnn.ArgumentError("the model has lazy layers with no weights yet. Run it once first.")
    return model


def _tensors(model: nn.Module, batch: Any) -> Iterator[Tensor]:
    given = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return chain(model.parameters(), model.buffers(), given)


def device_of(model: nn.Module, batch: Any = None) -> torch.device | None:
    return next((tensor.device for tensor in _tensors(model, batch)), None)


def float_dtype_of(model: nn.Module, batch: Any) -> torch.dtype:
    return next((t.dtype for t in _tensors(model, batch) if t.is_floating_point()), torch.float32)
