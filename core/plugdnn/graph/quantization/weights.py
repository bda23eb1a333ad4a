"""A layer's weights in one form for all kinds of layer, and their quantisation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

import plugdnn as dnn
from plugdnn.backend import QuantisedFamily
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import Node
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.weighted import weights_of

SMALLEST_SCALE = 1e-15  # The product of two scales must stay a normal float32.


def channel_axis(layer: Node) -> int:
    """That of its input and of its output."""
    return 1 if layer.op in ("conv", "conv_transpose") else layer.rank - 1


def along(vector: Values, rank: int, axis: int) -> Values:
    return vector.reshape([-1 if each == axis else 1 for each in range(rank)])


def real_weights(layer: Node) -> Values:
    return folding.real_values(weights_of(layer)).astype(np.float32, copy=False)


def finite_weights(layer: Node) -> Values:
    if not np.isfinite(w := real_weights(layer)).all():
        raise dnn.ArgumentError(
            f"the weights of {layer.name!r} hold NaN or infinity. Name the layer in keep_float."
        )
    return w


def grouped(layer: Node, w: Values | None = None) -> Values:
    """The weights as (groups, outputs of a group, inputs of a group, taps)."""
    w = real_weights(layer) if w is None else w
    groups = layer.attributes.get("groups", 1)
    w = w.reshape(groups, len(w) // groups, w.shape[1], -1)
    return w.swapaxes(1, 2) if layer.op == "conv_transpose" else w


def ungrouped(layer: Node, w: Values) -> Values:
    w = w.swapaxes(1, 2) if layer.op == "conv_transpose" else w
    return w.reshape(weights_of(layer).data.shape)


def nearest(levels: Values, dtype: dnn.DType) -> Values:
    """The nearest integers or FP8 values, as floats. Integers are not clipped."""
    if not dtype.is_float8:
        return np.asarray(np.rint(levels))
    return levels.clip(dtype.lowest, dtype.highest).astype(dtype.unpacked).astype(np.float32)


class Quantised(NamedTuple):
    levels: Node
    factors: Values | None = None  # one for each output channel, by which to multiply the sums


def quantised(layer: Node, family: QuantisedFamily = dnn.qint8) -> Quantised:
    """Symmetric, with a scale for each output channel, or for each row of a table."""
    given = weights_of(layer)
    if given.dtype.is_quantised:
        return Quantised(given)
    w, factors, unit = finite_weights(layer), None, family(1)
    if layer.op == "matmul":
        axis = w.ndim - 1
        scales = _scales(np.abs(w).max(tuple(range(axis))), unit)
        levels = w / scales
    else:
        axis, w = int(layer.op == "conv_transpose"), grouped(layer, w)
        scales = _scales(np.abs(w).max((2, 3), keepdims=True), unit)
        levels = ungrouped(layer, w / scales)
    scales = scales.reshape(-1)
    if layer.op == "conv_transpose" and layer["groups"] > 1:
        # The operator's scales run along an axis that all groups share.
        scales, factors = scales.max(), scales / scales.max()
    levels = nearest(levels, unit).astype(unit.unpacked)
    return Quantised(ops.constant(levels, family(scales, axis=axis), given.name), factors)


def _scales(peaks: Values, unit: dnn.DType) -> Values:
    return np.maximum(peaks / np.float32(unit.highest), np.float32(SMALLEST_SCALE))
