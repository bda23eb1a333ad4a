"""A descriptor's `spec` as code: the kernel overwrites those arguments with constants."""

from __future__ import annotations

import math
from collections.abc import Iterator

from plugdnn.backend import Axis
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.gemm import Pass
from plugdnn_cuda.igemm.schedule import patch_k_tiles, rectangles
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.program import ceil_div

_AXIS_FIELDS = {"i": "size", "o": "outputs", "k": "taps", "s": "stride", "p": "before"}
_GENERAL = """template <class A> using Sizes = const A&;
template <class A> inline const A& specialised(const A& given) { return given; }
"""
_SPECIALISED = """template <class A> using Sizes = const A;
template <class A> inline A specialised(A a) {{
{}  return a;
}}
"""


def channel_names(desc: KernelDesc) -> tuple[str, str]:
    """What `spec` calls the channels that the kernel reads, and those that it writes."""
    return ("oc", "ic") if desc.prop == "bwd_d" else ("ic", "oc")


def specialisation(desc: KernelDesc) -> str:
    lines = "".join(f"  {statement};\n" for statement in _statements(desc))
    return _SPECIALISED.format(lines) if lines else _GENERAL


def _statements(desc: KernelDesc) -> Iterator[str]:
    values, (reads, writes) = dict(desc.spec.values), channel_names(desc)
    fields = {reads: "group_inputs", writes: "group_outputs"}
    if desc.dims and desc.prop != "bwd_w":
        fields["mb"] = "images"
    # The phases of a transposed convolution each have a geometry of their own.
    axes = "whd"[: desc.dims] if desc.prop != "bwd_d" else ""
    for i, axis in enumerate(axes):
        fields |= {kind + axis: f"axes[{i}].{field}" for kind, field in _AXIS_FIELDS.items()}
        if desc.has_halo:  # Its rows are positions, whatever the stride to a sole output.
            del fields[f"s{axis}"]
        if f"d{axis}" in values:
            yield f"a.axes[{i}].dilation = {values[f'd{axis}'] + 1}"
        if f"o{axis}" in values and desc.access in ("none", "tma"):
            yield f"a.grid[{i}] = {_divisor(values[f'o{axis}'])}"
    yield from (f"a.{fields[name]} = {size}" for name, size in values.items() if name in fields)
    for name, size in desc.spec.moduli:
        if name in fields:
            yield f"__builtin_assume(a.{fields[name]} % {size} == 0)"
    if axes and all(f"k{axis}" in values for axis in axes):
        yield f"a.taps = {math.prod(values[f'k{axis}'] for axis in axes)}"
    for name, total in ((reads, "in_channels"), (writes, "out_channels")):
        if name in values and values.get("g", 1 << 28) * values[name] < 1 << 28:
            yield f"a.{total} = {values['g'] * values[name]}"
    if desc.family == "patch" and reads in values and axes:
        yield from _patch_statements(desc, values, axes)


def _patch_statements(desc: KernelDesc, values: dict[str, int], axes: str) -> Iterator[str]:
    """With these, staging a patch takes no division at run time."""
    words = ceil_div(values["ic"] * desc.element_bytes, 4)
    yield f"a.pixel_words = {_divisor(words)}"
    if all(kind + axis in values for kind in "ksd" for axis in axes):
        along = ([values[kind + axis] for kind in "ksd"] for axis in axes)
        window = tuple(Axis(taps=k, stride=s, dilation=d + 1 if k > 1 else 1) for k, s, d in along)
        extents = rectangles(desc, Pass(window))[1]
        yield from (f"a.patch[{i}] = {_divisor(size)}" for i, size in enumerate(extents))
        yield f"a.x_load_bytes = {4 * words * math.prod(extents)}"
        yield f"a.k_tiles = {patch_k_tiles(desc, words, Pass(window))}"


def _divisor(size: int) -> str:
    return "{" + ", ".join(f"{value}u" for value in divisor(size).values()) + "}"
