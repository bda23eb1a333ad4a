"""The cost model: a descriptor's time on a problem, in microseconds, without running anything.

A roofline gives a first estimate from the schedule. A small network for each kernel family, which
the offline autotuner fits to measurements, corrects it for what a roofline cannot see, such as
overlap. The measurements are Hopper's. On another GPU they stand for what a tiling costs in
instructions and latency, and a second roofline, at the card's own rates, bounds the time too.

Layers that are unlike an image classifier's have networks of their own, so that fitting one
field leaves the others' choices alone.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import PostOp
from plugdnn_cuda.igemm.descriptors.config import FLOAT8S, FLOATS, INPUT_ALIGNMENTS
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.gemm import Gemm, Pass
from plugdnn_cuda.igemm.schedule import resident_blocks
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.device import H100, Hardware
from plugdnn_cuda.runtime.program import ceil_div

MODEL_FILE = Path(__file__).with_name("cost_model.json")
# Raise a template's number when its speed changes. Times and networks of another are out of date.
REVISIONS = {"hopper": 1, "ampere": 1, "patch": 1, "gradient": 1}
Floats = NDArray[np.float64]

MOST_TIMED_BYTES, MOST_TIMED_OPERATIONS = 260e6, 6e10
MOST_CLASSIFIER_WEIGHTS = 1e7
_WIDEST_CLASSIFIER_IMAGE = 112
_MANY_CHANNELS = 192  # From here on, a ragged tail wastes little.
_LAUNCH_CYCLES = 2500
_PACKING_MICROSECONDS, _PACKED_BYTES = 3, 1e6  # to launch a packing kernel, and in one microsecond
_L2_BYTES_ALONE, _LEAST_L2_BYTES = 55, 16  # of one multiprocessor in one cycle
_OUTPUT_INSTRUCTIONS = 100
_PROMOTED_TERMS = 128
_DRAIN_CYCLES, _STEP_CYCLES = 80, 100  # for wgmma to finish and start again, and to reach a stage
_INSTRUCTIONS = {"relu": 0, "clip": 2, "coarse_gelu": 7, "coarse_gelu_tanh": 7, "coarse_silu": 8}
_INSTRUCTIONS |= {"medium_gelu": 9, "medium_gelu_tanh": 9}


class Rates(NamedTuple):
    """The bytes of one multiprocessor in one cycle. Products count those of one factor."""

    products: Mapping[str, float]
    l2: float  # while all of them load
    dram: float


_HOPPER = Rates({"wgmma": 8192, "mma": 5600, "wmma": 4000, "dp4a": 256, "ffma": 512}, 36, 12.5)


@cache
def _rates_of(hardware: Hardware) -> Rates:
    capability, products = hardware.capability, dict(_HOPPER.products)
    if capability[0] != 10:  # The others have smaller tensor cores.
        products["mma"] = products["wmma"] = 2048 if capability in ((8, 0), (8, 7)) else 1024
    if capability <= (8, 0):
        products["ffma"] = 256
    # No driver reports L2's bandwidth, but it tends to follow that of the memory behind it.
    share = hardware.bytes_per_cycle / H100.bytes_per_cycle
    l2 = min(max(_HOPPER.l2 * share, _LEAST_L2_BYTES), _HOPPER.l2)
    return Rates(products, l2, _HOPPER.dram * share)


def _cycles_per_microsecond(hardware: Hardware) -> float:
    """Every Hopper counts as the one that was measured."""
    return 1750 if hardware.is_hopper else hardware.clock / 1e6


class Network(NamedTuple):
    """From the logarithms of `features` to that of the time over the first estimate."""

    low: Floats
    high: Floats
    layers: Sequence[tuple[Floats, Floats]]
    revision: int = 0

    def scaled(self, features: Floats) -> Floats:
        """Within -1 to 1. Beyond what was measured, only the first estimate goes on changing."""
        within = np.clip(np.log(features), self.low, self.high)
        result: Floats = (2 * within - self.low - self.high) / np.maximum(
            self.high - self.low, 1e-6
        )
        return result

    def __call__(self, features: Floats) -> Floats:
        values = self.scaled(features)
        for weights, bias in self.layers[:-1]:
            values = np.tanh(values @ weights + bias)
        result: Floats = (values @ self.layers[-1][0] + self.layers[-1][1])[:, 0]
        return result


@cache
def networks() -> Mapping[str, Network]:
    stored: dict[str, Any] = json.loads(MODEL_FILE.read_text(encoding="utf-8"))
    return {
        name: Network(
            np.array(each["low"]),
            np.array(each["high"]),
            [(np.array(weights), np.array(bias)) for weights, bias in each["layers"]],
            each["revision"],
        )
        for name, each in stored.items()
    }


def field_of(gemm: Gemm) -> str:
    """Classifiers have products and small 2-D images, with channels and groups that fill tiles.

    A language model's products have so many weights that they come from memory, and not from L2.
    """
    is_large = gemm.group_inputs * gemm.outputs >= MOST_CLASSIFIER_WEIGHTS
    if is_large and gemm.is_flat and gemm.prop == "fwd":
        return "language"
    channels = gemm.group_inputs, gemm.group_outputs
    if gemm.window.groups > 1:
        is_ragged = any(count.bit_count() > 1 for count in channels)
    else:
        is_ragged = any(count % 16 and count < _MANY_CHANNELS for count in channels)
    is_small_image = gemm.dims == 2 and gemm.x.shape[-1] <= _WIDEST_CLASSIFIER_IMAGE
    is_usual = (gemm.is_flat or is_small_image) and not (is_ragged or gemm.has_even_phases)
    return "classifiers" if is_usual else "others"


def _was_timed(task: Task) -> bool:
    """Whether the offline autotuner has run layers as large in its field, on such a GPU."""
    gemm = task.gemm
    terms = gemm.group_inputs * sum(which.taps for which in gemm.passes)
    operations = 2 * gemm.rows(gemm.passes[0]) * gemm.outputs * terms
    fits = gemm.x.nbytes + gemm.y.nbytes <= MOST_TIMED_BYTES
    is_within = fits and operations <= MOST_TIMED_OPERATIONS
    return task.hardware.is_hopper and (is_within or field_of(gemm) == "language")


def network_for(family: str, field: str) -> Network:
    """Where a template was not timed in a field, its network for classifiers."""
    return networks().get(f"{family} {field}") or networks()[f"{family} classifiers"]


def estimate(
    desc: KernelDesc, task: Task, which: Pass, rates: Rates = _HOPPER
) -> tuple[float, list[float]]:
    """The first estimate for one pass, and the features, all positive, that correct it."""
    gemm, s = task.gemm, task.schedule(desc, which)
    count, gradient = task.hardware.multiprocessors, desc.prop == "bwd_w"
    per_sm, busy = ceil_div(s.blocks, count), min(s.blocks, count)
    # The networks already know how many blocks fit in Hopper's shared memory.
    at_once = (
        desc.blocks
        if task.hardware.is_hopper
        else resident_blocks(desc, s.shared_bytes, task.hardware)
    )
    tiles, steps = s.rounds * per_sm, s.steps * desc.step_taps
    volume = desc.inputs * desc.outputs * desc.pixels * desc.element_bytes
    narrowness = (
        max(1, 0.5 + 56 / desc.wgmma_width) if desc.family == "hopper" else 0.5 if desc.dw else 1
    )
    products = tiles * steps * volume / rates.products[desc.fma] * narrowness
    in_bytes = desc.element_bytes == 1  # FP8 counts as int8, with which the networks were fitted.
    sums = desc.outputs * (desc.inputs if gradient else desc.pixels)
    epilogue = sums / (8 if gradient else 25 if in_bytes else 40)
    w_bytes = (
        steps * desc.outputs * (desc.pixels if gradient else desc.iter.ic) * desc.element_bytes
    )
    w_loads = per_sm if desc.resident or desc.family == "patch" else tiles / desc.cluster.ow**0.5
    # TMA takes about as long over a short row of channels as over 64 bytes.
    x_bytes = tiles * s.x_loads * s.x_load_bytes * (2 if desc.x_k_tile_bytes <= 32 else 1)
    rate = min(_L2_BYTES_ALONE, rates.l2 * count / busy)
    x_time, w_time = x_bytes * (4 if desc.family == "patch" else 1) / rate, w_loads * w_bytes / rate
    read = min(gemm.x.size, gemm.rows(which) * which.taps * gemm.inputs) * gemm.x.dtype.bits / 8
    if field_of(gemm) == "language":
        read += gemm.group_inputs * gemm.outputs * desc.element_bytes
    written = gemm.rows(which) * gemm.outputs * gemm.y.dtype.bits / 8
    residuals = (gemm.z is not None) + sum(form in ("axb", "any") for form, _ in desc.operands)
    written *= desc.phases
    memory = (read + written * (1 + residuals)) / (rates.dram * count)
    partials = s.workspace / (rates.dram * count)
    overlap = desc.teams * min(per_sm, at_once)
    serial = (products + tiles * (epilogue + 60 * s.steps)) / min(overlap, max(tiles, 1))
    bounds = (
        max(products, 120 * tiles * s.steps / min(per_sm, at_once)) + epilogue,
        serial,
        x_time + w_time + epilogue,
        memory,
    )
    cycles = _LAUNCH_CYCLES + partials + sum(bound**4 for bound in bounds) ** 0.25
    parts = (
        *bounds,
        x_time,
        w_time,
        tiles * epilogue,
        partials,
        _LAUNCH_CYCLES,
        read / count / rates.dram,
    )
    flags = (
        desc.has_halo, desc.resident, desc.stream_k, desc.dw,
        in_bytes * (1 + ("dst_zp" in desc.scales)),  # Each makes the epilogue longer.
        residuals > 0, desc.dims == 0, desc.fma in ("dp4a", "ffma"), desc.fma == "wgmma",
        desc.src.type in ("s4", "u4"), gemm.window.groups > 1,
        desc.access == "tma", gemm.inputs * gemm.x.dtype.bits % 1024 == 0,
        gemm.outputs * gemm.y.dtype.bits % 1024 == 0, s.column_tiles % 2 == 0,
        desc.outputs * gemm.y.dtype.bits % 1024 == 0,
    )  # fmt: skip
    features = [
        *[0.02 + part / cycles for part in parts],
        *[1.0 + flag for flag in flags],
        *(
            desc.iter.ow,
            desc.iter.oc,
            desc.k_tile_bytes,
            desc.math_threads,
            desc.teams,
            desc.blocks,
        ),
        *(desc.tg.oc, desc.cluster.ow, desc.cluster.ic, desc.step_taps, desc.element_bytes),
        *(min(s.steps, 64) + 1, min(s.rounds, 16), min(per_sm / at_once, 8), busy / count),
        *(s.blocks / per_sm / count, s.x_stages, s.w_stages, s.x_stages * s.x_load_bytes),
        *(s.shared_bytes * per_sm if per_sm < 3 else s.shared_bytes, min(s.column_tiles, 32)),
        *(min(which.taps, 49) + 1, which.axes[0].stride, gemm.y.dtype.bits),
        *(desc.run, s.cluster, desc.inputs),
        min(s.lanes, 128) if gradient else 1,
        gemm.outputs / ((s.row_tiles if gradient else s.column_tiles) * desc.outputs),
        *(1.0 + (desc.access == "box"), desc.phases, gemm.dims, 1.0 + (desc.dst.tag == "axb1")),
        *(INPUT_ALIGNMENTS.get(desc.src.tag, 1), desc.vector_channels + 1),
        min(gemm.group_inputs / max(s.k_tiles * desc.iter.ic, 1), 1),
        s.x_load_bytes / (desc.pixels * desc.x_k_tile_bytes),
    ]
    return cycles / _cycles_per_microsecond(task.hardware), features


def _extra_instructions(desc: KernelDesc) -> int:
    """For each output, beyond the bias and ReLU with which the networks were fitted."""
    is_quantised, count = desc.dst.type not in FLOATS, 0
    for name, *operand in (step.split(":") for step in desc.post_ops):
        if name in _INSTRUCTIONS:
            count += _INSTRUCTIONS[name]
        elif PostOp(name).is_transcendental:
            count += 30 if is_quantised and desc.dst.type not in FLOAT8S else 9
        else:
            count += (1 if operand else 4) + 2 * is_quantised
    return count


def _instruction_microseconds(desc: KernelDesc, task: Task) -> float:
    """Of one more for each output, padding included. Measured, the products do not hide it.

    They compete for the registers' bandwidth, though more consumers fill more of the gaps.
    """
    schedules = (task.schedule(desc, which) for which in task.gemm.passes[:: desc.phases])
    tiles = sum(s.rounds * ceil_div(s.blocks, task.hardware.multiprocessors) for s in schedules)
    rate = _OUTPUT_INSTRUCTIONS * math.pow(max(desc.teams / 2, 1), 0.25)
    cycles = tiles * desc.pixels * desc.outputs / rate
    return cycles / _cycles_per_microsecond(task.hardware)


def _promotion_microseconds(desc: KernelDesc, task: Task) -> float:
    """While a warpgroup promotes FP8 sums, the tensor cores wait unless another has products."""
    terms = desc.iter.ic * desc.step_taps
    turns = ceil_div(terms, _PROMOTED_TERMS) * desc.accumulators // desc.partial_sums
    products = terms * 128 * desc.accumulators / _HOPPER.products["wgmma"]
    promotion = turns * (desc.partial_sums + _DRAIN_CYCLES)
    cycles = 0.0
    for s in (task.schedule(desc, which) for which in task.gemm.passes[:: desc.phases]):
        per_sm = ceil_div(s.blocks, task.hardware.multiprocessors)
        at_once = min(per_sm, desc.blocks)
        warpgroups = desc.tg.ow * desc.tg.oc * at_once
        alone, paired = (max(promotion - (n * warpgroups - 1) * products, 0) for n in (1, 2))
        # A consumer's last step overlaps the next one's first.
        overlapped = min(s.steps, 2) if desc.teams > 1 and s.rounds > 1 else 0
        idle = (s.steps - overlapped) * alone + overlapped * paired / 2
        # No product is in flight between steps, where int8's hide the waits for a stage.
        cycles += s.rounds * per_sm / at_once * (idle + max(s.steps - 1, 0) * _STEP_CYCLES)
    return cycles / _cycles_per_microsecond(task.hardware)


def _pass_microseconds(descs: Sequence[KernelDesc], task: Task, which: Pass) -> Floats:
    """For descriptors of one family."""
    estimates = (estimate(desc, task, which) for desc in descs)
    first, features = map(np.array, zip(*estimates, strict=True))
    # The classifiers' networks rest on far more times, so they extrapolate better.
    field = field_of(task.gemm) if _was_timed(task) else "classifiers"
    times: Floats = first * np.exp(network_for(descs[0].family, field)(features))
    if task.hardware.is_hopper:
        return times
    own = np.array([estimate(desc, task, which, _rates_of(task.hardware))[0] for desc in descs])
    bounded: Floats = (times**4 + own**4) ** 0.25
    return bounded


def predict(descs: Sequence[KernelDesc], task: Task) -> Floats:
    """The time of each of these descriptors, which are fitted to the task."""
    times, gemm = np.zeros(len(descs)), task.gemm
    # A transpose with many phases has few kinds of them.
    kinds = {which.taps: which for which in gemm.passes}
    for family in {desc.family for desc in descs}:
        chosen = [i for i, desc in enumerate(descs) if desc.family == family]
        for taps, which in kinds.items():
            repeats = sum(each.taps == taps for each in gemm.passes)
            launches = np.array([repeats // descs[i].phases for i in chosen])
            times[chosen] += launches * _pass_microseconds([descs[i] for i in chosen], task, which)
    if extra := _extra_instructions(descs[0]) if descs else 0:
        times += [extra * _instruction_microseconds(desc, task) for desc in descs]
    times += [_promotion_microseconds(desc, task) if desc.partial_sums else 0 for desc in descs]
    if (weights := task.problem.operands.get("w")) and not weights.constant:
        packing = _PACKING_MICROSECONDS * len(gemm.passes) + weights.nbytes / _PACKED_BYTES
        times += [packing * (not desc.reads_weights_in_place) for desc in descs]
    return times
