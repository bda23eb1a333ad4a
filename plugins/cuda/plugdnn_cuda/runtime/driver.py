"""cuda-python's driver API, imported when it is first needed, with its errors as exceptions."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib import import_module
from typing import Any

from plugdnn import DeviceError

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second under WSL
_OLDEST_DRIVER = 13000
_CURE = "Install NVIDIA driver 580 or later, or use the CPU."


def missing_gpu() -> str | None:
    """Why there is no GPU to use, as far as can be told without loading the driver."""
    if not any(map(os.path.exists, _DEVICE_FILES)):
        return "needs an NVIDIA GPU and its driver; this machine has none"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "needs an NVIDIA GPU; CUDA_VISIBLE_DEVICES hides them all"
    return None


@cache
def driver_version() -> int:
    """The newest CUDA that the driver serves, as 13000 for 13.0. Any driver can answer this."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"the NVIDIA driver's library did not load ({error}). {_CURE}") from None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def require_driver() -> None:
    if reason := missing_gpu():
        raise DeviceError(f"the cuda device {reason}. Use the CPU, or a machine with a GPU.")
    if (version := driver_version()) < _OLDEST_DRIVER:
        raise DeviceError(
            f"the NVIDIA driver is too old: it serves CUDA {version // 1000}."
            f"{version % 1000 // 10}, and plugdnn-cuda needs CUDA 13.0. {_CURE}"
        )


@cache
def api() -> Any:
    return import_module("cuda.bindings.driver")


def call(name: str, *arguments: object) -> Any:
    """Call a driver function, and give its one result if it has any."""
    status, *results = getattr(api(), name)(*arguments)
    if status:
        raise failure(name, status)
    return results[0] if results else None


class OutOfMemoryError(DeviceError, MemoryError):
    """As a MemoryError, it tells the tuner that a candidate might succeed another time."""


def failure(name: str, status: Any) -> DeviceError:
    reason = api().cuGetErrorString(status)[1] or b"no description"
    kind = OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
    return kind(f"{name} failed with {status.name}: {reason.decode()}.")
