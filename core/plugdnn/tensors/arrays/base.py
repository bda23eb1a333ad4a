"""What the core needs of an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import ALIGNMENT

Shape = tuple[int, ...]
KeyFunction = Callable[[Any], tuple[Hashable, int]]
# launch(pointers, workspace, stream): `pointers` has each operand's address by name, and is
# read-only. The workspace is aligned to 16 bytes and holds anything. z may lie exactly on out.
Launch: TypeAlias = Callable[[Mapping[str, int], int, int], object]
LOW_BITS = ALIGNMENT - 1


class ArrayFacts(NamedTuple):
    shape: Shape
    strides: Shape  # in bytes
    dtype: object
    device: str


class ArrayLibrary(ABC):
    """One kind of array."""

    # Turns a freshly written result into what the user gets, if that is a step of its own.
    hand_over: Callable[[Any], Any] | None = None
    # Refuses an array that must not be written, or notes that it is about to be.
    claim: Callable[[Any], None] | None = None
    # Whether memory that is taken while a CUDA graph is captured stays that graph's.
    allocates_for_graphs = False
    # How the names begin of the dtypes that it can pickle or copy only as integers.
    pickled_as_bits: tuple[str, ...] = ()

    @abstractmethod
    def facts(self, array: Any) -> ArrayFacts: ...

    @abstractmethod
    def metadata_key(self, array: Any) -> tuple[Any, int]:
        """A quick key, equal for arrays with equal facts and alignment, and the address.

        The key is a tuple that starts with the shape, or None for an array that is not usable.
        """

    @abstractmethod
    def address(self, array: Any) -> int: ...

    def for_results(self, device: str) -> ArrayLibrary:
        """The library that makes the results, and names the stream, of a call on its arrays."""
        return self

    def own_check(self, array: Any) -> Callable[[Any], bool] | None:
        """The library's own quick test that another array has this one's facts, if it has one."""
        return None

    def guard(self, array: Any) -> Callable[[Any], int]:
        """Gives the address of an array with this one's key, and 0 for any other value."""
        kind, metadata_key = type(array), self.metadata_key
        key = metadata_key(array)[0]

        def address_if_alike(other: Any) -> int:
            if type(other) is kind:
                seen, address = metadata_key(other)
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

        def run(pointers: Mapping[str, int], _: int, stream: int) -> None:
            scratch = allocate()
            launch(pointers, address(scratch), stream)

        return run

    @abstractmethod
    def to_numpy(self, array: Any) -> Values: ...

    def view(self, raw: Any, offset: int, shape: Shape, strides: Shape, dtype: Any) -> Any:
        """An array that lies in an array of bytes. Only a Device's own library needs this."""
        return np.ndarray(shape, dtype, raw, offset, strides)

    def reinterpreted(self, array: Any, dtype: np.dtype[Any]) -> Any:
        """A view of the same bits as another dtype of that width."""
        return array.view(dtype)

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


def device_index(device: str) -> int:
    return int(device.partition(":")[2])
