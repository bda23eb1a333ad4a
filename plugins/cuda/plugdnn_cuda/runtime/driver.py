"""cuda-python's driver API, imported when it is first needed, with its errors as exceptions."""

from __future__ import annotations

import ctypes
import os
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from plugdnn import DeviceError

_DEVICE_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second under WSL


class Release(NamedTuple):
    """A major version of CUDA, and the project that installs the plugin for it."""

    oldest: int  # version that the driver must serve
    driver: int  # the first that does
    folder: str


_RELEASES = {
    12: Release(12040, 550, "./plugins/cuda/cu12"),
    13: Release(13000, 580, "./plugins/cuda"),
}


@cache
def installed() -> Release:
    from importlib.metadata import version

    return _RELEASES[12 if version("cuda-bindings").startswith("12.") else 13]


def _cure() -> str:
    return f"Install NVIDIA driver {installed().driver} or later, or use the CPU."


def _spelt(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}"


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
        cause = f"the NVIDIA driver's library did not load ({error})"
        raise DeviceError(f"{cause}. {_cure()}") from None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def require_driver() -> None:
    if reason := missing_gpu():
        raise DeviceError(f"the cuda device {reason}. Use the CPU, or a machine with a GPU.")
    if (version := driver_version()) < installed().oldest:
        other = f" This driver runs the plugin for CUDA 12: install {_RELEASES[12].folder} instead."
        raise DeviceError(
            f"the NVIDIA driver is too old: it serves {_spelt(version)}, and plugdnn-cuda needs "
            f"{_spelt(installed().oldest)}. {_cure()}{other * (version >= _RELEASES[12].oldest)}"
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
