"""An accelerated layer's call. It gives None for whatever PyTorch's own layer must run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

import plugdnn as dnn
from plugdnn.backend import LruCache, get_options
from plugdnn.torch import internals
from plugdnn.torch.internals import dual_level, saved_tensor_hooks
from plugdnn.torch.training import layer_cache, operators
from plugdnn.torch.training.eager import EagerPlan
from plugdnn.torch.training.kernels import Geometry, Tensors, output_shape
from plugdnn.torch.training.routes import ORDINARY, are_plain, is_dense

_DTYPES = torch.float32, torch.float16, torch.bfloat16, torch.float64
_typical_layers: LruCache[Hashable, bool] = LruCache(64)
GeometryOf = Callable[..., Geometry]


def run(
    name: str, x: Tensor, w: Tensor, bias: Any, geometry_of: GeometryOf, settings: tuple[Any, ...]
) -> Tensor | None:
    if type(x) not in ORDINARY or type(w) not in ORDINARY or dual_level() >= 0:
        return None
    tensors, key = (x, w, bias, None), None
    if not is_compiling():
        # Checkpointing pairs what a forward pass saves with what its repetition saves. A mode or a
        # subclass may be active in only one of them, and PyTorch's layer saves other tensors.
        if saved_tensor_hooks():
            return None
        key, layer = layer_cache.find((name, "accelerated", bias is None), tensors, settings)
        if layer:
            return None if layer.is_declined else layer.run(x, w, bias, None)
    if not _can_take(tensors):
        return None
    if x.dim() == w.dim() - 1:  # one sample with no batch axis
        y = run(name, x[None], w, bias, geometry_of, settings)
        return None if y is None else y[0]
    if x.dim() != w.dim() or (x.dim() == 2) != (name == "linear"):
        return None
    if key is None or has_torch_function(tensors):
        return _dispatched(name, tensors, geometry_of(x.shape, w.shape, *settings))
    try:
        return _first_call(key, name, tensors, geometry_of(x.shape, w.shape, *settings))
    except (dnn.ShapeError, dnn.DTypeError, dnn.LayoutError):
        return None  # PyTorch takes it, or raises the error that its users catch.


def _can_take(tensors: Tensors) -> bool:
    x, w, bias, _ = tensors
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return False
    for tensor in (x, w) if bias is None else (x, w, bias):
        if not is_dense(tensor) or tensor.dtype not in _DTYPES or tensor.device != x.device:
            return False
    if not w.numel() or (bias is not None and bias.dim() != 1) or internals.has_function_mode():
        return False
    if is_compiling():  # An exported program must run where plugdnn is not installed.
        return not internals.is_exporting() and not internals.are_transforms_active()
    return are_plain(*tensors)


def _dispatched(name: str, tensors: Tensors, geometry: Geometry) -> Tensor | None:
    """Under torch.compile or a default device."""
    x, w, bias, _ = tensors
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype in operators.AUTOCAST_DTYPES
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    shape = output_shape(name, x.shape, w.shape, geometry)
    channels = w.shape[0] if name == "conv_transpose" else w.shape[1] * geometry.groups
    if x.shape[1] != channels or (bias is not None and bias.shape[0] != shape[1]):
        return None
    if not all(size > 0 for size in shape[2:]):
        return None
    if (x.dtype != w.dtype and not is_cast) or not _has_fast_kernels(dtype, x.device):
        return None
    return operators.call(name, tensors, geometry, None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_fast_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    """A traced layer's sizes may be symbols, so a typical layer answers for it."""

    def ask() -> bool:
        x, w = (torch.empty(size, 64, 3, 3, dtype=dtype, device=device) for size in (8, 64))
        tensors, geometry = (x, w, None, None), Geometry((1, 1), (1, 1, 1, 1), (1, 1))
        return not EagerPlan("conv", tensors, geometry, None).is_slow(tensors)

    try:
        return _typical_layers.get_or_make((dtype, device, get_options().key), ask)
    except dnn.DeviceError:
        return False


def _first_call(key: Hashable, name: str, tensors: Tensors, geometry: Geometry) -> Tensor | None:
    layer, y = EagerPlan(name, tensors, geometry, None, avoids_last_resort=True), None
    try:
        y = None if layer.is_slow(tensors) else layer.run(*tensors)
    except (dnn.DeviceError, dnn.NoAlgorithmError) as error:
        if get_options().algo:
            raise
        message = f"an accelerated layer runs on PyTorch's kernels: {error}"
        warnings.warn(message, dnn.PerformanceWarning, stacklevel=2)
        if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return None  # It can be planned once the capture is over.
    layer.is_declined = y is None
    layer_cache.add(key, layer)
    return y
