"""CuPy arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from plugdnn.tensors.arrays.base import (
    LOW_BITS,
    ArrayFacts,
    ArrayLibrary,
    Launch,
    Shape,
    device_index,
)
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import dense_strides


def float8_as_bytes(array: Any) -> Any:
    """CuPy can view memory as FP8, but allocates, copies and exports such values only as bytes."""
    return array.view(np.uint8) if array.dtype.name.startswith("float8") else array


class CuPy(ArrayLibrary):
    pickled_as_bits = ("float8", "bfloat16")

    def __init__(self) -> None:
        self.cupy = import_module("cupy")

    def facts(self, array: Any) -> ArrayFacts:
        return ArrayFacts(array.shape, array.strides, array.dtype, f"cuda:{array.device.id}")

    def metadata_key(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        address = data.ptr
        key = array.shape, self, array.strides, array.dtype, data.device_id, address & LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def guard(self, array: Any) -> Callable[[Any], int]:
        kind, shape, strides, dtype = type(array), array.shape, array.strides, array.dtype
        device, low_bits = array.data.device_id, array.data.ptr & LOW_BITS

        def address_if_alike(other: Any) -> int:
            if type(other) is not kind or other.dtype is not dtype:
                return 0
            data = other.data
            address: int = data.ptr
            is_alike = (
                other.shape == shape and other.strides == strides and data.device_id == device
            )
            return address if is_alike and address & LOW_BITS == low_bits else 0

        return address_if_alike

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        new, take = self.cupy.ndarray, self._memory(math.prod(shape) * dtype.itemsize, device)
        dense = dense_strides([max(size, 1) for size in shape], dtype.itemsize)
        sizes, strides = (tuple(each[axis] for axis in axes) for each in (shape, dense))
        return lambda: new(sizes, dtype, take(), strides)

    def with_scratch(self, launch: Launch, nbytes: int, device: str) -> Launch:
        take = self._memory(nbytes, device)

        def run(pointers: Mapping[str, int], _: int, stream: int) -> None:
            scratch = take()
            launch(pointers, scratch.ptr, stream)

        return run

    def _memory(self, nbytes: int, device: str) -> Callable[[], Any]:
        """Takes it from the current allocator, for the device's current stream."""
        cuda, index = self.cupy.cuda, device_index(device)
        allocate, current = cuda.alloc, cuda.runtime.getDevice

        def take() -> Any:
            if current() == index:
                return allocate(nbytes)
            with cuda.Device(index):
                return allocate(nbytes)

        return take

    def to_numpy(self, array: Any) -> Values:
        with array.device:
            host: Values = float8_as_bytes(array).get().view(array.dtype)
        return host

    def view(self, raw: Any, offset: int, shape: Shape, strides: Shape, dtype: Any) -> Any:
        return self.cupy.ndarray(shape, dtype, raw.data + offset, strides)

    def stream(self, device: str) -> Callable[[], int]:
        current, index = self.cupy.cuda.get_current_stream, device_index(device)
        return lambda: current(index).ptr

    def is_active_on(self, device: str) -> bool:
        return device.startswith("cuda")
