"""Pad the channels of the tensors between convolutions, for a device that needs whole vectors.

An added channel is a copy of the last real one, so it stays finite through any activation, and the
next dense layer gives it weights of zero. No result changes. Whatever cannot take the wide tensor
reads a slice of it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, transform

_CONVOLUTIONS = ("conv", "conv_transpose")


def pad_channels(graph: Graph, vector_bytes: int) -> Graph:
    """This one is run for each device, so a saved model never holds its result."""
    itemsizes = [node.x.dtype.storage.itemsize for node in graph.nodes if node.op in _CONVOLUTIONS]
    multiple = vector_bytes // min(itemsizes, default=vector_bytes)
    if multiple <= 1:
        return graph
    outputs = set(graph.outputs.values())
    wide: dict[Node, Node] = {}  # by the slice that stands for each

    def change(old: Node, node: Node) -> Node:
        if node.op in _CONVOLUTIONS and node["groups"] == 1:
            node = _reading_wide(node, wide)
        channels = node.shape[1] if node.rank > 2 else None
        if not isinstance(channels, int) or channels % multiple == 0:
            return node
        if (
            old in outputs and 2 * channels < multiple
        ):  # Most of what it wrote would be thrown away.
            return node
        widened = _writing_wide(node, channels + -channels % multiple, wide)
        if widened is None:
            return node
        wide[narrow := ops.sliced(widened, 1, 0, channels)] = widened
        return narrow

    return transform(graph, change)


def _reading_wide(layer: Node, wide: dict[Node, Node]) -> Node:
    x, w = wide.get(layer.x), layer.inputs["w"]
    if x is None or not w.is_constant:
        return layer
    axis = int(layer.op == "conv")
    shape: list[Any] = list(w.shape)
    shape[axis] = x.shape[1] - shape[axis]
    zeros = np.broadcast_to(w.dtype.broadcast(w.rank)[1], shape).astype(w.data.dtype)
    padded = ops.constant(np.concatenate([w.data, zeros], axis), w.dtype, w.name)
    return layer.with_inputs(x=x, w=padded)


def _writing_wide(node: Node, count: int, wide: dict[Node, Node]) -> Node | None:
    """The node with `count` channels, if it treats each by itself and its inputs can follow."""
    changed: dict[str, object] = {}
    inputs = dict(node.inputs)
    if node.op in _CONVOLUTIONS:
        is_depthwise = node["groups"] == node.shape[1] == node.x.shape[1] != 1
        if not inputs["w"].is_constant or not (is_depthwise or node["groups"] == 1):
            return None
        axis = int(node.op == "conv_transpose" and not is_depthwise)
        changed["w"] = _repeated(inputs.pop("w"), axis, count)
        if (bias := inputs.get("bias")) and bias.is_constant and bias.rank == 1:
            changed["bias"] = _repeated(inputs.pop("bias"), 0, count)
        if is_depthwise:
            changed["groups"] = count
        else:
            del inputs["x"]
    elif not _is_by_channel(node) or not any(each in wide for each in inputs.values()):
        return None
    for role, each in inputs.items():
        axis = each.rank - node.rank + 1
        if each in wide and axis == 1 and each.shape[1] == node.shape[1]:
            changed[role] = wide[each]
        elif role == "bias":
            return None
        elif role == "z" or (axis >= 0 and each.shape[axis] != 1):
            if not each.is_constant:
                return None
            changed[role] = _repeated(each, axis, count)
    return ops.remake(node, **changed)


def _is_by_channel(node: Node) -> bool:
    return node.op in ("elementwise", "pool", "resize") or (
        node.op == "reduce" and 1 not in node["axes"]
    )


def _repeated(constant: Node, axis: int, count: int) -> Node:
    dtype = constant.dtype.channels(0, count) if constant.dtype.axis == axis else constant.dtype
    return ops.constant(
        constant.data.take(np.arange(count), axis, mode="clip"), dtype, constant.name
    )
