"""The CPU as a Device."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np

from plugdnn.caching import cached_property
from plugdnn.errors import DeviceError
from plugdnn.extension.device import Buffer, Device
from plugdnn.extension.timing import median_seconds
from plugdnn.tensors.arrays.numpy import aligned_empty
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import ALIGNMENT

_TIMING_SECONDS = 0.05
_CPU_FIELDS = ("model name", "cpu family", "model", "CPU implementer", "CPU part")


class Cpu(Device):
    kind = "cpu"
    array_module = "numpy"

    def __init__(self, index: int) -> None:
        if index:
            raise DeviceError(f'there is no device cpu:{index}. Write "cpu".')
        super().__init__(index)
        self.name = self.kind

    @cached_property
    def description(self) -> str:
        source = Path("/proc/cpuinfo")
        lines = source.read_text(errors="replace").splitlines() if source.exists() else []
        found = {
            key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)
        }
        model = " ".join(found[key] for key in _CPU_FIELDS if key in found) or platform.processor()
        return f"{platform.machine()} {model}"

    def allocate(self, nbytes: int) -> Buffer:
        array = aligned_empty((nbytes,), np.dtype(np.uint8))
        return Buffer(array, self.library.address(array))

    def upload(self, values: Values) -> Values:
        array = aligned_empty(values.shape, values.dtype)
        array[...] = values
        return array

    def table(self, values: Values) -> Buffer:
        is_usable = values.flags.c_contiguous and values.ctypes.data % ALIGNMENT == 0
        array = values if is_usable else self.upload(values)
        return Buffer(array, self.library.address(array))

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        ctypes.memmove(target, source, nbytes)

    def seconds(self, runs: Sequence[Callable[[int], object]]) -> float:
        turns = cycle(runs)
        return median_seconds([lambda: next(turns)(0)], seconds=_TIMING_SECONDS, most_rounds=200)[0]
