"""Bias correction. A layer is linear, so its mean output follows from its mean input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from plugdnn.graph.ir import Node
from plugdnn.graph.quantization import weights
from plugdnn.graph.quantization.interpreter import Run, Values
from plugdnn.graph.quantization.lowering import has_plain_bias
from plugdnn.graph.sizes import evaluate


def is_correctable(layer: Node) -> bool:
    return layer.op in ("conv", "conv_transpose", "inner_product") and has_plain_bias(layer)


def mean_input(layer: Node, run: Run) -> Values:
    """(channels, taps): the mean, over all outputs, of the value that each weight meets."""
    x, channels, taps = layer.x, weights.channel_axis(layer), layer.inputs["w"].data.shape[2:]
    shape = run.get(x).shape
    if 0 in shape:
        return np.zeros((shape[channels], int(np.prod(taps))))
    if run.is_large(x):  # Its border then counts for little.
        means = run.reduced(x, "mean", [channels]).ravel()
        means = means.reshape(*(1,) * len(taps), -1)
    else:
        levels = np.moveaxis(run.stored(x), channels, -1)
        levels = levels if taps else levels.reshape(-1, shape[-1])
        means = (levels.mean(0, dtype=np.float32) - x.dtype.zero_point) * x.dtype.scale
    for axis, count in enumerate(taps):
        shares = _tap_shares(layer, axis, count, shape[2 + axis], run)
        shares = shares if len(means) == shape[2 + axis] else shares.sum(1, keepdims=True)
        means = np.moveaxis(np.tensordot(shares, means, 1), 0, -1)
    return np.asarray(means.reshape(len(means), -1), np.float32)


def _tap_shares(layer: Node, axis: int, taps: int, size: int, run: Run) -> Values:
    """(taps, size): each input pixel's share in a tap's mean. Padding takes the rest."""
    outputs = evaluate(layer.shape[2 + axis], run.sizes)
    is_transposed = layer.op == "conv_transpose"
    starts = np.arange(size if is_transposed else outputs) * layer["stride"][axis]
    starts -= evaluate(layer["padding"][axis][0], run.sizes)
    places = starts + np.arange(taps)[:, None] * layer["dilation"][axis]
    is_inside = (places >= 0) & (places < (outputs if is_transposed else size))
    if is_transposed:
        return np.asarray(is_inside / max(outputs, 1), np.float32)
    shares = np.zeros((taps, size), np.float32)
    shares[np.nonzero(is_inside)[0], places[is_inside]] = 1 / max(outputs, 1)
    return shares


def mean_outputs(layer: Node, w: Values, inputs: Sequence[Values]) -> Values:
    """(pieces, output channels), from the result of `mean_input` for each piece."""
    w = weights.grouped(layer, w)
    groups, outputs = w.shape[:2]
    x = np.stack(inputs, -1).reshape(groups, -1, len(inputs))
    return np.asarray(w.reshape(groups, outputs, -1) @ x).reshape(-1, len(inputs)).T


def correction(
    layer: Node, quantised: weights.Quantised, expected: Values, inputs: Sequence[Values]
) -> Values:
    """What to add to the bias. It shrinks where the pieces disagree, as with one odd sample."""
    levels = weights.real_weights(layer.with_inputs(w=quantised.levels))
    actual = mean_outputs(layer, levels, inputs)
    errors = expected - actual * (1 if quantised.factors is None else quantised.factors)
    mean = errors.mean(0, dtype=np.float64)
    if len(errors) > 1:
        uncertainty = errors.var(0, ddof=1, dtype=np.float64) / len(errors)
        mean *= np.maximum(1 - uncertainty / np.maximum(mean**2, 1e-300), 0)
    return np.where(np.isfinite(mean), mean, 0)
