"""Any other array that offers DLPack. It is read in place, and results are NumPy's or CuPy's."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import ArgumentError, DeviceError, DTypeError
from plugdnn.tensors.arrays.base import LOW_BITS, ArrayFacts, ArrayLibrary, Shape, device_index
from plugdnn.tensors.dtypes import Values, as_dtype
from plugdnn.tensors.operand import dense_strides

_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # of DLDeviceType
_NAMES = {  # by DLDataTypeCode
    0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool",
    10: "float8_e4m3fn", 12: "float8_e5m2",
}  # fmt: skip
_READ_ONLY = 1
_LEGACY_STREAM = 1  # DLPack's number for CUDA's stream 0


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


# Prototypes of our own, since other libraries set the types of those in ctypes.pythonapi.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    facts: ArrayFacts
    address: int
    is_read_only: bool
    capsule: object  # It is never consumed, so its destructor releases the export.


def device_of(array: Any) -> str:
    kind, index = array.__dlpack_device__()
    if kind not in (_HOST, _CUDA, _PINNED, _MANAGED):
        raise DeviceError(
            f"the {type(array).__name__} is on DLPack's device type {int(kind)}. Move it to the "
            "CPU or to an NVIDIA GPU."
        )
    return f"cuda:{index}" if kind in (_CUDA, _MANAGED) else "cpu"


def export(array: Any, stream: int | None = None) -> Export:
    """On a GPU, its library makes `stream` wait for any work that is writing the array."""
    keywords = {} if stream is None else {"stream": stream or _LEGACY_STREAM}
    try:
        try:
            capsule = array.__dlpack__(**keywords, max_version=(1, 0), copy=False)
        except TypeError:  # Its library is older than DLPack 1.0.
            capsule = array.__dlpack__(**keywords)
    except BufferError as error:
        raise DTypeError(
            f"the {type(array).__name__} cannot be read in place through DLPack: {error}. "
            "Convert it to a NumPy or CuPy array."
        ) from None
    pointer, flags = _pointer_of(capsule, name := _name_of(capsule)), 0
    if name == b"dltensor_versioned":
        managed = _DLManagedTensorVersioned.from_address(pointer)
        tensor, flags = managed.tensor, managed.flags
    else:
        tensor = _DLTensor.from_address(pointer)
    dtype = _NAMES.get(tensor.code, f"DLPack's type {tensor.code}").format(tensor.bits)
    dtype += f"x{tensor.lanes}" * (tensor.lanes != 1)
    shape, itemsize = tuple(tensor.shape[: tensor.ndim]), tensor.bits // 8
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple([stride * itemsize for stride in tensor.strides[: tensor.ndim]])
    facts = ArrayFacts(shape, strides, dtype, device_of(array))
    return Export(facts, tensor.data + tensor.byte_offset, bool(flags & _READ_ONLY), capsule)


class DLPack(ArrayLibrary):
    """`native` gives the library of a device's own arrays."""

    def __init__(self, native: Callable[[str], ArrayLibrary]) -> None:
        self._native, self.claim = native, self._refuse_read_only

    def for_results(self, device: str) -> ArrayLibrary:
        return self._native(device)

    def _export(self, array: Any) -> Export:
        device = device_of(array)
        return export(array, None if device == "cpu" else self._native(device).stream(device)())

    def facts(self, array: Any) -> ArrayFacts:
        return self._export(array).facts

    def metadata_key(self, array: Any) -> tuple[Any, int]:
        facts, address, _, _ = self._export(array)
        return (*facts, type(array), address & LOW_BITS), address

    def address(self, array: Any) -> int:
        return self._export(array).address

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        return self._native(device).allocator(shape, axes, dtype, device)

    def to_numpy(self, array: Any) -> Values:
        exported = self._export(array)
        shape, _, dtype, device = exported.facts
        storage = as_dtype(dtype).storage
        if 0 in shape:
            return np.empty(shape, storage)
        if device != "cpu":
            return self._native(device).to_numpy(_gpu_view(exported, storage))
        return np.asarray(_HostView(exported, storage.itemsize)).view(storage)

    def check_usable(self, array: Any, name: str) -> None:
        """Kernels get only an address, which must still hold once the export is released."""
        first, second = self._export(array), self._export(array)
        if first.address != second.address and 0 not in first.facts.shape:
            raise DTypeError(
                f"{name} is a {type(array).__name__}, which exports a copy of itself. Convert it "
                f"first, as with numpy.from_dlpack({name})."
            )

    def _refuse_read_only(self, array: Any) -> None:
        if self._export(array).is_read_only:
            raise ArgumentError("the array to be written is read-only. Pass a writable one.")


def _gpu_view(exported: Export, dtype: np.dtype[Any]) -> Any:
    """A CuPy array. Its own from_dlpack does not know FP8."""
    cupy, (shape, strides, _, device) = import_module("cupy"), exported.facts
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    before, nbytes = -sum(min(each, 0) for each in reaches), sum(map(abs, reaches)) + dtype.itemsize
    memory = cupy.cuda.UnownedMemory(
        exported.address - before, nbytes, exported, device_index(device)
    )
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, before), strides)


class _HostView:
    """What NumPy needs to view an export of any dtype, and to keep it alive."""

    def __init__(self, exported: Export, itemsize: int) -> None:
        self._exported = exported
        self.__array_interface__ = {
            "version": 3,
            "data": (exported.address, exported.is_read_only),
            "shape": exported.facts.shape,
            "strides": exported.facts.strides,
            "typestr": f"|V{itemsize}",
        }
