"""JAX arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from importlib import import_module
from typing import Any

import numpy as np

from plugdnn.caching import cached_property
from plugdnn.errors import ArgumentError, DeviceError
from plugdnn.tensors.arrays.base import (
    LOW_BITS,
    ArrayFacts,
    ArrayLibrary,
    Shape,
)
from plugdnn.tensors.arrays.cupy import CuPy, float8_as_bytes
from plugdnn.tensors.arrays.numpy import NUMPY, aligned_empty
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import dense_strides


class TracedError(DeviceError):
    """A tracer has no address. A call catches this, and puts its launch into the trace."""


def traced_device() -> str:
    """A tracer names no device, so this is JAX's default one. Each launch checks it."""
    jax = import_module("jax")
    chosen = jax.config.jax_default_device
    return _name_of(
        chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    )


def _name_of(device: Any) -> str:
    return f"cuda:{device.local_hardware_id}" if device.platform == "gpu" else str(device.platform)


class Jax(ArrayLibrary):
    """JAX arrays are immutable, so results are written in NumPy or CuPy memory and handed over."""

    def __init__(self) -> None:
        self.jax = import_module("jax")
        self.hand_over, self.claim = self._adopt, self._refuse_writing

    @cached_property
    def _cupy(self) -> CuPy:
        return CuPy()

    def facts(self, array: Any) -> ArrayFacts:
        if isinstance(array, self.jax.core.Tracer):
            strides = dense_strides(array.shape, array.dtype.itemsize)
            return ArrayFacts(array.shape, strides, array.dtype, traced_device())
        if array.is_deleted():
            raise DeviceError("the JAX array was deleted or donated. Pass one that is alive.")
        if len(array.devices()) != 1:
            raise DeviceError("the JAX array is sharded. Pass one that lies on one device.")
        (device,) = array.devices()
        order = array.format.layout.major_to_minor  # row-major, unless the user chose otherwise
        dense = dense_strides([array.shape[axis] for axis in order], array.dtype.itemsize)
        strides = tuple(dense[order.index(axis)] for axis in range(array.ndim))
        return ArrayFacts(array.shape, strides, array.dtype, _name_of(device))

    def metadata_key(self, array: Any) -> tuple[Hashable, int]:
        if isinstance(array, self.jax.core.Tracer):
            raise TracedError(
                "the JAX array is traced, so it has no values yet. Only operators, plans and "
                "models can be called on it: make plans, explain and quantise outside jit."
            )
        facts = self.facts(array)
        address = array.block_until_ready().unsafe_buffer_pointer()
        return (*facts, self, address & LOW_BITS), address

    def address(self, array: Any) -> int:
        if isinstance(array, self.jax.Array):
            return self.metadata_key(array)[1]
        return (NUMPY if isinstance(array, np.ndarray) else self._cupy).address(array)  # a result

    def allocator(
        self, shape: Shape, axes: Shape, dtype: np.dtype[Any], device: str
    ) -> Callable[[], Any]:
        if device == "cpu":  # JAX adopts host memory with no copy only if it is aligned.
            return lambda: aligned_empty(shape, dtype).transpose(axes)
        return self._cupy.allocator(shape, axes, dtype, device)

    def _adopt(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return self.jax.device_put(array, self.jax.devices("cpu")[0], may_alias=True)
        # JAX cannot know that the kernel reads its buffers, and might free them under it.
        with array.device:
            stored = float8_as_bytes(array)
            stored = stored if stored.flags.c_contiguous else stored.copy("C")
            import_module("cupy").cuda.get_current_stream().synchronize()
            adopted = self.jax.dlpack.from_dlpack(stored)
            return adopted if stored.dtype == array.dtype else adopted.view(array.dtype)

    def to_numpy(self, array: Any) -> Values:
        return np.asarray(array)

    def moved(self, array: Any, device: str) -> Any | None:
        kind, _, index = device.partition(":")
        return self.jax.device_put(array, self.jax.devices(kind)[int(index or 0)])

    def stream(self, device: str) -> Callable[[], int]:
        return int if device == "cpu" else self._cupy.stream(device)

    def _refuse_writing(self, array: Any) -> None:
        raise ArgumentError("JAX arrays are immutable. Leave out= out, and use the result.")
