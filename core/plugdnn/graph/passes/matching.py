"""What several passes ask of elementwise nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import ACTIVATIONS, Expression, ExpressionBuilder
from plugdnn.graph import ops
from plugdnn.graph.ir import PRODUCTS, IsOnlyUse, Node, Rule

Term = Node | float
_DEEPEST = 12
# Functions that sampling can tell apart. A comparison could hide between the samples.
_CONTINUOUS = {
    "input",
    "real",
    "integer",
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "power",
    "erf",
    "min",
    "max",
}
_CONTINUOUS |= set(ACTIVATIONS) - {"round"}


def as_call(node: Node) -> tuple[str, list[Term]]:
    """A node that is one function of inputs and numbers: that, and its arguments. Else ("", [])."""
    if node.op != "elementwise":
        return "", []
    *leaves, last = node["expression"].instructions
    if not last.args or any(leaf.args for leaf in leaves):
        return "", []
    terms = [
        node.inputs[f"x{leaf.parameters[0]}"] if leaf.op == "input" else leaf.parameters[0]
        for leaf in leaves
    ]
    return last.op, [terms[arg] for arg in last.args]


def uses_doubles(node: Node) -> bool:
    """Whether it computes in float64. All its steps then do, so fusing would change some."""
    return any(each.dtype == "float64" for each in (node, *node.inputs.values()))


def as_activation(node: Node) -> tuple[Node, dnn.Eltwise] | None:
    name, terms = as_call(node)
    tensors = [term for term in terms if isinstance(term, Node)]
    if len(tensors) != 1 or not tensors[0].dtype.is_float or tensors[0].shape != node.shape:
        return None
    if name in ACTIVATIONS:
        return tensors[0], dnn.Eltwise(name, *node["expression"].instructions[-1].parameters)
    number = next((term for term in terms if not isinstance(term, Node)), math.nan)
    parameters = {"max": ("clip", number, math.inf), "min": ("clip", -math.inf, number)}
    parameters |= {"mul": ("linear", number, 0), "add": ("linear", 1, number)}
    if name not in parameters or math.isnan(number):
        return None
    return tensors[0], dnn.Eltwise(*parameters[name])


def function_of(node: Node, x: Node) -> Expression | None:
    """The node as a continuous function of x alone, if a few elementwise nodes make it so."""
    builder = ExpressionBuilder()
    places: dict[Node, int | None] = {x: builder.input(0)}

    def place_of(each: Node, depth: int) -> int | None:
        if each not in places:
            places[each] = None
            is_plain = each.op == "elementwise" and each.dtype.is_float and depth < _DEEPEST
            if is_plain and all(i.op in _CONTINUOUS for i in each["expression"].instructions):
                inputs = [place_of(source, depth + 1) for source in each.inputs.values()]
                if None not in inputs:
                    places[each] = builder.inline(each["expression"], [i or 0 for i in inputs])
        return places[each]

    result = place_of(node, 0)
    return None if result is None or not x.dtype.is_float else builder.finish(result)


@lru_cache(maxsize=256)
def sampled(function: Expression, points: tuple[float, ...]) -> NDArray[Any]:
    """Its values in float64."""
    values = dnn.operator("elementwise")(np.array(points), expression=function, algo="reference.*")
    return np.asarray(values)


def through_views(rule: Rule) -> Rule:
    """Lets a rule for an elementwise node see a layer through a permute or a reshape of it."""

    @wraps(rule)
    def wrapped(node: Node, is_only_use: IsOnlyUse) -> Node | None:
        if node.op != "elementwise":
            return None
        if (direct := rule(node, is_only_use)) is not None:
            return direct
        for view in node.inputs.values():
            is_layer = view.op in ("permute", "reshape") and view.x.op in (*PRODUCTS, "normalize")
            if (
                is_layer
                and view.shape == node.shape
                and is_only_use(view)
                and (undo := _undoing(view, node))
            ):
                inputs = {
                    role: view.x if each is view else undo(each)
                    for role, each in node.inputs.items()
                }
                if (fused := rule(ops.remake(node, **inputs), is_only_use)) is not None:
                    return ops.remake(view, x=fused)
        return None

    return wrapped


def _undoing(view: Node, node: Node) -> Callable[[Node], Node] | None:
    """Gives the node's other inputs the axes of the view's input, where that needs no copy."""
    if view.op == "permute":
        axes = np.argsort(view["axes"]).tolist()
        return lambda other: ops.permute(ops.with_rank(other, view.rank), axes)
    return (lambda other: other) if len(node.inputs) == 1 else None
