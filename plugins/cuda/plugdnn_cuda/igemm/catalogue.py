"""The kernel catalogue: the descriptors that ship, and the best of them for a problem."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from plugdnn import ArgumentError
from plugdnn_cuda.igemm.cost_model import predict
from plugdnn_cuda.igemm.descriptors.config import FLOAT8S, SIZES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.descriptors.notation import Specialisation, Tile
from plugdnn_cuda.igemm.gemm import Gemm
from plugdnn_cuda.igemm.operands import ragged_alignment, reads_ragged_pixels, wants_patch
from plugdnn_cuda.igemm.specialisation import channel_names
from plugdnn_cuda.igemm.task import Task

CATALOGUE_FILE = Path(__file__).with_name("catalogue.txt")
_UNGROUPED = Specialisation.of({"g": 1}, {})
# Two stages of each fit in 64 KiB as often as it has blocks. They are a warp's pixels and channels,
# the warps along each, the blocks, and the bytes of a K tile.
_TURING_TILINGS = (
    (64, 64, 2, 4, 1, 64), (64, 64, 4, 2, 1, 64), (32, 64, 4, 2, 1, 64), (32, 64, 4, 1, 2, 64),
    (32, 64, 4, 1, 3, 32), (32, 32, 4, 1, 2, 64), (32, 32, 2, 2, 3, 64), (32, 16, 4, 1, 4, 32),
    (16, 16, 2, 2, 3, 128), (16, 32, 2, 1, 4, 64),
)  # fmt: skip
_TURING_THREADS = 512  # More on a multiprocessor would leave no registers for the waiting loads.
# FP8 has int8's entries, and these. Their warpgroups multiply while others promote their sums.
_FLOAT8_TILINGS = (
    "iter=ic128oc128ow128 tg=ow2 2d=box unroll=kw3",
    "iter=ic128oc128ow128 tg=ow2 2d=halo unroll=kw3",
    "iter=ic128oc128ow128 tg=ow2 2d=tma",
    "iter=ic128oc128ow64 teams=3 2d=box unroll=kh3kw3 resident=1",
    "iter=ic128oc64ow64 tg=ow2 teams=2 2d=box unroll=kh3kw3 resident=1",
)


@cache
def _lines() -> list[str]:
    return CATALOGUE_FILE.read_text(encoding="utf-8").splitlines()


@cache
def descriptors(prop: str = "", element_bytes: int = 0) -> list[KernelDesc]:
    """All of them, or those of one direction and size of src."""
    types = [kind for kind, size in SIZES.items() if element_bytes in (0, size)]
    return [
        KernelDesc.parse(line)
        for line in _lines()
        if f"prop={prop}" in line and line.partition("src=")[2].split()[0][4:] in types
    ]


@cache
def turing_descriptors(prop: str, element_bytes: int) -> list[KernelDesc]:
    """The portable entries in two stages, and with tiles of their own for dense layers."""
    found = []
    for entry in descriptors(prop, element_bytes):
        if entry.fma == "wgmma" or entry.src.type == "tf32":
            continue
        blocks = min(entry.blocks, _TURING_THREADS // entry.threads)
        found.append(replace(entry, hw="sm_75", prefetch=2, blocks=blocks))
    dense = [desc for desc in found if desc.family == "ampere" and not desc.dw]
    return [desc for desc in found if desc not in dense] + [
        replace(
            desc, iter=Tile(k // element_bytes, oc, ow), tg=Tile(1, across, down), blocks=blocks
        )
        for desc in dense[:1]
        for ow, oc, down, across, blocks, k in _TURING_TILINGS
    ]


@cache
def float8_descriptors(prop: str) -> list[KernelDesc]:
    common = (
        f"hw=sm_90a prop={prop} src=axb:e4m3 wei=any:e4m3 dst=axb:e4m3 fma=wgmma prefetch=x16 "
        "ext=out_b1,out_b2,out_b4"
    )
    return [KernelDesc.parse(f"{common} {tiling}") for tiling in _FLOAT8_TILINGS]


def fitted(entries: Iterable[KernelDesc], task: Task) -> Iterator[tuple[KernelDesc, KernelDesc]]:
    """Each entry that can run the task with what it becomes, which Stream-K may make two."""
    patch, passes = wants_patch(task.gemm, task.hardware), task.gemm.passes
    ragged = reads_ragged_pixels(task.gemm)
    # These tests are far quicker than `fit`, and rule out most entries.
    has_use_for_halo = max(which.taps for which in passes) > 1
    has_use_for_halo &= all(axis.stride == 1 for axis in passes[0].axes)
    for entry in entries:
        if entry.has_halo and not has_use_for_halo:
            continue
        if ragged and entry.family == "hopper" and not _copies_well(entry, task.gemm):
            continue
        if (entry.family == "patch") != patch or any(task.kind_objections(entry)):
            continue
        spec = _spec(entry, task.gemm)
        for stream_k in (False, True)[: 1 + ("stream_k" in entry.ext)]:
            try:
                desc = task.fit(entry, spec=spec, stream_k=stream_k)
            except ArgumentError:
                continue
            if not any(task.requirements(desc)):
                yield entry, desc


def _copies_well(entry: KernelDesc, gemm: Gemm) -> bool:
    """Whether it would copy 8 bytes at a time, and could take the strides of any later call."""
    return ragged_alignment(gemm.x) >= 8 and entry.access != "box" and gemm.x.itemsize < 4


def _spec(entry: KernelDesc, gemm: Gemm) -> Specialisation:
    """Only what pays for a kernel of its own, so that most shapes share theirs."""
    if gemm.prop == "bwd_w":
        return Specialisation()
    if gemm.window.groups == 1:
        if entry.family != "patch":
            return _UNGROUPED
        # A stride that is never taken would make the patch larger than it is.
        stem = gemm.prop == "fwd" and min(gemm.y.shape[2:]) > 1
        window = [kind + axis for kind in "ksd" for axis in "whd"[: gemm.dims]]
        return Specialisation.of(
            {name: gemm.sizes[name] for name in ["g", *["ic", *window] * stem]}, {}
        )
    if gemm.mixes_groups(entry.iter.ic, entry.outputs):
        return Specialisation()
    reads, writes = channel_names(entry)
    return Specialisation.of({}, {reads: entry.iter.ic, writes: entry.outputs})


def ranked(task: Task) -> list[KernelDesc]:
    """The catalogue's kernels for a task, fastest first by the cost model."""
    entries_of = turing_descriptors if task.hardware.is_turing else descriptors
    entries = entries_of(task.gemm.prop, SIZES[task.fields["src"].type])
    if task.fields["src"].type in FLOAT8S:
        entries = entries + float8_descriptors(task.gemm.prop)
    found = list(dict.fromkeys(desc for _, desc in fitted(entries, task)))
    return [found[i] for i in predict(found, task).argsort(kind="stable")]
