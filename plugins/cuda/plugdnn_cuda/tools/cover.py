"""Keeping the few descriptors among which every sampled shape finds one near its best."""

from __future__ import annotations

import random
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from plugdnn.backend import replacing
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.cost_model import predict
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.descriptors.notation import Tile
from plugdnn_cuda.igemm.operands import SMALLEST_PATCH
from plugdnn_cuda.runtime.device import H100, Hardware
from plugdnn_cuda.tools.shapes import INTEGER_KINDS, sample
from plugdnn_cuda.tools.space import space

A100 = Hardware((8, 0), 108, 164 << 10, 1.41e9, 1.555e12)
_LEAST_GAIN = 0.00015  # in the mean loss, for which one more descriptor is kept
_HOPELESS = 4.0


def tiling_of(desc: KernelDesc) -> tuple[object, ...]:
    """What a descriptor has in common with the entry that it was fitted from, in any direction."""
    names = (
        "fma",
        "iter",
        "tg",
        "teams",
        "blocks",
        "cluster",
        "access",
        "unroll",
        "resident",
        "dw",
        "stream_k",
    )
    return desc.element_bytes, *(getattr(desc, name) for name in names)


def cover(shapes: int, timed: Collection[tuple[object, ...]]) -> Iterator[str]:
    """Write the catalogue from those of the tilings that were timed, by the model's predictions."""
    kept: list[KernelDesc] = []
    for prop, kinds, share in (
        ("fwd", "s8 f16", 1),
        ("fwd", "tf32 f32", 3),
        ("bwd_d", "f16", 2),
        ("bwd_d", "s8 tf32 f32", 8),
        ("bwd_w", "f16 tf32 f32", 4),
    ):
        for kind in kinds.split():
            entries = [_as_timed(e, timed) for e in space(prop, kind) if tiling_of(e) in timed]
            chosen = _always(space(prop, kind))
            for hardware, count in ((H100, shapes // share), (A100, shapes // 8)):
                usable = [e for e in entries if hardware == H100 or e.fma != "wgmma"]
                chosen += _greedy(usable, chosen, prop, kind, hardware, count, share)
            kept += sorted(chosen, key=lambda desc: (desc.family, str(desc)))
            yield f"{prop} {kind}: kept {len(chosen)} of {len(entries)}"
    with replacing(catalogue.CATALOGUE_FILE) as file:
        file.write("".join(f"{desc}\n" for desc in kept).encode())


def _as_timed(entry: KernelDesc, timed: Collection[tuple[object, ...]]) -> KernelDesc:
    """Without Stream-K unless that was timed too, since the model would only guess its cost."""
    if "stream_k" in entry.ext and tiling_of(replace(entry, stream_k=True)) not in timed:
        return replace(entry, ext=tuple(name for name in entry.ext if name != "stream_k"))
    return entry


def _always(entries: list[KernelDesc]) -> list[KernelDesc]:
    """Small kernels with which every problem that the algorithm accepts can run, on any GPU."""
    found = [e for e in entries if e.dw][:1]
    if entries[0].prop == "bwd_w":
        return [
            *found,
            min((e for e in entries if e.fma != "wgmma" and not e.dw), key=lambda e: e.ring_bytes),
        ]
    found += [e for e in entries if e.family == "patch" and (e.pixels, e.outputs) == SMALLEST_PATCH]
    for family, access in (("ampere", "none"), ("hopper", "tma")):
        feasible = (
            e
            for e in entries
            if (e.family, e.access, e.outputs, e.k_tile_bytes) == (family, access, 32, 64)
        )
        usable = [e for e in feasible if e.iter.oc == 32 and e.cluster == Tile() and not e.resident]
        found += sorted(usable, key=lambda e: e.pixels)[:1]
    return found


def _greedy(
    entries: list[KernelDesc],
    given: list[KernelDesc],
    prop: str,
    kind: str,
    hardware: Hardware,
    shapes: int,
    stinginess: int,
) -> list[KernelDesc]:
    rng, entries = random.Random(f"{prop} {kind}"), list(dict.fromkeys(entries + given))
    losses = np.full((shapes, len(entries)), np.inf)
    numbers = {entry: number for number, entry in enumerate(entries)}
    for row in losses:
        kinds = INTEGER_KINDS if (prop, kind, hardware) == ("fwd", "s8", H100) else {kind: 1}
        task = sample(prop, rng.choices([*kinds], [*kinds.values()])[0], rng).task(hardware)
        pairs = list(catalogue.fitted(entries, task))
        times = np.log(predict([desc for _, desc in pairs], task))
        np.minimum.at(row, [numbers[entry] for entry, _ in pairs], times - times.min())
    losses = np.minimum(losses, np.log(_HOPELESS))
    losses += 8 * losses**2  # One slow layer is worse than many that are a little slow.
    now = losses[:, [numbers[entry] for entry in given]].min(1)
    added: list[KernelDesc] = []
    while True:
        gains = (now[:, None] - losses).clip(0).mean(0)
        if gains.max() < _LEAST_GAIN * (stinginess if hardware == H100 else 80):
            return added
        added.append(entries[gains.argmax()])
        now = np.minimum(now, losses[:, gains.argmax()])
