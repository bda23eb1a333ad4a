"""Builds the quantised graph for a choice of precisions, and measures it on the kept samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from plugdnn import DType
from plugdnn.graph import ops
from plugdnn.graph.ir import LEAVES, Graph, Node, transform
from plugdnn.graph.quantization import biases, lowering, rescaling, storage, weights
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.clipping import Tails, dtype_for
from plugdnn.graph.quantization.interpreter import Batch, Interpreter, Run, Values, last_uses
from plugdnn.graph.quantization.measure import Measure
from plugdnn.graph.weighted import FLOAT, INT8, WEIGHTS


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
    """Runs the float graph once on the pieces, and keeps what every candidate is compared with."""

    def __init__(
        self,
        graph: Graph,
        ranges: Mapping[Node, Ranges],
        layers: Collection[Node],
        pieces: Sequence[Batch],
        interpreter: Interpreter,
    ) -> None:
        self.graph, self.pieces, self.interpreter = graph, pieces, interpreter
        self._weights: dict[Node, weights.Quantised] = {}
        tails = {node: Tails(each) for node, each in ranges.items()}
        means: dict[Node, list[Values]] = defaultdict(list)
        self.expected: list[list[Values]] = []
        for piece in pieces:
            run = Run(interpreter, graph, piece)
            for node in run.walk(graph):
                if node in tails:
                    tails[node].add(run.thinned(node, ranges[node].axis))
                if node in layers and biases.is_correctable(node):
                    means[node].append(biases.mean_input(node, run))
            self.expected.append([run.stored(node) for node in graph.outputs.values()])
        self.mean_outputs = {
            layer: biases.mean_outputs(layer, weights.real_weights(layer), inputs)
            for layer, inputs in means.items()
        }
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
        # Clipping must not undo what the gains were chosen for.
        equalised = (node for node in writers if "attenuate" in node.attributes.get("post_ops", ()))
        finest = max(map(rescaling.finest_coarse_scale, equalised), default=0)
        return dtype_for([self._intervals[node] for node in writers], finest)

    def layer(
        self, old: Node, node: Node, precision: str, runs: Mapping[int, Run], x: Node
    ) -> Node:
        """The layer in this precision, with its bias corrected on the runs of these pieces."""
        if precision == FLOAT:
            return node
        if old not in self._weights:
            self._weights[old] = weights.quantised(old)
        if precision == INT8:
            x = x if x.dtype.is_quantised else ops.convert(x, self.dtype_of([old.x]))
            node = lowering.with_data(node, x)
        # Rows need more precision because of outliers, and those would set the mean.
        is_even = precision == INT8 or (precision == WEIGHTS and old.op != "inner_product")
        if is_even and old in self.mean_outputs:
            inputs = [biases.mean_input(node, run) for run in runs.values()]
            expected = self.mean_outputs[old][list(runs)]
            shift = biases.correction(node, self._weights[old], expected, inputs)
            node = lowering.with_bias_added(node, shift)
        return lowering.quantised_layer(node, precision, self._weights[old])

    def build(self, choices: Choices) -> Candidate:
        """All pieces go through each node in turn, so a layer corrects the errors before it too."""
        graph, uses = self.graph, self.graph.use_counts()
        dtypes = {node: self.dtype_of(group) for group in self.groups(choices) for node in group}
        interpreter = Interpreter(self.interpreter.device, self.interpreter.options)
        runs = {i: Run(interpreter, graph, piece) for i, piece in enumerate(self.pieces)}
        live = {node: node for node in graph.inputs}

        def change(old: Node, given: Node) -> Node:
            if old.op in LEAVES:
                return given
            node = lowering.reading_int8(old, given, dtypes.get(old, old.dtype))
            if old in choices.precisions:
                node = self.layer(old, node, choices.precisions[old], runs, given.x)
            live[old] = node
            for finished in last_uses(old, uses):
                live.pop(finished, None)
            for run in runs.values():
                run.get(node)
                run.values = {each: run.values[each] for each in live.values()}
            interpreter.forget()
            return node

        built = transform(graph, change)
        outputs = {
            name: ops.convert(built.outputs[name], old.dtype) for name, old in graph.outputs.items()
        }
        errors = np.zeros((len(runs), len(outputs)))
        for column, (measure, node) in enumerate(zip(self.measures, outputs.values(), strict=True)):
            for row, run in runs.items():
                errors[row, column] = measure.error(run.stored(node), self.expected[row][column])
        means = np.average(errors, 0, [piece.samples for piece in self.pieces]).tolist()
        by_name = dict(zip(outputs, means, strict=True))
        return Candidate(replace(built, outputs=outputs), choices, by_name, errors)
