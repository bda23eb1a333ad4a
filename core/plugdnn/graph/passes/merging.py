"""Merge nodes that share their input, as attention's three projections do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, transform
from plugdnn.graph.sizes import Size, evaluate

SEPARATOR = " + "  # between the layers' names, in that of the merged one
_DEEPEST = 2


def merge_products(graph: Graph) -> Graph:
    siblings = _grouped(graph, _key)
    merged: dict[Hashable, Node] = {}

    def change(old: Node, node: Node) -> Node:
        key = _key(old)
        if key is None or len(layers := siblings[key]) < 2:
            return node
        if key not in merged:
            merged[key] = _merged(layers, node)
        start = sum(layer.shape[-1] for layer in layers[: layers.index(old)])
        return ops.sliced(merged[key], -1, start, old.shape[-1])

    return transform(graph, change)


def merge_factors(graph: Graph) -> Graph:
    """Compute f(v[0], a) and f(v[1], b) as the rows of one f(v, [a, b]), if a and b are constant.

    A dynamically quantised layer multiplies its scale and its zero point by a vector each.
    """
    siblings = _grouped(graph, _factor_key)
    merged: dict[Hashable, Node] = {}

    def change(old: Node, node: Node) -> Node:
        if (key := _factor_key(old)) is None or (element := _element(node.x)) is None:
            return node
        rows, vector = sorted(siblings[key], key=_row), element.x
        constants = [row.inputs["x1"].data.reshape(-1) for row in rows]
        columns = max(map(len, constants))
        is_whole = [*map(_row, rows)] == [*range(len(rows))] and vector.shape == (len(rows),)
        if len(rows) < 2 or not is_whole or {*map(len, constants)} - {1, columns}:
            return node
        if key not in merged:
            table = np.stack([np.resize(each, columns) for each in constants])
            merged[key] = ops.remake(node, x0=ops.reshape(vector, (-1, 1)), x1=ops.constant(table))
        row = ops.sliced(merged[key], 0, _row(old), 1)
        return ops.reshape(ops.sliced(row, 1, 0, old.size), old.shape)

    return transform(graph, change)


def _grouped(graph: Graph, key_of: Callable[[Node], Hashable]) -> dict[Hashable, list[Node]]:
    """The nodes that have a key, by it."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if (key := key_of(node)) is not None:
            groups[key].append(node)
    return groups


def _factor_key(node: Node) -> Hashable:
    if node.op != "elementwise" or len(node.inputs) != 2 or (element := _element(node.x)) is None:
        return None
    constant = node.inputs["x1"]
    is_table = constant.is_constant and constant.dtype.is_float and constant.size != 0
    return (element.x, node["expression"], node.dtype, constant.dtype) if is_table else None


def _element(node: Node) -> Node | None:
    """The slice, if the node is one element of a vector."""
    node = node.x if node.op == "reshape" else node
    is_element = node.op == "slice" and node.shape == (1,) and isinstance(node["start"], int)
    return node if is_element else None


def _row(node: Node) -> int:
    element = _element(node.x)
    assert element is not None
    return int(element["start"])


def _key(node: Node) -> Hashable:
    if node.op != "inner_product" or "z" in node.inputs or not node.dtype.is_float:
        return None
    # An integer product whose scales are found at run time applies them as post-ops.
    operands = _binary_operands(node).values()
    forms = tuple(_form(each, node.shape[-1]) for each in operands)
    is_rescaled = node.x.dtype.is_quantised and not all(each.is_constant for each in operands)
    if node["post_ops"] and (not is_rescaled or None in forms):
        return None
    w, bias = node.inputs["w"], node.inputs.get("bias")
    if not w.is_constant or (
        bias and not (bias.is_constant and bias.dtype.is_float and bias.rank == 1)
    ):
        return None
    # A slice that starts off a vector's boundary would slow its readers down.
    key = node.x, w.dtype.name, w.dtype.group_size, node.dtype, node["post_ops"], forms
    return key if len(w.array) % 16 == 0 else None


def _binary_operands(layer: Node) -> dict[str, Node]:
    return {role: each for role, each in layer.inputs.items() if role.startswith("binary")}


def _form(operand: Node, columns: Size, depth: int = 0) -> Hashable:
    """Equal for operands that differ only in constants for each column. None if it has others."""
    if operand.shape[-1:] in ((), (1,)):
        return operand
    if operand.is_constant and operand.shape[-1] == columns and not operand.dtype.is_quantised:
        return operand.dtype, operand.shape[:-1]
    if operand.op != "elementwise" or depth == _DEEPEST:
        return None
    forms = tuple(_form(each, columns, depth + 1) for each in operand.inputs.values())
    return None if None in forms else (operand.dtype, operand["expression"], forms)


def _side_by_side(parts: list[Node]) -> Node:
    """One operand for all the columns, from those of one form."""
    first = parts[0]
    if first.shape[-1:] in ((), (1,)):
        return first
    if first.is_constant:
        return ops.constant(np.concatenate([part.data for part in parts], -1), first.dtype)
    inputs = {role: _side_by_side([part.inputs[role] for part in parts]) for role in first.inputs}
    return ops.remake(first, **inputs)


def _stacked(weights: list[Node]) -> Node:
    dtype, array = weights[0].dtype, np.concatenate([w.array for w in weights])
    if dtype.is_quantised:
        groups = np.shape(dtype.scale)[1:]
        scale, zero_point = (
            np.concatenate(
                [np.resize(getattr(w.dtype, part), (len(w.array), *groups)) for w in weights]
            )
            for part in ("scale", "zero_point")
        )
        zero_point = zero_point if dtype.per_group else zero_point.astype(np.int32)
        dtype = replace(dtype, scale=scale, zero_point=zero_point, axis=0)
    shape = len(array), evaluate(weights[0].shape[1], {})
    return ops.held_constant(array, dtype, shape, SEPARATOR.join(w.name for w in weights))


def _merged(layers: list[Node], first: Node) -> Node:
    """`first` is the first layer, reading the rewritten graph."""
    weights = [layer.inputs["w"] for layer in layers]
    w = _stacked(weights)
    bias = None
    if any("bias" in layer.inputs for layer in layers):
        parts = (
            layer.inputs["bias"].data if "bias" in layer.inputs else np.zeros(len(w.array))
            for layer, w in zip(layers, weights, strict=True)
        )
        real = np.float64 if layers[0].dtype.bits == 64 else np.float32
        bias = ops.constant(np.concatenate([part.astype(real) for part in parts]))
    name = SEPARATOR.join(layer.name for layer in layers)
    operands = {
        role: _side_by_side([each, *(layer.inputs[role] for layer in layers[1:])])
        for role, each in _binary_operands(first).items()
    }
    return replace(ops.remake(first, w=w, bias=bias, **operands), name=name)
