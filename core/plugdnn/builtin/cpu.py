"""The CPU as a Device."""

import ctypes
import platform
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from plugdnn.errors import DeviceError
from plugdnn.extension.device import Device
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.libraries import aligned_empty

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

    def upload(self, values: Values) -> Values:
        array = aligned_empty(values.shape, values.dtype)
        array[...] = values
        return array

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        ctypes.memmove(target, source, nbytes)

    def seconds(self, runs: Sequence[Callable[[int], object]]) -> float:
        """The best of many, since interference only ever adds time."""
        times: list[float] = []
        deadline = time.perf_counter() + _TIMING_SECONDS
        while len(times) < 2 or (len(times) < 200 and time.perf_counter() < deadline):
            start = time.perf_counter()
            runs[len(times) % len(runs)](0)
            times.append(time.perf_counter() - start)
        return min(times)
