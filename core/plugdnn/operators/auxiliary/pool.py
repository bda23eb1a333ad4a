"""Max and average pooling in 1 to 3 dimensions, over windows that slide or that adapt."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import ArgumentError, ShapeError
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    one_of,
    real_type,
    spatial_rank,
    stored,
    summands,
)
from plugdnn.operators.base import Problem, batched, by, flag, named
from plugdnn.operators.window import Sizes, Window, parse_padding, per_axis
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_shape


class PoolSpans(NamedTuple):
    """Along one axis, output o reads the inputs first[o] + k * step, for each k below taps[o]."""

    first: Values
    taps: Values
    counted: Values  # An average divides by the product of these over the axes.
    step: int


@dataclass(frozen=True, kw_only=True)
class PoolProblem(Problem):
    """Every window holds at least one pixel, and padding is never the maximum. NaN wins a maximum.

    The average of quantised values is float(sum(x - zx)) * (sx / float(count)).
    """

    operator: str = "pool"
    kind: str  # "max" or "average"
    window: Window | None  # None if the windows adapt to the output's size, as a global one does
    count_padding: bool

    @property
    def operations(self) -> int:
        return self.out.size * int(np.prod(self.window.kernel)) if self.window else self.x.size

    def spans(self, axis: int) -> PoolSpans:
        """The windows along a spatial axis, cut to the input."""
        size, outputs = self.x.shape[2 + axis], self.out.shape[2 + axis]
        places = np.arange(outputs)
        if (window := self.window) is None:
            first = places * size // outputs
            taps = -(-(places + 1) * size // outputs) - first
            return PoolSpans(first, taps, taps, 1)
        (before, after), step = window.padding[axis], window.dilation[axis]
        start = places * window.stride[axis] - before
        skipped = np.maximum(-(start // step), 0)
        taps = np.minimum(-((start - size) // step), window.kernel[axis]) - skipped
        # What ceil mode adds beyond the padding never counts.
        padded = np.minimum(-((start - size - after) // step), window.kernel[axis])
        return PoolSpans(start + skipped * step, taps, padded if self.count_padding else taps, step)


def pooled_size(size: Any, extent: Any, stride: Any, padding: Any, ceil_mode: bool) -> Any:
    """The outputs along an axis. In ceil mode, no window starts in the padding after it."""
    before, after = padding
    if ceil_mode:
        after = min(after + stride - 1, extent - 1)
    return (size + before + after - extent) // stride + 1


class Pool(AuxiliaryOperator):
    """Pool x (N, C, space...) over windows of `size`, to `output_size`, or else globally."""

    name = "pool"
    inputs = ("x",)

    def describe(
        self,
        x: Operand,
        kind: str = "max",
        size: Any = None,
        *,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        count_padding: bool = True,
        output_size: Any = None,
    ) -> PoolProblem:
        rank, window = spatial_rank(x, self.name), None
        kind = one_of("kind", "average" if kind in ("avg", "mean") else kind, ("max", "average"))
        if size is None:
            if stride is not None or np.any(padding) or np.any(np.not_equal(dilation, 1)):
                raise ArgumentError("stride, padding and dilation need a window. Give its size.")
            sizes = per_axis("output_size", 1 if output_size is None else output_size, rank, 1)
        elif output_size is not None:
            raise ArgumentError("give the window's size or output_size, but not both.")
        else:
            window = _window(x.shape[2:], size, stride, padding, dilation)
            axes = zip(x.shape[2:], window.extents, window.stride, window.padding, strict=True)
            sizes = tuple(pooled_size(*axis, flag("ceil_mode", ceil_mode)) for axis in axes)
        out = x.like(as_shape((*x.shape[:2], *(max(n, 1) for n in sizes)), "the output's shape"))
        problem = PoolProblem(
            inputs=named(x=batched(x)),
            outputs=named(out=batched(out)),
            kind=kind,
            window=window,
            count_padding=flag("count_padding", count_padding) and kind == "average",
        )
        if window and (min(sizes) < 1 or any(problem.spans(a).taps.min() < 1 for a in range(rank))):
            raise ShapeError(
                f"a {by(window.kernel)} window with padding {window.padding} does not fit the "
                f"{by(x.shape[2:])} input, or holds only padding. Change the size or padding."
            )
        return problem

    def reference(self, problem: PoolProblem, values: Mapping[str, Values]) -> Mapping[str, Values]:
        dtype, is_max = problem.x.dtype, problem.kind == "max"
        result, count = pooled(problem, summands(values["x"], dtype)), np.ones((), np.int64)
        for axis in range(problem.x.rank - 2):
            count = np.multiply.outer(count, problem.spans(axis).counted)
        if dtype.holds_integers:
            factor = dtype.scale if is_max else dtype.scale / count.astype(np.float32)
            result = result.astype(np.float32) * factor
        elif not is_max:
            result = result / count
        return {"out": stored(result.astype(real_type(problem)), problem.out.dtype)}

    def allowed_levels(self, problem: PoolProblem) -> int:
        return int(problem.kind == "average" and not problem.x.dtype.holds_integers)


def _window(sizes: Sizes, size: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    kernel = per_axis("size", size, len(sizes), 1)
    strides = kernel if stride is None else per_axis("stride", stride, len(sizes), 1)
    dilations = per_axis("dilation", dilation, len(sizes), 1)
    axes = zip(sizes, kernel, strides, dilations, strict=True)
    same = tuple(max((n - 1) // s * s + (k - 1) * d + 1 - n, 0) for n, k, s, d in axes)
    pairs = parse_padding(padding, same)
    if min(map(min, pairs)) < 0:
        raise ShapeError(f"pooling's padding cannot be negative; got {pairs}. Slice x instead.")
    return Window(kernel, strides, pairs, dilations)


def pooled(problem: PoolProblem, x: Values) -> Values:
    """Each window's maximum or sum."""
    combine = np.maximum if problem.kind == "max" else np.add
    for axis in range(x.ndim - 2):
        x = _pooled_along(x, 2 + axis, problem.spans(axis), combine)
    return x


def _pooled_along(x: Values, axis: int, spans: PoolSpans, combine: np.ufunc) -> Values:
    x = np.moveaxis(x, axis, -1)
    result = x[..., spans.first]
    for tap in range(1, int(spans.taps.max())):
        inside = spans.taps > tap
        read = x[..., spans.first[inside] + tap * spans.step]
        result[..., inside] = combine(result[..., inside], read)
    return np.moveaxis(result, -1, axis)
