"""Bias correction: each layer makes up for the mean error of the roundings since the layer before.

Errors that come through earlier layers are left alone. They are in proportion to the signal, and
most values before a ReLU are negative. To match their mean would lower the few positive ones, the
next layer would do so again, and a deep network's signal would fade.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from plugdnn import DType
from plugdnn.graph.ir import LEAVES, Node
from plugdnn.graph.quantization import rescaling, weights
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.interpreter import SAMPLED_VALUES, Run, Values
from plugdnn.graph.quantization.lowering import has_plain_bias
from plugdnn.graph.sizes import evaluate

_ROWS = 1024  # The mean of their rounding errors is known to a hundredth of a level.


class Biases:
    """Keeps the channels of some pixels or tokens of each tensor, and rounds those on the host."""

    def __init__(self, layers: Collection[Node], ranges: Mapping[Node, Ranges], pieces: int):
        self._ranges, self._count = ranges, math.ceil(_ROWS / pieces)
        self._random = np.random.default_rng(0)
        self._coverages: dict[Node, list[Values]] = {
            layer: []
            for layer in layers
            if layer.op in ("conv", "conv_transpose", "inner_product")
            and has_plain_bias(layer)
            and self._has_channels(layer.x, weights.channel_axis(layer))
        }
        self._axes = {node: each.axis for node, each in ranges.items() if each.axis is not None}
        gates = (_source(node)[1] for node, axis in self._axes.items() if axis == 1)
        self._axes = {gate: 1 for gate in gates if gate and gate not in ranges} | self._axes
        self._rows: dict[Node, list[Values]] = defaultdict(list)

    def __contains__(self, layer: Node) -> bool:
        """Whether it can be corrected."""
        return layer in self._coverages

    def _has_channels(self, node: Node, axis: int) -> bool:
        return node in self._ranges and self._ranges[node].axis == axis

    def observe(self, node: Node, run: Run) -> None:
        if node in self._coverages:
            self._coverages[node].append(_coverage(node, run.sizes))
        if (axis := self._axes.get(node)) is None:
            return
        values = np.moveaxis(run.thinned(node, axis, SAMPLED_VALUES), axis, -1)[None]
        total = math.prod(values.shape[:-1])
        places = self._random.choice(total, min(self._count, total), replace=False)
        rows = values[np.unravel_index(places, values.shape[:-1])]
        if ranges := self._ranges.get(node):  # Odd samples lie outside, and must not set a mean.
            rows = rows.clip(ranges.low, ranges.high).astype(np.float32)
        self._rows[node].append(rows)

    def correction(
        self, layer: Node, quantised: weights.Quantised, x: DType, stored: Mapping[Node, DType]
    ) -> Values:
        """What to add to the float layer's bias, once it reads `x` and these tensors are int8."""
        taps = np.mean(self._coverages[layer], 0)

        def mean_output(w: Values, mean_input: Values) -> Values:
            w = weights.grouped(layer, w)
            patch = np.multiply.outer(mean_input, taps).reshape(len(w), -1, 1).astype(np.float32)
            return np.asarray(w.reshape(*w.shape[:2], -1) @ patch, np.float64).ravel()

        mean = self._mean(layer.x)
        rounded = weights.real_weights(layer.with_inputs(w=quantised.levels))
        actual = mean_output(rounded, mean + self._error(layer.x, x, stored))
        actual *= 1 if quantised.factors is None else quantised.factors
        z = layer.inputs.get("z")
        if z and z.shape == layer.shape and self._has_channels(z, self._axes[layer.x]):
            actual += self._error(z, stored.get(z, z.dtype), stored)
        shift = mean_output(weights.real_weights(layer), mean) - actual
        return np.where(np.isfinite(shift), shift, 0)

    def offset(self, node: Node, dtype: DType) -> Values:
        """Its mean rounding error, in a shape that broadcasts. Later layers take that off."""
        if node not in self._ranges or (axis := self._ranges[node].axis) is None:
            return np.zeros((), np.float32)
        return weights.along(self._error(node, dtype, {}), node.rank, axis).astype(np.float32)

    def _mean(self, node: Node) -> Values:
        rows = np.concatenate(self._rows[node])
        return np.asarray(rows.sum(0, dtype=np.float64) / max(len(rows), 1))

    def _error(self, node: Node, dtype: DType, stored: Mapping[Node, DType]) -> Values:
        """The mean for each channel: from its own rounding, and from that of its source."""
        source, gate = _source(node)
        inherited = np.zeros(())
        if source and all(self._axes.get(each) == 1 for each in (node, source, gate) if each):
            inherited = self._error(source, stored.get(source, source.dtype), stored)
            inherited = inherited * (self._mean(gate) if gate else 1)
        rows = np.concatenate(self._rows[node]) + inherited.astype(np.float32)
        return np.asarray(inherited + _rounding_error(rows, dtype))


def _source(node: Node) -> tuple[Node | None, Node | None]:
    """The tensor of which it is an average or a gated copy, channel by channel, and that gate."""
    while node.op == "reshape" and node.x.shape[:2] == node.shape[:2]:
        node = node.x
    if node.op == "pool" and node["kind"] == "average":
        return node.x, None
    if node.op == "reduce" and node["kind"] == "mean" and min(node["axes"], default=0) > 1:
        return node.x, None
    if node.op == "elementwise" and (role := rescaling.gate_role(node)) is not None:
        gate = node.inputs[role]
        (source,) = (each for other, each in node.inputs.items() if other != role)
        is_computed = gate.op not in LEAVES and gate.dtype.is_float
        if is_computed and source.shape == node.shape and gate.rank == node.rank:
            return source, gate
    return None, None


def _rounding_error(rows: Values, dtype: DType) -> Values:
    """Less what may be chance. It is large for a steady channel, or one of a few levels."""
    if not dtype.is_quantised or len(rows) < 2:
        return np.zeros(rows.shape[1])
    levels = rows / np.float32(dtype.scale)
    errors = weights.nearest(levels, dtype) - levels
    mean, uncertainty = errors.mean(0, dtype=np.float64), errors.var(0, ddof=1) / len(rows)
    kept = np.maximum(1 - uncertainty / np.maximum(mean**2, 1e-300), 0)
    return np.asarray(mean * kept * dtype.scale)


def _coverage(layer: Node, sizes: Mapping[str, int]) -> Values:
    """For each tap, the share of the outputs for which it meets the input, and not padding."""
    shares, is_transposed = np.ones(()), layer.op == "conv_transpose"
    for axis, taps in enumerate(layer.inputs["w"].data.shape[2:]):
        size, outputs = (evaluate(node.shape[2 + axis], sizes) for node in (layer.x, layer))
        starts = np.arange(size if is_transposed else outputs) * layer["stride"][axis]
        starts -= evaluate(layer["padding"][axis][0], sizes)
        places = starts + np.arange(taps)[:, None] * layer["dilation"][axis]
        is_inside = (places >= 0) & (places < (outputs if is_transposed else size))
        shares = np.multiply.outer(shares, is_inside.sum(1) / max(outputs, 1))
    return shares.ravel()
