"""What a node's readers would like of it: its memory order, and a place in a concatenation."""

from __future__ import annotations

from plugdnn.graph.execution.regions import Order, channels_last, logical
from plugdnn.graph.ir import AUXILIARY, CONVOLUTIONS, PRODUCTS, Graph, Node
from plugdnn.graph.sizes import Size

# The nodes that can put their result anywhere.
WRITERS = {*PRODUCTS, *CONVOLUTIONS, *AUXILIARY, "concat"}
_FOLLOW_THEIR_INPUT = (
    "elementwise",
    "concat",
    "pool",
    "resize",
    "normalize",
    "reinterpret",
    "slice",
)


def wanted_orders(graph: Graph) -> dict[Node, Order]:
    """Convolutions want channels last and products want rows, and that wish travels upstream."""
    wanted: dict[Node, Order] = {}
    for node in reversed(graph.nodes):
        if node.op in CONVOLUTIONS:
            wish, roles = channels_last(node.rank), ["x", "z", "z2", "x0"]
        elif node.op == "inner_product" or (node.op == "normalize" and node["kind"] != "group"):
            wish, roles = logical(node.rank), ["x", "z"]
        elif node in wanted and node.op == "permute":
            wish, roles = tuple(node["axes"][axis] for axis in wanted[node]), ["x"]
        elif node in wanted and node.op in _FOLLOW_THEIR_INPUT:
            wish, roles = wanted[node], list(node.inputs)
        else:
            continue
        for role in roles:
            if role in node.inputs and node.inputs[role].rank == node.rank:
                wanted[node.inputs[role]] = wish
    return wanted


def places_in_concatenations(graph: Graph) -> dict[Node, tuple[Node, Size]]:
    """For each node that writes straight into a concatenation: that, and where its part starts."""
    places: dict[Node, tuple[Node, Size]] = {}
    for node in graph.nodes:
        if node.op == "concat":
            start: Size = 0
            for part in node.inputs.values():
                if part.op in WRITERS:
                    places.setdefault(part, (node, start))
                start = start + part.shape[node["axis"]]
    return places
