"""Rounding an inner product's weights to levels with a scale for each group of inputs.

The 4-bit method is GPTQ (Frantar et al., 2022): inputs are rounded one after another, and each
makes up for the errors of those before it, as far as the calibration data correlates them. The
bias makes up for the mean error, so only the inputs' variation counts here.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.quantization.rounding import round_in_turn
from plugdnn.graph.quantization.weights import finite_weights

GROUP_SIZE, GROUP_SIZE_OF_BYTES = 32, 128
_HIGHEST = 15
_MOST_CORRELATED = 4096  # Inputs are correlated in blocks of this many, which bounds the memory.
_SHRINKINGS = (1.0, 0.95, 0.9, 0.85, 0.8)  # of a group's range
_DAMPING, _MOST_TRUST = 0.01, 0.99
_FEWEST_ROWS = 16
_LARGEST_SQUARE = 1e25  # Rows beyond it, or with a NaN, would overflow the sums.
_CHUNK = 1 << 18  # weights that stay in the cache


class Moments:
    """The mean of a layer's input, and its covariance in blocks along the diagonal."""

    def __init__(self, inputs: int) -> None:
        size = -(-inputs // -(-inputs // _MOST_CORRELATED))
        self.spans = [slice(start, min(start + size, inputs)) for start in range(0, inputs, size)]
        self._products = [np.zeros((s.stop - s.start,) * 2, np.float32) for s in self.spans]
        self._mean, self._rows = np.zeros(inputs, np.float32), 0

    @property
    def mean(self) -> Values:
        """Zeros if there were too few rows to tell."""
        return self._mean * (self._rows >= _FEWEST_ROWS)

    def add(self, x: Values) -> None:
        rows = x.reshape(-1, x.shape[-1])
        with np.errstate(all="ignore"):
            rows = rows[np.einsum("ij,ij->i", rows, rows) < _LARGEST_SQUARE]
        if not len(rows):
            return
        # Chan's update: one more row accounts for the distance between the two means.
        mean, share = rows.mean(0), len(rows) / (self._rows + len(rows))
        centred = np.vstack([rows - mean, (mean - self._mean) * (self._rows * share) ** 0.5])
        for span, products in zip(self.spans, self._products, strict=True):
            products += centred[:, span].T @ centred[:, span]
        self._mean += (mean - self._mean) * share
        self._rows += len(rows)

    def covariances(self, is_correlated: bool) -> Iterator[Values]:
        """Positive definite, with a mean diagonal of about 1. Few rows make correlations unsure."""
        for products in self._products:
            squares = np.diag(products).astype(np.float64)
            trust = is_correlated * self._rows / (self._rows + len(products) / 2)
            unit = squares.mean() or 1.0
            block = products * np.float64(min(trust, _MOST_TRUST) / unit)
            np.fill_diagonal(block, squares / unit + _DAMPING)
            yield block


def in_nibbles(layer: Node, moments: Moments, is_correlated: bool) -> Node:
    """quint4 weights. Unless `is_correlated`, each is rounded by itself."""
    w, blocks = finite_weights(layer), list(moments.covariances(is_correlated))
    importance = np.concatenate([np.diag(block) for block in blocks]).astype(np.float32)
    rows = max(_CHUNK // w.shape[1], 1)
    grids = [_best_grids(w[first : first + rows], importance) for first in range(0, len(w), rows)]
    scale, zero_point = (np.concatenate(tables) for tables in zip(*grids, strict=True))
    levels, steps, zeros = np.empty(w.shape[::-1], np.uint8), scale.T.copy(), zero_point.T.copy()

    def nearest(inputs: Values, place: int, targets: Values) -> Values:
        step, zero = (table[inputs[place] // GROUP_SIZE] for table in (steps, zeros))
        levels[inputs[place]] = level = np.clip(np.rint(targets / step) + zero, 0, _HIGHEST)
        return np.asarray((level - zero) * step)

    for span, block in zip(moments.spans, blocks, strict=True):
        # The largest inputs are rounded first, while there are most others to make up for them.
        order = np.argsort(np.diag(block), kind="stable")
        inputs = span.start + order
        with np.errstate(over="ignore"):
            round_in_turn(w.T[inputs], block[order][:, order], partial(nearest, inputs))
    dtype = dnn.quint4(scale, zero_point, group_size=GROUP_SIZE)
    return ops.constant(np.ascontiguousarray(levels.T), dtype, layer.inputs["w"].name)


def in_bytes(layer: Node) -> Node:
    """Symmetric qint8 weights, each rounded to the nearest level."""
    w = finite_weights(layer)
    groups = _in_groups(w, GROUP_SIZE_OF_BYTES)
    scale = _storable(np.abs(groups).max(2, keepdims=True) / 127)
    levels = np.rint(groups / scale).clip(-127, 127).reshape(len(w), -1)[:, : w.shape[1]]
    dtype = dnn.qint8(scale[..., 0], group_size=GROUP_SIZE_OF_BYTES)
    return ops.constant(levels.astype(np.int8), dtype, layer.inputs["w"].name)


def _in_groups(w: Values, size: int) -> Values:
    return np.pad(w, ((0, 0), (0, -w.shape[1] % size))).reshape(len(w), -1, size)


def _storable(scales: Values) -> Values:
    """Rounded to float16 where that is close, so that the file can hold them in two bytes."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16).astype(np.float32)
    rounded = np.where(np.abs(halves - scales) <= scales / 64, halves, scales)
    return np.where(scales == 0, np.float32(1), np.maximum(rounded, np.finfo(np.float32).tiny))


def _best_grids(w: Values, importance: Values) -> tuple[Values, Values]:
    """Each group's scale and zero point: those with the least error, weighted by `importance`."""
    # NumPy is quickest with the short axis outermost.
    groups = _in_groups(w, GROUP_SIZE).transpose(2, 0, 1).copy()
    weighting = _in_groups(importance[None], GROUP_SIZE).transpose(2, 0, 1).copy()
    low, high = groups.min(0, initial=0), groups.max(0, initial=0)
    trials = []
    for shrinking in _SHRINKINGS:
        scale = _storable((high / _HIGHEST - low / _HIGHEST) * np.float32(shrinking))
        zero_point = np.rint(_HIGHEST / 2 - (high + low) / 2 / scale).clip(0, _HIGHEST)
        exact = groups / scale
        errors = np.clip(np.rint(exact), -zero_point, _HIGHEST - zero_point) - exact
        trials.append((shrinking**2 * (errors * errors * weighting).sum(0), scale, zero_point))
    costs, scales, zero_points = (np.stack(each) for each in zip(*trials, strict=True))
    best = costs.argmin(0)[None]
    return np.take_along_axis(scales, best, 0)[0], np.take_along_axis(zero_points, best, 0)[0]
