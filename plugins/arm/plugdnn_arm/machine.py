"""The compiled kernels, and what this CPU can run of them."""

import platform
from functools import cache
from importlib import import_module

from .common.job import KernelModule

_KERNELS = "_plugdnn_arm"


@cache
def load() -> KernelModule:
    module = import_module(_KERNELS)
    lib = module.lib
    return KernelModule(module.ffi, lib, lib.RUN_RELAYOUT, lib.RUN_EPILOGUE, lib.OPERATOR_KERNELS)


@cache
def unavailable() -> str | None:
    system, machine = platform.system(), platform.machine()
    if (system, machine) != ("Linux", "aarch64"):
        return f"needs Linux on an aarch64 CPU; this is {system} on {machine}"
    try:
        load()
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _KERNELS:
            return (
                "has no kernels, since this wheel was built on another kind of machine; install "
                "plugdnn-arm from its source, or from its linux_aarch64 wheel"
            )
        return f"cannot load its kernels ({error}); install plugdnn-arm again"
    return None


def has_dotprod() -> bool:
    return bool(load().lib.has_dotprod())


def has_i8mm() -> bool:
    return bool(load().lib.has_i8mm())
