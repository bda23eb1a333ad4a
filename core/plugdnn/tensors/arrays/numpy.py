"""NumPy arrays."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError
from plugdnn.tensors.arrays.base import (
    LOW_BITS,
    ArrayFacts,
    ArrayLibrary,
    Shape,
)
from plugdnn.tensors.dtypes import Values

CACHE_LINE = 64
_WORTH_ALIGNING = 1 << 14  # bytes; for a smaller result, aligning costs more than it saves
# NumPy's ABI puts the data pointer first in an array. Each public way to it takes over 1 us.
_DATA_FIELD = object.__basicsize__


def _pointer_reader() -> Callable[[int], ctypes.c_size_t]:
    """Reads the field at `id(array) + _DATA_FIELD`, or asks NumPy if the pointer is not there."""
    probe, read = np.empty(2)[1:], ctypes.c_size_t.from_address
    if read(id(probe) + _DATA_FIELD).value == probe.ctypes.data:
        return read

    def ask(field: int) -> ctypes.c_size_t:
        return ctypes.c_size_t(ctypes.cast(field - _DATA_FIELD, ctypes.py_object).value.ctypes.data)

    return ask


_pointer_at = _pointer_reader()


class NumPy(ArrayLibrary):
    def __init__(self) -> None:
        self.claim = self._refuse_read_only

    def facts(self, array: Any) -> ArrayFacts:
        if not array.dtype.isnative:
            raise DTypeError(
                f"the array's dtype, {array.dtype}, is in another machine's byte order. "
                f"Convert it with array.astype(numpy.{array.dtype.name})."
            )
        return ArrayFacts(array.shape, array.strides, array.dtype, "cpu")

    def metadata_key(self, array: Any) -> tuple[Hashable, int]:
        address = _pointer_at(id(array) + _DATA_FIELD).value
        key = array.shape, array.__class__, array.strides, array.dtype, address & LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        return _pointer_at(id(array) + _DATA_FIELD).value

    def guard(self, array: Any) -> Callable[[Any], int]:
        kind, shape, strides, dtype = type(array), array.shape, array.strides, array.dtype
        low_bits = self.address(array) & LOW_BITS

        def address_if_alike(other: Any) -> int:
            if type(other) is not kind or other.dtype is not dtype:
                return 0
            address = _pointer_at(id(other) + _DATA_FIELD).value
            is_alike = other.shape == shape and other.strides == strides
            return address if is_alike and address & LOW_BITS == low_bits else 0

        return address_if_alike

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        if math.prod(shape) * dtype.itemsize > _WORTH_ALIGNING:
            return lambda: aligned_empty(shape, dtype).transpose(axes)
        if list(axes) == sorted(axes):
            return partial(np.empty, shape, dtype)
        return lambda: np.empty(shape, dtype).transpose(axes)

    def to_numpy(self, array: Any) -> Values:
        return np.asarray(array)

    def check_usable(self, array: Any, name: str) -> None:
        if hasattr(array, "mask"):
            raise DTypeError(f"{name} is a masked array. Pass {name}.filled(0) instead.")

    def _refuse_read_only(self, array: Any) -> None:
        if not array.flags.writeable:
            raise ArgumentError("the array to be written is read-only. Pass a writable one.")


def aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Values:
    """A host array that starts on a cache line, so that vector accesses do not straddle two."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -NUMPY.address(raw) % CACHE_LINE)


NUMPY = NumPy()
