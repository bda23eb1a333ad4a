"""What the kernels between the layers share on the host: their arguments, and how they are bound.

A model binds these again for every new set of sizes, so nothing here touches the GPU's memory.
"""

from __future__ import annotations

import math
import struct
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from plugdnn import DType
from plugdnn.backend import (
    Buffer,
    Context,
    Kernel,
    Launch,
    Native,
    Operand,
    Problem,
    Setup,
    in_sequence,
)
from plugdnn_cuda.auxiliary import nibbles
from plugdnn_cuda.runtime.arguments import divisor, has_fast_division, type_of
from plugdnn_cuda.runtime.compiler import Source, compile_all
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer

P = TypeVar("P", bound=Problem)
THREADS = 256
_TYPES = ("f32", "f16", "bf16", "s64", "s32", "s8", "u8", "s4", "u4", "e4m3", "e5m2")
_NO_SCALING = bytes(32)


def only_moves(x: Operand, out: Operand) -> bool:
    """Whether reading an element of x and writing it to out leaves its bits as they were."""
    return x.dtype == out.dtype and x.dtype.name != "qint32"


@lru_cache(maxsize=4096)
def _scaling(dtype: DType) -> bytes:
    """The struct Scaling."""
    if dtype.is_float or dtype.per_channel:
        return _NO_SCALING
    scale, zero = float(dtype.scale), int(dtype.zero_point)
    low, high = dtype.lowest - zero, dtype.highest - zero
    if not has_fast_division(dtype):
        return struct.pack("f12xif8x", scale, zero, 2**23 - low)
    shrink = 2.0 ** -math.frexp(256 * scale)[1]
    bounds = low * scale, high * scale
    return struct.pack(
        "4fi3f", scale, 1 / scale, *bounds, zero, 2**23 - low, shrink, 1 / (scale * shrink)
    )


@lru_cache(maxsize=4096)
def _divisor(size: int) -> bytes:
    return struct.pack("QII", *divisor(size).values())


class Arguments:
    """A kernel's struct, written in the order of its fields. Each call adds whole 8-byte words."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.pointers: list[tuple[int, str, int]] = []

    def pointer(self, operand: str, offset: int = 0) -> Self:
        self.pointers.append((len(self.data), operand, offset))
        return self.integers(0)

    def view(self, name: str, operand: Operand | None, step: int, strides: Sequence[int]) -> Self:
        """The struct View. An absent operand's is all zero."""
        if operand is None:
            self.data += bytes(16 + 8 * len(strides)) + _NO_SCALING
        else:
            self.pointer(name).integers(step, *strides)
            self.data += _scaling(operand.dtype)
        return self

    def divisors(self, sizes: Iterable[int]) -> Self:
        self.data += b"".join(map(_divisor, sizes))
        return self

    def integers(self, *values: int) -> Self:
        self.data += struct.pack(f"{len(values)}q", *values)
        return self

    def doubles(self, *values: float) -> Self:
        self.data += struct.pack(f"{len(values)}d", *values)
        return self

    def floats(self, first: float, second: float = 0) -> Self:
        self.data += struct.pack("2f", first, second)
        return self

    def in_phase(self, phase: int) -> Arguments:
        """A copy that ends in this number, for a kernel that is launched once for each phase."""
        other = Arguments()
        other.data, other.pointers = self.data.copy(), self.pointers
        return other.integers(phase)


class Dispatch(NamedTuple):
    """One launch but for its addresses. Making one needs no GPU."""

    source: Source
    grid: Grid
    arguments: Arguments

    def launcher(self, gpu: Cuda, tables: Sequence[Buffer] = ()) -> Launcher:
        record = np.frombuffer(self.arguments.data, np.uint8)
        pointers = [Pointer(record[at:], name, by) for at, name, by in self.arguments.pointers]
        return Launcher(gpu, self.source, self.grid, record, pointers, tables)


def source_for(template: str, out: Operand, program: str = "", **settings: Any) -> Source:
    """The kernel named after its file, with these settings and those that values.cuh asks for."""
    is_fast = has_fast_division(out.dtype)
    is_centred = is_fast and not out.dtype.zero_point
    settings.update(DST=type_of(out), FAST_DIVISION=is_fast, CENTRED=is_centred)
    return _source(template, tuple(settings.items()), program)


@lru_cache(maxsize=4096)
def _source(template: str, settings: tuple[tuple[str, Any], ...], program: str) -> Source:
    entry = template.rpartition("/")[2].removesuffix(".cu")
    return Source.of(template, entry, dict(settings), program=program)


def grid_of(threads: int) -> Grid:
    return Grid(-(-threads // THREADS), THREADS)


def launch_of(
    dispatches: Sequence[Dispatch], problem: Problem, gpu: Cuda, tables: Sequence[Buffer] = ()
) -> Launch:
    launches = [each.launcher(gpu, tables) for each in (*dispatches, *_padding(problem.out))]
    return nibbles.addressed(in_sequence(launches), problem)


def _padding(out: Operand) -> Iterator[Dispatch]:
    if out.dtype.bits == 4 and (length := out.digits[-1].extent) % 2:
        rows, source = out.size // length, _source("auxiliary/nibble_padding.cu", (), "")
        arguments = Arguments().pointer("out", length).integers(length + 1, rows)
        yield Dispatch(source, grid_of(rows), arguments)


class AuxiliaryAlgorithm(CudaAlgorithm[P]):
    """Works out its launches from each problem that it is bound to, and keeps nothing else."""

    takes_float8 = True

    def objections(self, problem: P, context: Context) -> Iterator[str]:
        for name, operand in problem.operands.items():
            if operand.dtype.name == "float64":
                yield f"does not compute in float64, which only the CPU does; convert {name}"
            elif type_of(operand) not in _TYPES:
                yield f"has no kernel for {name} in {operand.dtype.name}"

    def native(self, problem: P, context: Context) -> Native:
        return nibbles.native(problem, context)

    @abstractmethod
    def dispatches(self, problem: P, variant: str, hardware: Hardware) -> Sequence[Dispatch]:
        """The launches, in order. The strides of 4-bit operands count nibbles."""

    def precompile(self, problem: P, variants: Sequence[str], context: Context) -> None:
        hardware, problem = gpu_of(context).hardware, nibbles.counted(problem)
        launches = (each for v in variants for each in self.dispatches(problem, v, hardware))
        compile_all((each.source for each in launches), hardware.architecture)

    def build(self, setup: Setup[P]) -> Kernel[P]:
        return _AuxiliaryKernel(self, setup.variant, gpu_of(setup.context))


class _AuxiliaryKernel(Kernel[P]):
    def __init__(self, algorithm: AuxiliaryAlgorithm[P], variant: str, gpu: Cuda) -> None:
        self._algorithm, self._variant, self._gpu = algorithm, variant, gpu

    def bind(self, problem: P) -> Launch:
        counted, gpu = nibbles.counted(problem), self._gpu
        dispatches = self._algorithm.dispatches(counted, self._variant, gpu.hardware)
        return launch_of(dispatches, problem, gpu)
