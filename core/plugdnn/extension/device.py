"""The Device contract, and finding a device by its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from plugdnn.tensors.arrays import ArrayLibrary, library_named
from plugdnn.tensors.dtypes import Values


class Buffer(NamedTuple):
    """Bytes on a device. They stay valid while `array` lives."""

    array: Any
    address: int


class Device(ABC):
    """Memory, ordering and timing for one processor. Kernels see addresses and stream handles."""

    kind: ClassVar[str]
    array_module: ClassVar[str]  # whose arrays hold its memory: "numpy" or "cupy"
    cache_bytes = 0  # Timing rotates over buffers until they outgrow this.
    vector_bytes = 1  # Its fast convolutions need a pixel's channels to fill a multiple of this.
    compiles = False  # whether building a kernel mostly waits for a compiler, without the GIL
    replays = False  # whether `record` makes launches cheaper

    def __init__(self, index: int) -> None:
        """Raises DeviceError if the machine has no such device."""
        self.index = index
        self.name = f"{self.kind}:{index}"

    @classmethod
    def default_index(cls) -> int:
        """The device that the bare kind, such as "cuda", stands for."""
        return 0

    @property
    def library(self) -> ArrayLibrary:
        return library_named(self.array_module)

    @property
    @abstractmethod
    def description(self) -> str:
        """The hardware and its driver. Tuning results are valid where this is the same."""

    @property
    def identity(self) -> str:
        """Names the same processor in every process on this machine, as an index may not."""
        return self.name

    @abstractmethod
    def upload(self, values: Values) -> Any:
        """An array on this device with these values, ready for any stream."""

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        """Copy bytes between two addresses on this device."""

    @abstractmethod
    def seconds(self, runs: Sequence[Callable[[int], object]]) -> float:
        """The time of one run. Each takes a stream; they do the same work on different buffers."""

    def allocate(self, nbytes: int) -> Buffer:
        """Uninitialised memory that outlives a call, as for packed weights."""
        array = self.library.allocator((nbytes,), (0,), np.dtype(np.uint8), self.name)()
        return Buffer(array, self.library.address(array))

    def table(self, values: Values) -> Buffer:
        """Constants in C order, ready for any stream. They may share memory with `values`."""
        array = self.upload(np.asarray(values, order="C"))
        return Buffer(array, self.library.address(array))

    def zero(self, buffer: Buffer) -> None:
        """Clear a buffer from `allocate`, ahead of later work on stream 0."""
        buffer.array.fill(0)

    def record(self, run: Callable[[int], object]) -> Callable[[int], object]:
        """A function of a stream that repeats the launches that `run` makes on one."""
        return run

    def synchronize(self) -> None:
        """Wait for all work on the device."""
        return

    def is_capturing(self, stream: int) -> bool:
        """Whether work on this stream is being recorded into a graph."""
        return False

    def __str__(self) -> str:
        return self.name
