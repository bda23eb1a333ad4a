"""An NVIDIA GPU as a Device: CuPy's memory and streams, and the driver's modules."""

from __future__ import annotations

import math
import os
import statistics
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from itertools import cycle, islice
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from plugdnn import DeviceError, DType
from plugdnn.backend import Algorithm, Buffer, Context, Device, Problem, cached_property
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.compiler import Source, compile_cached

_MOST_IDLE_BYTES = 256 << 20
_GRAPH_SECONDS = 4e-4  # A timed graph is about this long, so that launching it hardly counts.
_REPLAYS = 5
_CAPTURE_INVALIDATED = 901  # of cudaError_t
_OLDEST_GPU = 7, 5  # that CUDA 13 compiles for
_IMITATED_SHARED_KIB = {"7.5": 64, "8.0": 164, "8.6": 100, "8.9": 100}
T = TypeVar("T")
P = TypeVar("P", bound=Problem)


class Hardware(NamedTuple):
    """What choosing and scheduling a kernel needs to know of a GPU."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # of one multiprocessor
    clock: float = 1.755e9  # Hz
    bandwidth: float = 3.35e12  # of its memory, in bytes a second
    is_imitated: bool = False  # by a newer GPU, whose driver compiles the kernels from PTX

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def is_turing(self) -> bool:
        """It has no cp.async, and its tensor cores take neither bfloat16 nor TF32."""
        return self.capability < (8, 0)

    @property
    def architecture(self) -> str:
        major, minor = self.capability
        return f"{'compute' if self.is_imitated else 'sm'}_{major}{minor}" + "a" * self.is_hopper

    @property
    def bytes_per_cycle(self) -> float:
        """One multiprocessor's share of the memory's bandwidth."""
        return self.bandwidth / self.clock / self.multiprocessors

    def objections(self, least: tuple[int, int], purpose: str = "") -> Iterator[str]:
        if self.capability < least:
            yield "needs compute capability {}.{}{}; got {}.{}".format(
                *least, purpose, *self.capability
            )

    def hopper_objections(self) -> Iterator[str]:
        """Later GPUs have no wgmma either."""
        if not self.is_hopper:
            yield "needs compute capability 9.0; got {}.{}".format(*self.capability)

    def tensor_core_objections(self, dtype: DType) -> Iterator[str]:
        if dtype.name == "bfloat16":
            yield from self.objections((8, 0), " for bfloat16")

    def capped(self) -> Hardware:
        """As the older GPU that PLUGDNN_MAX_CAPABILITY names, to test or time its kernels."""
        if not (named := os.environ.get("PLUGDNN_MAX_CAPABILITY")):
            return self
        if named not in _IMITATED_SHARED_KIB:
            raise DeviceError(
                f"PLUGDNN_MAX_CAPABILITY is {named!r}. Unset it, or use one of "
                f"{', '.join(_IMITATED_SHARED_KIB)}."
            )
        major, minor = map(int, named.split("."))
        if (major, minor) >= self.capability:
            return self
        shared_bytes = min(self.shared_bytes, _IMITATED_SHARED_KIB[named] << 10)
        return self._replace(capability=(major, minor), shared_bytes=shared_bytes, is_imitated=True)


H100 = Hardware((9, 0), 132, 228 << 10)
MOST_SHARED_BYTES = 227 << 10  # of one block, on any GPU


class Cuda(Device):
    kind = "cuda"
    array_module = "cupy"
    vector_bytes = 16
    compiles = replays = True

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._cupy = cupy = _cupy()
        if index >= (count := cupy.cuda.runtime.getDeviceCount()):
            raise DeviceError(f"there is no cuda:{index}; use an index below {count}.")
        self._gpu = cupy.cuda.Device(index)
        facts = cupy.cuda.runtime.getDeviceProperties(index)
        driver.call("cuInit", 0)
        handle = driver.call("cuDeviceGet", index)
        self.hardware = Hardware(
            (facts["major"], facts["minor"]),
            facts["multiProcessorCount"],
            facts["sharedMemPerMultiprocessor"],
            *_clock_and_bandwidth(handle),
        ).capped()
        self.cache_bytes = facts["l2CacheSize"]
        self._most_shared = facts["sharedMemPerBlockOptin"]
        self._model = facts["name"].decode()
        if self.hardware.capability < _OLDEST_GPU:
            raise DeviceError(
                f"{self.name} ({self._model}) has compute capability {facts['major']}."
                f"{facts['minor']}, and plugdnn-cuda needs 7.5. Use the CPU, or a newer GPU."
            )
        self._context = driver.call("cuDevicePrimaryCtxRetain", handle)
        # A pool of our own, so that a dropped plan's memory is reused only after a synchronisation.
        self._pool = cupy.cuda.MemoryPool()
        # Never unloaded, since a captured graph may hold one. Few sizes are compiled in, so the
        # number of kernels levels off as shapes go by.
        self._functions: dict[Source, Any] = {}
        self._lock = threading.Lock()
        self._compiling: dict[Source, threading.Lock] = {}
        # CUDA refuses to synchronise a device while one of its streams is being captured.
        self._recording = threading.RLock()
        self.walked_backwards: dict[int, bool] = {}  # by address, while it records
        with self._gpu:
            self._recording_stream = cupy.cuda.Stream(non_blocking=True)

    @classmethod
    def default_index(cls) -> int:
        return int(_cupy().cuda.runtime.getDevice())

    @property
    def identity(self) -> str:
        return str(self._gpu.pci_bus_id)

    @cached_property
    def description(self) -> str:
        hardware = self.hardware
        model = self._model + f" as {hardware.architecture}" * hardware.is_imitated
        return f"{model}, {hardware.multiprocessors} SMs, driver {driver.driver_version()}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's device for a while."""
        driver.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            driver.call("cuCtxPopCurrent")

    def function(self, source: Source) -> Any:
        """A compiled and loaded kernel."""
        if source not in self._functions:
            # A model's layers are built side by side, and many need the same kernel.
            with self._compiling.setdefault(source, threading.Lock()):
                if source not in self._functions:
                    binary = compile_cached(source, self.hardware.architecture)
                    with self._lock, self.current():
                        load = partial(self._load, binary, source.entry)
                        self._functions[source] = self.reclaiming(load)
            self._compiling.pop(source, None)
        return self._functions[source]

    def _load(self, binary: bytes, entry: str) -> Any:
        module = driver.call("cuModuleLoadData", binary)
        function = driver.call("cuModuleGetFunction", module, entry.encode())
        attribute = driver.api().CUfunction_attribute
        static = driver.call(
            "cuFuncGetAttribute", attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
        )
        limit = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.call("cuFuncSetAttribute", function, limit, self._most_shared - static)
        return function

    def reclaiming(self, action: Callable[[], T]) -> T:
        """Run what needs GPU memory. If there is none, free every pool's idle blocks and retry."""
        try:
            return action()
        except MemoryError:
            with self._gpu:
                self._pool.free_all_blocks()
                self._cupy.get_default_memory_pool().free_all_blocks()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()
        return action()

    def allocate(self, nbytes: int) -> Buffer:
        with (
            self._gpu,
            self._cupy.cuda.Stream.null,
            self._cupy.cuda.using_allocator(self._pool.malloc),
        ):
            array = self.reclaiming(lambda: self._cupy.empty(nbytes, np.uint8))
        self.synchronize()  # It may be a dropped plan's, which pending work still reads.
        return Buffer(array, array.data.ptr)

    def table(self, values: NDArray[Any]) -> Buffer:
        """Constants for a kernel, such as per-channel scales."""
        buffer = self.allocate(values.nbytes)
        with self.current():
            driver.call("cuMemcpyHtoD", buffer.address, np.ascontiguousarray(values), values.nbytes)
        self.synchronize()
        return buffer

    def upload(self, values: NDArray[Any]) -> Any:
        # CuPy can view memory as FP8, but allocates none for it.
        stored = values.view(np.uint8) if values.itemsize == 1 else values
        with self._gpu:
            array = self.reclaiming(lambda: self._cupy.asarray(stored, blocking=True))
        return array if stored is values else array.view(values.dtype)

    def copy(self, target: int, source: int, nbytes: int, stream: int = 0) -> None:
        if nbytes:
            with self.current():
                driver.call("cuMemcpyDtoDAsync", target, source, nbytes, stream)

    def zero(self, buffer: Buffer) -> None:
        with self.current():
            driver.call("cuMemsetD8Async", buffer.address, 0, buffer.array.nbytes, 0)

    def record(self, run: Callable[[int], object]) -> Callable[[int], object]:
        """As a CUDA graph, unless another thread breaks the capture by waiting for the device."""
        with self._recording, self._gpu:
            self.walked_backwards.clear()
            try:
                graph = _captured(run, self._recording_stream)
            except self._cupy.cuda.runtime.CUDARuntimeError as error:
                if error.status != _CAPTURE_INVALIDATED:
                    raise
                return run
        launch, executable = driver.api().cuGraphLaunch, driver.api().CUgraphExec(graph.graphExec)

        def replay(stream: int, _: object = graph) -> None:
            if launch(executable, stream)[0]:
                # The thread has no current device, or another one.
                with self.current():
                    driver.call("cuGraphLaunch", executable, stream)

        return replay

    def is_recording(self, stream: int) -> bool:
        """Whether this is `record`'s own stream, whose caller keeps the launches alive."""
        return stream == self._recording_stream.ptr  # type: ignore[no-any-return]

    def synchronize(self) -> None:
        with self._recording, self._gpu:
            self._gpu.synchronize()
            if self._pool.free_bytes() > _MOST_IDLE_BYTES:
                self._pool.free_all_blocks()

    def is_capturing(self, stream: int) -> bool:
        status, capture = driver.api().cuStreamIsCapturing(stream)
        if status:  # The thread may have no current device.
            with self.current():
                status, capture = driver.api().cuStreamIsCapturing(stream)
        # The default stream cannot be asked while a stream that it would wait for is capturing.
        if status and status.name != "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT":
            raise driver.failure("cuStreamIsCapturing", status)
        return bool(status or capture)

    @cached_property
    def _timing_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def seconds(self, runs: Sequence[Callable[[int], object]]) -> float:
        """The median over replays of a graph that runs them all in turn."""
        self.synchronize()
        with self._gpu, self._timing_stream as stream:
            runs[0](stream.ptr)
            count = len(runs) * math.ceil(8 / len(runs))
            (once,) = self._replay(runs, count, stream, replays=1)
            count *= min(4, math.ceil(_GRAPH_SECONDS / once))
            replays = _REPLAYS if once < 0.02 else 1
            return statistics.median(self._replay(runs, count, stream, replays)) / count

    def _replay(
        self, runs: Sequence[Callable[[int], object]], count: int, stream: Any, replays: int
    ) -> list[float]:
        graph = _captured(
            lambda handle: [run(handle) for run in islice(cycle(runs), count)], stream
        )
        graph.launch(stream)
        events = [self._cupy.cuda.Event() for _ in range(replays + 1)]
        events[0].record(stream)
        for event in events[1:]:
            graph.launch(stream)
            event.record(stream)
        stream.synchronize()
        elapsed = self._cupy.cuda.get_elapsed_time
        return [elapsed(*events[i : i + 2]) / 1e3 for i in range(replays)]


def _captured(run: Callable[[int], object], stream: Any) -> Any:
    stream.begin_capture()
    try:
        run(stream.ptr)
    finally:
        graph = stream.end_capture()
    return graph


def _clock_and_bandwidth(handle: Any) -> tuple[float, float]:
    """Where the driver does not know them, as for memory shared with the CPU, an H100's."""

    def ask(name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = driver.api().cuDeviceGetAttribute(attribute, handle)
        return 0 if status else int(value)

    # Rates are in kHz, and memory moves its bus's bits twice in a cycle.
    bandwidth = 2e3 * ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return 1e3 * ask("CLOCK_RATE") or H100.clock, bandwidth or H100.bandwidth


def _cupy() -> Any:
    driver.require_driver()
    cupy = import_module("cupy")
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CUDA did not start ({error}). Check that `nvidia-smi` lists a GPU and driver "
            f"{driver.installed().driver} or later, or use the CPU."
        ) from None
    return cupy


def gpu_of(context: Context) -> Cuda:
    return cast(Cuda, context.device)


class CudaAlgorithm(Algorithm[P]):
    device = "cuda"

    def unavailable(self) -> str | None:
        return driver.missing_gpu()
