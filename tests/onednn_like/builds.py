"""Other builds of the kernels' template: emulated, by Clang, and under the sanitizers."""

import ctypes
import runpy
import subprocess
from pathlib import Path

import pytest

from plugdnn_onednn_like.x86 import machine

PLUGIN = Path(machine.__file__).parents[2]
EMULATION = ["-include", str(Path(__file__).with_name("emulation.h")), "-Wno-psabi", "-O1"]


def native(isa):
    """The installed build, or None if this CPU cannot run it."""
    kernels = machine.current().lib.kernels_for(machine.INSTRUCTION_SETS.index(isa))
    return machine.Machine(isa, kernels) if kernels else None


def compile_template(isa, folder, flags=(), compiler="cc"):
    """A library with one instruction set's kernels, through SIMDe if this CPU lacks it."""
    recipe = runpy.run_path(str(PLUGIN / "build_kernels.py"))
    enabling = recipe["INSTRUCTION_SETS"][isa][2]
    if not native(isa):
        if not native("avx2"):
            pytest.skip("emulation needs AVX2")
        if not Path("/usr/include/simde").exists():
            pytest.skip(f"this CPU lacks {isa}; to emulate it: apt install libsimde-dev")
        enabling = recipe["INSTRUCTION_SETS"]["avx2"][2] + EMULATION
    kernels, common = (PLUGIN / recipe[name] for name in ("KERNELS", "COMMON"))
    library = folder / f"{isa}.so"
    command = [
        compiler,
        "-shared",
        "-fPIC",
        "-pthread",
        f"-I{kernels}",
        f"-I{common}",
        "-o",
        library,
    ]
    command += [*recipe["template_flags"](isa), *enabling, *flags]
    sources = [kernels / "template.c", kernels / "operators.c", *common.rglob("*.c")]
    subprocess.run([*command, *sources, "-lm", "-ldl"], check=True)
    return library


def load(isa, library):
    table = ctypes.c_char.in_dll(ctypes.CDLL(str(library)), f"{isa}_kernels")
    ffi = machine.current().module.ffi
    return machine.Machine(isa, ffi.cast("struct kernels *", ctypes.addressof(table)))
