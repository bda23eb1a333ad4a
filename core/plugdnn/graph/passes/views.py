"""Merge views of views, and drop what does nothing."""

from __future__ import annotations

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node


def simplify(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op == "reshape":
        return _reshape(node)
    if node.op == "permute":
        if node.x.op == "permute":
            return ops.permute(node.x.x, (node.x["axes"][axis] for axis in node["axes"]))
        return node.x if node["axes"] == tuple(range(node.rank)) else None
    if node.op == "reinterpret" and node.x.op == "reinterpret":
        return ops.reinterpret(node.x.x, node.dtype)
    if node.op == "concat" and any(part.shape[node["axis"]] == 0 for part in node.inputs.values()):
        parts = [part for part in node.inputs.values() if part.shape[node["axis"]] != 0]
        return ops.concat(parts or [node.x], node["axis"], node.name)
    if node.op == "elementwise":
        return _elementwise(node)
    return None


def _reshape(node: Node) -> Node | None:
    x = node.x
    if x.shape == node.shape:
        return x
    if x.op == "reshape":
        return ops.reshape(x.x, node.shape)
    # Exporters flatten the leading axes just to transpose the last two, which would need a copy.
    if x.op == "permute" and x.rank > 1 and x.x.op == "reshape":
        source, last = x.x.x, x.rank - 1
        is_transpose = x["axes"] == (*range(last - 1), last, last - 1)
        if is_transpose and source.rank > 1 and source.shape[-2:] == x.x.shape[-2:]:
            return ops.reshape(ops.transpose(source), node.shape)
    return None


def _elementwise(node: Node) -> Node | None:
    if ops.is_convert(node) and node.dtype == node.x.dtype:
        return node.x
    if not any(each.op == "broadcast" for each in node.inputs.values()):
        return None
    # It broadcasts by itself, and a mask that is broadcast afterwards is computed only once.
    inputs = (each.x if each.op == "broadcast" else each for each in node.inputs.values())
    smaller = ops.elementwise(node["expression"], *inputs, dtype=node.dtype, name=node.name)
    return ops.broadcast(smaller, node.shape)
