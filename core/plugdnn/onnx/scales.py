"""ONNX allows a weight scale of any sign. plugdnn's quantised dtypes have positive ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import QuantisedFamily
from plugdnn.graph import ops
from plugdnn.graph.ir import Node


class QuantisedWeights(NamedTuple):
    values: NDArray[Any]
    scale: NDArray[Any]  # one, or one for each output channel
    zero_point: NDArray[Any]  # likewise
    bias: NDArray[Any] | None = None  # int32, in units of the input's scale times `scale`

    def with_positive_scales(self, axis: int) -> QuantisedWeights:
        """The same real weights and bias, to the bit. `axis` is that of the output channels."""
        if not np.any(self.scale <= 0):
            return self
        # With the channels last, each channel's parameters broadcast.
        values = np.moveaxis(self.values, axis, -1).astype(np.int32)
        scale, zero_point = np.ravel(self.scale), np.ravel(self.zero_point).astype(np.int32)
        signs = np.sign(scale).astype(np.int32)

        # A negative channel is mirrored about 0 where that fits, since a zero point of 0 is
        # fastest. Otherwise it is mirrored about the middle of its type's range.
        limits = np.iinfo(self.values.dtype)
        least = np.minimum(values.reshape(-1, values.shape[-1]).min(0), zero_point)
        can_negate = (limits.min < 0) & (least > limits.min)
        mirrored = np.where(can_negate, 0, limits.min + limits.max) - zero_point
        new_zero_point = np.where(signs < 0, mirrored, zero_point)
        values = new_zero_point + signs * (values - zero_point)
        return QuantisedWeights(
            np.moveaxis(values, -1, axis).astype(self.values.dtype, order="C"),
            np.where(signs == 0, 1, np.abs(scale)).astype(scale.dtype),
            new_zero_point.astype(self.values.dtype),
            None if self.bias is None else self.bias * signs,
        )


def in_groups(
    weights: QuantisedWeights, family: QuantisedFamily, size: int, name: str
) -> Node | None:
    """A matrix (OC, C) with (OC, groups) of scales, as a constant of the same real values.

    None if no dtype can hold them, as when a zero point is a fraction.
    """
    levels, scale, zero_point = weights.values, weights.scale.astype(np.float32), weights.zero_point
    lowest, highest = family.unscaled.lowest, family.unscaled.highest
    is_level = zero_point == np.clip(np.rint(zero_point), lowest, highest)
    if not (levels.size and np.isfinite(scale).all() and is_level.all()):
        return None

    def for_each_level(table: NDArray[Any]) -> NDArray[Any]:
        return table.repeat(min(size, levels.shape[1]), 1)[:, : levels.shape[1]]

    zero_point = np.broadcast_to(zero_point, scale.shape).astype(levels.dtype)
    if (scale < 0).any():  # Flipping all its bits mirrors a level about the middle of the range.
        flips = (scale < 0) * levels.dtype.type(lowest + highest)
        levels, zero_point = levels ^ for_each_level(flips), zero_point ^ flips
    if (scale == 0).any():
        levels = np.where(for_each_level(scale == 0), for_each_level(zero_point), levels)
    dtype = family(np.where(scale == 0, 1, np.abs(scale)), zero_point, group_size=size)
    return ops.constant(levels, dtype, name)
