"""Which way a call may go: straight to a launch, through the dispatcher, or only to PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

from plugdnn.torch import internals

ORDINARY = Tensor, nn.Parameter


def is_dense(tensor: Any) -> bool:
    """Of PyTorch's own class, and in strided memory on a device that plugdnn may know."""
    if type(tensor) not in ORDINARY or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return bool(tensor.is_cpu or (tensor.is_cuda and not torch.version.hip))


def are_plain(*tensors: Any) -> bool:
    """Whether their memory is all there is to them, with no transform or dispatch mode at work."""
    if internals.are_transforms_active() or internals.dual_level() >= 0:
        return False
    return all(_is_plain(tensor) for tensor in tensors if tensor is not None)


def _is_plain(tensor: Any) -> bool:
    if not is_dense(tensor) or internals.is_subclass_like(tensor):
        return False
    # Autograd makes such gradients: the sign is only a flag, and zeros have no memory.
    return not (tensor.is_neg() or tensor.is_conj() or internals.is_zero_tensor(tensor))


def is_eager(*tensors: Any) -> bool:
    """Whether these are plain tensors, with no compiler, tracer or mode looking on."""
    if is_compiling() or has_torch_function(tensors) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    return are_plain(*tensors)


def suit_the_operators(*tensors: Any) -> bool:
    """Whether a backward pass may give these to torch.ops.plugdnn."""
    if is_compiling() and not internals.are_transforms_active():
        return all(map(is_dense_or_traced, tensors))
    return all(isinstance(t, internals.TRACED_TENSORS) for t in tensors) or are_plain(*tensors)


def is_dense_or_traced(tensor: Any) -> bool:
    return is_dense(tensor) or isinstance(tensor, internals.TRACED_TENSORS)
