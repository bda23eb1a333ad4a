"""Builds the quantised graph for a choice of precisions, and measures it on the kept samples."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from plugdnn import DType, qfloat8_e4m3, qint8
from plugdnn.graph import ops
from plugdnn.graph.ir import LEAVES, Graph, Node, transform
from plugdnn.graph.quantization import lowering, rescaling, rounding, storage, weights
from plugdnn.graph.quantization.biases import Biases
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.clipping import Tails, dtype_for, float8_for
from plugdnn.graph.quantization.interpreter import SAMPLED_VALUES, Batch, Interpreter, Run, Values
from plugdnn.graph.quantization.measure import Measure
from plugdnn.graph.weighted import FLOAT, INT8, PER_ROW, WEIGHTS


@dataclass
class Choices:
    precisions: dict[Node, str]  # of each layer that can be quantised
    reasons: dict[Node, str] = field(default_factory=dict)  # of those that are not plain int8
    float_tensors: dict[Node, str] = field(default_factory=dict)  # with the reason
    float_readers: Collection[Node] = ()
    required: Collection[Node] = ()  # the tensors that must be int8 for the model to be exact

    def copy(self) -> Choices:
        copies = dict(self.precisions), dict(self.reasons), dict(self.float_tensors)
        return Choices(*copies, self.float_readers, self.required)


class Candidate(NamedTuple):
    graph: Graph
    choices: Choices
    errors: dict[str, float]  # of each output
    piece_errors: Values  # (pieces, outputs)

    @property
    def error(self) -> float:
        return max(self.errors.values())


class Builder:
    """Runs the float graph once on the pieces, and keeps what every candidate is compared with.

    With `is_float8`, the precisions INT8 and WEIGHTS stand for their FP8 counterparts.
    """

    def __init__(
        self,
        graph: Graph,
        ranges: Mapping[Node, Ranges],
        layers: Collection[Node],
        pieces: Sequence[Batch],
        interpreter: Interpreter,
        is_float8: bool = False,
    ) -> None:
        self.is_float8 = is_float8
        self.graph, self.pieces, self.interpreter = graph, pieces, interpreter
        self._weights: dict[Node, weights.Quantised] = {}
        tails = {node: Tails(each, may_clip=not is_float8) for node, each in ranges.items()}
        self.biases = Biases(layers, ranges, len(pieces))
        self._covariances = rounding.covariances(layers, ranges, len(pieces))
        self.expected: list[list[Values]] = []
        for piece in pieces:
            run = Run(interpreter, graph, piece)
            for node in run.walk(graph):
                if node in tails:
                    tails[node].add(run.thinned(node, ranges[node].axis, SAMPLED_VALUES))
                if node in self._covariances:
                    self._covariances[node].add(run)
                self.biases.observe(node, run)
            self.expected.append([run.stored(node) for node in graph.outputs.values()])
        self._intervals = {storage.same_values(n): each.interval() for n, each in tails.items()}
        self.measures = [
            Measure(node, [outputs[index] for outputs in self.expected])
            for index, node in enumerate(graph.outputs.values())
        ]

    def groups(self, choices: Choices) -> list[list[Node]]:
        """The tensors that are stored as int8. Those of a group have one dtype."""
        stored = storage.stored_as_int8(
            self.graph,
            {layer for layer, precision in choices.precisions.items() if precision == INT8},
            lambda node: node in self._intervals and node not in choices.float_tensors,
            choices.float_readers,
            choices.required,
        )
        return storage.sharing_a_scale(self.graph, stored)

    def dtype_of(self, group: Sequence[Node]) -> DType:
        writers = list(map(storage.same_values, group))
        if self.is_float8:
            return float8_for([self._intervals[node] for node in writers])
        # Clipping must not undo what the gains were chosen for.
        equalised = (node for node in writers if "attenuate" in node.attributes.get("post_ops", ()))
        finest = max(map(rescaling.finest_coarse_scale, equalised), default=0)
        return dtype_for([self._intervals[node] for node in writers], finest)

    def precisions(self, layer: Node, exact: bool) -> list[str]:
        """Those that a layer may have, from the lowest."""
        # FP8 has an exponent for each value already, so a scale for each row would add little.
        has_rows = lowering.has_rows(layer) and not self.is_float8
        return [INT8, *[PER_ROW] * has_rows, *[WEIGHTS, FLOAT] * (not exact)]

    def layer(
        self, old: Node, node: Node, precision: str, x: Node, stored: Mapping[Node, DType]
    ) -> Node:
        """The layer in this precision, with its bias corrected."""
        if precision == FLOAT:
            return node
        if old not in self._weights:
            self._weights[old] = weights.quantised(old, qfloat8_e4m3 if self.is_float8 else qint8)
            if covariance := self._covariances.pop(old, None):
                self._weights[old] = covariance.rounded(self._weights[old])
        if precision == INT8:
            x = x if x.dtype.is_quantised else ops.convert(x, self.dtype_of([old.x]))
            node = lowering.with_data(node, x)
        # Rows need more precision because of outliers, and those would set the mean.
        is_even = precision == INT8 or (precision == WEIGHTS and old.op != "inner_product")
        if is_even and old in self.biases:
            shift = self.biases.correction(old, self._weights[old], x.dtype, stored)
            node = lowering.with_bias_added(node, shift)
        return lowering.quantised_layer(node, precision, self._weights[old])

    def build(self, choices: Choices) -> Candidate:
        graph = self.graph
        dtypes = {node: self.dtype_of(group) for group in self.groups(choices) for node in group}

        def change(old: Node, given: Node) -> Node:
            if old.op in LEAVES:
                return given
            node = lowering.reading_int8(old, given, dtypes.get(old, old.dtype))
            if old in choices.precisions:
                return self.layer(old, node, choices.precisions[old], given.x, dtypes)
            return node

        built = transform(graph, change)
        outputs = {
            name: ops.convert(built.outputs[name], old.dtype) for name, old in graph.outputs.items()
        }
        built = replace(built, outputs=outputs)
        errors, samples = self._errors(built), [piece.samples for piece in self.pieces]
        each = zip(outputs, self.measures, zip(*errors, strict=True), strict=True)
        overall = {name: measure.overall(found, samples) for name, measure, found in each}
        by_piece = np.array([[rows.mean() for rows in piece] for piece in errors])
        return Candidate(built, choices, overall, by_piece)

    def _errors(self, graph: Graph) -> list[list[Values]]:
        """For each piece and output."""
        interpreter, errors = Interpreter(self.interpreter.device, self.interpreter.options), []
        for piece, expected in zip(self.pieces, self.expected, strict=True):
            run = Run(interpreter, graph, piece)
            deque(run.walk(graph), maxlen=0)
            each = zip(self.measures, graph.outputs.values(), expected, strict=True)
            errors.append([measure.errors(run.stored(n), wanted) for measure, n, wanted in each])
        return errors
