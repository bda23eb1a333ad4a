"""cuda.matmul.jit: a matrix product as a pointwise convolution, whose groups are b's batch."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from plugdnn import DType
from plugdnn.backend import (
    Context,
    Convolution,
    Fused,
    Layout,
    Native,
    Operand,
    Stage,
    Window,
    Wire,
    Wrapper,
    conversion,
    merged_stride,
)
from plugdnn_cuda.igemm.gemm import CHUNK_BYTES, is_loadable
from plugdnn_cuda.runtime import driver

_MOST_ROW_AXES = 4  # a convolution's batch and three spatial axes


class Matmul(Wrapper[Fused]):
    name = "cuda.matmul.jit"
    summary = "The generator's GEMM with the epilogue fused, at any size; a batch is one launch"
    device = "cuda"
    priority = 69
    takes_float8 = True

    def unavailable(self) -> str | None:
        return driver.missing_gpu()

    def penalty(self, problem: Fused) -> float:
        return 1

    def native(self, problem: Fused, context: Context) -> Native:
        wide = {n: o.dtype.name.replace("int4", "int8") for n, o in problem.operands.items()}
        return Native(dtypes=wide | ({"b": wide["a"]} if problem.x.dtype.is_float else {}))

    def preferred_layouts(
        self, problem: Fused, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return {name: Layout.logical(problem.operands[name].rank) for name in free}

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        if problem.bias and (problem.bias.rank > 1 or problem.w.rank == 1):
            yield f"needs a bias with one value for each column; got shape {problem.bias.shape}"
        if len(rows := _Axes(problem).rows) > _MOST_ROW_AXES:
            yield f"takes at most {_MOST_ROW_AXES} axes that share one b; got {len(rows)}"

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        axes, before, after = _Axes(problem), [], []
        operands, wires = {}, {}
        for name, given in problem.operands.items():
            inner = {"a": "x", "b": "w"}.get(name, name)
            view, (outer, channels) = axes.full(name, given), axes.parts(name)
            shape = axes.padded(name, view.shape)
            merged = _merged(view, outer, channels) if shape == view.shape else None
            wires[inner] = Wire(name)
            if merged is None or (name == "a" and not is_loadable(axes.posed(name, merged))):
                order = Layout(tuple(dict.fromkeys((*outer, *channels, *range(view.rank)))))
                copy = replace(view, shape=shape).dense(order)
                wires[inner] = Wire(f"{name}:grouped")
                if name == "out":
                    ends = {"x": wires[inner], "out": Wire(name)}
                    after.append(Stage(name, conversion(copy, view, problem.device), ends))
                else:
                    ends = {"x": Wire(name), "out": wires[inner]}
                    before.append(Stage(name, conversion(view, copy, problem.device), ends))
                merged = _merged(copy, outer, channels)
            assert merged
            operands[inner] = axes.posed(name, merged)
        out, dims = operands.pop("out"), operands["x"].rank - 2
        conv = Convolution(
            operator="conv",
            inputs=tuple(operands.items()),
            outputs=(("out", out),),
            device=problem.device,
            post_ops=problem.post_ops,
            window=Window((1,) * dims, (1,) * dims, ((0, 0),) * dims, (1,) * dims, axes.groups),
        )
        return [*before, Stage("main", conv, wires, main=True, algo="cuda.conv.jit"), *after]


class _Axes:
    """With every operand seen as (batch..., rows, columns), the part that each axis plays."""

    def __init__(self, problem: Fused) -> None:
        a, b = problem.x, problem.w
        self._has_rows, self._has_columns = a.rank > 1, b.rank > 1
        self._batch = problem.out.shape[: problem.out.rank - self._has_rows - self._has_columns]
        self._matrix = a.shape[-2] if self._has_rows else 1, b.shape[-1] if self._has_columns else 1
        rank = len(self._batch)
        sizes = (1,) * (rank - len(b.shape[:-2])) + b.shape[:-2]
        self._grouped = tuple(axis for axis in range(rank) if sizes[axis] > 1)
        self.rows = tuple(axis for axis in range(rank + 1) if axis not in self._grouped)
        self.groups = math.prod(sizes)
        self._terms = problem.terms + -problem.terms % (CHUNK_BYTES // a.itemsize)

    def full(self, name: str, operand: Operand) -> Operand:
        """With all axes, and broadcast over those of the batch along which the product needs it."""
        rank = len(self._batch)
        if name == "b":
            operand = operand if self._has_columns else operand.with_unit_axes(1, 1)
        elif name != "bias":
            if name != "a" and not self._has_columns:
                operand = operand.with_unit_axes(operand.rank, 1)
            operand = operand if self._has_rows else operand.with_unit_axes(operand.rank - 1, 1)
        operand = operand.with_unit_axes(0, rank + 2 - operand.rank)
        wanted = self._grouped if name in ("b", "bias") else range(rank)
        batch = (size if axis in wanted else 1 for axis, size in enumerate(self._batch))
        matrix = self._matrix if name.startswith("binary") else operand.shape[-2:]
        return operand.viewed((*batch, *matrix), operand.logical_strides)

    def padded(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The sum's length becomes whole 16-byte chunks."""
        if name == "b":
            return *shape[:-2], self._terms, shape[-1]
        return (*shape[:-1], self._terms) if name == "a" else shape

    def parts(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The axes that stay apart, and those that merge into the convolution's channels."""
        last = len(self._batch) + 1
        apart = {"b": (last - 1,), "bias": ()}.get(name, self.rows)
        return apart, (*self._grouped, last)

    def posed(self, name: str, merged: Operand) -> Operand:
        """From (axes that stay apart..., channels) to the convolution's operand."""
        if name == "bias":
            return replace(merged, dtype=_repeated(merged.dtype, self.groups))
        sizes, strides = merged.shape, merged.logical_strides
        dims = max(len(self.rows) - 1, 1)
        if name == "b":
            dtype = _repeated(merged.dtype, self.groups)
            shape, steps = (*sizes[::-1], *(1,) * dims), (*strides[::-1], *(0,) * dims)
            return replace(merged.viewed(shape, steps), dtype=dtype)
        order = (0, merged.rank - 1, *range(1, merged.rank - 1))
        shape = (*(sizes[axis] for axis in order), 1)[: dims + 2]
        image = merged.viewed(shape, (*(strides[axis] for axis in order), 0)[: dims + 2])
        image = image.relabelled(Layout.channels_last(image.rank)) or image
        dtype = _repeated(merged.dtype, self.groups).along(1)
        return replace(image, dtype=dtype, batched=False)


def _merged(operand: Operand, apart: Sequence[int], channels: Sequence[int]) -> Operand | None:
    """The same memory as (apart..., channels), or None if the channels are not evenly spaced."""
    shape, strides = operand.shape, operand.logical_strides
    pitch = merged_stride([shape[axis] for axis in channels], [strides[axis] for axis in channels])
    if pitch is None:
        return None
    sizes = (*(shape[axis] for axis in apart), math.prod(shape[axis] for axis in channels))
    return operand.viewed(sizes, (*(strides[axis] for axis in apart), pitch))


def _repeated(dtype: DType, groups: int) -> DType:
    """Per-column scales, once for each group."""
    if np.ndim(dtype.scale):
        scale, zero_point = (np.tile(values, groups) for values in (dtype.scale, dtype.zero_point))
        dtype = replace(dtype, scale=scale, zero_point=zero_point)
    return dtype.along(0)
