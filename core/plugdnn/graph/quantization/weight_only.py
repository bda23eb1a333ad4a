"""dtype="int4": inner products get 4-bit weights in groups, and all the data stays float."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from plugdnn import DType
from plugdnn.graph import folding
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.quantization import group_rounding, lowering, weights
from plugdnn.graph.quantization.batches import Reservoir
from plugdnn.graph.quantization.candidate import Builder, Choices
from plugdnn.graph.quantization.group_rounding import Moments
from plugdnn.graph.quantization.interpreter import Batch, Interpreter, Run, Values
from plugdnn.graph.quantization.ranking import Progress
from plugdnn.graph.sizes import evaluate
from plugdnn.graph.weighted import FLOAT, INT4, INT8, WEIGHTS

_CHECKED = 4  # One piece in so many is kept for the check.


class WeightOnlyBuilder(Builder):
    """An inner product's weights are in groups at 8 bits too, so that they stay narrow to run."""

    def __init__(
        self,
        graph: Graph,
        nibbles: Mapping[Node, Node],
        means: Mapping[Node, Values],
        pieces: Sequence[Batch],
        interpreter: Interpreter,
    ) -> None:
        super().__init__(graph, {}, (), pieces, interpreter)
        self._nibbles, self._means = nibbles, means
        self._rounded: dict[tuple[Node, str], tuple[Node, Values]] = {}

    def precisions(self, layer: Node, exact: bool) -> list[str]:
        return [INT4, WEIGHTS, FLOAT]

    def layer(
        self, old: Node, node: Node, precision: str, x: Node, stored: Mapping[Node, DType]
    ) -> Node:
        if precision == FLOAT or old not in self._nibbles:
            return super().layer(old, node, precision, x, stored)
        if (old, precision) not in self._rounded:
            w = self._nibbles[old] if precision == INT4 else group_rounding.in_bytes(old)
            errors = weights.real_weights(old) - folding.real_values(w)
            self._rounded[old, precision] = w, errors @ self._means[old.x]
        w, shift = self._rounded[old, precision]
        return lowering.with_bias_added(node.with_inputs(w=w), shift)


def fitted(
    graph: Graph,
    choices: Choices,
    batches: Iterable[Batch],
    interpreter: Interpreter,
    progress: Progress,
) -> Builder:
    """Rounds the weights, and changes the choices from INT8 to those of weights alone."""
    for layer, precision in choices.precisions.items():
        if precision == INT8 and layer.op == "inner_product" and lowering.has_plain_bias(layer):
            choices.precisions[layer] = INT4
        elif precision == INT8:
            choices.precisions[layer], choices.reasons[layer] = (
                WEIGHTS,
                "is not a plain linear layer",
            )
    layers = [layer for layer, precision in choices.precisions.items() if precision == INT4]
    moments = {layer.x: Moments(evaluate(layer.x.shape[-1], {})) for layer in layers}

    # The rounding fits the data that it sees, so the check needs other data to be fair.
    reservoir, first = Reservoir(graph), None
    for number, piece in enumerate(piece for batch in batches for piece in reservoir.cut(batch)):
        first = first or piece
        if number % _CHECKED == 1:
            reservoir.add(piece)
            continue
        run = Run(interpreter, graph, piece)
        for node in run.walk(graph):
            if node in moments:
                moments[node].add(run.stored(node))
    interpreter.forget()
    assert first is not None

    nibbles, has_others = {}, bool(reservoir.pieces)
    for number, layer in enumerate(layers, 1):
        progress(f"rounding layer {number} of {len(layers)}")
        nibbles[layer] = group_rounding.in_nibbles(layer, moments[layer.x], has_others)
    means = {x: each.mean for x, each in moments.items()}
    return WeightOnlyBuilder(graph, nibbles, means, reservoir.pieces or [first], interpreter)
