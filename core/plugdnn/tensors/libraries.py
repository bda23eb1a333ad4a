"""The array libraries whose memory plugdnn reads and allocates. None is imported unasked."""

from __future__ import annotations

import ctypes
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import ArgumentError, DeviceError, DTypeError
from plugdnn.tensors.dtypes import Values, as_dtype
from plugdnn.tensors.operand import ALIGNMENT, dense_strides

Shape = tuple[int, ...]
Glance = Callable[[Any], tuple[Hashable, int]]
CACHE_LINE = 64
_LOW_BITS = ALIGNMENT - 1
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
        key = array.__class__, array.shape, array.strides, array.dtype, address & _LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        return _pointer_at(id(array) + _DATA_FIELD).value

    def recogniser(self, array: Any) -> Callable[[Any], int]:
        kind, shape, strides, dtype = type(array), array.shape, array.strides, array.dtype
        low_bits = self.address(array) & _LOW_BITS

        def address_if_alike(other: Any) -> int:
            if type(other) is not kind or other.dtype is not dtype:
                return 0
            address = _pointer_at(id(other) + _DATA_FIELD).value
            is_alike = other.shape == shape and other.strides == strides
            return address if is_alike and address & _LOW_BITS == low_bits else 0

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
        key = self, array.shape, array.strides, array.dtype, data.device_id, address & _LOW_BITS
        return key, address

    def address(self, array: Any) -> int:
        address: int = array.data.ptr
        return address

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        new, index = self.cupy.ndarray, _index(device)
        current, switch = self.cupy.cuda.runtime.getDevice, self.cupy.cuda.Device
        is_ordered = list(axes) == sorted(axes)

        def allocate() -> Any:
            if current() == index:
                array = new(shape, dtype)
            else:
                with switch(index):
                    array = new(shape, dtype)
            return array if is_ordered else array.transpose(axes)

        return allocate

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
                address & _LOW_BITS if address else None,
                (array.requires_grad and self.torch.is_grad_enabled()) or array.is_neg(),
            ), address
        except RuntimeError:  # It has no memory or no strides, which the full checks report.
            return None, 0

    def recogniser(self, array: Any) -> Callable[[Any], int]:
        # The check that torch.compile made for its inputs takes a fifth of the time of a glance.
        guards = getattr(self.torch._C._dynamo.guards, "TensorGuards", None)
        if guards is None or array.requires_grad:
            return super().recogniser(array)
        is_alike = guards(
            array, dynamic_dims_sizes=[[*array.shape]], dynamic_dims_strides=[[*array.stride()]]
        ).check
        low_bits = array.data_ptr() & _LOW_BITS

        def address_if_alike(other: Any) -> int:
            address: int = other.data_ptr() if is_alike(other) else 0
            return address if address & _LOW_BITS == low_bits else 0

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
        return (self, facts, address & _LOW_BITS), address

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


NUMPY = NumPy()
_OTHERS = {"torch": ("Tensor", PyTorch), "cupy": ("ndarray", CuPy), "jax": ("Array", Jax)}
_BY_TYPE: dict[type, Library] = {np.ndarray: NUMPY}


@cache
def library_named(module: str) -> Library:
    return NUMPY if module == "numpy" else _OTHERS[module][1]()


def active_libraries(device: str) -> list[Library]:
    """Those that the program has imported, and that may have work under way on a device."""
    imported = (library_named(module) for module in _OTHERS if sys.modules.get(module))
    return [library for library in imported if library.is_active_on(device)]


def find_library(value: object) -> Library | None:
    """The library of an array, or None for any other value."""
    if library := _BY_TYPE.get(type(value)):
        return library
    if isinstance(value, np.ndarray):
        return _BY_TYPE.setdefault(type(value), NUMPY)
    for module, (array_type, _) in _OTHERS.items():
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
