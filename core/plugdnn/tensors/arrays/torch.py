"""PyTorch tensors. Each private function that saves time here has a public fallback."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, cast

import numpy as np

from plugdnn.errors import ArgumentError, DeviceError, DTypeError
from plugdnn.tensors.arrays.base import (
    LOW_BITS,
    ArrayFacts,
    ArrayLibrary,
    Launch,
    Shape,
    device_index,
)
from plugdnn.tensors.dtypes import Values, as_dtype
from plugdnn.tensors.operand import dense_strides


class PyTorch(ArrayLibrary):
    allocates_for_graphs = True
    pickled_as_bits = ("float8",)  # It writes such a pickle, but cannot read it.

    def __init__(self) -> None:
        self.torch = import_module("torch")
        self.claim = self.torch.autograd.graph.increment_version

    def facts(self, array: Any) -> ArrayFacts:
        is_strided = array.layout == self.torch.strided and not array.is_nested
        if array.is_quantized or not is_strided or array.is_neg():
            raise DTypeError(
                "the PyTorch tensor is quantised, sparse, nested or lazily negated. Pass "
                "dnn.Tensor(t.int_repr(), dtype=...), t.to_dense() or t.resolve_neg()."
            )
        itemsize = array.element_size()
        strides = tuple(stride * itemsize for stride in array.stride())
        return ArrayFacts(tuple(array.shape), strides, array.dtype, str(array.device))

    def metadata_key(self, array: Any) -> tuple[Hashable, int]:
        try:
            address = array.data_ptr()
            return (
                array.shape,
                array.stride(),
                array.dtype,
                array.get_device(),  # -1 for "meta" too, but there the address is 0
                address & LOW_BITS if address else None,
                (array.requires_grad and self.torch.is_grad_enabled()) or array.is_neg(),
            ), address
        except RuntimeError:  # It has no memory or no strides, which the full checks report.
            return None, 0

    def own_check(self, array: Any) -> Callable[[Any], bool] | None:
        """torch.compile's. It takes a fifth of a metadata key's time, and also sees modes."""
        sizes, strides = [[*array.shape]], [[*array.stride()]]
        try:
            guards = self.torch._C._dynamo.guards.TensorGuards
            check = guards(array, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        except (AttributeError, TypeError):
            return None
        return cast("Callable[[Any], bool]", check)

    def guard(self, array: Any) -> Callable[[Any], int]:
        if (is_alike := self.own_check(array)) is None:
            return super().guard(array)
        low_bits, requires_grad = array.data_ptr() & LOW_BITS, array.requires_grad
        is_grad_enabled = self.torch.is_grad_enabled

        def address_if_alike(other: Any) -> int:
            if not is_alike(other) or (requires_grad and is_grad_enabled()):
                return 0
            address: int = other.data_ptr()
            return address if address & LOW_BITS == low_bits else 0

        return address_if_alike

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        strides = dense_strides([max(size, 1) for size in shape], 1)
        like = self.torch.empty(0, dtype=getattr(self.torch, dtype.type.__name__), device=device)
        return partial(
            like.new_empty_strided,
            tuple([shape[axis] for axis in axes]),
            tuple([strides[axis] for axis in axes]),
        )

    def with_scratch(self, launch: Launch, nbytes: int, device: str) -> Launch:
        in_a_tensor = super().with_scratch(launch, nbytes, device)
        if device == "cpu":
            return in_a_tensor
        # What torch.cuda.caching_allocator_alloc calls: the same pool, without making a tensor.
        core, index = self.torch._C, device_index(device)
        try:
            allocate, current = core._cuda_cudaCachingAllocator_raw_alloc, core._cuda_getDevice
            release = core._cuda_cudaCachingAllocator_raw_delete
        except AttributeError:
            return in_a_tensor

        def run(pointers: Mapping[str, int], _: int, stream: int) -> object:
            if current() != index:
                return in_a_tensor(pointers, 0, stream)
            scratch = allocate(nbytes, stream)
            try:
                return launch(pointers, scratch, stream)
            finally:
                release(scratch)

        return run

    def to_numpy(self, array: Any) -> Values:
        # By way of integers, because PyTorch does not export bfloat16 to NumPy.
        same_width = getattr(self.torch, f"int{8 * array.element_size()}")
        host: Values = array.detach().cpu().view(same_width).numpy()
        return host.view(as_dtype(array.dtype).storage)

    def reinterpreted(self, array: Any, dtype: np.dtype[Any]) -> Any:
        return array.view(getattr(self.torch, dtype.name))

    def moved(self, array: Any, device: str) -> Any | None:
        return array.to(device)

    def stream(self, device: str) -> Callable[[], int]:
        if device == "cpu":
            return int
        # The public current_stream() takes as long as a kernel launch.
        if raw := getattr(self.torch._C, "_cuda_getCurrentRawStream", None):
            return partial(raw, device_index(device))
        return lambda: self.torch.cuda.current_stream(device).cuda_stream

    def check_usable(self, array: Any, name: str) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would lose. Use plugdnn.torch for "
                f"autograd, or pass {name}.detach(), or call it under torch.no_grad()."
            )
        if not self.metadata_key(array)[1] and array.numel():
            raise DeviceError(
                f"{name} has no memory: it is traced, fake or freed. Under torch.compile and "
                "torch.func, use plugdnn.torch."
            )

    def is_active_on(self, device: str) -> bool:
        return device.startswith("cuda") and self.torch.cuda.is_initialized()
