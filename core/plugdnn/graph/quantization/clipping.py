"""From a tensor's range to its dtype. Rare large values are clipped where that lowers the error."""

from __future__ import annotations

import numpy as np

import plugdnn as dnn
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.quantization.weights import SMALLEST_SCALE

_BINS = 256
_LEAST_KEPT = 0.25  # of the range
# A large value says more than a usual one, and new data has larger ones still.
_CLIPPING_WEIGHT = 4
_FEWEST_ROWS = 1024  # With fewer, the true range is more likely to be wider than narrower.
_MOST_LOST_TO_SYMMETRY = 1.3
_FLOAT8_HEADROOM = 2  # for new data. It costs only the smallest of 18 octaves.

Interval = tuple[float, float]


class Tails:
    """A histogram of the magnitudes that clipping might cut."""

    def __init__(self, ranges: Ranges, may_clip: bool = True) -> None:
        self._low, self._high = float(ranges.low.min()), float(ranges.high.max())
        self._peak = max(-self._low, self._high)
        self._counts, self._total = np.zeros(_BINS + 1), 0
        self._may_clip = may_clip and ranges.rows >= _FEWEST_ROWS

    def add(self, values: Values) -> None:
        flat = values.ravel("K")
        flat = np.abs(flat) if -self._low > _LEAST_KEPT * self._peak else flat
        large = flat[flat > _LEAST_KEPT * self._peak]
        large = large[large <= self._peak * 1.01]  # The others belong to odd samples.
        bins = np.minimum(np.rint(large * (_BINS / self._peak)), _BINS).astype(np.intp)
        self._counts += np.bincount(bins, minlength=_BINS + 1)
        self._total += flat.size

    def interval(self) -> Interval:
        """The histogram is of a sample, so it decides only which share of the range is kept."""
        if not (self._may_clip and self._counts.any()):
            return self._low, self._high
        top = int(np.flatnonzero(self._counts)[-1])
        limits = np.arange(int(_LEAST_KEPT * _BINS), top + 1)
        cut = np.square(np.maximum(np.arange(_BINS + 1) - limits[:, None], 0)) @ self._counts
        other_side = min(-self._low, self._high) / self._peak * _BINS
        steps = (limits + np.minimum(limits, other_side)) / 255
        errors = _CLIPPING_WEIGHT * cut + self._total * steps**2 / 12
        limit = self._peak * float(limits[errors.argmin()]) / top
        return max(self._low, -limit), min(self._high, limit)


def dtype_for(intervals: list[Interval], finest: float = 0) -> dnn.DType:
    """Kernels are fastest with a zero point of 0, so there is another only where it gains much."""
    low, high = min(each[0] for each in intervals), max(each[1] for each in intervals)
    scales = (high - low) / 255, max(-low, high) / 127
    scale, symmetric = (max(each, finest, SMALLEST_SCALE) for each in scales)
    if symmetric <= _MOST_LOST_TO_SYMMETRY * scale:
        return dnn.qint8(symmetric)
    return dnn.quint8(scale, round(-low / scale))


def float8_for(intervals: list[Interval]) -> dnn.DType:
    peak = max(max(-low, high) for low, high in intervals)
    scale = _FLOAT8_HEADROOM * peak / dnn.qfloat8_e4m3(1).highest
    return dnn.qfloat8_e4m3(max(scale, SMALLEST_SCALE))
