"""Rounding weights in turn, and a convolution's so that their errors cancel on calibration data.

Neighbouring pixels are alike, so a filter's rounding errors add up, and pooling does not average
them out. As in GPTQ (Frantar et al., 2022), the weights of a filter are rounded one after another,
and each makes up for those before it, as far as their inputs are correlated. The bias makes up for
the mean error, so only the inputs' variation counts here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.quantization import weights
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.interpreter import Run, Values
from plugdnn.graph.sizes import evaluate

_PATCHES = 2048
_BLOCK = 192  # Only so many weights of a filter make up for each other, which keeps it cheap.
_MOST_PRODUCTS = 1 << 22
_DAMPING = 0.02  # of the mean variance. It bounds how far the weights of a quiet channel can move.
_SUMS_ERROR = 1e-3  # More than float32 sums can lose, so that a covariance stays positive definite.
_STEP = 64  # inputs whose errors are passed on in one product


def round_in_turn(
    w: Values, covariance: Values, nearest: Callable[[int, Values], Values]
) -> Values:
    """The errors of weights (..., inputs, outputs), which are rounded from the last input back.

    `nearest(i, targets)` gives the values that input i can have. With covariance = L D L^T, where L
    has ones on its diagonal, the outputs' error is least if i takes over L[j, i] of j's error.
    """
    upper = np.linalg.cholesky(covariance).swapaxes(-1, -2)
    shares = np.ascontiguousarray(upper / np.einsum("...ii->...i", upper)[..., None], np.float32)
    errors = np.array(w, np.float32, order="C")  # Each row is its weights until it is rounded.
    for stop in range(w.shape[-2], 0, -_STEP):
        start = max(stop - _STEP, 0)
        owed = shares[..., start:stop, stop:] @ errors[..., stop:, :]
        for i in reversed(range(start, stop)):
            recent = shares[..., i, None, i + 1 : stop] @ errors[..., i + 1 : stop, :]
            row = errors[..., i, :]
            row -= nearest(i, row + owed[..., i - start, :] + recent[..., 0, :])
    return errors


class Covariance:
    """Of the patches that a layer's filters meet, in blocks of whole channels."""

    def __init__(self, layer: Node, ranges: Ranges, pieces: int) -> None:
        self._layer, self._count = layer, math.ceil(_PATCHES / pieces)
        self._low, self._high = ranges.low.astype(np.float32), ranges.high.astype(np.float32)
        self._sums = np.zeros(_block_shape(layer), np.float32)
        self._products = np.zeros((*self._sums.shape, self._sums.shape[2]), np.float32)
        self._random, self._patches = np.random.default_rng(0), 0

    def add(self, run: Run) -> None:
        x, y = self._layer.x, self._layer
        if run.is_large(x) or 0 in (*run.get(x).shape, *run.get(y).shape):
            return
        patches = self._drawn(run)
        blocks = self._in_blocks(patches.reshape(len(patches), len(self._sums), -1).swapaxes(0, 1))
        self._sums += blocks.sum(2)
        self._products += blocks.swapaxes(2, 3) @ blocks
        self._patches += len(patches)

    def _drawn(self, run: Run) -> Values:
        """(patches, channels, *window) at random outputs, scaled to at most 1."""
        layer = self._layer
        samples, _, *pixels = run.get(layer).shape
        total = samples * math.prod(pixels)
        drawn = self._random.choice(total, min(self._count, total), replace=False)
        sample, *places = np.unravel_index(
            drawn.reshape(-1, *[1] * len(pixels)), (samples, *pixels)
        )
        x, is_inside = np.moveaxis(run.stored(layer.x), 1, -1), np.ones((), bool)
        window: Sequence[Values] = np.indices(layer.inputs["w"].data.shape[2:], sparse=True)
        for axis, taps in enumerate(window):
            before = evaluate(layer["padding"][axis][0], run.sizes)
            place = places[axis] * layer["stride"][axis] + taps * layer["dilation"][axis] - before
            places[axis] = place.clip(0, x.shape[1 + axis] - 1)
            is_inside = is_inside & (place == places[axis])
        patches: Values = x[sample, *places].clip(self._low, self._high)  # Odd samples lie outside.
        patches /= max(self._high.max(), -self._low.min())
        patches *= is_inside[..., None]
        return np.moveaxis(patches, -1, 1)

    def _in_blocks(self, rows: Values) -> Values:
        """From (groups, rows, a filter's weights) to (groups, blocks, rows, a block's weights)."""
        groups, blocks, size = self._sums.shape
        if missing := blocks * size - rows.shape[2]:
            rows = np.pad(rows, ((0, 0), (0, 0), (0, missing)))
        return rows.reshape(groups, -1, blocks, size).swapaxes(1, 2)

    def _damped(self) -> Values:
        """For each group and block."""
        count, size = max(self._patches, 1), self._sums.shape[2]
        means = self._sums.astype(np.float64) / count
        covariance = self._products / count - means[..., None] * means[..., None, :]
        diagonal = np.einsum("...ii->...i", covariance)
        variances = np.maximum(diagonal, 0)
        damping = _DAMPING * variances.mean((1, 2), keepdims=True) + 1e-20
        covariance *= count / (count + size / 2)  # Few patches make correlations unsure.
        diagonal[...] = variances + damping + _SUMS_ERROR * (variances + means**2)
        return np.asarray(covariance)

    def rounded(self, nearest: weights.Quantised) -> weights.Quantised:
        """With the same scales as the weights that were rounded to the nearest level."""
        w, dtype = weights.grouped(self._layer), nearest.levels.dtype
        filters = w.reshape(*w.shape[:2], -1) / np.reshape(dtype.scale, (len(w), -1, 1))
        exact, most = self._in_blocks(filters).swapaxes(2, 3).astype(np.float32), dtype.highest
        errors = round_in_turn(
            exact, self._damped(), lambda _, row: weights.nearest(row, dtype).clip(-most, most)
        )
        levels = weights.nearest(exact - errors, dtype).astype(dtype.unpacked).transpose(0, 3, 1, 2)
        levels = levels.reshape(*w.shape[:2], -1)[..., : filters.shape[2]]
        data = np.ascontiguousarray(weights.ungrouped(self._layer, levels))
        return weights.Quantised(ops.constant(data, dtype, nearest.levels.name))


def covariances(
    layers: Iterable[Node], ranges: Mapping[Node, Ranges], pieces: int
) -> dict[Node, Covariance]:
    """For the convolutions with float weights, less those with huge filters."""
    found = {}
    for layer in layers:
        if layer.op == "conv" and layer.inputs["w"].dtype.is_float and layer.x in ranges:
            groups, blocks, size = _block_shape(layer)
            is_small = size <= _BLOCK and groups * blocks * size**2 <= _MOST_PRODUCTS
            if is_small and ranges[layer.x].axis == 1:
                found[layer] = Covariance(layer, ranges[layer.x], pieces)
    return found


def _block_shape(layer: Node) -> tuple[int, int, int]:
    """Groups, blocks of a group, and weights of a block."""
    _, inputs, *window = layer.inputs["w"].data.shape
    taps = math.prod(window)
    blocks = math.ceil(inputs / max(_BLOCK // taps, 1))
    return layer["groups"], blocks, math.ceil(inputs / blocks) * taps
