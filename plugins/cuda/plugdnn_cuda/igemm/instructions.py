"""A kernel's multiply instructions. PTX names every register and type, so they are generated."""

from __future__ import annotations

from plugdnn_cuda.common.wgmma import operands, places, wgmma_function
from plugdnn_cuda.igemm.descriptors.config import NIBBLES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc


def instructions(desc: KernelDesc) -> str:
    src, wei = desc.factor_types
    if desc.fma == "wgmma" and desc.prop == "bwd_w":
        return _wgmma("wgmma", desc, desc.iter.ic, src, wei)
    if desc.has_pixels_on_n:
        return _wgmma("wgmma", desc, desc.iter.ow, wei, src)
    if desc.fma == "wgmma":
        row_sums = _wgmma("wgmma_row_sums", desc, 8, src, "s8") * ("wei_zp" in desc.scales)
        return _wgmma("wgmma", desc, desc.iter.oc, src, wei) + row_sums
    if desc.fma == "ffma":
        return _FFMA_ON_PAIRS if src == "bf16" else _FFMA
    if desc.fma == "wmma":
        return _wmma(desc)
    make = _mma if desc.fma == "mma" else _dp4a
    return make("product", src, wei) + make("row_sums", src, "s8") * desc.is_integer


def _sums(factor: str) -> tuple[str, str]:
    """The accumulator's PTX type and its constraint."""
    return ("s32", "r") if factor in ("s8", "u8") else ("f32", "f")


def _wgmma(name: str, desc: KernelDesc, columns: int, a: str, b: str) -> str:
    return wgmma_function(name, columns, a, b, desc.src.type in NIBBLES, desc.prop == "bwd_w")


def _mma(name: str, src: str, wei: str) -> str:
    return (
        '#include "common/mma.cuh"\n'
        f"inline void {name}(Sum* d, const u32* a, u32 b0, u32 b1) {{\n"
        f"  mma<{src}, {wei}>(d, a, b0, b1);\n}}\n"
    )


def _dp4a(name: str, src: str, wei: str) -> str:
    return (
        f"inline void {name}(int& d, u32 a, u32 b) {{\n"
        f'  asm("dp4a.{src[0]}32.{wei[0]}32 %0, %1, %2, %0;" : "+r"(d) : "r"(a), "r"(b));\n}}\n'
    )


_FFMA = (
    "inline void product(float& d, u32 a, u32 b) {\n"
    "  d = fmaf(__uint_as_float(a), __uint_as_float(b), d);\n}\n"
)
_FFMA_ON_PAIRS = (
    "inline void product(float& d, u32 a, u32 b) {\n"
    "  d = fmaf(as_float<bf16>(a), as_float<bf16>(b), d);\n"
    "  d = fmaf(as_float<bf16>(a >> 16), as_float<bf16>(b >> 16), d);\n}\n"
)


def _wmma(desc: KernelDesc) -> str:
    kind = desc.src.type
    sums, constraint = _sums(kind)
    shape = "m16n16k8" if kind == "tf32" else "m16n16k16"
    count = {"f16": 8, "s8": 2, "u8": 2}.get(kind, 4)
    types = "f32.f32" if kind == "f16" else f"{sums}.{kind}.{kind}.{sums}"
    loads = "".join(
        f"inline void load_{which}(u32* m, u32 from, u32 pitch) {{\n"
        f'  asm volatile("wmma.load.{which}.sync.aligned.{order}.{shape}.shared.{kind}"\n'
        f'    "{places(0, count)}, [%{count}], %{count + 1};"\n'
        f'    : {operands("=r", "m", count)} : "r"(from), "r"(pitch) : "memory");\n}}\n'
        for which, order in (("a", "row"), ("b", "col"))
    )
    return loads + (
        "inline void product(Sum* d, const u32* a, const u32* b) {\n"
        f'  asm("wmma.mma.sync.aligned.row.col.{shape}.{types} {places(0, 8)},"\n'
        f'      "{places(8, count)}, {places(8 + count, count)}, {places(0, 8)};"\n'
        f"      : {operands('+' + constraint, 'd', 8)}\n"
        f"      : {operands('r', 'a', count)}, {operands('r', 'b', count)});\n}}\n"
        "inline void store_sums(u32 to, const Sum* d) {\n"
        f'  asm volatile("wmma.store.d.sync.aligned.row.{shape}.shared.{sums} [%8], '
        f'{places(0, 8)}, 16;"\n'
        f'    :: {operands(constraint, "d", 8)}, "r"(to) : "memory");\n}}\n'
    )
