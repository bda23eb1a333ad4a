"""Checking a graph before it becomes a Model, as far as that can be done without input sizes."""

from __future__ import annotations

from collections import defaultdict

import plugdnn as dnn
from plugdnn import ArgumentError, ShapeError
from plugdnn.backend import Context, get_device, get_options
from plugdnn.graph.execution.binding import Weights
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.execution.regions import logical
from plugdnn.graph.execution.schedule import schedule
from plugdnn.graph.execution.segments import segments
from plugdnn.graph.execution.step_plans import StepPlans
from plugdnn.graph.ir import MAX_NODES, Graph
from plugdnn.graph.ops import MAX_RANK
from plugdnn.graph.sizes import symbols

_TYPICAL_SIZE = 64


def check(graph: Graph) -> None:
    if len(graph.nodes) > MAX_NODES:
        raise ArgumentError(f"the model has {len(graph.nodes)} nodes, and may have {MAX_NODES}.")
    names = [node.name for node in graph.inputs]
    if len(set(names)) != len(names) or {n for n in graph.nodes if n.op == "input"} != set(
        graph.inputs
    ):
        raise ArgumentError(f"the inputs {names} repeat a name, or are not all the model's inputs.")
    if not graph.outputs:
        raise ArgumentError("the model has no output.")
    known = set(symbols(tuple(node.shape for node in graph.inputs)))
    for node in graph.nodes:
        if node.op == "result":
            known |= symbols(node.shape)
        if unknown := symbols((node.shape, *node.attributes.values())) - known:
            raise ShapeError(
                f"{node.op} {node.name!r} needs the size {min(unknown)}, which no input has."
            )
        if node.op == "pad":
            raise ArgumentError("padding must be folded or expanded before a graph can run.")
        if not node.is_constant and (node.dtype.per_channel or node.dtype.bits < 8):
            raise dnn.DTypeError(
                f"{node.op} {node.name!r} is {node.dtype}, which only a constant may be."
            )
    if unknown := symbols(tuple(each.margin for each in graph.requirements)) - known:
        raise ShapeError(f"a requirement needs the size {min(unknown)}, which no input has.")
    for segment in segments(graph):
        _check_problems(segment.graph)


def _check_problems(graph: Graph) -> None:
    """Each operator checks its own arguments, at typical sizes."""
    if tall := next((node for node in graph.nodes if node.rank > MAX_RANK), None):
        raise ShapeError(f"{tall.name!r} has {tall.rank} axes, and a tensor may have {MAX_RANK}.")
    context = Context(get_device("cpu"), get_options().resolved())
    planned = schedule(graph, [logical(node.rank) for node in graph.inputs], replayed=False)
    StepPlans(planned, Weights(context.device).family).check(
        Sizes(defaultdict(lambda: _TYPICAL_SIZE)), context
    )
