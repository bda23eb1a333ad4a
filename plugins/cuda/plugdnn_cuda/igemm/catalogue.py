"""The kernel catalogue: the descriptors that ship, and the best of them for a problem."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from plugdnn import ArgumentError
from plugdnn_cuda.igemm.cost_model import predict
from plugdnn_cuda.igemm.descriptors.config import SIZES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.descriptors.notation import Specialisation
from plugdnn_cuda.igemm.gemm import Gemm
from plugdnn_cuda.igemm.operands import reads_ragged_pixels, wants_patch
from plugdnn_cuda.igemm.specialisation import channel_names
from plugdnn_cuda.igemm.task import Task

CATALOGUE_FILE = Path(__file__).with_name("catalogue.txt")
_UNGROUPED = Specialisation.of({"g": 1}, {})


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


def fitted(entries: Iterable[KernelDesc], task: Task) -> Iterator[tuple[KernelDesc, KernelDesc]]:
    """Each entry that can run the task with what it becomes, which Stream-K may make two."""
    patch, ragged = wants_patch(task.gemm), reads_ragged_pixels(task.gemm)
    passes = task.gemm.passes
    # These tests are far quicker than `fit`, and rule out most entries.
    has_use_for_halo = max(which.taps for which in passes) > 1
    has_use_for_halo &= all(axis.stride == 1 for axis in passes[0].axes)
    for entry in entries:
        if (entry.has_halo and not has_use_for_halo) or (entry.family == "hopper" and ragged):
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
    entries = descriptors(task.gemm.prop, SIZES[task.fields["src"].type])
    found = list(dict.fromkeys(desc for _, desc in fitted(entries, task)))
    return [found[i] for i in predict(found, task).argsort(kind="stable")]
