"""Merge inner products that share their input, as attention's three projections do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, transform

SEPARATOR = " + "  # between the layers' names, in that of the merged one


def merge_products(graph: Graph) -> Graph:
    siblings: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (key := _key(node)) is not None:
            siblings[key].append(node)
    merged: dict[Hashable, Node] = {}

    def change(old: Node, node: Node) -> Node:
        key = _key(old)
        if key is None or len(layers := siblings[key]) < 2:
            return node
        if key not in merged:
            merged[key] = _merged(layers, node.x)
        start = sum(layer.shape[-1] for layer in layers[: layers.index(old)])
        return ops.sliced(merged[key], -1, start, old.shape[-1])

    return transform(graph, change)


def _key(node: Node) -> Hashable:
    if (
        node.op != "inner_product"
        or node["post_ops"]
        or "z" in node.inputs
        or not node.dtype.is_float
    ):
        return None
    w, bias = node.inputs["w"], node.inputs.get("bias")
    if not w.is_constant or (
        bias and not (bias.is_constant and bias.dtype.is_float and bias.rank == 1)
    ):
        return None
    # A slice that starts off a vector's boundary would slow its readers down.
    return (node.x, w.dtype.name, node.dtype) if len(w.data) % 16 == 0 else None


def _merged(layers: list[Node], x: Node) -> Node:
    weights = [layer.inputs["w"] for layer in layers]
    dtype = weights[0].dtype
    if dtype.is_quantised:
        scale, zero_point = (
            np.concatenate([np.resize(getattr(w.dtype, part), len(w.data)) for w in weights])
            for part in ("scale", "zero_point")
        )
        dtype = replace(dtype, scale=scale, zero_point=zero_point.astype(np.int32), axis=0)
    w = ops.constant(
        np.concatenate([w.data for w in weights]), dtype, SEPARATOR.join(w.name for w in weights)
    )
    bias = None
    if any("bias" in layer.inputs for layer in layers):
        parts = (
            layer.inputs["bias"].data if "bias" in layer.inputs else np.zeros(len(w.data))
            for layer, w in zip(layers, weights, strict=True)
        )
        real = np.float64 if layers[0].dtype.bits == 64 else np.float32
        bias = ops.constant(np.concatenate([part.astype(real) for part in parts]))
    name = SEPARATOR.join(layer.name for layer in layers)
    return ops.make("inner_product", layers[0].dtype, name, x=x, w=w, bias=bias)
