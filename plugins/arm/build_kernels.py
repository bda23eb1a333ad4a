"""The cffi recipe of the kernels. Paths are relative to this folder, where setup.py runs."""

from pathlib import Path

from cffi import FFI

KERNELS, COMMON = Path("kernels"), Path("plugdnn_arm/common")
FLAGS = [
    "-O2",
    "-march=armv8-a",  # One binary serves every CPU; see neon.h.
    "-ffp-contract=off",  # The epilogue rounds each operation by itself.
    "-fno-math-errno",
    "-fno-strict-aliasing",
    # The kernels fill the register file, and scheduling before allocation would make them spill.
    "-fno-schedule-insns",
    "-fvisibility=hidden",
    "-pthread",
    "-Wall",
]

ffi = FFI()
_SHARED = ("jobs.h", "operators/operator_jobs.h")
for header in (*(COMMON / name for name in _SHARED), KERNELS / "api.h"):
    ffi.cdef(header.read_text())
ffi.set_source(
    "_plugdnn_arm",
    '#include "neon.h"',
    sources=sorted(map(str, [*KERNELS.rglob("*.c"), *COMMON.rglob("*.c")])),
    depends=sorted(map(str, [*KERNELS.rglob("*.h"), *COMMON.rglob("*.h")])),
    include_dirs=[str(KERNELS), str(COMMON)],
    libraries=["m", "dl"],
    extra_compile_args=FLAGS,
    extra_link_args=["-pthread"],
)
