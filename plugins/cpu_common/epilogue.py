"""Describing a fused epilogue to epilogue.h."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from plugdnn import DType
from plugdnn.backend import Fused, Loop, PostOp, merge_axes

from .job import Job, KernelModule, stored_as

CHANNEL_PADDING = 64  # Kernels read whole vectors of per-channel values.
_SAFE_SCALE = 2.0**90  # Any int32 times this, twice over, is still finite in float32.
_ABSENT = {"slot": -1, "scale": 1.0}
_tables: WeakValueDictionary[Hashable, NDArray[np.float32]] = WeakValueDictionary()


class Positions(NamedTuple):
    """The plain operands of an epilogue, as matrices of positions by channels.

    Positions count through all of out's other axes in logical order: N, then space.
    """

    channels: int
    sizes: list[int]  # of the position axes, with neighbours joined where every operand allows
    strides: tuple[tuple[str, int, tuple[int, ...]], ...]  # by name: along channels, and those axes


@lru_cache(maxsize=256)
def positions_of(form: Fused, one_channel: bool = False, extra: tuple[str, ...] = ()) -> Positions:
    """With `one_channel`, every axis is a position axis. `extra` names more operands like out."""
    out, axis = form.out, form.channel_axis
    binaries = [step.operand for step in form.post_ops if step.operand]
    names = [n for n in ("bias", "z", "out", *binaries, *extra) if n in form.operands]
    strides = {name: form.operands[name].logical_strides for name in names}
    if form.bias and form.bias.rank == 1:
        strides["bias"] = tuple(strides["bias"][0] * (a == axis) for a in range(out.rank))
    has_channels = out.rank > 0 and not one_channel
    shape = [1 if has_channels and a == axis else size for a, size in enumerate(out.shape)]
    loops = merge_axes(shape, *strides.values()) or [Loop(1, (0,) * len(strides))]
    merged = zip(*(loop.strides for loop in loops), strict=True)
    across = (each[axis] if has_channels else 0 for each in strides.values())
    return Positions(
        out.shape[axis] if has_channels else 1,
        [loop.size for loop in loops],
        tuple(zip(strides, across, merged, strict=True)),
    )


class EpilogueViews:
    """Gives the structs of an epilogue. The other arguments are those of `positions_of`."""

    def __init__(
        self, problem: Fused, job: Job, one_channel: bool = False, extra: tuple[str, ...] = ()
    ) -> None:
        self._problem, self._job = problem, job
        self.channels, self.sizes, strides = positions_of(problem.form(), one_channel, extra)
        self._channel_strides = {name: across for name, across, _ in strides}
        self._strides = {name: along for name, _, along in strides}

    def view(self, name: str | None) -> Mapping[str, object]:
        """The fields of a `struct view`."""
        if name is None or name not in self._strides:
            return _ABSENT
        operand = self._problem.operands[name]
        dtype = operand.dtype
        return {
            "slot": self._job.slot(name),
            "element": self._job.module.element(operand),
            "zero_point": int(np.ravel(dtype.zero_point)[0])
            if dtype.per_channel
            else dtype.zero_point,
            "scale": float(np.ravel(dtype.scale)[0] if dtype.per_channel else dtype.scale),
            "channel_stride": self._channel_strides[name],
            "strides": self._strides[name],
        }

    def epilogue(self) -> dict[str, object]:
        """The fields of a `struct epilogue`."""
        problem, job = self._problem, self._job
        steps = [
            (
                opcode(job.module, f"OP_{name.upper()}", not problem.out.dtype.holds_integers),
                alpha,
                beta,
                self.view(operand),
            )
            for name, alpha, beta, operand in problem.defined_post_ops
        ]
        return {
            "integer": problem.is_integer,
            "rank": len(self.sizes),
            "sizes": self.sizes,
            "channels": self.channels,
            "scales": job.pointer("float", _scales(problem)),
            **{name: self.view(name) for name in ("bias", "z", "out")},
            "post_op_count": len(steps),
            "post_ops": job.new("struct post_op[]", steps),
            **self._dense_fields(),
        }

    def _dense_fields(self) -> dict[str, Any]:
        problem, usual = self._problem, ("float32", "int8", "uint8")
        if problem.x.dtype.is_float8:  # A dense epilogue takes float sums to have no scale.
            return {}
        binaries = [step.operand for step in problem.post_ops if step.operand]
        for name in ("bias", "z", "out", *binaries):
            if operand := problem.operands.get(name):
                kind, stride = stored_as(operand), self._channel_strides[name]
                is_contiguous = stride == operand.itemsize
                is_for_each_row = not stride and kind == "float32" and name in binaries
                kinds = ("float32", "int32") if name == "bias" else usual
                if kind not in kinds or not (is_contiguous or is_for_each_row):
                    return {}
        if len(self.sizes) > 1 or any(self._strides.get("bias", ())):
            return {}
        steps = problem.post_ops
        count = max((i + 1 for i, step in enumerate(steps) if step.name != "clip"), default=0)
        lowest, highest = clip_bounds(steps[count:], problem.out.dtype)
        return {
            "dense": True,
            "dense_op_count": count,
            # A simple epilogue does not look for an infinity or NaN.
            "simple": not count and stays_finite(problem),
            "lowest": lowest,
            "highest": highest,
        }


def _scales(problem: Fused) -> NDArray[np.float32]:
    """(sx * sw) / sy for each channel. The launches for all sizes share one table."""
    channels = problem.out_channels
    key = problem.operator, channels, problem.out.dtype, *(o.dtype for _, o in problem.inputs[:2])
    if (scales := _tables.get(key)) is None:
        scales = np.ones(channels + CHANNEL_PADDING, np.float32)
        if not problem.is_raw:
            with np.errstate(all="ignore"):
                scales[:channels] = problem.sum_scales / problem.out.dtype.scale
        _tables[key] = scales
    return scales


def opcode(module: KernelModule, name: str, float_version: bool) -> int:
    """An enumerator's value. Where bits are not defined, an activation may have a quicker one."""
    code: int = getattr(module.lib, name)
    return getattr(module.lib, name.replace("OP_", "OP_FLOAT_"), code) if float_version else code


def stays_finite(problem: Fused) -> bool:
    """Whether the scales are too small for an integer sum to become an infinity or NaN."""
    largest = _scales(problem).max()
    residual = float(problem.z.dtype.scale) if problem.z else 1
    return bool(largest < _SAFE_SCALE) and residual / float(problem.out.dtype.scale) < _SAFE_SCALE


def clip_bounds(clips: Sequence[PostOp], out: DType) -> tuple[float, float]:
    """Clamps in a row, and out's saturation, are one clamp: to where they send the infinities."""
    lowest, highest = -math.inf, math.inf
    for step in clips:
        with np.errstate(all="ignore"):
            low, high = (np.array([step.alpha, step.beta], np.float32) / out.scale).tolist()
        lowest, highest = (min(max(bound, low), high) for bound in (lowest, highest))
    if out.holds_integers:
        low, high = out.lowest - out.zero_point, out.highest - out.zero_point
        lowest, highest = (min(max(bound, low), high) for bound in (lowest, highest))
    return float(lowest), float(highest)
