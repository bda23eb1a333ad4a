"""Compute each value once."""

from __future__ import annotations

from collections.abc import Hashable

from plugdnn.graph.ir import Graph, Node, transform

_SMALL = 64  # Constants up to this size are compared by value, and others by where they lie.


def merge(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}
    return transform(graph, lambda old, node: seen.setdefault(_key(node), node))


def _key(node: Node) -> Hashable:
    if node.op in ("input", "foreign"):  # A foreign node may be random.
        return node
    if node.is_constant:
        data = node.array
        place = data.tobytes() if data.size <= _SMALL else (data.ctypes.data, data.strides)
        return node.dtype, node.shape, place
    return (
        node.op,
        node.dtype,
        node.shape,
        tuple(node.inputs.items()),
        tuple(node.attributes.items()),
    )
