"""The descriptors that the offline autotuner searches: promising tilings, with every option."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from plugdnn import ArgumentError
from plugdnn_cuda.igemm.descriptors.config import SIZES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.descriptors.notation import Tagged, Taps, Tile

# A warpgroup's pixels and channels, warpgroups in a consumer, teams, blocks.
_WARPGROUPS = [
    (64, 256, 1, 2, 1), (128, 128, 1, 2, 1), (256, 64, 1, 2, 1), (64, 192, 1, 2, 1),
    (64, 128, 1, 2, 1), (64, 128, 1, 3, 1), (128, 64, 1, 3, 1), (64, 128, 1, 4, 1),
    (64, 64, 1, 4, 1), (128, 32, 1, 4, 1), (128, 16, 1, 4, 1), (256, 32, 1, 3, 1),
    (256, 16, 1, 4, 1), (64, 96, 1, 4, 1), (64, 160, 1, 3, 1), (64, 192, 1, 3, 1),
    (128, 96, 1, 3, 1), (192, 32, 1, 1, 2), (128, 48, 1, 4, 1),
    (256, 48, 1, 2, 1),
    (64, 256, 2, 1, 1), (128, 128, 2, 1, 1), (64, 128, 2, 1, 1), (64, 128, 3, 1, 1),
    (64, 192, 2, 1, 1), (64, 192, 3, 1, 1), (64, 64, 3, 1, 1), (64, 64, 2, 2, 1),
    (64, 112, 2, 1, 1), (64, 96, 2, 1, 1), (64, 96, 1, 3, 1), (64, 160, 2, 1, 1),
    (64, 128, 2, 1, 2), (64, 64, 2, 1, 2), (64, 64, 1, 2, 2), (64, 32, 2, 1, 2),
    (64, 16, 1, 1, 2), (64, 32, 1, 1, 2), (64, 64, 1, 1, 2), (64, 128, 1, 1, 2),
]  # fmt: skip
# Pixels and teams of the tiles of 128 channels that have pixels on wgmma's N axis.
_PIXELS_ON_N = [(48, 1), (80, 1), (96, 1), (96, 2), (112, 1), (160, 1), (128, 2), (256, 1)]
# A warp's pixels and channels, warps along each, blocks.
_WARPS = [
    (64, 64, 2, 2, 2), (64, 64, 4, 1, 2), (64, 64, 2, 4, 1), (32, 64, 4, 2, 2), (64, 32, 2, 4, 2),
    (32, 64, 4, 1, 3), (32, 32, 2, 2, 4), (32, 32, 4, 1, 4), (16, 32, 2, 1, 4), (32, 16, 4, 1, 4),
    (16, 16, 2, 2, 4),
]  # fmt: skip
_PATCHES = [
    (32, 64, 4, 1, 4), (32, 64, 8, 1, 2), (64, 64, 4, 1, 2), (32, 32, 4, 1, 5), (64, 32, 4, 1, 4),
    (16, 64, 4, 1, 5), (16, 32, 4, 1, 6), (64, 16, 4, 1, 5), (32, 64, 4, 2, 2),
]  # fmt: skip
# A unit's inputs and outputs, units along each, blocks.
_GRADIENT_WARPGROUPS = [
    (256, 64, 1, 2, 1), (128, 64, 1, 2, 1), (128, 64, 1, 2, 2), (192, 64, 1, 2, 1),
    (64, 64, 1, 2, 2), (128, 64, 2, 1, 1), (192, 64, 3, 1, 1), (64, 64, 1, 4, 1),
    (128, 64, 1, 4, 1), (192, 64, 1, 3, 1), (64, 64, 1, 1, 2), (192, 64, 2, 1, 1),
    (64, 64, 1, 2, 1), (64, 64, 2, 1, 1), (64, 64, 1, 1, 1), (64, 64, 3, 1, 1), (64, 64, 2, 2, 1),
]  # fmt: skip
_GRADIENT_WARPS = [
    (64, 64, 2, 2, 2), (32, 64, 4, 2, 2), (32, 64, 4, 1, 3), (32, 32, 2, 2, 4), (32, 32, 4, 1, 4),
]  # fmt: skip
_K_TILES = (128, 64, 32)


@cache
def space(prop: str, kind: str) -> list[KernelDesc]:
    """For one direction and one type of src, each with the extensions that it allows."""
    stored = "f32" if kind == "tf32" else kind
    common = {
        "prop": prop,
        "src": Tagged("axb", kind),
        "wei": Tagged("any", stored if prop == "bwd_w" else kind),
        "dst": Tagged("axb", stored),
    }
    found = []
    for fields in _gradients(kind) if prop == "bwd_w" else _convolutions(kind):
        hw = "sm_90a" if fields["fma"] == "wgmma" else "sm_80"
        if desc := _if_possible(KernelDesc, hw=hw, **common, **fields):
            found.append(_extended(desc))
    return found


def _if_possible(make: Any, *arguments: Any, **fields: Any) -> KernelDesc | None:
    try:
        desc: KernelDesc = make(*arguments, **fields)
    except ArgumentError:
        return None
    return desc


def _extended(desc: KernelDesc) -> KernelDesc:
    if desc.prop == "bwd_w":
        return replace(desc, ext=("out_b2", "out_b4", "bias"))
    big = desc.accumulators * desc.math_threads >= 64 * 128 and desc.k_tile_bytes > 32
    stream_k = big and _if_possible(replace, desc, stream_k=True)
    return replace(desc, ext=("out_b1", "out_b2", "out_b4", *["stream_k"] * bool(stream_k)))


def _convolutions(kind: str) -> Iterator[dict[str, Any]]:
    size, fma = SIZES[kind], "ffma" if kind == "f32" else "mma"
    for (ow, oc, units, teams, blocks), k_tile in product(_WARPGROUPS, _K_TILES):
        tiling = {"iter": Tile(k_tile // size, oc, ow), "tg": Tile(ow=units), "teams": teams}
        tiling |= {"fma": "wgmma", "blocks": blocks, "prefetch": 16}
        loads = [("tma", Taps()), *product(("halo", "box"), (Taps(), Taps(kw=3), Taps(3, 3)))]
        for (access, unroll), resident in product(loads, (True, False)):
            if unroll == Taps(kw=3) and (resident or oc > 128):
                continue
            clusters = [Tile()]
            if ow * units * teams == 64 and oc <= 64 and not resident:
                clusters += [Tile(ic=2), Tile(ic=4), Tile(ic=8)]
            if not resident and blocks == 1 and k_tile == 128 and ow * oc * units >= 128 * 256:
                clusters += [Tile(ow=2)] * (unroll == Taps())
            options = {"access": access, "unroll": unroll, "resident": resident}
            yield from (tiling | options | {"cluster": cluster} for cluster in clusters)
    for (ow, teams), access in product(_PIXELS_ON_N, ("tma", "halo", "box")):
        tiling = {"iter": Tile(128 // size, 64, ow), "tg": Tile(oc=2), "teams": teams}
        yield tiling | {"fma": "wgmma", "prefetch": 16, "access": access}
    for (ow, oc, down, across, blocks), k_tile in product(_WARPS, _K_TILES):
        tiling = {"iter": Tile(k_tile // size, oc, ow), "tg": Tile(oc=across, ow=down)}
        yield tiling | {"fma": fma, "blocks": blocks, "prefetch": 3 if k_tile == 128 else 4}
    for oc, ow in product((16, 32, 64), (16, 32)):
        tiling = {"iter": Tile(oc, oc, ow), "tg": Tile(ow=4)}
        yield tiling | {"fma": fma, "blocks": 3, "prefetch": 3, "dw": True}
    for ow, oc, down, across, blocks in _PATCHES:
        tiling = {"iter": Tile(32 // size, oc, ow), "tg": Tile(oc=across, ow=down)}
        yield tiling | {"fma": fma, "blocks": blocks, "access": "patch"}


def _gradients(kind: str) -> Iterator[dict[str, Any]]:
    fma = "ffma" if kind == "f32" else "mma"
    for how, tilings in (("wgmma", _GRADIENT_WARPGROUPS), (fma, _GRADIENT_WARPS)):
        for (ic, oc, across, down, blocks), ow in product(tilings, (128, 64, 32, 16)):
            stage = (ic * across + oc * down) * ow * SIZES[kind]
            stages = min(((224 if how == "wgmma" else 160) << 10) // blocks // stage, 14)
            if stages >= (4 if how == "wgmma" else 3) and 64 <= ow * SIZES[kind] <= 256:
                tiling: dict[str, Any] = {"iter": Tile(ic, oc, ow), "tg": Tile(across, down)}
                tiling |= {"fma": how, "blocks": blocks, "prefetch": stages}
                yield tiling
                # A cluster adds up its sums slowly, so large tiles have small ones.
                clusters = (1, 2, 3, 4, 8) if ic * across * oc * down <= 128 * 128 else (1, 2)
                for cluster in clusters if how == "wgmma" else ():
                    yield tiling | {"access": "tma", "cluster": Tile(ow=cluster)}
    oc = 128 // SIZES[kind]
    tiling = {"iter": Tile(oc, oc, 32), "tg": Tile(ic=3)}
    yield tiling | {"fma": fma, "blocks": 2, "prefetch": 3, "dw": True}
