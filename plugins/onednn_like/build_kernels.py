"""The cffi module, and how each instruction set's copy of the template is compiled."""

from pathlib import Path

from cffi import FFI

KERNELS, COMMON = "kernels", "plugdnn_onednn_like/common"
# Contraction would change quantised results. The kernels ask for FMA where they want it.
FLAGS = ["-O2", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fwrapv"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")]
# Each instruction set's lanes, whether it has VNNI, and the flags that enable it.
INSTRUCTION_SETS = {
    "portable": (4, False, []),
    "avx2": (8, False, _AVX2),
    "avx_vnni": (8, True, [*_AVX2, "-mavxvnni"]),
    "avx512_bw": (16, False, [*_AVX2, *_AVX512]),
    "avx512_vnni": (16, True, [*_AVX2, *_AVX512, "-mavx512vnni"]),
}


def template_flags(isa: str) -> list[str]:
    """All but those that enable the instruction set."""
    lanes, vnni, _ = INSTRUCTION_SETS[isa]
    operators = f"-DOPERATOR_KERNELS=operators_of_{lanes}_lanes"
    return [*FLAGS, f"-DKERNELS={isa}_kernels", f"-DLANES={lanes}", f"-DVNNI={vnni:d}", operators]


ffi = FFI()
_SHARED = ("jobs.h", "operators/operator_jobs.h")
for header in (*(f"{COMMON}/{name}" for name in _SHARED), f"{KERNELS}/x86_jobs.h"):
    ffi.cdef(Path(__file__).parent.joinpath(header).read_text())
ffi.set_source(
    "plugdnn_onednn_like.x86._kernels",
    '#include "runtime.h"\n#include "x86_jobs.h"',
    sources=[f"{KERNELS}/dispatch.c", *sorted(map(str, Path(COMMON).rglob("*.c")))],
    include_dirs=[KERNELS, COMMON],
    depends=[str(path) for folder in (KERNELS, COMMON) for path in Path(folder).rglob("*.[ch]")],
    # Hidden, or another library's `parallel_for` could take the place of ours.
    extra_compile_args=[*FLAGS, "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    libraries=["m", "dl"],
)
