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


def template_flags(isa, enabled=None):
    """For the kernels of `isa`, with its own instructions or those of another set."""
    recipe = runpy.run_path(str(PLUGIN / "build_kernels.py"))
    includes = [f"-I{PLUGIN / recipe[name]}" for name in ("KERNELS", "COMMON")]
    enabling = recipe["INSTRUCTION_SETS"][enabled or isa][2]
    return [*includes, *recipe["template_flags"](isa), *enabling]


def compile_template(isa, folder, flags=(), compiler="cc"):
    """A library with one instruction set's kernels, through SIMDe if this CPU lacks it."""
    usual = template_flags(isa)
    if not native(isa):
        if not native("avx2"):
            pytest.skip("emulation needs AVX2")
        if not Path("/usr/include/simde").exists():
            pytest.skip(f"this CPU lacks {isa}; to emulate it: apt install libsimde-dev")
        usual = template_flags(isa, "avx2") + EMULATION
    library = folder / f"{isa}.so"
    command = [compiler, "-shared", "-fPIC", "-pthread", "-o", library, *usual, *flags]
    sources = [PLUGIN / "kernels" / name for name in ("template.c", "operators.c")]
    sources += (PLUGIN / "plugdnn_onednn_like/common").rglob("*.c")
    subprocess.run([*command, *sources, "-lm", "-ldl"], check=True)
    return library


def load(isa, library):
    table = ctypes.c_char.in_dll(ctypes.CDLL(str(library)), f"{isa}_kernels")
    ffi = machine.current().module.ffi
    return machine.Machine(isa, ffi.cast("struct kernels *", ctypes.addressof(table)))
