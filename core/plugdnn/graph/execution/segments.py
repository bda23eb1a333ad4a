"""Cutting a graph at its foreign nodes, into graphs that plugdnn runs by itself."""

from __future__ import annotations

from typing import NamedTuple

from plugdnn.graph import ops
from plugdnn.graph.ir import LEAVES, Graph, Node
from plugdnn.graph.sizes import symbols


class Segment(NamedTuple):
    """`graph` gives the values of `writes` from those of `reads`. The foreign nodes follow."""

    graph: Graph
    reads: list[Node]
    writes: list[Node]
    foreign: list[Node]
    finished: list[Node]  # whose values no later segment needs


def segments(graph: Graph) -> list[Segment]:
    """The last one writes every output of the graph that is not a foreign node's result."""
    levels = _levels(graph)
    outputs = set(graph.outputs.values())
    members: list[list[Node]] = [[] for _ in range(max(levels.values()) + 1)]
    for node in graph.nodes:
        members[levels[node]].append(node)
    last_read = {
        n: max((levels[user] for user in users), default=0) for n, users in graph.users.items()
    }
    finished: list[list[Node]] = [[] for _ in members]
    for node, level in last_read.items():
        if node not in outputs:
            finished[level].append(node)
    result = []
    for level, nodes in enumerate(members):
        foreign = [node for node in nodes if node.op == "foreign"]
        writes = [
            node
            for node in nodes
            if node.op not in ("foreign", "result")
            and (
                node in outputs
                or (node.op not in LEAVES and last_read[node] > level)
                or (
                    node.op not in ("input", "constant")
                    and any(u.op == "foreign" for u in graph.users[node])
                )
            )
        ]
        native = [node for node in nodes if node.op not in ("foreign", "result", *LEAVES)]
        part, reads = _cut_out(native, writes)
        result.append(Segment(part, reads, writes, foreign, finished[level]))
    return result


def _levels(graph: Graph) -> dict[Node, int]:
    """How many foreign nodes must run, one after another, before each node can."""
    levels: dict[Node, int] = {}
    of_symbols = dict.fromkeys(symbols(tuple(node.shape for node in graph.inputs)), 0)
    for node in graph.nodes:
        level = max((levels[each] for each in node.inputs.values()), default=0)
        if node.op == "result":
            level += 1
            for name in symbols(node.shape):
                of_symbols.setdefault(name, level)
        else:
            needed = symbols((node.shape, *node.attributes.values()))
            level = max([level, *(of_symbols[name] for name in needed)])
        levels[node] = level
    return levels


def _cut_out(nodes: list[Node], writes: list[Node]) -> tuple[Graph, list[Node]]:
    copies: dict[Node, Node] = {}
    reads: list[Node] = []

    def copy_of(node: Node) -> Node:
        if node not in copies and node.op in LEAVES and node.op != "input":
            return node
        if node not in copies:
            reads.append(node)
            copies[node] = ops.graph_input(node.name, node.shape, node.dtype)
        return copies[node]

    for node in nodes:
        copies[node] = node.with_inputs(
            **{role: copy_of(each) for role, each in node.inputs.items()}
        )
    outputs = {str(index): copy_of(node) for index, node in enumerate(writes)}
    return Graph(tuple(copies[node] for node in reads), outputs), reads
