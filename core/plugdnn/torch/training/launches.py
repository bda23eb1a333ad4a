"""Bound launches for PyTorch tensors, and the guard that says when one may be used again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plugdnn.backend import bind, get_operator, last_resort
from plugdnn.torch import internals
from plugdnn.torch.training import kernels
from plugdnn.torch.training.kernels import Tensors
from plugdnn.torch.training.routes import is_eager

_ALIGNMENT = 16


def guard(tensors: Tensors) -> Callable[[Tensors], bool]:
    """Whether others lie as these do, with the same modes, transforms and autocast switched on.

    It does not look at those that are None here.
    """
    checks = []
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            low_bits = address % _ALIGNMENT if (address := tensor.data_ptr()) else None
            checks.append((place, internals.tensor_guard(tensor, is_eager), low_bits))

    def are_alike(others: Tensors) -> bool:
        for place, is_alike, low_bits in checks:
            if not is_alike(other := others[place]):
                return False
            if (address % _ALIGNMENT if (address := other.data_ptr()) else None) != low_bits:
                return False
        return True

    return are_alike


class BoundLaunch:
    """One of plugdnn's functions, for tensors that all lie as the first ones did."""

    __slots__ = ("_allocate", "_first", "_function", "_launch", "_result", "_second")

    def __init__(
        self, function: partial[Any], shape: Sequence[int], dtype: torch.dtype, channels_last: bool
    ) -> None:
        self._function, self._result = function, (shape, dtype, channels_last)
        self._launch: Callable[[Mapping[str, int]], None] | None = None

    def __call__(self, a: Tensor, b: Any = None, bias: Any = None, z: Any = None) -> Tensor:
        launch = self._launch or self._bind(a, b, bias, z)
        out = self._allocate()
        pointers = {self._first: a.data_ptr(), "out": out.data_ptr()}
        if b is not None:
            pointers[self._second] = b.data_ptr()
        if bias is not None:
            pointers["bias"] = bias.data_ptr()
        if z is not None:
            pointers["z"] = z.data_ptr()
        launch(pointers)
        return out

    def is_last_resort(self, a: Tensor, b: Any, bias: Any = None, z: Any = None) -> bool:
        """Whether only a slow kernel takes these. One that the user names is never avoided."""
        keywords = self._function.keywords
        name, operands = self._function.func.__name__, self._operands(a, b, bias, z)
        return not keywords["algo"] and bool(last_resort(name, **operands, **keywords))

    def _operands(self, a: Tensor, b: Any, bias: Any, z: Any) -> dict[str, Tensor]:
        shape, dtype, channels_last = self._result
        self._first, self._second, *_ = (*get_operator(self._function.func.__name__).inputs, "")
        out = kernels.empty(a.new_empty(0, dtype=dtype), shape, channels_last)
        given = {self._first: a, self._second: b, "bias": bias, "z": z, "out": out}
        return {name: tensor for name, tensor in given.items() if tensor is not None}

    def _bind(self, a: Tensor, b: Any, bias: Any, z: Any) -> Callable[[Mapping[str, int]], None]:
        operands = self._operands(a, b, bias, z)
        launch = bind(self._function.func.__name__, **operands, **self._function.keywords)
        self._allocate = internals.allocator(operands["out"])
        self._launch = launch  # last, since another thread may be calling too
        return launch
