"""The array libraries, one to a file, and finding that of an array. None is imported early."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache

import numpy as np

from plugdnn.errors import DTypeError
from plugdnn.forking import delaying_fork
from plugdnn.tensors.arrays.base import ArrayLibrary, Launch
from plugdnn.tensors.arrays.cupy import CuPy
from plugdnn.tensors.arrays.dlpack import DLPack
from plugdnn.tensors.arrays.jax import Jax
from plugdnn.tensors.arrays.numpy import NUMPY
from plugdnn.tensors.arrays.torch import PyTorch

__all__ = [
    "NUMPY",
    "ArrayLibrary",
    "Launch",
    "active_libraries",
    "find_library",
    "library_named",
    "library_of",
]

_BY_MODULE: dict[str, Callable[[], ArrayLibrary]] = {"cupy": CuPy, "torch": PyTorch, "jax": Jax}
_ARRAY_TYPES = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}
_BY_TYPE: dict[type, ArrayLibrary] = {np.ndarray: NUMPY}


@cache
@delaying_fork()
def library_named(module: str) -> ArrayLibrary:
    return NUMPY if module == "numpy" else _BY_MODULE[module]()


_DLPACK = DLPack(lambda device: library_named("numpy" if device == "cpu" else "cupy"))


def active_libraries(device: str) -> list[ArrayLibrary]:
    """Those that the program has imported, and that may have work under way on a device."""
    imported = (library_named(module) for module in _ARRAY_TYPES if sys.modules.get(module))
    return [] if device == "cpu" else [each for each in imported if each.is_active_on(device)]


def find_library(value: object) -> ArrayLibrary | None:
    """The library of an array, or None for any other value."""
    if library := _BY_TYPE.get(type(value)):
        return library
    if isinstance(value, np.ndarray):
        return _BY_TYPE.setdefault(type(value), NUMPY)
    for module, array_type in _ARRAY_TYPES.items():
        if isinstance(value, getattr(sys.modules.get(module), array_type, ())):
            return _BY_TYPE.setdefault(type(value), library_named(module))
    if hasattr(type(value), "__dlpack__") and hasattr(type(value), "__dlpack_device__"):
        return _BY_TYPE.setdefault(type(value), _DLPACK)
    return None


def library_of(array: object, name: str = "the array") -> ArrayLibrary:
    if library := find_library(array):
        return library
    raise DTypeError(
        f"{name} must be a NumPy, CuPy, PyTorch or JAX array, another that offers DLPack, or a "
        f"dnn.Tensor; got {type(array).__name__}. Convert it first, as with "
        "numpy.asarray(value, numpy.float32)."
    )
