"""PyTorch's tensors as a graph holds them. One of a kind that plugdnn lacks travels as another."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plugdnn import DType
from plugdnn.backend import as_dtype

_NAMES = "float64", "float32", "float16", "bfloat16", "int8", "uint8", "int32", "int64", "bool"
DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): as_dtype(name) for name in _NAMES}


def form_of(tensor: Tensor) -> str:
    """The name of the layout or dtype that plugdnn lacks, or "" for an ordinary tensor."""
    if tensor.layout is not torch.strided:
        return str(tensor.layout).removeprefix("torch.")
    return "" if tensor.dtype in DTYPES else str(tensor.dtype).removeprefix("torch.")


def carrier_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return dtype.to_real()
    return dtype if dtype in DTYPES else torch.float32 if dtype.is_floating_point else torch.int64


def carried(tensor: Tensor) -> Tensor:
    """The same values in an ordinary tensor. Complex numbers get a last axis of two."""
    tensor = tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.to(carrier_dtype(tensor.dtype))


def restored(tensor: Tensor, form: str) -> Tensor:
    if not form:
        return tensor
    kind = getattr(torch, form)
    if isinstance(kind, torch.layout):
        return tensor.to_sparse(layout=kind)
    return torch.view_as_complex(tensor.contiguous()) if kind.is_complex else tensor.to(kind)


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """A copy, which repeats values by a stride of 0 wherever the tensor does."""
    once = tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    copy = once.to("cpu", copy=True)
    dtype = DTYPES[copy.dtype].unpacked
    values = copy.view(torch.int16).numpy().view(dtype) if _is_bfloat16(dtype) else copy.numpy()
    return values if once.shape == tensor.shape else np.broadcast_to(values, tensor.shape)


def to_tensor(values: NDArray[Any]) -> Tensor:
    """A copy, on the CPU."""
    if _is_bfloat16(values.dtype):
        return torch.from_numpy(np.array(values).view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(values))


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.name == "bfloat16"
