"""ONNX allows a weight scale of any sign. plugdnn's quantised dtypes have positive ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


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
