"""A product of two dequantised operands is an integer or FP8 product, as QDQ models mean it.

Quantised weights and tables stay quantised even beside float data, so the model stays small.
"""

from __future__ import annotations

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import PRODUCTS, IsOnlyUse, Node
from plugdnn.graph.passes.conversions import is_dequantise


def take_quantised_operands(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op == "gather" and is_dequantise(table := node.inputs["table"]):
        is_readable = table.x.dtype.bits == 8 and table.x.dtype.axis in (None, node["axis"])
        is_readable &= not table.x.dtype.per_group
        return node.with_inputs(table=table.x) if is_readable else None
    if node.op not in PRODUCTS:
        return None
    (x_role, x), (w_role, w) = list(node.inputs.items())[:2]
    levels = w.x if is_dequantise(w) else w
    if levels.dtype.per_group:
        is_taken = node.op == "inner_product" and x.dtype.is_float and levels is not w
        return node.with_inputs(w=levels) if is_taken else None
    channel_axis = {"conv_transpose": 1, "matmul": w.rank - 1}.get(node.op, 0)
    if (
        not levels.dtype.is_quantised
        or levels.dtype.bits > 8
        or levels.dtype.axis not in (None, channel_axis)
    ):
        return None
    is_alike = is_dequantise(x) and x.x.dtype.is_float8 == levels.dtype.is_float8
    if not is_alike or x.x.dtype.bits != 8 or x.x.dtype.per_channel:
        return (
            node.with_inputs(**{w_role: levels}) if levels.is_constant and levels is not w else None
        )
    integer = node.with_inputs(**{x_role: x.x, w_role: levels})
    bias = node.inputs.get("bias")
    if (
        bias
        and is_dequantise(bias)
        and bias.x.is_constant
        and _is_in_units_of_the_sum(bias.x, x.x, levels)
    ):
        return integer.with_inputs(bias=ops.constant(bias.x.data, name=bias.x.name))
    return integer


def _is_in_units_of_the_sum(bias: Node, x: Node, w: Node) -> bool:
    if x.dtype.is_float8 or bias.dtype.bits != 32 or bias.dtype.has_zero_point or bias.rank != 1:
        return False
    wanted = np.resize(x.dtype.scale * w.dtype.scale, bias.data.size)
    return bool(np.allclose(bias.dtype.scale, wanted, rtol=5e-7, atol=0))
