"""The compiled kernels, and what this CPU can run of them."""

import platform
from functools import cache
from importlib import import_module

from .common.library import Library


@cache
def load() -> Library:
    module = import_module("_plugdnn_arm")
    return Library(module.ffi, module.lib, module.lib.RUN_RELAYOUT, module.lib.RUN_EPILOGUE)


@cache
def unavailable() -> str | None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "aarch64"):
        return f"needs Linux on an aarch64 CPU; this is {system} on {machine}"
    try:
        load()
    except ImportError as error:
        return f"cannot load its kernels ({error}); install libgomp, and reinstall plugdnn-arm"
    return None


def has_dotprod() -> bool:
    return bool(load().lib.has_dotprod())


def has_i8mm() -> bool:
    return bool(load().lib.has_i8mm())
