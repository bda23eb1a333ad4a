"""Layers that become one step where the device has a kernel for them. A saved model has none."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import Algorithm, Device, get_algorithm, objections, pose
from plugdnn.graph import ops
from plugdnn.graph.execution.regions import inverse
from plugdnn.graph.ir import Graph, IsOnlyUse, Node, rewrite, transform
from plugdnn.graph.sizes import evaluate, symbols

_TYPICAL_SIZE = 64  # stands in for open sizes
HasKernel = Callable[[Node], bool]


def fuse_layers(graph: Graph, device: Device) -> Graph:
    if not any(node.op in ("conv", "inner_product") and _is_integer(node) for node in graph.nodes):
        return graph
    found = (get_algorithm(a.name) for a in dnn.algos() if a.operator in ("conv_pair", "conv_pool"))
    if not (kernels := [a for a in found if a.device == device.kind and not a.last_resort]):
        return graph
    has_kernel = partial(_has_kernel, kernels, device)
    graph = _fuse_pairs(rewrite(graph, partial(_pooled_convolution, has_kernel)), has_kernel)
    graph = rewrite(graph, partial(_pair_with_shortcut, has_kernel))
    return transform(graph, partial(_with_out_stride, graph))


def _is_integer(layer: Node) -> bool:
    """With constant weights, and no bias but a constant one for each channel."""
    bias = layer.inputs.get("bias")
    is_plain = bias is None or (bias.is_constant and bias.rank == 1)
    return layer.x.dtype.holds_integers and layer.inputs["w"].is_constant and is_plain


def _has_kernel(kernels: list[Algorithm], device: Device, node: Node) -> bool:
    if symbols(tuple(node.attributes.values())):
        return False
    sizes: dict[str, int] = defaultdict(lambda: _TYPICAL_SIZE)

    def spec(each: Node, layout: str = "any") -> dnn.Spec:
        shape = [max(evaluate(n, sizes), 1) for n in each.shape]  # A model may need longer inputs.
        return dnn.Spec(shape, each.dtype, layout, device.name)

    images = ("NWC", "NHWC", "NDHWC")[node.rank - 3]
    arguments: dict[str, Any] = {**node.attributes, "out": spec(node, images)}
    for role, each in node.inputs.items():
        arguments[role] = spec(each, images if role in ("x", "z", "z2", "x0") else "any")
    binaries = (arguments.pop(role) for role in node.inputs if role.startswith("binary"))
    steps = node.attributes.get("post_ops", ())
    arguments["post_ops"] = [
        step if isinstance(step, dnn.Eltwise) else dnn.Binary(step, next(binaries))
        for step in steps
    ]
    try:
        problem, context = pose(node.op, **arguments)
    except (dnn.ShapeError, dnn.DTypeError):
        return False
    return any(a.operator == node.op and not objections(a, problem, context) for a in kernels)


def _pooled_convolution(has_kernel: HasKernel, pool: Node, is_only_use: IsOnlyUse) -> Node | None:
    """Max pooling, the convolution before it, and the quantisation before that."""
    if pool.op != "pool" or pool["kind"] != "max" or pool.attributes.get("size") is None:
        return None
    conv = pool.x
    if conv.op != "conv" or not is_only_use(conv) or conv.dtype != pool.dtype:
        return None
    if set(pool["dilation"]) != {1} or not _rises_with_its_sums(conv):
        return None
    attributes = {
        **conv.attributes,
        "pool_size": pool["size"],
        "pool_stride": pool["stride"],
        "pool_padding": pool["padding"],
        "ceil_mode": pool["ceil_mode"],
    }
    fused = Node("conv_pool", conv.inputs, attributes, pool.shape, pool.dtype, conv.name)
    candidates = [fused]
    if ops.is_convert(x := conv.x) and is_only_use(x) and x.x.dtype.is_float:
        candidates.insert(0, fused.with_inputs(x=x.x).with_attributes(x_dtype=x.dtype))
    return next(filter(has_kernel, candidates), None)


def _rises_with_its_sums(conv: Node) -> bool:
    """Whether a larger integer sum never gives a smaller output, so that pooling may come first."""
    if not (_is_integer(conv) and conv.inputs.keys() <= {"x", "w", "bias"}):
        return False
    if bias := conv.inputs.get("bias"):
        largest_sum = 255 * 255 * conv.inputs["w"].data[0].size
        room = np.inf if bias.dtype.is_float else 2**31 - largest_sum  # Beyond it, sums wrap.
        if not np.abs(bias.data.astype(np.float64)).max() < room:
            return False
    steps = conv.attributes.get("post_ops", ())
    return all(step.name == "clip" for each in steps for step in each.steps())


def _fuse_pairs(graph: Graph, has_kernel: HasKernel) -> Graph:
    """A pair takes its first layer's place, and a node that reads its out2 takes the second's."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    seconds: dict[Node, Node] = {}
    for first, second in _pointwise_pairs(graph):
        z = second.inputs.get("z", first.x)
        is_free = first not in seconds and first not in seconds.values()
        if is_free and places[z] < places[first] and has_kernel(_pair(first, second)):
            seconds[first] = second
    new: dict[Node, Node] = {}

    def change(old: Node, node: Node) -> Node:
        if second := seconds.get(old):
            z = {"z": new[second.inputs["z"]]} if "z" in second.inputs else {}
            pair = _pair(node, second.with_inputs(**z))
            shape = (pair.shape[0], second.inputs["w"].shape[0], *pair.shape[2:])
            out2 = Node("out2", {"x": pair}, {}, shape, second.dtype, second.name)
            back = inverse(_image_axes(old))
            new[old], new[second] = ops.permute(pair, back), ops.permute(out2, back)
        return new.setdefault(old, node)

    return transform(graph, change)


def _pointwise_pairs(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """But for those whose second layer writes straight into a concatenation or an output."""
    outputs = set(graph.outputs.values())
    for node in graph.nodes:
        if _is_pointwise(node) and node.x.op == node.op and _is_pointwise(node.x):
            steps = node.attributes.get("post_ops", ())
            is_simple = len(steps) <= 1 and all(isinstance(step, dnn.Eltwise) for step in steps)
            is_placed = node in outputs or any(u.op == "concat" for u in graph.users[node])
            if is_simple and not is_placed:
                yield node.x, node


def _is_pointwise(node: Node) -> bool:
    if node.op not in ("conv", "inner_product") or not 3 <= node.rank <= 5 or not _is_integer(node):
        return False
    tabled = (each for role, each in node.inputs.items() if role not in ("x", "z"))
    if (
        not all(each.is_constant for each in tabled)
        or node.inputs.get("z", node).shape != node.shape
    ):
        return False
    if node.op == "inner_product":
        return True
    return _has_one_tap(node) and {*node["stride"], node["groups"]} == {1}


def _has_one_tap(conv: Node) -> bool:
    """And no padding."""
    is_padded = any(n != 0 for pair in conv["padding"] for n in pair)
    return set(conv.inputs["w"].shape[2:]) == {1} and not is_padded


def _image_axes(layer: Node) -> tuple[int, ...]:
    """The order that puts its channels second."""
    last = layer.rank - 1
    return tuple(range(layer.rank)) if layer.op == "conv" else (0, last, *range(1, last))


def _image_inputs(layer: Node) -> dict[str, Node]:
    """Its inputs, as those of a convolution."""
    if layer.op == "conv":
        return dict(layer.inputs)
    inputs, axes = {}, _image_axes(layer)
    for role, each in layer.inputs.items():
        if role in ("x", "z"):
            each = ops.permute(each, axes)
        elif role == "w":
            data = each.data.reshape(*each.data.shape, *(1,) * (layer.rank - 2))
            each = ops.constant(data, each.dtype, each.name)
        elif role != "bias":
            data = each.data[(None,) * (layer.rank - each.rank)].transpose(axes)
            each = ops.constant(data, each.dtype, each.name)
        inputs[role] = each
    return inputs


def _pair(first: Node, second: Node) -> Node:
    inputs = _image_inputs(first)
    inputs |= {f"{role}2": each for role, each in _image_inputs(second).items() if role != "x"}
    attributes = {
        "post_ops": first.attributes.get("post_ops", ()),
        "activation2": next(iter(second.attributes.get("post_ops", ())), None),
        "out2_dtype": second.dtype,
    }
    shape = tuple(first.shape[axis] for axis in _image_axes(first))
    name = ", ".join(filter(None, (first.name, second.name)))
    return Node("conv_pair", inputs, attributes, shape, first.dtype, name)


def _pair_with_shortcut(has_kernel: HasKernel, pair: Node, is_only_use: IsOnlyUse) -> Node | None:
    """A pair takes in the 1x1 convolution that makes its residual."""
    z = pair.inputs.get("z") if pair.op == "conv_pair" else None
    if z is None or z.op != "conv" or not (_is_pointwise(z) and is_only_use(z)):
        return None
    if "z" in z.inputs or z.attributes.get("post_ops") or z.shape != pair.shape:
        return None
    inputs = {role: each for role, each in pair.inputs.items() if role != "z"}
    inputs |= {f"{role}0": each for role, each in z.inputs.items()}
    name = ", ".join(filter(None, (z.name, pair.name)))
    fused = replace(pair, inputs=inputs, name=name).with_attributes(z_dtype=z.dtype)
    return fused if has_kernel(fused) else None


def _with_out_stride(graph: Graph, old: Node, node: Node) -> Node:
    """A pair need not write the pixels that all of its readers skip."""
    if old.op != "conv_pair" or old in graph.outputs.values():
        return node
    strides = []
    for reader in (user for user in graph.users[old] if user.op != "out2"):
        roles = [role for role, each in reader.inputs.items() if each is old]
        if reader.op != "conv" or roles != ["x"] or not _has_one_tap(reader):
            return node
        strides.append(reader["stride"])
    return node.with_attributes(out_stride=tuple(map(math.gcd, *strides))) if strides else node
