"""The compiled kernels, in the best instruction set that this CPU has and the user allows."""

from __future__ import annotations

import os
import platform
from functools import cache
from importlib import import_module
from typing import Any

from plugdnn import ArgumentError

from ..common.job import KernelModule

# As `enum isa` has them.
INSTRUCTION_SETS = ("portable", "avx2", "avx_vnni", "avx512_bw", "avx512_vnni")
_MODULE = f"{__package__}._kernels"


class Machine:
    """One build of the template: `kernels` is its `struct kernels`."""

    def __init__(self, isa: str, kernels: Any) -> None:
        module = import_module(_MODULE)
        self.isa, self.kernels, self.lib = isa, kernels, module.lib
        self.module = KernelModule(
            module.ffi, module.lib, kernels.relayout, kernels.epilogue, kernels.operators
        )
        self.lanes: int = kernels.lanes
        self.panel = 2 * self.lanes  # output channels
        self.panel_bytes = 4 * self.panel  # of one step of the sum
        self.tile_rows: int = kernels.tile_rows
        self.tile_panels: int = kernels.tile_panels
        self.stack_scratch: int = module.lib.STACK_SCRATCH
        self.vnni = bool(kernels.vnni)
        self.screens = bool(kernels.screens)  # It multiplies bytes by gemm/bytes.h.
        self.is_xeon = self.lanes == 16 and bool(module.lib.is_xeon())


def unavailable() -> str | None:
    if platform.machine() != "x86_64":
        return f"needs an x86-64 CPU; this one is {platform.machine()}"
    return _load_failure()


@cache
def _load_failure() -> str | None:
    try:
        import_module(_MODULE)
    except ImportError as error:
        return f"its kernels did not load ({error}); install plugdnn-onednn-like again"
    return None


@cache
def current() -> Machine:
    lib = import_module(_MODULE).lib
    index = next(index for index in range(_cap(), -1, -1) if lib.kernels_for(index))
    return Machine(INSTRUCTION_SETS[index], lib.kernels_for(index))


def _cap() -> int:
    given = os.environ.get("PLUGDNN_MAX_ISA", "")
    spelt = "".join(filter(str.isalnum, given.lower()))
    names = [name.replace("_", "") for name in INSTRUCTION_SETS]
    if spelt in names:
        return names.index(spelt)
    if spelt not in ("", "avx512"):
        raise ArgumentError(
            f"PLUGDNN_MAX_ISA is {given!r}, which is no x86 instruction set. "
            f"Unset it, or use one of: {', '.join(INSTRUCTION_SETS)}."
        )
    return len(names) - 1
