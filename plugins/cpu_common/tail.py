"""Describing a fused tail to tail.h, and the algorithm that applies one by itself."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from plugdnn.backend import Context, Fused, Kernel, Launch, Native, Problem, Setup

from .library import BoundOnDemand, Job, LibraryAlgorithm, threads_for, unknown_dtypes

_SCALE_PADDING = 64
_ABSENT = {"slot": -1, "scale": 1.0}
_GRAIN = 1 << 15  # outputs that are worth a thread


def whole_bytes(problem: Problem) -> dict[str, str]:
    """For `Native.dtypes`: 4-bit operands are widened to 8 bits."""
    return {
        name: operand.dtype.name.replace("int4", "int8")
        for name, operand in problem.operands.items()
        if operand.dtype.bits == 4
    }


class TailViews:
    """The plain operands of a tail, as matrices of positions by channels.

    Positions count through all of out's other axes in logical order: N, then space. With
    `one_channel`, every axis is a position axis. `extra` names further output-shaped operands.
    """

    def __init__(
        self, problem: Fused, job: Job, one_channel: bool = False, extra: Sequence[str] = ()
    ) -> None:
        self._problem, self._job = problem, job
        out, axis = problem.out, problem.channel_axis
        binaries = [step.operand for step in problem.post_ops if step.operand]
        names = [n for n in ("bias", "z", "out", *binaries, *extra) if n in problem.operands]
        strides = {name: problem.operands[name].logical_strides for name in names}
        if problem.bias and problem.bias.rank == 1:
            strides["bias"] = tuple(strides["bias"][0] * (a == axis) for a in range(out.rank))
        channel_axis = None if one_channel or not out.rank else axis
        self.channels = 1 if channel_axis is None else out.shape[channel_axis]
        self._channel_strides = {
            name: 0 if channel_axis is None else each[channel_axis]
            for name, each in strides.items()
        }
        self.sizes, self._strides = _merged_positions(out.shape, strides, channel_axis)

    def view(self, name: str | None) -> Mapping[str, object]:
        """The fields of a `struct view`."""
        if name is None or name not in self._strides:
            return _ABSENT
        operand = self._problem.operands[name]
        return {
            "slot": self._job.slot(name),
            "element": self._job.library.element(operand),
            "zero_point": int(np.ravel(operand.dtype.zero_point)[0]),
            "scale": float(np.ravel(operand.dtype.scale)[0]),
            "channel_stride": self._channel_strides[name],
            "strides": self._strides[name],
        }

    def tail(self) -> dict[str, object]:
        """The fields of a `struct tail`."""
        problem, job = self._problem, self._job
        scales = np.ones(problem.out_channels + _SCALE_PADDING, np.float32)
        steps = [
            (getattr(job.library.lib, f"OP_{name.upper()}"), alpha, beta, self.view(operand))
            for name, alpha, beta, operand in problem.post_ops
        ]
        with np.errstate(all="ignore"):
            if not problem.is_raw:
                scales[: problem.out_channels] = problem.sum_scales / problem.out.dtype.scale
            # Then no integer sum can give an infinity or NaN, which kernels need not look for.
            ratio = problem.z.dtype.scale / problem.out.dtype.scale if problem.z else 1
            simple = self._simple_fields() if np.all(np.append(scales, ratio) < 2.0**90) else {}
        return {
            "integer": problem.is_integer,
            "rank": len(self.sizes),
            "sizes": self.sizes,
            "scales": job.pointer("float", scales),
            **{name: self.view(name) for name in ("bias", "z", "out")},
            "post_op_count": len(steps),
            "post_ops": job.new("struct post_op[]", steps),
            **simple,
        }

    def _simple_fields(self) -> dict[str, Any]:
        problem, out = self._problem, self._problem.out.dtype
        usual = ("float32", "int8", "uint8")
        for name, kinds in (("bias", ("float32", "int32")), ("z", usual), ("out", usual)):
            if operand := problem.operands.get(name):
                contiguous = self._channel_strides[name] == operand.itemsize
                if not contiguous or operand.dtype.name.removeprefix("q") not in kinds:
                    return {}
        only_clips = all(step.name == "clip" for step in problem.post_ops)
        if len(self.sizes) > 1 or any(self._strides.get("bias", ())) or not only_clips:
            return {}
        # Clamps in a row are one clamp, to where they send the two infinities.
        bounds = np.array([-math.inf, math.inf], np.float32)
        for step in problem.post_ops:
            bounds = bounds.clip(*(np.array([step.alpha, step.beta], np.float32) / out.scale))
        if not out.is_float:
            bounds = bounds.clip(out.lowest - out.zero_point, out.highest - out.zero_point)
        return {"simple": True, "lowest": float(bounds[0]), "highest": float(bounds[1])}


def _merged_positions(
    shape: Sequence[int], strides: Mapping[str, Sequence[int]], channel_axis: int | None
) -> tuple[list[int], dict[str, list[int]]]:
    """The position axes' sizes and strides, with neighbours joined where every operand allows."""
    sizes: list[int] = []
    merged: dict[str, list[int]] = {name: [] for name in strides}
    for axis, size in enumerate(shape):
        if axis == channel_axis or size == 1:
            continue
        joins = bool(sizes) and all(merged[n][-1] == s[axis] * size for n, s in strides.items())
        sizes[len(sizes) - joins :] = [size * sizes[-1] if joins else size]
        for name, each in merged.items():
            each[len(each) - joins :] = [strides[name][axis]]
    return sizes or [1], {name: each or [0] for name, each in merged.items()}


class Epilogue(LibraryAlgorithm):
    summary = "Applies a bias and a tail to sums, in one vectorised pass"

    def native(self, problem: Problem, context: Context) -> Native:
        return Native(dtypes=whole_bytes(problem))

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        yield from unknown_dtypes(problem)

    def build(self, setup: Setup) -> Kernel:
        def bind(problem: Problem) -> Launch:
            assert isinstance(problem, Fused)
            job = Job(self.load())
            views = TailViews(problem, job, extra=["x"])
            fields = {
                "threads": threads_for(problem.out.size, _GRAIN, setup.context),
                "positions": math.prod(views.sizes),
                "channels": views.channels,
                "sums": views.view("x"),
                "tail": views.tail(),
            }
            return job.launch(job.library.epilogue, "epilogue_job", fields)

        return BoundOnDemand(bind)
