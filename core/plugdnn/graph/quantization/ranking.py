"""Which layers and tensors harm the outputs most, for what more precision would cost.

A part's harm is the squared distance of the outputs when it alone is quantised. Harms roughly add
up, so they predict how many parts must change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plugdnn.graph import ops, weighted
from plugdnn.graph.ir import LEAVES, Node
from plugdnn.graph.quantization import lowering, storage
from plugdnn.graph.quantization.candidate import Builder, Candidate, Choices
from plugdnn.graph.quantization.interpreter import Run, Values, last_uses
from plugdnn.graph.sizes import Size, evaluate, symbols
from plugdnn.graph.weighted import FLOAT, INT8

_MOST_PROBED_SAMPLES = 16
_PROBING_MULTIPLY_ADDS = 4e11
_MOST_PROBED_ELEMENTS = 1 << 27
# What a step costs, in multiply-adds that leave int8, for each element that becomes a float.
_COST_OF_AN_ELEMENT = 100
Progress = Callable[[str], None]


class Step(NamedTuple):
    choices: Choices
    error: float  # as predicted
    largest: float  # the error that the most harmful part would give alone


@dataclass(eq=False)
class _Part:
    """A layer, or else a group of tensors that other nodes than layers read as int8."""

    layer: Node | None
    group: Sequence[Node]
    cost: float
    harm: Values  # for each output


class _Probe:
    """Holds all float tensors of a few pieces, so that a trial runs only what follows a change."""

    def __init__(self, builder: Builder, pieces: Sequence[int]) -> None:
        self._builder, self._graph = builder, builder.graph
        self._nodes = [node for node in self._graph.nodes if node.op not in LEAVES]
        self._known = set(self._nodes)
        self._runs = {i: Run(builder.interpreter, self._graph, builder.pieces[i]) for i in pieces}
        for run in self._runs.values():
            for node in self._nodes:
                run.get(node)
        self._floats = {i: dict(run.values) for i, run in self._runs.items()}

    def of_layer(self, layer: Node, precision: str) -> Values:
        if precision == FLOAT:
            return np.zeros(len(self._graph.outputs))
        return self._harm({layer: self._builder.layer(layer, layer, precision, layer.x, {})})

    def of_group(self, group: Sequence[Node], readers: Sequence[tuple[Node, str]]) -> Values:
        changed: dict[Node, Node] = {}
        for reader, role in readers:
            x, dtype = reader.inputs[role], self._builder.dtype_of(group)
            offset = ops.constant(self._builder.biases.offset(x, dtype))
            rounded = ops.elementwise("x0 - x1", ops.convert(x, dtype), offset, dtype=x.dtype)
            changed[reader] = changed.get(reader, reader).with_inputs(**{role: rounded})
        return self._harm({n: lowering.reading_int8(n, new, n.dtype) for n, new in changed.items()})

    def _harm(self, changed: Mapping[Node, Node]) -> Values:
        outputs, harms = self._graph.outputs.values(), []
        for index, run in self._runs.items():
            stale, uses, sizes = set(changed), self._graph.use_counts(), run.sizes
            for node in self._nodes:
                if node in stale or not stale.isdisjoint(node.inputs.values()):
                    stale.add(node)
                    if node.op == "result":  # Its sizes may come out otherwise.
                        run.sizes = _without(run.sizes, node, run.batch.sizes)
                    run.values[node] = run.compute(changed.get(node, node))
                for finished in last_uses(node, uses):
                    run.values.pop(finished, None)
            pairs = zip(self._builder.measures, outputs, self._builder.expected[index], strict=True)
            harms.append([m.distance(run.stored(node), wanted) for m, node, wanted in pairs])
            run.values, run.sizes = dict(self._floats[index]), sizes
        self._builder.interpreter.forget(keep=self._known)
        return np.asarray(np.square(harms).mean(0))


def _without(sizes: Mapping[str, int], node: Node, given: Mapping[str, int]) -> Mapping[str, int]:
    own = symbols(node.shape) - given.keys()
    return {name: size for name, size in sizes.items() if name not in own}


def improvements(
    builder: Builder, candidate: Candidate, exact: bool, progress: Progress
) -> Iterator[Step]:
    """Ever more precise choices. The change that gives most for its cost comes first."""
    choices = candidate.choices.copy()
    parts, probe = _rank(builder, choices, candidate, exact, progress)
    squares = np.square([*candidate.errors.values()])
    total = sum((part.harm for part in parts), np.full(len(squares), 1e-30))
    rates = squares / total  # each output's squared error, for each unit of harm
    while parts:
        is_urgent = rates * total >= (rates * total).max() / 2
        urgency = rates * is_urgent
        part = max(parts, key=lambda each: float(each.harm @ urgency) / each.cost)
        share = float(part.harm @ urgency) / float(squares @ is_urgent + 1e-30)
        steps = builder.precisions(part.layer, exact) if part.layer else []
        if not _raise_precision(part, choices, probe, urgency, share, steps):
            parts.remove(part)
        total = sum((part.harm for part in parts), np.full(len(squares), 1e-30))
        largest = max(((rates * part.harm).max() for part in parts), default=0)
        yield Step(choices.copy(), float((rates * total).max() ** 0.5), float(largest**0.5))


def _raise_precision(
    part: _Part, choices: Choices, probe: _Probe, urgency: Values, share: float, steps: list[str]
) -> bool:
    """Go up to the first precision that halves the harm. Whether there is a higher one yet."""
    reason = f"caused {min(share, 1):.1%} of the error"
    if (layer := part.layer) is None:
        choices.float_tensors |= dict.fromkeys(part.group, reason)
        part.harm = np.zeros_like(part.harm)
        return False
    before = part.harm @ urgency
    for precision in steps[steps.index(choices.precisions[layer]) + 1 :]:
        choices.precisions[layer], part.harm = precision, probe.of_layer(layer, precision)
        if part.harm @ urgency < before / 2:
            break
    if choices.precisions[layer] != INT8:
        choices.reasons.setdefault(layer, reason)
    return choices.precisions[layer] != steps[-1]


def _rank(
    builder: Builder, choices: Choices, candidate: Candidate, exact: bool, progress: Progress
) -> tuple[list[_Part], _Probe]:
    sizes = builder.pieces[0].sizes

    def count(size: Size) -> int:
        return evaluate(size, sizes) if symbols(size) <= sizes.keys() else 0

    layers = [layer for layer, precision in choices.precisions.items() if precision != FLOAT]
    layers = [layer for layer in layers if layer.op != "gather" or not exact]
    groups = [(group, _readers(builder, choices, group)) for group in builder.groups(choices)]
    groups = [(group, readers) for group, readers in groups if readers and not exact]
    nodes = [node for node in builder.graph.nodes if node.op not in LEAVES]
    work = sum(count(weighted.multiply_adds(node)) for node in nodes)
    elements = sum(count(node.size) for node in nodes)
    work += _COST_OF_AN_ELEMENT * elements
    most = min(
        _PROBING_MULTIPLY_ADDS / max((len(layers) + len(groups)) * work / 2, 1),
        _MOST_PROBED_ELEMENTS / max(elements, 1),
        _MOST_PROBED_SAMPLES / builder.pieces[0].samples,
    )
    # Pieces from the worse half, where there is most to mend.
    order = np.argsort(-candidate.piece_errors.max(1), kind="stable")
    places = np.linspace(0, len(order) / 2, max(int(most), 1) + 2)[1:-1].astype(int)
    probe = _Probe(builder, order[np.unique(places)].tolist())

    parts = []
    least = work / 1000 + 1  # Every change costs something, if only a launch.
    for number, layer in enumerate(layers, 1):
        progress(f"ranking layer {number} of {len(layers)}")
        cost = count(weighted.multiply_adds(layer)) + _COST_OF_AN_ELEMENT * count(layer.x.size)
        if layer.op == "gather":
            cost = _COST_OF_AN_ELEMENT * weighted.weights_of(layer).data.size
        harm = probe.of_layer(layer, choices.precisions[layer])
        parts.append(_Part(layer, (), cost + least, harm))
    for number, (group, readers) in enumerate(groups, 1):
        progress(f"ranking tensor {number} of {len(groups)}")
        cost = _COST_OF_AN_ELEMENT * sum(count(node.size) for node in group)
        parts.append(_Part(None, group, cost + least, probe.of_group(group, readers)))
    return parts, probe


def _readers(builder: Builder, choices: Choices, group: Sequence[Node]) -> list[tuple[Node, str]]:
    """The nodes, each with a role, that would read exact values if the group were float."""
    found: list[tuple[Node, str]] = []
    waiting = list(group)
    while waiting:
        node = waiting.pop()
        for user in dict.fromkeys(builder.graph.users[node]):
            if user.op in storage.VIEWS:
                waiting.append(user)
            elif user not in group:
                roles = [role for role, each in user.inputs.items() if each is node]
                is_layer = user in choices.precisions
                found += ((user, r) for r in roles if not (is_layer and r in ("x", "a")))
    return found
