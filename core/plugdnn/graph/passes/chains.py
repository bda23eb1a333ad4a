"""Fuse chains of elementwise nodes into one expression, and so into one pass."""

from __future__ import annotations

from plugdnn.backend import ExpressionBuilder, elementwise_dtype
from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import uses_doubles

_MOST_INPUTS = 8
_MOST_INSTRUCTIONS = 64
# What is left of storing a value in each dtype. A narrower integer would wrap, and is kept.
_CASTS = {
    "float32": "float",
    "float16": "float",
    "bfloat16": "float",
    "int64": "int",
    "bool": "bool",
}


def fuse(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if node.op != "elementwise":
        return None
    fused = node
    for source in node.inputs.values():
        # A smaller source would be computed again for each element that it broadcasts to.
        is_alike = source.op == "elementwise" and source.size == node.size
        is_fusable = source.dtype.name in _CASTS and not (
            uses_doubles(source) or uses_doubles(node)
        )
        if is_alike and is_fusable and is_only_use(source):
            fused = _inlined(fused, source) or fused
    return None if fused is node else fused


def _inlined(node: Node, source: Node) -> Node | None:
    builder = ExpressionBuilder()
    inputs: dict[Node, int] = {}

    def place_of(each: Node) -> int:
        if each is not source:
            return builder.input(inputs.setdefault(each, len(inputs)))
        value = builder.inline(source["expression"], [*map(place_of, source.inputs.values())])
        default = elementwise_dtype(source["expression"], [n.dtype for n in source.inputs.values()])
        cast = _CASTS[source.dtype.name]
        return value if _CASTS.get(default.name) == cast else builder.add(cast, value)

    expression = builder.finish(
        builder.inline(node["expression"], [*map(place_of, node.inputs.values())])
    )
    if len(inputs) > _MOST_INPUTS or len(expression.instructions) > _MOST_INSTRUCTIONS:
        return None
    return ops.broadcast(
        ops.elementwise(expression, *inputs, dtype=node.dtype, name=node.name), node.shape
    )
