"""What the core needs of an array library, NumPy as one, and finding the library of an array."""

from __future__ import annotations

import ctypes
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import ALIGNMENT

Shape = tuple[int, ...]
Glance = Callable[[Any], tuple[Hashable, int]]
# launch(at, workspace, stream): `at` holds each operand's address by name, and is read-only.
# The workspace is aligned to 16 bytes and holds anything. at["z"] may equal at["out"].
Launch: TypeAlias = Callable[[Mapping[str, int], int, int], object]
CACHE_LINE = 64
LOW_BITS = ALIGNMENT - 1
_WORTH_ALIGNING = 1 << 14  # bytes; for a smaller result, aligning costs more than it saves


class ArrayFacts(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    dtype: object
    device: str


class Library(ABC):
    """One kind of array."""

    # Turns a freshly written result into what the user gets, if that is a step of its own.
    finish: Callable[[Any], Any] | None = None
    # Refuses an array that must not be written, or notes that it is about to be.
    claim: Callable[[Any], None] | None = None

    @abstractmethod
    def facts(self, array: Any) -> ArrayFacts: ...

    @abstractmethod
    def glance(self, array: Any) -> tuple[Hashable, int]:
        """A quick key, equal for arrays with equal facts and alignment, and the address."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    def recogniser(self, array: Any) -> Callable[[Any], int]:
        """Gives the address of an array with this one's key, and 0 for any other value."""
        kind, glance = type(array), self.glance
        key = glance(array)[0]

        def address_if_alike(other: Any) -> int:
            if type(other) is kind:
                seen, address = glance(other)
                if seen == key:
                    return address
            return 0

        return address_if_alike

    @abstractmethod
    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        """Makes uninitialised arrays that are dense in `shape`, then transposed by `axes`."""

    def with_scratch(self, launch: Launch, nbytes: int, device: str) -> Launch:
        """A launch that takes its own workspace from this library, for each run."""
        allocate, address = (
            self.allocator((nbytes,), (0,), np.dtype(np.uint8), device),
            self.address,
        )

        def run(at: Mapping[str, int], _: int, stream: int) -> None:
            scratch = allocate()
            launch(at, address(scratch), stream)

        return run

    @abstractmethod
    def to_numpy(self, array: Any) -> Values: ...

    def view(self, raw: Any, offset: int, shape: Shape, strides: Shape, dtype: Any) -> Any:
        """An array that lies in an array of bytes. Only a Device's own library needs this."""
        return np.ndarray(shape, dtype, raw, offset, strides)

    def moved(self, array: Any, device: str) -> Any | None:
        """A copy on another device, if this library has arrays there."""
        return None

    def stream(self, device: str) -> Callable[[], int]:
        """Gives the handle of the current stream."""
        return int

    def check_usable(self, array: Any, name: str) -> None:
        """Refuse an array on which a result would be silently wrong."""
        return

    def is_active_on(self, device: str) -> bool:
        """Whether it may have a stream there, which can be asked for with no side effect."""
        return False


# NumPy's ABI puts the data pointer first in an array. Each public way to it takes over 1 us.
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


class NumPy(Library):
    def __init__(self) -> None:
        self.claim = self._refuse_read_only

    def facts(self, array: Any) -> ArrayFacts:
        if not array.dtype.isnative:
            raise DTypeError(
                f"the array's dtype, {array.dtype}, is in another machine's byte order. "
                f"Convert it with array.astype(numpy.{array.dtype.name})."
            )
        return ArrayFacts(array.shape, array.strides, array.dtype, "cpu")

    def glance(self, array: Any) -> tuple[Hashable, int]:
        address = _pointer_at(id(array) + _DATA_FIELD).value
        key = array.__class__, array.shape, array.strides, array.dtype, address & LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        return _pointer_at(id(array) + _DATA_FIELD).value

    def recogniser(self, array: Any) -> Callable[[Any], int]:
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
_ARRAY_TYPES = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_BY_TYPE: dict[type, Library] = {np.ndarray: NUMPY}


@cache
def library_named(module: str) -> Library:
    from plugdnn.tensors.frameworks import BY_MODULE

    return NUMPY if module == "numpy" else BY_MODULE[module]()


def active_libraries(device: str) -> list[Library]:
    """Those that the program has imported, and that may have work under way on a device."""
    imported = (library_named(module) for module in _ARRAY_TYPES if sys.modules.get(module))
    return [] if device == "cpu" else [each for each in imported if each.is_active_on(device)]


def find_library(value: object) -> Library | None:
    """The library of an array, or None for any other value."""
    if library := _BY_TYPE.get(type(value)):
        return library
    if isinstance(value, np.ndarray):
        return _BY_TYPE.setdefault(type(value), NUMPY)
    for module, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return _BY_TYPE.setdefault(type(value), library_named(module))
    return None


def library_of(array: object, name: str = "the array") -> Library:
    if library := find_library(array):
        return library
    raise DTypeError(
        f"{name} must be a NumPy, CuPy, PyTorch or JAX array, or a dnn.Tensor; got "
        f"{type(array).__name__}. Convert it first, as with numpy.asarray(value, numpy.float32)."
    )
