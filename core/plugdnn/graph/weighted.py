"""The nodes that have weights: their names, precisions and multiply-adds."""

from __future__ import annotations

from plugdnn.graph.ir import PRODUCTS, Graph, Node
from plugdnn.graph.passes.merging import SEPARATOR
from plugdnn.graph.sizes import Size, product

INT8, PER_ROW, WEIGHTS, FLOAT = "int8", "int8 per row", "int8 weights", "float"
FLOAT8, FLOAT8_WEIGHTS = "float8", "float8 weights"
INT4 = "int4 weights"
_NARROWEST_TABLE = 16


def weights_role(node: Node) -> str:
    return {"matmul": "b", "gather": "table"}.get(node.op, "w")


def weights_of(layer: Node) -> Node:
    return layer.inputs[weights_role(layer)]


def is_layer(node: Node) -> bool:
    """A product with constant weights, or an embedding."""
    if node.op not in (*PRODUCTS, "gather") or not (w := weights_of(node)).is_constant:
        return False
    if node.op != "gather":
        return w.size != 0
    is_table = w.rank == 2 and node["axis"] == 0 and w.data.shape[1] >= _NARROWEST_TABLE
    return is_table and w.dtype.kind != "integer" and len(w.data) > 0


def precision_of(layer: Node) -> str:
    if weights_of(layer).dtype.is_float:
        return FLOAT
    if weights_of(layer).dtype.bits == 4 and layer.x.dtype.is_float:
        return INT4
    precision = WEIGHTS if layer.op == "gather" or layer.x.dtype.is_float else INT8
    return in_float8(precision) if weights_of(layer).dtype.is_float8 else precision


def in_float8(precision: str) -> str:
    return {INT8: FLOAT8, WEIGHTS: FLOAT8_WEIGHTS}.get(precision, precision)


def multiply_adds(node: Node) -> Size:
    if node.op == "attention":
        q, k, v = (node.inputs[role] for role in "qkv")
        return product(q.shape[:3]) * k.shape[2] * (q.shape[3] + v.shape[3])
    if node.op not in PRODUCTS:
        return 0
    if node.op == "matmul":
        return node.size * node.x.shape[-1]
    pixels = node.x if node.op == "conv_transpose" else node
    return pixels.size * product(node.inputs["w"].shape[1:])


def merged_parts(graph: Graph, layer: Node) -> list[tuple[str, int, int]]:
    """The name, first output and number of outputs of each layer that was merged into this one."""
    names = layer.name.split(SEPARATOR)
    users = graph.users[layer]
    if len(names) < 2 or not all(u.op == "slice" and u["axis"] == u.rank - 1 for u in users):
        return []
    spans = sorted({(user["start"], user["count"]) for user in users})
    if len(spans) != len(names):
        return []
    return [(name, *span) for name, span in zip(names, spans, strict=True)]
