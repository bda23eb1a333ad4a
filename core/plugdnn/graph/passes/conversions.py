"""Let a node's neighbours quantise and dequantise, so that converting costs no pass of its own."""

from __future__ import annotations

import numpy as np

from plugdnn import DType
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import AUXILIARY, PRODUCTS, VIEWS, IsOnlyUse, Node
from plugdnn.graph.passes.matching import uses_doubles


def is_dequantise(node: Node) -> bool:
    return ops.is_convert(node) and node.x.dtype.is_quantised and node.dtype.is_float


def through_views(node: Node, _: IsOnlyUse) -> Node | None:
    """Dequantise after a view, next to whatever reads the values."""
    if node.op not in VIEWS or node.op == "reinterpret" or not is_dequantise(node.x):
        return None
    levels = node.x.x
    if levels.dtype.per_group:  # Its scales cannot follow, and an inner product may yet take it.
        return None
    view = folding.folded(ops.remake(node, x=levels))
    if levels.is_constant and not view.is_constant:
        return ops.remake(
            node, x=ops.constant(folding.real_values(levels), node.dtype, levels.name)
        )
    return ops.convert(view, node.dtype)


def into_reader(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op in PRODUCTS:
        roles = [role for role in node.inputs if role == "z" or role.startswith("binary")]
    elif node.op in AUXILIARY and node.op not in ("attention", "gather"):
        roles = [role for role in node.inputs if role not in ("weight", "bias")]
    else:
        return None
    inputs = ((role, node.inputs[role]) for role in roles)
    direct = {
        role: each.x
        for role, each in inputs
        if ops.is_convert(each)
        and each.dtype.is_float
        and _is_streamed(each.x.dtype)
        and not uses_doubles(each)
    }
    return node.with_inputs(**direct) if direct else None


def into_writer(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if not ops.is_convert(node) or not _is_streamed(node.dtype) or not is_only_use(x := node.x):
        return None
    if x.op in PRODUCTS and x.dtype == "int32" and node.dtype.is_float:
        factors = list(x.inputs.values())[:2]
        return (
            x.with_dtype(node.dtype) if all(np.all(f.dtype.scale == 1) for f in factors) else None
        )
    if not x.dtype.is_float or x.dtype.bits > 32:
        return None
    if x.op in (*PRODUCTS, *AUXILIARY):
        return x.with_dtype(node.dtype)
    if x.op == "concat":
        parts = [ops.convert(part, node.dtype) for part in x.inputs.values()]
        return ops.concat(parts, x["axis"], x.name)
    if x.op in ("reshape", "permute") and _leads_to_a_writer(x, is_only_use):
        return ops.remake(x, x=ops.convert(x.x, node.dtype))
    return None


def _leads_to_a_writer(node: Node, is_only_use: IsOnlyUse) -> bool:
    while node.op in ("reshape", "permute") and is_only_use(node.x):
        node = node.x
    return node.op in (*PRODUCTS, *AUXILIARY, "concat")


def _is_streamed(dtype: DType) -> bool:
    """Whether every operator reads and writes it."""
    if dtype.is_float:
        return dtype.bits <= 32
    return dtype.is_quantised and dtype.bits == 8 and not dtype.per_channel
