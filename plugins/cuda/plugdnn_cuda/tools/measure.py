"""Timing promising descriptors on sampled shapes, in many processes that take turns on one GPU."""

from __future__ import annotations

import math
import multiprocessing
import random
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, cast

import numpy as np

from plugdnn.backend import Launch, get_device, in_sequence
from plugdnn_cuda.common.epilogue import ChannelScaling
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.cost_model import REVISIONS, field_of, predict
from plugdnn_cuda.igemm.descriptors.config import SIZES
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.forward.kernel import convolvers
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.igemm.gradient.kernel import launchers
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.compiler import cache_path
from plugdnn_cuda.runtime.device import Cuda
from plugdnn_cuda.tools.shapes import INTEGER_KINDS, MOST_WEIGHT_BYTES, Shape, sample
from plugdnn_cuda.tools.space import space

# Direction, type, whether to leave out wgmma, and the share of the time. bwd_d has fwd's kernels,
# unless its phases share a launch.
_CLASSIFIERS = (
    ("fwd", "s8", False, 24), ("fwd", "u8", False, 14), ("fwd", "u4", False, 7),
    ("fwd", "f16", False, 24), ("fwd", "tf32", False, 7), ("fwd", "f32", True, 2),
    ("fwd", "s8", True, 1), ("fwd", "f16", True, 1), ("bwd_w", "f16", False, 18),
    ("bwd_w", "f16", True, 1), ("bwd_w", "tf32", True, 1), ("bwd_w", "f32", True, 1),
)  # fmt: skip
_OTHERS = (
    ("fwd", "u8", False, 48), ("fwd", "f16", False, 38), ("bwd_d", "u8", False, 7),
    ("bwd_d", "f16", False, 7),
)  # fmt: skip
_LANGUAGE = (("fwd", "f16", False, 60), ("fwd", "u8", False, 25), ("fwd", "s8", False, 15))
RECIPES = {"classifiers": _CLASSIFIERS, "others": _OTHERS, "language": _LANGUAGE}
_POOL_BYTES, _WEIGHT_BYTES, _ROTATED_BYTES = 832 << 20, 2 * MOST_WEIGHT_BYTES, 150e6
_TIMED, _CONSIDERED, _NEEDED = 28, 90, 8
_HOPELESS = math.log(3)  # times the best guess
_turn: Any = None


def measure(
    seconds: float, seed: int, processes: int | None, field: str, shipped: bool
) -> Iterator[dict[str, Any]]:
    """For each shape, the microseconds of descriptors: the catalogue's if `shipped`, or any."""
    one = partial(_measure_one, field, shipped)
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    with context.Pool(processes, share_turns, (context.Lock(),)) as pool:
        for result in pool.imap_unordered(one, range(seed << 20, seed + 1 << 20, 7)):
            yield result
            if time.monotonic() > deadline:
                return


def share_turns(lock: Any) -> None:
    global _turn
    _turn = lock


def _measure_one(field: str, shipped: bool, seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    ((prop, kind, portable, _),) = rng.choices(
        RECIPES[field], [each[-1] for each in RECIPES[field]]
    )
    shape = sample(prop, kind, rng, [field])
    task = shape.task(_gpu().hardware)
    searched = "s8" if kind in INTEGER_KINDS else kind
    entries = catalogue.descriptors(prop, SIZES[kind]) if shipped else space(prop, searched)
    entries = [entry for entry in entries if not (portable and entry.fma == "wgmma")]
    found = list(dict.fromkeys(desc for _, desc in catalogue.fitted(entries, task)))
    noise = np.random.default_rng(seed).normal(0, 0.1, len(found))
    guesses = np.log(predict(found, task)) + noise
    order = [i for i in guesses.argsort()[:_CONSIDERED] if guesses[i] < guesses.min() + _HOPELESS]
    # Compiling takes far longer than timing, so each shape adds at most one kernel to the cache.
    best = [found[i] for i in order]
    ready = [desc for desc in best if _cache_path(desc).exists()]
    chosen = [desc for desc in best[:_NEEDED] if desc not in ready][:1] + ready[:_TIMED]
    times = dict(zip(map(str, chosen), microseconds(chosen, task), strict=True))
    return {"shape": shape._asdict(), "revisions": REVISIONS, "times": times}


@cache
def _cache_path(desc: KernelDesc) -> Path:
    return cache_path(source_of(desc), _gpu().hardware.architecture)


@cache
def _gpu() -> Cuda:
    return cast(Cuda, get_device("cuda"))


@cache
def _pools() -> tuple[Any, Any]:
    """Inputs, whose bytes are ordinary values in every type, and room for outputs."""
    gpu, part = _gpu(), np.random.default_rng(0).standard_normal(4 << 20).astype(np.float16)
    inputs, values = gpu.allocate(_POOL_BYTES + _WEIGHT_BYTES), gpu.table(part)
    for start in range(0, _POOL_BYTES + _WEIGHT_BYTES, part.nbytes):
        gpu.copy(inputs.address + start, values.address, part.nbytes)
    gpu.synchronize()
    return inputs, gpu.allocate(_POOL_BYTES + _WEIGHT_BYTES)


def microseconds(descs: Sequence[KernelDesc], task: Task) -> list[float]:
    """Medians, over rotating buffers. Any bytes will do for packed weights."""
    gpu, gemm = _gpu(), task.gemm
    with _turn:
        inputs, outputs = (pool.address for pool in _pools())
    pitch = 2 * max(gemm.x.nbytes, gemm.y.nbytes) // 4096 * 2048 + 4096
    copies = min(max(math.ceil(_ROTATED_BYTES / (gemm.x.nbytes + gemm.y.nbytes)), 3), 16)
    weights, workspace = inputs + _POOL_BYTES, outputs + _POOL_BYTES
    calls = []
    for i in range(copies):
        here, there = (j * pitch % (_POOL_BYTES // pitch * pitch) for j in (i, i + copies))
        others = dict.fromkeys(("z", "dy", *gemm.binaries), inputs + there)
        calls.append({"x": inputs + here, "bias": weights, "out": outputs + here, **others})
    weight_copies = [weights]
    if field_of(gemm) == "language":  # In a model, such weights leave L2 between two calls.
        nbytes = gemm.inputs * gemm.outputs * descs[0].element_bytes
        weight_copies = [weights + i * nbytes for i in range(math.ceil(_ROTATED_BYTES / nbytes))]

    def launch(desc: KernelDesc, address: int) -> Launch:
        if desc.prop == "bwd_w":
            return in_sequence(launchers(desc, gemm, gpu))
        return in_sequence(list(convolvers(desc, gemm, gpu, ChannelScaling(0.01, 0), address)))

    runs = []
    for desc in descs:
        launches = cycle(launch(desc, address) for address in weight_copies)
        runs.append([partial(next(launches), pointers, workspace) for pointers in calls])
    with _turn:
        return [round(1e6 * gpu.seconds(each), 3) for each in runs]


def shape_of(row: dict[str, Any]) -> Shape:
    return Shape(**row["shape"])
