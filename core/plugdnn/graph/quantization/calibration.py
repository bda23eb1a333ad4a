"""The range of each channel of each tensor, over all batches, in bounded memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from plugdnn import ArgumentError
from plugdnn.graph.ir import LEAVES, PRODUCTS, Graph, Node
from plugdnn.graph.quantization.interpreter import SAMPLED_VALUES, Batch, Interpreter, Run, Values
from plugdnn.graph.sizes import symbols

_MOST_ODD = 16
_ODD_ONE_IN = 32  # Samples that are more common than this are not odd.
_ODD_RATIO = 3  # An odd sample's peak is this many times that of every usual sample.
_WAKING_RATIO = 2  # A sample wakes a channel if it peaks this much higher there than any other.


@dataclass(frozen=True)
class Ranges:
    """For each channel. `low` is at most 0, and `high` at least 0."""

    axis: int | None
    low: Values
    high: Values
    mean: Values
    square: Values  # the mean of the squares
    rows: int  # how many values of each channel were seen
    # The highest peak of a channel that only one sample woke. New data may wake any other as far.
    waking: float = 0

    @property
    def peak(self) -> Values:
        return np.maximum(-self.low, self.high)

    @property
    def step(self) -> float:
        """Between levels that cover all channels."""
        return float(self.high.max() - self.low.min()) / 255

    def divided(self, gain: Values) -> Ranges:
        low, high, mean = self.low / gain, self.high / gain, self.mean / gain
        return replace(self, low=low, high=high, mean=mean, square=self.square / gain**2)


class Observer:
    """The samples with the highest peaks are held apart, until it is known whether they are odd."""

    def __init__(self, node: Node, axis: int | None, batch: Set[str]) -> None:
        self._node = node
        self._axis = axis if axis is not None and isinstance(node.shape[axis], int) else None
        batched = (a for a, size in enumerate(node.shape) if batch & symbols(size))
        self._sample_axis = next(batched, 0)
        # (samples, 2, channels). The last two are the highest and second highest of all the rest.
        self._extremes: Values | None = None
        self._sums: Values | float = 0.0
        self._samples = self._rows = self._summed = 0

    def add(self, run: Run) -> bool:
        """Whether all the values are finite."""
        node, kept = self._node, (self._sample_axis, self._axis)
        lows = highs = values = run.thinned(node, self._axis)
        if not values.size:
            return True
        if run.is_large(node):
            lows, highs = run.reduced(node, "min", kept), run.reduced(node, "max", kept)
        lows, highs = (self._as_rows(each, run.batch.samples) for each in (lows, highs))
        extremes = np.stack([-lows.min(1), highs.max(1)], 1)
        if not np.isfinite(extremes).all():
            return False
        self._samples += len(extremes)
        self._rows += math.prod(run.get(node).shape) // extremes.shape[-1]
        if self._extremes is not None:
            extremes = np.concatenate([self._extremes, extremes])
        extremes = extremes[np.argsort(-extremes.max((1, 2)), kind="stable")]
        rest = np.sort(extremes[_MOST_ODD:], 0)[::-1]
        self._extremes = np.concatenate([extremes[:_MOST_ODD], rest[:2]])

        rows = self._as_rows(values, 1)[0]
        step = rows.size // SAMPLED_VALUES | 1  # An odd step meets all columns of most images.
        some = rows[::step].astype(np.float64)
        self._sums = self._sums + np.stack([some.sum(0), np.square(some).sum(0)])
        self._summed += len(some)
        return True

    def _as_rows(self, values: Values, samples: int) -> Values:
        """(samples, rows, channels)"""
        axis = self._axis
        if axis is None:
            values, axis = values[..., None], values.ndim
        if axis == self._sample_axis or values.shape[self._sample_axis] % samples:
            return np.moveaxis(values, axis, -1).reshape(1, -1, values.shape[axis])
        moved = np.moveaxis(values, (self._sample_axis, axis), (0, -1))
        return moved.reshape(samples, -1, values.shape[axis])

    def ranges(self) -> Ranges | None:
        """None if it was always zero, since then nothing is known of its range."""
        if self._extremes is None or not (peaks := self._extremes.max((1, 2)))[0]:
            return None
        most = min(max(self._samples // _ODD_ONE_IN, self._samples >= 8), _MOST_ODD)
        gaps = [n for n in range(1, most + 1) if 0 < _ODD_RATIO * peaks[n] < peaks[n - 1]]
        usual = np.maximum(self._extremes[max(gaps, default=0) :], 0).astype("f8")
        below, above = usual.max(0)
        mean, square = np.asarray(self._sums) / self._summed
        peak = np.maximum(below, above)
        mean, square = mean.clip(-peak, peak), square.clip(0, peak**2)
        return Ranges(self._axis, -below, above, mean, square, self._rows, _waking(usual))


def _waking(extremes: Values) -> float:
    if len(extremes) < 2:
        return 0
    second, first = np.sort(extremes.max(1), 0)[-2:]
    return float(first[first > _WAKING_RATIO * second].max(initial=0))


def calibrate(
    graph: Graph,
    batches: Iterable[Batch],
    axes: Mapping[Node, int | None],
    interpreter: Interpreter,
) -> dict[Node, Ranges]:
    """The ranges of the nodes in `axes`, less those that the data says nothing about."""
    floats = {node: None for node in graph.inputs if node.dtype.is_float}
    leading = symbols(tuple(node.shape[:1] for node in graph.inputs))
    observers = {n: Observer(n, axis, leading) for n, axis in {**floats, **axes}.items()}
    unbounded = set()
    for batch in batches:
        run = Run(interpreter, graph, batch)
        for node in filter(observers.__contains__, run.walk(graph)):
            if observers[node].add(run) or node not in axes:
                continue
            unbounded.add(node)  # as masked scores are, which stay in float
            if any(user.op in PRODUCTS and user.x is node for user in graph.users[node]):
                raise ArgumentError(
                    f"calibration gives NaN or infinity in {node.name or node.op!r}. Check the "
                    "batches, or name the layers that read it in keep_float."
                )
    found = {node: observer.ranges() for node, observer in observers.items()}
    unseen = unbounded | _only_from(graph, {node for node in floats if found[node] is None})
    return {n: ranges for n in axes if (ranges := found[n]) is not None and n not in unseen}


def _only_from(graph: Graph, inputs: set[Node]) -> set[Node]:
    """The nodes that depend on these inputs and on no other. Their values were only biases."""
    nodes = set(inputs)
    for node in graph.nodes:
        sources = [n for n in node.inputs.values() if n.op == "input" or n.op not in LEAVES]
        if sources and nodes.issuperset(sources):
            nodes.add(node)
    return nodes
