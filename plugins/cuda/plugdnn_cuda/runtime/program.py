"""A kernel with its grid and arguments: all of a launch that can be worked out without a GPU."""

from __future__ import annotations

from typing import Any, NamedTuple

from plugdnn_cuda.runtime.arguments import record
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer


class Program(NamedTuple):
    """A kernel, and its arguments but for addresses and scales. Making one needs no GPU."""

    source: Source
    struct: str
    values: dict[str, Any]
    grid: Grid

    def record(self, **more: Any) -> Any:
        return record(self.source.template, self.struct, self.values | more)

    def launcher(self, gpu: Cuda, **operands: str) -> Launcher:
        """Each keyword is a field that takes an address. A nested struct's goes in its `base`."""
        arguments = self.record()
        fields = {name: arguments[name] for name in operands}
        pointers = [
            Pointer(f["base"] if f.dtype.names else f, operands[n]) for n, f in fields.items()
        ]
        return Launcher(gpu, self.source, self.grid, arguments, pointers)


class Packer(NamedTuple):
    """The kernel that packs weights, and the size of its result."""

    program: Program
    nbytes: int


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
