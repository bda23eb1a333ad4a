"""Let a concatenation that extends an earlier one contain it, as DenseNet's do.

The schedule then makes the earlier one a slice of the later, and nothing is ever copied.
"""

from __future__ import annotations

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, transform


def nest_prefixes(graph: Graph) -> Graph:
    earlier: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def change(old: Node, node: Node) -> Node:
        if node.op != "concat":
            return node
        axis, parts = node["axis"], tuple(node.inputs.values())
        for length in range(len(parts) - 1, 1, -1):
            if (prefix := earlier.get((axis, parts[:length]))) is not None:
                node = ops.concat([prefix, *parts[length:]], axis, node.name)
                break
        return earlier.setdefault((axis, parts), node)

    return transform(graph, change)
