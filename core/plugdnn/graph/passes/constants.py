"""Fold what depends on no input, and write single numbers into the expressions that read them."""

from __future__ import annotations

import numpy as np

from plugdnn.backend import ExpressionBuilder
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import uses_doubles


def fold(node: Node, _: IsOnlyUse) -> Node | None:
    result = folding.folded(node)
    return None if result is node else result


def dequantise_the_rest(node: Node, _: IsOnlyUse) -> Node | None:
    """Once products and tables have taken their quantised constants, the others become floats."""
    if (
        ops.is_convert(node)
        and node.x.is_constant
        and node.x.dtype.is_quantised
        and node.dtype.is_float
    ):
        return ops.constant(folding.real_values(node.x), node.dtype, node.x.name)
    return None


def inline_scalars(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op != "elementwise":
        return None
    inputs = list(node.inputs.values())
    read = [inputs[index] for index in node["expression"].inputs]
    tensors = list(dict.fromkeys(each for each in read if _scalar(each) is None))
    if tensors == inputs or not tensors:
        return None
    builder = ExpressionBuilder()
    places = []
    for each in inputs:
        if each in tensors:
            places.append(builder.input(tensors.index(each)))
        else:
            place = builder.constant(_scalar(each) or (0.0 if each.dtype.kind != "integer" else 0))
            places.append(builder.add("bool", place) if each.dtype == "bool" else place)
    expression = builder.finish(builder.inline(node["expression"], places))
    inlined = ops.elementwise(expression, *tensors, dtype=node.dtype, name=node.name)
    return (
        ops.broadcast(inlined, node.shape) if uses_doubles(inlined) == uses_doubles(node) else None
    )


def _scalar(node: Node) -> float | None:
    while node.op == "broadcast" or (
        ops.is_convert(node) and node.x.dtype.is_quantised and node.dtype.is_float
    ):
        node = node.x
    if (
        not node.is_constant
        or node.dtype.per_channel
        or not node.data.size
        or (node.data.size > 1 and any(node.data.strides))
    ):
        return None
    value = folding.real_values(ops.constant(node.data.flat[0], node.dtype))
    if value == 0 and np.signbit(value):  # Expressions with 0.0 and with -0.0 compare equal.
        return None
    return int(value) if node.dtype.kind == "integer" else float(value)
