"""The int8 nodes that stand for a float one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import plugdnn as dnn
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import Node
from plugdnn.graph.quantization.interpreter import Values
from plugdnn.graph.quantization.storage import VIEWS
from plugdnn.graph.quantization.weights import SMALLEST_SCALE, Quantised, along, channel_axis
from plugdnn.graph.weighted import INT8, PER_ROW, weights_of, weights_role


def reading_int8(old: Node, node: Node, dtype: dnn.DType) -> Node:
    """`node` is `old` with new inputs, some of which may now be int8. It is to write `dtype`."""
    if node.op in VIEWS:
        return node if node.x.dtype == old.x.dtype else ops.remake(node)
    if node.op == "concat":
        parts = [folding.folded(ops.convert(part, dtype)) for part in node.inputs.values()]
        return ops.concat(parts, node["axis"], node.name)
    if node.op in ("elementwise", "pool", "resize", "reduce", "normalize"):
        return node.with_dtype(dtype)
    floats = {
        role: ops.convert(each, old.inputs[role].dtype)
        for role, each in node.inputs.items()
        if role != "z" and not role.startswith("binary")
    }
    return node.with_inputs(**floats).with_dtype(dtype)


def has_rows(layer: Node) -> bool:
    """Whether each output reads one vector of channels, which can then have a scale of its own."""
    if layer.op != "conv":
        return layer.op in ("inner_product", "matmul")
    is_pointwise = set(layer.inputs["w"].shape[2:]) == {1} and layer["groups"] == 1
    return is_pointwise and layer.shape[2:] == layer.x.shape[2:] and set(layer["stride"]) == {1}


def quantised_layer(layer: Node, precision: str, weights: Quantised) -> Node:
    """With INT8, the layer's input is quantised already."""
    axis, multipliers = channel_axis(layer), []
    layer = layer.with_inputs(**{weights_role(layer): weights.levels})
    if precision == PER_ROW:
        peaks = ops.make("reduce", dnn.float32, layer.name, x=layer.x, kind="max_abs", axes=[axis])
        scales = ops.elementwise("max(x0 / 127, x1)", peaks, SMALLEST_SCALE, name=layer.name)
        rows = ops.elementwise("x0 / x1", layer.x, scales, dtype=dnn.qint8(1), name=layer.name)
        layer = with_data(layer, rows)
        multipliers.append(scales)
    if weights.factors is not None:
        multipliers.append(ops.constant(along(weights.factors, layer.rank, axis)))
    if multipliers:
        return _with_sums_multiplied(layer, multipliers)
    return _with_integer_bias(layer) if precision == INT8 else layer


def _with_integer_bias(layer: Node) -> Node:
    """Kernels start their sums from it, while a float bias costs an addition for each output."""
    bias, w = layer.inputs.get("bias"), weights_of(layer)
    if bias is None or not has_plain_bias(layer) or layer.dtype.bits > 8 or w.dtype.is_float8:
        return layer
    units = np.rint(bias.data.astype(np.float64) / (layer.x.dtype.scale * w.dtype.scale))
    largest_sum = w.data.size // bias.data.size * 255 * 128
    if not np.abs(units).max() + largest_sum < 2**31:
        return layer
    return layer.with_inputs(bias=ops.constant(units.astype(np.int32), name=bias.name))


def with_data(layer: Node, x: Node) -> Node:
    return layer.with_inputs(**{next(iter(layer.inputs)): x})


def with_bias_added(layer: Node, shift: Values) -> Node:
    bias = layer.inputs.get("bias")
    values = shift + (bias.data.astype(np.float64) if bias else 0)
    return layer.with_inputs(bias=ops.constant(values.astype("f4"), name=bias.name if bias else ""))


def has_plain_bias(layer: Node) -> bool:
    bias = layer.inputs.get("bias")
    return bias is None or (bias.is_constant and bias.dtype.is_float and bias.rank == 1)


def _with_sums_multiplied(layer: Node, multipliers: Sequence[Node]) -> Node:
    """The bias and z come before all post-ops, so they become post-ops too."""
    addends = []
    if (bias := layer.inputs.get("bias")) is not None:
        shape = [-1 if axis == channel_axis(layer) else 1 for axis in range(layer.rank)]
        addends.append(folding.folded(ops.reshape(bias, shape)) if bias.rank == 1 else bias)
    addends += [layer.inputs["z"]] if "z" in layer.inputs else []
    others = [layer.inputs[f"binary{i}"] for i in range(count_binaries(layer))]
    binaries = {f"binary{i}": each for i, each in enumerate([*multipliers, *addends, *others])}
    post_ops = (*["mul"] * len(multipliers), *["add"] * len(addends), *layer["post_ops"])
    return ops.remake(layer, bias=None, z=None, post_ops=post_ops, **binaries)


def count_binaries(layer: Node) -> int:
    return sum(isinstance(step, str) for step in layer["post_ops"])
