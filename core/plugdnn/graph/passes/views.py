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
    if node.op == "concat":
        return _concat(node)
    if node.op == "elementwise":
        return _elementwise(node)
    return None


def _concat(node: Node) -> Node | None:
    """Drop empty parts, and join slices that were side by side, so that they need no copy."""
    axis = node["axis"]
    parts: list[Node] = []
    for part in node.inputs.values():
        if parts and _are_adjacent(last := parts[-1], part, axis):
            parts[-1] = ops.sliced(last.x, axis, last["start"], last["count"] + part["count"])
        elif part.shape[axis] != 0:
            parts.append(part)
    if len(parts) == len(node.inputs):
        return None
    # The parts that are left may have other names for their open sizes.
    return ops.broadcast(ops.concat(parts or [node.x], axis, node.name), node.shape)


def _are_adjacent(a: Node, b: Node, axis: int) -> bool:
    are_runs = all(n.op == "slice" and (n["axis"], n["step"]) == (axis, 1) for n in (a, b))
    return are_runs and a.x is b.x and a["start"] + a["count"] == b["start"]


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
