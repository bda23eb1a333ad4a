"""CuPy, PyTorch and JAX arrays. Each library is imported when it is first met."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, DeviceError, DTypeError
from plugdnn.tensors.dtypes import Values, as_dtype
from plugdnn.tensors.libraries import (
    LOW_BITS,
    ArrayFacts,
    Launch,
    Library,
    Shape,
    aligned_empty,
    library_named,
    library_of,
)
from plugdnn.tensors.operand import dense_strides


def _index(device: str) -> int:
    return int(device.partition(":")[2])


class CuPy(Library):
    def __init__(self) -> None:
        self.cupy = import_module("cupy")

    def facts(self, array: Any) -> ArrayFacts:
        return ArrayFacts(array.shape, array.strides, array.dtype, f"cuda:{array.device.id}")

    def glance(self, array: Any) -> tuple[Hashable, int]:
        data = array.data
        address = data.ptr
        key = self, array.shape, array.strides, array.dtype, data.device_id, address & LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def recogniser(self, array: Any) -> Callable[[Any], int]:
        kind, shape, strides, dtype = type(array), array.shape, array.strides, array.dtype
        device, low_bits = array.data.device_id, array.data.ptr & LOW_BITS

        def address_if_alike(other: Any) -> int:
            if type(other) is not kind or other.dtype is not dtype:
                return 0
            data = other.data
            address: int = data.ptr
            is_alike = (
                other.shape == shape and other.strides == strides and data.device_id == device
            )
            return address if is_alike and address & LOW_BITS == low_bits else 0

        return address_if_alike

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        new, take = self.cupy.ndarray, self._memory(math.prod(shape) * dtype.itemsize, device)
        dense = dense_strides([max(size, 1) for size in shape], dtype.itemsize)
        sizes, strides = (tuple(each[axis] for axis in axes) for each in (shape, dense))
        return lambda: new(sizes, dtype, take(), strides)

    def with_scratch(self, launch: Launch, nbytes: int, device: str) -> Launch:
        take = self._memory(nbytes, device)

        def run(at: Mapping[str, int], _: int, stream: int) -> None:
            scratch = take()
            launch(at, scratch.ptr, stream)

        return run

    def _memory(self, nbytes: int, device: str) -> Callable[[], Any]:
        """Takes it from the current allocator, for the device's current stream."""
        cuda, index = self.cupy.cuda, _index(device)
        allocate, current = cuda.alloc, cuda.runtime.getDevice

        def take() -> Any:
            if current() == index:
                return allocate(nbytes)
            with cuda.Device(index):
                return allocate(nbytes)

        return take

    def to_numpy(self, array: Any) -> Values:
        with array.device:
            host: Values = array.get()
        return host

    def view(self, raw: Any, offset: int, shape: Shape, strides: Shape, dtype: Any) -> Any:
        return self.cupy.ndarray(shape, dtype, raw.data + offset, strides)

    def stream(self, device: str) -> Callable[[], int]:
        current, index = self.cupy.cuda.get_current_stream, _index(device)
        return lambda: current(index).ptr

    def is_active_on(self, device: str) -> bool:
        return device.startswith("cuda")


class PyTorch(Library):
    def __init__(self) -> None:
        self.torch = import_module("torch")
        self.claim = self.torch.autograd.graph.increment_version

    def facts(self, array: Any) -> ArrayFacts:
        is_strided = array.layout == self.torch.strided and not array.is_nested
        if array.is_quantized or not is_strided or array.is_neg():
            raise DTypeError(
                "the PyTorch tensor is quantised, sparse, nested or lazily negated. Pass "
                "dnn.Tensor(t.int_repr(), dtype=...), t.to_dense() or t.resolve_neg()."
            )
        itemsize = array.element_size()
        strides = tuple(stride * itemsize for stride in array.stride())
        return ArrayFacts(tuple(array.shape), strides, array.dtype, str(array.device))

    def glance(self, array: Any) -> tuple[Hashable, int]:
        try:
            address = array.data_ptr()
            return (
                array.shape,
                array.stride(),
                array.dtype,
                array.get_device(),  # -1 for "meta" too, but there the address is 0
                address & LOW_BITS if address else None,
                (array.requires_grad and self.torch.is_grad_enabled()) or array.is_neg(),
            ), address
        except RuntimeError:  # It has no memory or no strides, which the full checks report.
            return None, 0

    def recogniser(self, array: Any) -> Callable[[Any], int]:
        # The check that torch.compile made for its inputs takes a fifth of the time of a glance.
        guards = getattr(self.torch._C._dynamo.guards, "TensorGuards", None)
        if guards is None:
            return super().recogniser(array)
        is_alike = guards(
            array, dynamic_dims_sizes=[[*array.shape]], dynamic_dims_strides=[[*array.stride()]]
        ).check
        low_bits, requires_grad = array.data_ptr() & LOW_BITS, array.requires_grad
        is_grad_enabled = self.torch.is_grad_enabled

        def address_if_alike(other: Any) -> int:
            if not is_alike(other) or (requires_grad and is_grad_enabled()):
                return 0
            address: int = other.data_ptr()
            return address if address & LOW_BITS == low_bits else 0

        return address_if_alike

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        strides = dense_strides([max(size, 1) for size in shape], 1)
        like = self.torch.empty(0, dtype=getattr(self.torch, dtype.name), device=device)
        return partial(
            like.new_empty_strided,
            tuple(shape[axis] for axis in axes),
            tuple(strides[axis] for axis in axes),
        )

    def with_scratch(self, launch: Launch, nbytes: int, device: str) -> Launch:
        in_a_tensor = super().with_scratch(launch, nbytes, device)
        if device == "cpu":
            return in_a_tensor
        # What torch.cuda.caching_allocator_alloc calls: the same pool, without making a tensor.
        core, index = self.torch._C, _index(device)
        allocate, current = core._cuda_cudaCachingAllocator_raw_alloc, core._cuda_getDevice
        release = core._cuda_cudaCachingAllocator_raw_delete

        def run(at: Mapping[str, int], _: int, stream: int) -> object:
            if current() != index:
                return in_a_tensor(at, 0, stream)
            scratch = allocate(nbytes, stream)
            try:
                return launch(at, scratch, stream)
            finally:
                release(scratch)

        return run

    def to_numpy(self, array: Any) -> Values:
        # By way of integers, because PyTorch does not export bfloat16 to NumPy.
        same_width = getattr(self.torch, f"int{8 * array.element_size()}")
        host: Values = array.detach().cpu().view(same_width).numpy()
        return host.view(as_dtype(array.dtype).storage)

    def moved(self, array: Any, device: str) -> Any | None:
        return array.to(device)

    def stream(self, device: str) -> Callable[[], int]:
        if device == "cpu":
            return int
        # The public current_stream() takes as long as a kernel launch.
        return partial(self.torch._C._cuda_getCurrentRawStream, _index(device))

    def check_usable(self, array: Any, name: str) -> None:
        if array.requires_grad and self.torch.is_grad_enabled():
            raise ArgumentError(
                f"{name} requires a gradient, which this call would lose. Use plugdnn.torch for "
                f"autograd, or pass {name}.detach(), or call it under torch.no_grad()."
            )
        if not self.glance(array)[1] and array.numel():
            raise DeviceError(
                f"{name} has no memory: it is traced, fake or freed. Under torch.compile and "
                "torch.func, use plugdnn.torch."
            )

    def is_active_on(self, device: str) -> bool:
        return device.startswith("cuda") and self.torch.cuda.is_initialized()


class Jax(Library):
    """JAX arrays are immutable, so results are written in NumPy or CuPy memory and handed over."""

    def __init__(self) -> None:
        self.jax = import_module("jax")
        self.finish, self.claim = self._adopt, self._refuse_writing

    def facts(self, array: Any) -> ArrayFacts:
        is_traced = isinstance(array, self.jax.core.Tracer)
        if not is_traced and array.is_deleted():
            raise DeviceError("the JAX array was deleted or donated. Pass one that is alive.")
        if is_traced or len(array.devices()) != 1:
            raise DeviceError(
                "the JAX array is traced or sharded. Call plugdnn outside jit, grad and vmap, "
                "on an array that lies on one device."
            )
        (device,) = array.devices()
        name = f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else device.platform
        order = array.format.layout.major_to_minor  # row-major, unless the user chose otherwise
        dense = dense_strides([array.shape[axis] for axis in order], array.dtype.itemsize)
        strides = tuple(dense[order.index(axis)] for axis in range(array.ndim))
        return ArrayFacts(array.shape, strides, array.dtype, name)

    def glance(self, array: Any) -> tuple[Hashable, int]:
        facts = self.facts(array)
        address = array.block_until_ready().unsafe_buffer_pointer()
        return (self, facts, address & LOW_BITS), address

    def address(self, array: Any) -> int:
        return library_of(array).glance(array)[1]

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        if device == "cpu":  # JAX adopts host memory with no copy only if it is aligned.
            return lambda: aligned_empty(shape, dtype).transpose(axes)
        return library_named("cupy").allocator(shape, axes, dtype, device)

    def _adopt(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.jax.device_put(array, self.jax.devices("cpu")[0], may_alias=True)
        # JAX cannot know that the kernel reads its buffers, and might free them under it.
        with array.device:
            array = array if array.flags.c_contiguous else array.copy("C")
            import_module("cupy").cuda.get_current_stream().synchronize()
            return self.jax.dlpack.from_dlpack(array)

    def to_numpy(self, array: Any) -> Values:
        return np.asarray(array)

    def moved(self, array: Any, device: str) -> Any | None:
        kind, _, index = device.partition(":")
        return self.jax.device_put(array, self.jax.devices(kind)[int(index or 0)])

    def stream(self, device: str) -> Callable[[], int]:
        return int if device == "cpu" else library_named("cupy").stream(device)

    def _refuse_writing(self, array: Any) -> None:
        raise ArgumentError("JAX arrays are immutable. Leave out= out, and use the result.")


BY_MODULE: dict[str, Callable[[], Library]] = {"cupy": CuPy, "torch": PyTorch, "jax": Jax}
