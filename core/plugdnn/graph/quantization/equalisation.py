"""Equalise channels between each layer's input and its weights, where that lowers its error.

A depthwise layer in effect gets a scale for each input channel. For a linear layer this is
SmoothQuant, with the exponent that is best for that layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from plugdnn.graph.ir import Graph, Node, transform
from plugdnn.graph.quantization import rescaling, storage, weights
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.interpreter import Values

_EXPONENTS = (0.25, 0.5, 0.75, 1.0)
# Errors here are variances of the rounding noise, relative to the signal's.
_LEAST_SAVED = 1e-5
_LEAST_SAVED_AT_A_COST = 1e-3
# A quiet channel may wake up. So it gets room for this share of the median peak, divided by the
# square root of the number of values that were seen.
_ROOM = 48
_LEAST_ROOM = 0.02


class Equalised(NamedTuple):
    graph: Graph
    nodes: dict[Node, Node]  # the new one for each old one
    ranges: dict[Node, Ranges]
    float_tensors: list[Node]  # whose channels are equalised only as they are quantised


def equalise(
    graph: Graph, ranges: Mapping[Node, Ranges], layers: Collection[Node], stored: Collection[Node]
) -> Equalised:
    readers: dict[Node, list[Node]] = defaultdict(list)
    for layer in layers:
        if layer.op != "gather":
            readers[layer.x].append(layer)
    gains: dict[Node, Values] = {}
    late: dict[Node, Values] = {}  # for inputs that are divided in a step of their own
    # A later layer comes first, since it may read a concatenation of what earlier ones read.
    tensors = [node for node in reversed(graph.nodes) if node in ranges]
    for x in sorted(tensors, key=lambda node: (_is_pooled(node), node not in readers)):
        axis, channels = ranges[x].axis, len(ranges[x].low)
        if x in gains or axis is None or channels < 2:
            continue
        if not all(_takes_gains(layer, axis) for layer in readers.get(x, ())):
            continue
        noises = [_Noise(ranges[x], each) for each in readers.get(x, ())] or [_Noise(ranges[x])]
        if _saved(noises, gain := _best_gain(ranges[x], noises)) < _LEAST_SAVED:
            continue
        labels = rescaling.spread(graph, x, axis, channels)
        if labels is not None and all(
            node not in gains
            and (node not in ranges or rescaling.varies_only_along(each, ranges[node].axis))
            for node, each in labels.items()
        ):
            for node in labels.keys() & ranges.keys() - {x}:
                if not _is_pooled(node):
                    gain = _harmless_to(ranges[node], labels[node].ravel(), gain)
            if costly := rescaling.costly(graph, labels):
                gain = _for_coarse_activations(ranges[x], gain, costly)
            if not costly or _saved(noises, gain) > _LEAST_SAVED_AT_A_COST:
                gains |= {node: np.append(gain, 1)[each] for node, each in labels.items()}
        elif x in readers and (
            _is_converted(x, stored) or _saved(noises, gain) > _LEAST_SAVED_AT_A_COST
        ):
            late[x] = weights.along(gain, x.rank, axis)
    late = {x: gain for x, gain in late.items() if x not in gains}
    return _apply(graph, ranges, gains, late, layers)


def _is_pooled(x: Node) -> bool:
    """A gate's input shares its gains with the tensor that is gated, which needs them more."""
    x = storage.same_values(x)
    return x.op == "reduce" or (x.op == "pool" and "output_size" in x.attributes)


def _takes_gains(layer: Node, axis: int) -> bool:
    w = layer.inputs.get("w")
    return w is not None and w.dtype.is_float and weights.channel_axis(layer) == axis


def _is_converted(x: Node, stored: Collection[Node]) -> bool:
    """Whether quantising it takes a pass anyway. That of an input may have to transpose as well."""
    x = storage.behind_views(x)
    return x not in stored and x.op != "input"


def _harmless_to(other: Ranges, labels: Values, gain: Values) -> Values:
    """A tensor that shares the gains may be loud where this one is quiet, as before a ReLU."""
    least = np.zeros(len(gain) + 1)
    least[labels] = other.peak / max(other.peak.max(), 1e-300) * gain.max()
    return np.asarray(np.maximum(gain, least[:-1]))


def _for_coarse_activations(ranges: Ranges, gain: Values, writers: Sequence[Node]) -> Values:
    """Gains from 1 on, which give no channel finer levels than a coarse activation can fill."""
    finest = max(map(rescaling.finest_coarse_scale, writers))
    if not 0 < finest <= ranges.step:  # There is no coarse form to keep.
        return gain
    gain = np.maximum(gain, finest / ranges.divided(gain).step)
    return np.asarray(gain / gain.min())


def _saved(noises: Sequence[_Noise], gain: Values) -> float:
    return sum(noise(np.ones_like(gain)) - noise(gain) for noise in noises)


def _best_gain(ranges: Ranges, noises: Sequence[_Noise]) -> Values:
    peak = ranges.peak
    room = np.clip(_ROOM / np.sqrt(ranges.rows), _LEAST_ROOM, 1)
    peak = np.maximum(peak, max(room * np.median(peak[peak > 0]), ranges.waking))
    columns = np.max([noise.columns for noise in noises], 0)
    columns = np.maximum(columns, max(columns.max() / 64, 1e-30))
    options = [np.ones_like(peak), *(peak**power / columns ** (1 - power) for power in _EXPONENTS)]
    best = min(options, key=lambda gain: sum(noise(gain) for noise in noises))
    # Gains of about 1 keep 16-bit weights and tensors within their range.
    return np.asarray(best / np.exp(np.log(best).mean()))


class _Noise:
    """Predicts a layer's error. With no layer, every channel of the tensor counts alike."""

    def __init__(self, ranges: Ranges, layer: Node | None = None) -> None:
        self._ranges, self._peaks, self._taps = ranges, None, 1
        if layer is None:
            typical = np.median(ranges.square[ranges.square > 0]) if ranges.square.any() else 1
            self._energy = 1 / np.maximum(ranges.square, typical / 4)
            self.columns = np.ones_like(self._energy)
        else:
            w = weights.grouped(layer)
            self._peaks, self._taps = np.abs(w).max(3), w.shape[3]
            self._energy = np.einsum("goit,goit->gi", w, w).ravel().astype(np.float64)
            self.columns = self._peaks.max(1).ravel().astype(np.float64)
        variance = np.maximum(ranges.square - ranges.mean**2, ranges.square / 100)
        self._signal = max(float(self._energy @ variance), 1e-300)

    def __call__(self, gain: Values) -> float:
        x = self._ranges.divided(gain)
        noise = x.step**2 * (self._energy @ gain**2)
        if self._peaks is not None:
            groups = len(self._peaks)
            scaled = self._peaks * gain.reshape(groups, 1, -1).astype(np.float32)
            steps = scaled.max(2).astype(np.float64) / 127
            noise += self._taps * (np.square(steps).sum(1) @ x.square.reshape(groups, -1).sum(1))
        return float(noise / 12 / self._signal)


def _apply(
    graph: Graph,
    ranges: Mapping[Node, Ranges],
    gains: Mapping[Node, Values],
    late: Mapping[Node, Values],
    layers: Collection[Node],
) -> Equalised:
    nodes: dict[Node, Node] = {}
    divided: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node:
        given = {role: gains[each] for role, each in old.inputs.items() if each in gains}
        if old in layers and old.x in late:
            if old.x not in divided:
                divided[old.x] = rescaling.multiplied(node.x, 1 / late[old.x], node.name)
            node, given = node.with_inputs(x=divided[old.x]), given | {"x": late[old.x]}
        if given or old in gains:
            node = rescaling.rescaled(node, given, gains.get(old))
        nodes[old] = node
        return node

    equalised = transform(graph, change)
    new = {
        nodes[node]: each.divided(gains[node].ravel()) if node in gains else each
        for node, each in ranges.items()
    }
    new |= {node: ranges[x].divided(late[x].ravel()) for x, node in divided.items()}
    return Equalised(equalised, nodes, new, [nodes[x] for x in divided])
