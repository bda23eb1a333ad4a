"""A forward or transposed convolution under a descriptor: packing its weights, and its launches."""

from __future__ import annotations

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np

import plugdnn
from plugdnn.backend import (
    Convolution,
    Operand,
    PackingKernel,
    Setup,
)
from plugdnn_cuda.common.epilogue import ChannelScaling, epilogue_arguments
from plugdnn_cuda.igemm import tensor_map
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.gemm import Gemm, Pass, in_bytes, pixel_pitch
from plugdnn_cuda.igemm.generator import pack_source, source_of
from plugdnn_cuda.igemm.schedule import (
    Schedule,
    columns_of,
    k_tiles_of,
    rectangles,
    schedule,
    spared_rows,
)
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.arguments import address_strides, divisor, record, struct_type
from plugdnn_cuda.runtime.device import Cuda, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer, Reversal
from plugdnn_cuda.runtime.program import round_up

_ARGUMENTS = "igemm/forward/gemm.cuh", "ConvArguments"
_SCHEDULED = (
    "row_tiles",
    "k_tiles",
    "x_stages",
    "w_stages",
    "x_stage_bytes",
    "x_load_bytes",
    "pace",
)


class PackedOffsets(NamedTuple):
    """Where a pass's packed weights and their sums lie in the buffer that all passes share."""

    packed: int
    totals: int
    missing: int
    end: int


def packed_offsets(desc: KernelDesc, gemm: Gemm) -> Iterator[PackedOffsets]:
    channels = columns_of(desc, gemm).tiles * desc.outputs
    sum_bytes, start = 4 * channels * desc.is_integer, 0
    for which in gemm.passes:
        steps = k_tiles_of(desc, gemm, which) * (1 if desc.family == "patch" else which.taps)
        totals = start + channels * steps * desc.k_tile_bytes
        end = totals + sum_bytes * (1 + which.classes)
        yield PackedOffsets(start, totals, totals + sum_bytes, end + -end % 256)
        start = end + -end % 256


def packed_bytes(desc: KernelDesc, gemm: Gemm) -> int:
    return 0 if desc.reads_weights_in_place else list(packed_offsets(desc, gemm))[-1].end


def workspace_bytes(desc: KernelDesc, task: Task) -> int:
    """Weights that are not constant, packed; then partial sums."""
    gemm, weights = task.gemm, task.problem.operands.get("w")
    partials = max(schedule(desc, gemm, which, task.hardware).workspace for which in gemm.passes)
    return partials + (packed_bytes(desc, gemm) if weights and not weights.constant else 0)


def refitted(desc: KernelDesc, task: Task) -> KernelDesc:
    """A plan's descriptor for one call. Other strides or sizes may take another kernel."""
    try:
        reasons = list(task.requirements(fitted := task.fit(desc)))
    except plugdnn.ArgumentError as error:
        reasons = [str(error)]
    if reasons:
        raise plugdnn.NoAlgorithmError(f"`{desc}`: {'; '.join(reasons)}. Make another plan.")
    return fitted


class ConvolutionKernel(PackingKernel[Convolution]):
    def __init__(self, desc: KernelDesc, task: Task, setup: Setup[Convolution]) -> None:
        self._desc, self._task, self._gpu = desc, task, gpu_of(setup.context)
        self._scaling = ChannelScaling.of(setup.problem.w.dtype, self._gpu, task.gemm.outputs)
        fitted = task.fit(desc)
        self._gpu.function(source_of(fitted))
        super().__init__(setup, packed_bytes(fitted, task.gemm))

    def _fitted(self, problem: Convolution) -> tuple[KernelDesc, Gemm]:
        task = replace(self._task, problem=problem)
        return refitted(self._desc, task), task.gemm

    def launches(self, problem: Convolution, weights: int) -> list[Launcher]:
        return list(convolvers(*self._fitted(problem), self._gpu, self._scaling, weights))

    def packers(self, problem: Convolution) -> list[Launcher]:
        desc, gemm = self._fitted(problem)
        if desc.reads_weights_in_place:
            return []
        transposed, scaling = desc.prop == "bwd_d", self._scaling
        out_stride, in_stride, *space = address_strides(gemm.problem.operands["w"])
        group_stride = out_stride * (gemm.group_inputs if transposed else gemm.group_outputs)
        if transposed:
            out_stride, in_stride = in_stride, out_stride
        columns, launchers = columns_of(desc, gemm), []
        for which, offsets in zip(gemm.passes, packed_offsets(desc, gemm), strict=True):
            if not (which.taps or desc.is_integer):  # Only integers have sums to write then.
                continue
            values = {
                "zeros": scaling.zeros,
                "zero": scaling.zero,
                "group_stride": group_stride,
                "out_stride": out_stride,
                "in_stride": in_stride,
                "columns": desc.outputs,
                "bands": columns.bands,
                "run": desc.run,
                "k_tile_bytes": desc.k_tile_bytes,
                "k_tiles": k_tiles_of(desc, gemm, which),
                "pixel_inputs": gemm.pixel_words * 4 // desc.element_bytes // desc.word_taps,
                "row_taps": round_up(which.axes[0].taps, desc.word_taps),
                "classes": which.classes,
                **tap_places(which, space),
                **shared_sizes(gemm, which),
            }
            arguments = record("igemm/forward/pack.cu", "PackArguments", values)
            pointers = [Pointer(arguments["w"], "w"), *_packed_pointers(arguments, offsets)]
            grid = Grid(columns.tiles * desc.outputs, 128)
            source = pack_source(desc)
            launchers.append(Launcher(self._gpu, source, grid, arguments, pointers, scaling.tables))
        return launchers


def convolvers(
    desc: KernelDesc, gemm: Gemm, gpu: Cuda, scaling: ChannelScaling, packed_at: int
) -> Iterator[Launcher]:
    """One for every `desc.phases` passes.

    Packed weights lie at `packed_at` or, if that is 0, in the workspace.
    """
    passes = list(zip(gemm.passes, packed_offsets(desc, gemm), strict=True))
    for first in range(0, len(passes), desc.phases):
        merged = passes[first : first + desc.phases]
        schedules = [schedule(desc, gemm, which, gpu.hardware) for which, _ in merged]
        least = min(schedules, key=lambda planned: planned.blocks)  # No block may lack a tile.
        phases, pointers = np.zeros(len(merged), _phase_type()), []
        for index, (which, offsets) in enumerate(merged):
            arguments, planned = phases["arguments"][index, ...], schedules[index]
            values = _values(desc, gemm, which, planned._replace(lanes=least.lanes), gpu, scaling)
            arguments[...] = record(*_ARGUMENTS, values)
            pointers += _pointers(desc, gemm, arguments, offsets, packed_at)
        complete = None
        if desc.family == "hopper":
            has_tail = bool(phases["arguments"]["tail_bytes"].any())
            maps = "x" * (not desc.copies_x), "w" * desc.reads_weights_in_place, "x" * has_tail
            starts = range(0, phases.nbytes, phases.itemsize)
            complete = tensor_map.address_writer(gpu, maps, starts)
        shared_bytes = max(planned.shared_bytes for planned in schedules)
        launch = Grid(least.blocks, desc.threads, shared_bytes, least.cluster)
        tables = () if packed_at else scaling.tables
        reversal = _reversal(desc, gemm, phases["arguments"][0, ...])
        yield Launcher(gpu, source_of(desc), launch, phases, pointers, tables, complete, reversal)


def _reversal(desc: KernelDesc, gemm: Gemm, arguments: Any) -> Reversal | None:
    if desc.family != "hopper" or desc.stream_k or desc.phases > 1:
        return None
    is_z_larger = gemm.z and gemm.z.nbytes > gemm.x.nbytes
    return Reversal(arguments["backwards"], "z" if is_z_larger else "x")


@cache
def _phase_type() -> np.dtype[Any]:
    """The arguments as an array holds them: each starts where a tensor map may."""
    kind = struct_type(*_ARGUMENTS)
    size = round_up(kind.itemsize, tensor_map.ALIGNMENT)
    return np.dtype({"names": ["arguments"], "formats": [kind], "itemsize": size})


def _values(
    desc: KernelDesc, gemm: Gemm, which: Pass, planned: Schedule, gpu: Cuda, scaling: ChannelScaling
) -> dict[str, Any]:
    """A pass's arguments, but for their addresses."""
    problem, flat = cast(Convolution, gemm.problem), desc.dims == 0
    # What is loaded before the kernel ahead has ended.
    forms = zip(gemm.binaries.values(), desc.operands, strict=True)
    tabled = [problem.w, problem.bias, *(each for each, (form, _) in forms if form == "per_oc")]
    grid, patch = which.grid(desc.access == "halo"), [1]
    if desc.rectangle_width:
        grid, patch = rectangles(desc, which)
    maps: list[Any] = [[], [], []]
    tail_bytes = 0
    if desc.family == "hopper" and not desc.copies_x:
        kind, row_bytes = desc.factor_types[0], desc.x_k_tile_bytes
        if desc.access == "box":
            maps[0] = tensor_map.encode_boxes(gpu, gemm.x, kind, row_bytes, patch)
        else:
            box, axes = (planned.x_load_bytes // row_bytes, row_bytes), which.axes[: desc.dims]
            maps[0] = maps[2] = tensor_map.encode(gpu, gemm.x, kind, box, axes, desc.has_halo)
            if spared := spared_rows(desc, gemm, which, planned):
                box = box[0] - spared, row_bytes
                maps[2] = tensor_map.encode(gpu, gemm.x, kind, box, axes, desc.has_halo)
                tail_bytes = math.prod(box)
    if desc.reads_weights_in_place:
        maps[1] = tensor_map.encode_filters(gpu, problem.w, desc)
    return {
        "maps": [{"opaque": words} for words in maps],
        "x": _pixels(gemm.x, flat),
        **{name: _pixels(tensor, flat, which) for name, tensor in _written(gemm).items()},
        "operands": [_pixels(operand, flat, which) for operand in gemm.binaries.values()],
        "signal": secrets.randbits(64) | 1,
        "bias_stride": problem.bias.logical_strides[0] if problem.bias else 0,
        "grid": [divisor(size) for size in grid],
        "patch": [divisor(size) for size in patch],
        "pixel_words": divisor(gemm.pixel_words),
        "column_tiles": divisor(planned.column_tiles),
        "lanes": divisor(planned.lanes),
        "bands": columns_of(desc, gemm).bands,
        "images": gemm.rows(which) if flat else gemm.images,
        "in_channels": gemm.inputs,
        "classes": which.classes,
        "tail_bytes": tail_bytes,
        "constant": all(operand.constant for operand in tabled if operand),
        "epilogue": epilogue_arguments(problem, scaling, problem.x.dtype),
        **{name: getattr(planned, name) for name in _SCHEDULED},
        **shared_sizes(gemm, which),
    }


def _written(gemm: Gemm) -> dict[str, Operand]:
    """The output, and z, which lies like it."""
    return {name: tensor for name, tensor in (("z", gemm.z), ("out", gemm.y)) if tensor}


def _pointers(
    desc: KernelDesc, gemm: Gemm, arguments: Any, offsets: PackedOffsets, packed_at: int
) -> list[Pointer]:
    """The fields that take a call's addresses. Those of a plan's weights are written here."""
    pointers = [Pointer(arguments[name]["base"], name) for name in ("x", *_written(gemm))]
    pointers += [Pointer(arguments["bias"], "bias")] if "bias" in gemm.problem.operands else []
    bases = arguments["operands"]["base"]
    pointers += [Pointer(bases[k, ...], name) for k, name in enumerate(gemm.binaries)]
    if desc.stream_k:
        after_weights = 0 if packed_at else packed_bytes(desc, gemm)
        pointers.append(Pointer(arguments["partials"], offset=after_weights))
    for pointer in _packed_pointers(arguments, offsets):
        if desc.reads_weights_in_place:
            pointers.append(Pointer(pointer.field, "w"))
        elif packed_at:
            pointer.field[...] = packed_at + pointer.offset
        else:
            pointers.append(pointer)
    return pointers


def shared_sizes(gemm: Gemm, which: Pass) -> Mapping[str, Any]:
    """The arguments that all the generator's kernels have."""
    return {
        "axes": which.arguments(),
        "taps": which.taps,
        "out_channels": gemm.outputs,
        "group_outputs": gemm.group_outputs,
        "group_inputs": gemm.group_inputs,
    }


def tap_places(which: Pass, strides: list[int]) -> Mapping[str, Any]:
    """Where a pass's taps lie in weights that have these spatial strides."""
    along = list(zip(which.axes, reversed(strides), strict=True))
    return {
        "origin": sum(axis.first_tap * stride for axis, stride in along),
        "tap_strides": [axis.tap_step * stride for axis, stride in along],
    }


def _packed_pointers(arguments: Any, offsets: PackedOffsets) -> list[Pointer]:
    names = ("packed", "totals", "missing")
    return [Pointer(arguments[name], offset=getattr(offsets, name)) for name in names]


def _pixels(tensor: Operand, flat: bool, phase: Pass | None = None) -> dict[str, Any]:
    image, channel, *space = in_bytes(tensor).logical_strides
    strides, origin = space[::-1], 0
    if phase:
        along = list(zip(phase.axes, strides, strict=True))
        origin = sum(axis.first_out * stride for axis, stride in along)
        strides = [axis.out_step * stride for axis, stride in along]
    image_stride = pixel_pitch(tensor) if flat else image
    return {
        "origin": origin,
        "image_stride": image_stride,
        "channel_stride": channel,
        "strides": strides,
    }
