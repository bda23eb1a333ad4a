"""Launching one kernel: its argument record, with the addresses of a call put in."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from plugdnn.backend import Buffer, LruCache
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.arguments import offset_of
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda

_MOST_PREPARED = 64
_HEADER_BYTES = 64  # holds the pointer to the record, and keeps the record aligned for a tensor map
_put_address = struct.Struct("Q").pack_into
# A call's addresses, its launch configuration, its parameters' address, and the memory there.
_Prepared = tuple[object, Any, int, Any]
# A graph outlives the plain call that it captured, so the small tables that it reads are kept.
_captured_tables: dict[int, Buffer] = {}


class Grid(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1

    @staticmethod
    def covering(threads: int) -> Grid:
        """For a kernel of 256 threads a block that loops over whatever one grid cannot hold."""
        return Grid(min(-(-threads // 256), 1 << 24), 256)


class Pointer(NamedTuple):
    """A field of the record that takes an operand's address, or the workspace's."""

    field: Any
    operand: str = "workspace"
    offset: int = 0


class Reversal(NamedTuple):
    """A field that makes a kernel walk its tensors from the end, and the largest that it reads."""

    field: Any
    operand: str


class Launcher:
    """A Launch. Calls mostly repeat their addresses, so it keeps the records that it prepared."""

    def __init__(
        self,
        gpu: Cuda,
        source: Source,
        grid: Grid,
        arguments: Any,
        pointers: Sequence[Pointer],
        tables: Sequence[Buffer] = (),
        complete: Callable[[int, Mapping[str, int]], None] | None = None,
        reversal: Reversal | None = None,
    ) -> None:
        """`complete(record_address, pointers)` writes what else depends on addresses."""
        self._gpu, self._grid, self._unkept, self._complete = gpu, grid, tables, complete
        self._function = gpu.function(source)
        self._launch = driver.api().cuLaunchKernelEx
        self._record = np.frombuffer(arguments.tobytes(), np.uint8)
        self._pointers = [(offset_of(p.field, arguments), p.operand, p.offset) for p in pointers]
        self._reversal = reversal and (offset_of(reversal.field, arguments), reversal.operand)
        self._addresses = itemgetter(*{p.operand for p in pointers} - {"workspace"})
        self._prepared: LruCache[object, _Prepared] = LruCache(_MOST_PREPARED)
        self._configurations: LruCache[int, Any] = LruCache(_MOST_PREPARED)
        self._latest: _Prepared = None, None, 0, None

    def __call__(self, pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        if self._unkept and self._gpu.is_capturing(stream) and not self._gpu.is_recording(stream):
            _captured_tables.update((table.address, table) for table in self._unkept)
            self._unkept = ()
        key = self._addresses(pointers), workspace, stream
        prepared = self._latest
        if prepared[0] != key:
            prepared = self._prepared.get(key) or self._prepare(key, pointers, workspace, stream)
            self._latest = prepared
        if self._launch(prepared[1], self._function, prepared[2], 0)[0]:
            # The thread has no current device, or another one.
            with self._gpu.current():
                driver.call("cuLaunchKernelEx", prepared[1], self._function, prepared[2], 0)

    def _prepare(
        self, key: object, pointers: Mapping[str, int], workspace: int, stream: int
    ) -> _Prepared:
        block = np.empty(self._record.size + 3 * _HEADER_BYTES, np.uint8)
        header = block.ctypes.data
        start = _HEADER_BYTES + -header % _HEADER_BYTES
        block[start : start + self._record.size] = self._record
        _put_address(block.data, 0, header + start)
        for place, operand, offset in self._pointers:
            _put_address(
                block.data,
                start + place,
                (workspace if operand == "workspace" else pointers[operand]) + offset,
            )
        if self._gpu.is_recording(stream):
            self._choose_direction(block[start:], pointers)
        if self._complete:
            self._complete(header + start, pointers)
        configuration = self._configurations.get(stream) or self._configure(stream)
        return self._prepared.put(key, (key, configuration, header, block))

    def _choose_direction(self, record: Any, pointers: Mapping[str, int]) -> None:
        """Start at the end where the last launch on that tensor stopped, which is still in L2."""
        walked, backwards = self._gpu.walked_backwards, False
        if self._reversal:
            place, operand = self._reversal
            record[place] = backwards = not walked.get(pointers[operand], False)
        walked.update(dict.fromkeys(pointers.values(), backwards))

    def _configure(self, stream: int) -> Any:
        api, grid = driver.api(), self._grid
        kinds, attributes = api.CUlaunchAttributeID, []
        if self._gpu.hardware.capability >= (9, 0):
            attributes.append(overlap := api.CUlaunchAttribute())
            overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
        if grid.cluster > 1:
            attributes.append(cluster := api.CUlaunchAttribute())
            cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = cluster.value.clusterDim
            size.x, size.y, size.z = grid.cluster, 1, 1
        made = api.CUlaunchConfig()
        made.gridDimX, made.gridDimY, made.gridDimZ = grid.blocks, 1, 1
        made.blockDimX, made.blockDimY, made.blockDimZ = grid.threads, 1, 1
        made.sharedMemBytes, made.hStream = grid.shared_bytes, stream
        made.attrs, made.numAttrs = attributes, len(attributes)
        return self._configurations.put(stream, made)
