"""Nearest and linear resizing in 1 to 3 dimensions, by PyTorch's and ONNX's coordinate rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import ArgumentError
from plugdnn.operators import arithmetic
from plugdnn.operators.auxiliary.base import (
    AuxiliaryOperator,
    one_of,
    real_type,
    spatial_rank,
    stored,
)
from plugdnn.operators.base import Problem, batched, named
from plugdnn.operators.window import per_axis
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_shape

COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
)
ROUNDINGS: dict[str, Callable[[Values], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    # PyTorch works out nearest's coordinates in float32, and at some sizes that shows.
    "pytorch": np.floor,
}


class ResizeMapping(NamedTuple):
    """Along one axis, output o lies at (o + centre) * over / under - centre + shift, in float64.

    The ratio is a fraction, so that a coordinate that should be whole is.
    """

    centre: float
    over: float
    under: float
    shift: float = 0


class ResizeTaps(NamedTuple):
    """Along one axis, output o is x[lower[o]] * (1 - weight[o]) + x[upper[o]] * weight[o].

    Nearest resizing reads only `lower`. No tap has the weight 0, which would spread an infinity.
    """

    lower: Values
    upper: Values
    weight: Values  # float32


@dataclass(frozen=True, kw_only=True)
class ResizeProblem(Problem):
    """Linear resizing dequantises, then interpolates in float32 from the last axis to the first.

    Each product and each sum is rounded by itself.
    """

    operator: str = "resize"
    mode: str  # "nearest" or "linear"
    coordinates: str
    rounding: str
    scales: tuple[float, ...] | None  # None for the ratio of the sizes

    def taps(self, axis: int) -> ResizeTaps:
        """For a spatial axis."""
        last = self.x.shape[2 + axis] - 1
        source = self._source(axis)
        if self.mode == "nearest":
            nearest = np.clip(ROUNDINGS[self.rounding](source), 0, last).astype(np.int64)
            return ResizeTaps(nearest, nearest, np.full(len(nearest), 0.5, np.float32))
        source = np.clip(source, 0, last)
        lower = np.floor(source).astype(np.int64)
        weight = (source - lower).astype(np.float32)
        lower += weight == 1
        is_between = (weight > 0) & (weight < 1)
        return ResizeTaps(lower, lower + is_between, np.where(is_between, weight, np.float32(0.5)))

    def mapping(self, axis: int) -> ResizeMapping:
        """For a spatial axis."""
        size, outputs = self.x.shape[2 + axis], self.out.shape[2 + axis]
        over, under = (1, self.scales[axis]) if self.scales else (size, outputs)
        if self.coordinates == "asymmetric":
            return ResizeMapping(0, over, under)
        if outputs == 1 and self.coordinates in ("align_corners", "pytorch_half_pixel"):
            return ResizeMapping(0, 0, 1)
        if self.coordinates == "align_corners":
            return ResizeMapping(0, size - 1, outputs - 1)
        if self.coordinates == "half_pixel_symmetric":  # The two middles meet.
            return ResizeMapping((1 - outputs) / 2, over, under, (size - outputs) / 2)
        return ResizeMapping(0.5, over, under)

    def rounds_quotient(self, axis: int) -> bool:
        """Whether (o + centre) * over / under is rounded to float32, as in ONNX Runtime.

        A scale such as 1/3 is itself rounded, and 1 / scale would else fall short of pixel 3.
        """
        scale = self.scales[axis] if self.scales else 1.0
        return self.mode == "nearest" and not (scale * 1024).is_integer()

    def _source(self, axis: int) -> Values:
        """Where each output lies in the input."""
        centre, over, under, shift = self.mapping(axis)
        centres = np.arange(self.out.shape[2 + axis], dtype=np.float64) + centre
        if self.rounding == "pytorch" and self.mode == "nearest":
            return np.asarray(centres.astype(np.float32) * np.float32(over / under))
        quotient = centres * over / under
        if self.rounds_quotient(axis):
            quotient = quotient.astype(np.float32).astype(np.float64)
        return np.asarray(quotient - centre + shift)


class Resize(AuxiliaryOperator):
    """Resize x (N, C, space...) to `size`, or by `scale`. The defaults are PyTorch's."""

    name = "resize"
    inputs = ("x",)

    def describe(
        self,
        x: Operand,
        size: Any = None,
        *,
        scale: Any = None,
        mode: str = "nearest",
        coordinates: str | None = None,
        rounding: str = "pytorch",
    ) -> ResizeProblem:
        rank = spatial_rank(x, self.name)
        mode = one_of("mode", mode, ("nearest", "linear"))
        usual = "asymmetric" if mode == "nearest" else "half_pixel"
        coordinates = one_of("coordinates", coordinates or usual, COORDINATES)
        rounding = one_of("rounding", rounding, ROUNDINGS)
        if (mode, rounding) == ("nearest", "pytorch") and coordinates not in (usual, "half_pixel"):
            raise ArgumentError(f"PyTorch has no nearest mode with {coordinates}. Give a rounding.")
        scales = None if scale is None else _scales(scale, rank)
        if size is None:
            if scales is None:
                raise ArgumentError("resize needs a size or a scale.")
            size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], scales, strict=True)]
        shape = as_shape((*x.shape[:2], *per_axis("size", size, rank, 1)), "the output's shape")
        return ResizeProblem(
            inputs=named(x=batched(x)),
            outputs=named(out=batched(x.like(shape))),
            mode=mode,
            coordinates=coordinates,
            rounding=rounding,
            scales=scales,
        )

    def reference(
        self, problem: ResizeProblem, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        result = arithmetic.dequantise(values["x"], problem.x.dtype, real_type(problem))
        for axis in reversed(range(problem.x.rank - 2)):
            lower, upper, weight = problem.taps(axis)
            if problem.mode == "nearest":
                result = result.take(lower, 2 + axis)
            else:
                weight = weight.reshape(-1, *(1,) * (result.ndim - 3 - axis))
                result = (
                    result.take(lower, 2 + axis) * (1 - weight)
                    + result.take(upper, 2 + axis) * weight
                )
        return {"out": stored(result, problem.out.dtype)}


def _scales(given: Any, rank: int) -> tuple[float, ...]:
    try:
        scales = np.broadcast_to(np.asarray(given, np.float64), (rank,))
        if ((scales > 0) & (scales < 1 << 31)).all():
            return tuple(scales.tolist())
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"scale must be one positive number, or {rank} of them; got {given!r}.")
