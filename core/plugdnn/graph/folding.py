"""The values of nodes that depend on no input, worked out by the operators' references."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import AUXILIARY, VIEWS, Node
from plugdnn.graph.sizes import evaluate, symbols

# A result may be this large whatever its inputs. Beyond that, folding must not inflate the model.
_ALWAYS_FOLDED = 1 << 20


def real_values(constant: Node) -> NDArray[Any]:
    """What a constant stands for: dequantised, or else as it is."""
    dtype = constant.dtype
    if not dtype.is_quantised:
        return constant.data
    data, wide = constant.data, np.int16 if dtype.per_group else np.float64
    scale, zero_point = dtype.parameters(data.shape)
    return np.asarray((data.astype(wide) - zero_point).astype(np.float32) * scale)


def leaf_values(node: Node, sizes: Mapping[str, int]) -> NDArray[Any]:
    if node.op == "arange":
        return np.arange(evaluate(node["count"], sizes), dtype=np.int64)
    if node.op == "sizes":
        values = [evaluate(size, sizes) for size in node["values"]]
        return np.array(values, np.int64).reshape(node["shape"])
    return node.data


def folded(node: Node) -> Node:
    """A constant in place of a node whose inputs are constants; otherwise the node itself.

    Dequantising is left as it is, since the weights may yet go to an integer product.
    """
    is_known = all(each.is_constant for each in node.inputs.values())
    if not is_known or node.op in ("input", "constant", "foreign", "result"):
        return node
    if symbols((node.shape, *node.attributes.values())):
        return node
    if ops.is_convert(node) and node.x.dtype.is_quantised and node.dtype.is_float:
        return node
    size = math.prod(map(int, node.shape))  # type: ignore[arg-type]
    if size > max(_ALWAYS_FOLDED, sum(each.array.size for each in node.inputs.values())):
        return node
    if node.op in VIEWS:
        return _view(node)
    if node.op in ("arange", "sizes"):
        return ops.constant(leaf_values(node, {}))
    name = node.name or node.x.name
    if size == 0:
        return ops.constant(np.empty(node.shape, node.dtype.unpacked), node.dtype, name)
    if node.op == "concat":
        parts = [part.data for part in node.inputs.values()]
        return ops.constant(np.concatenate(parts, node["axis"]), node.dtype, name)
    values = _computed(node)
    return node if values is None else ops.constant(values, node.dtype, name)


def _view(node: Node) -> Node:
    x = node.x
    if x.dtype.per_group and (node.op != "slice" or node["axis"]):
        return node  # Groups lie along the rows of a matrix.
    data, dtype, axis = x.data, node.dtype, x.dtype.axis
    if node.op == "permute":
        data = data.transpose(node["axes"])
        dtype = dtype if axis is None else dtype.along(node["axes"].index(axis))
    elif node.op == "slice":
        chosen = node["start"] + node["step"] * np.arange(node["count"])
        data = data.take(chosen, node["axis"])
        if axis == node["axis"]:
            dtype = replace(dtype, scale=dtype.scale[chosen], zero_point=dtype.zero_point[chosen])
    elif node.op == "broadcast":
        data = np.broadcast_to(data, node["shape"])
        dtype = dtype if axis is None else dtype.along(axis + node.rank - x.rank)
    elif node.op == "reshape":
        data = data.reshape(shape := node["shape"])
        if axis is not None:
            # The scales can follow only if their axis is still there, with as much before it.
            ends = x.data.shape[axis], math.prod(x.data.shape[axis + 1 :])
            same = [i for i in range(len(shape)) if (shape[i], math.prod(shape[i + 1 :])) == ends]
            if not same:
                return node
            dtype = dtype.along(same[0])
    return ops.constant(data, dtype, x.name)


def _computed(node: Node) -> NDArray[Any] | None:
    if (
        node.op == "matmul"
        and len(node.inputs) == 2
        and not node["post_ops"]
        and node.dtype.is_float
    ):
        a, b = (real_values(each).astype(np.float64) for each in node.inputs.values())
        return np.asarray(a @ b, node.dtype.unpacked)
    if node.op not in AUXILIARY or node.dtype.bits < 8:
        return None
    tensors = {}
    for role, each in node.inputs.items():
        is_direct = each.dtype.bits >= 8 and not each.dtype.per_channel
        tensors[role] = dnn.Tensor(each.data, dtype=each.dtype) if is_direct else real_values(each)
    ordered = [tensors.pop(role) for role in node.inputs] if node.op == "elementwise" else []
    with warnings.catch_warnings(action="ignore", category=dnn.PerformanceWarning):
        result = dnn.operator(node.op)(
            *ordered, **tensors, **node.attributes, out_dtype=node.dtype, algo="reference.*"
        )
    return result.numpy() if isinstance(result, dnn.Tensor) else np.asarray(result)
