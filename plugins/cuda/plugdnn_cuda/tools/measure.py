"""Timing promising descriptors on sampled shapes, in many processes that take turns on one GPU."""

from __future__ import annotations

import math
import multiprocessing
import random
import time
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, cast

import numpy as np

from plugdnn.backend import get_device, in_sequence
from plugdnn_cuda.common.epilogue import ChannelScaling
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.cost_model import predict
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.forward.kernel import convolvers
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.igemm.gradient.kernel import launchers
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.compiler import cache_path
from plugdnn_cuda.runtime.device import Cuda
from plugdnn_cuda.tools.shapes import INTEGER_KINDS, Shape, sample
from plugdnn_cuda.tools.space import space

# Direction, type, whether to leave out wgmma, and the share of the time. bwd_d has fwd's kernels.
RECIPES = (
    ("fwd", "s8", False, 24), ("fwd", "u8", False, 14), ("fwd", "u4", False, 7),
    ("fwd", "f16", False, 24), ("fwd", "tf32", False, 7), ("fwd", "f32", True, 2),
    ("fwd", "s8", True, 1), ("fwd", "f16", True, 1), ("bwd_w", "f16", False, 18),
    ("bwd_w", "f16", True, 1), ("bwd_w", "tf32", True, 1), ("bwd_w", "f32", True, 1),
)  # fmt: skip
_POOL_BYTES, _WEIGHT_BYTES, _ROTATED_BYTES = 832 << 20, 96 << 20, 150e6
_TIMED, _CONSIDERED = 28, 90
_turn: Any = None


def measure(seconds: float, seed: int, processes: int | None) -> Iterator[dict[str, Any]]:
    """For each shape, the microseconds of the descriptors that were timed."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    with context.Pool(processes, share_turns, (context.Lock(),)) as pool:
        for result in pool.imap_unordered(_measure_one, range(seed << 20, seed + 1 << 20, 7)):
            yield result
            if time.monotonic() > deadline:
                return


def share_turns(lock: Any) -> None:
    global _turn
    _turn = lock


def _measure_one(seed: int) -> dict[str, Any]:
    rng = random.Random(seed)
    ((prop, kind, portable, _),) = rng.choices(RECIPES, [recipe[-1] for recipe in RECIPES])
    shape = sample(prop, kind, rng)
    task = shape.task(_gpu().hardware)
    entries = space(prop, "s8" if kind in INTEGER_KINDS else kind)
    entries = [entry for entry in entries if not (portable and entry.fma == "wgmma")]
    found = list(dict.fromkeys(desc for _, desc in catalogue.fitted(entries, task)))
    noise = np.random.default_rng(seed).normal(0, 0.1, len(found))
    order = (np.log(predict(found, task)) + noise).argsort()[:_CONSIDERED]
    # Compiling takes far longer than timing, so each shape adds just one kernel to the cache.
    best, architecture = [found[i] for i in order], task.hardware.architecture
    ready = [desc for desc in best if cache_path(source_of(desc), architecture).exists()]
    chosen = [desc for desc in best if desc not in ready][:1] + ready[:_TIMED]
    times = microseconds(chosen, task)
    return {"shape": shape._asdict(), "times": dict(zip(map(str, chosen), times, strict=True))}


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
    return inputs, gpu.allocate(_POOL_BYTES + 4 * _WEIGHT_BYTES)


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
    scaling, launches = ChannelScaling(0.01, 0), []
    for desc in descs:
        if desc.prop == "bwd_w":
            launches.append(in_sequence(launchers(desc, gemm, gpu)))
        else:
            launches.append(in_sequence(list(convolvers(desc, gemm, gpu, scaling, weights))))
    runs = [[partial(launch, pointers, workspace) for pointers in calls] for launch in launches]
    with _turn:
        return [round(1e6 * gpu.seconds(each), 3) for each in runs]


def shape_of(row: dict[str, Any]) -> Shape:
    return Shape(**row["shape"])
