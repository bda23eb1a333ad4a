"""Which tensors are stored as int8, and which of those share one scale.

A tensor is int8 if some reader gains from that and none needs floats. So int8 stays int8 between
convolutions, while a transformer's residual stream, and what attention reads, stay float.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import IntEnum

from plugdnn.graph.ir import AUXILIARY, PRODUCTS, Graph, Node
from plugdnn.graph.quantization.weights import channel_axis

_CONVOLUTIONS = ("conv", "conv_transpose")
VIEWS = ("reshape", "permute", "slice", "broadcast")
# The functions that do not magnify a rounding error.
_SMOOTH = {
    "input", "real", "integer", "float", "add", "sub", "mul", "neg", "min", "max", "abs", "linear",
    "clip", "relu", "relu6", "leaky_relu", "elu", "silu", "gelu", "gelu_tanh", "mish", "softplus",
    "hardswish", "hardsigmoid", "sigmoid", "tanh",
}  # fmt: skip


class Wish(IntEnum):
    """The highest among a tensor's readers decides."""

    EITHER = 0
    INT8 = 1
    FLOAT = 2


def stored_as_int8(
    graph: Graph,
    int8_layers: Collection[Node],
    may_be_int8: Callable[[Node], bool],
    float_readers: Collection[Node] = (),
    required: Collection[Node] = (),
) -> set[Node]:
    """`required` are int8 whatever their readers would like."""
    maps = _feature_maps(graph)
    wishes = dict.fromkeys([*graph.outputs.values(), *graph.size_sources], Wish.FLOAT)
    stored: set[Node] = set()
    for node in reversed(graph.nodes):
        wish = wishes.get(node, Wish.EITHER)
        is_writer = node.op in (*PRODUCTS, *AUXILIARY, "concat")
        is_wanted = is_writer and (wish == Wish.INT8 or node in required)
        if is_wanted and node.dtype.is_float and node.dtype.bits <= 32 and may_be_int8(node):
            stored.add(node)
        for role, source in node.inputs.items():
            if node.op in VIEWS:
                asked = wish
            elif node in int8_layers:
                is_read = source is node.x or _is_shortcut(node, role)
                asked = Wish.INT8 if is_read else Wish.FLOAT
            elif node in float_readers:
                asked = Wish.FLOAT
            elif node.op == "concat" and node in stored:
                asked = Wish.INT8
            elif source in maps and _reads_int8(node, role):
                asked = Wish.INT8 if node in stored else Wish.EITHER
            else:
                asked = Wish.FLOAT
            wishes[source] = max(wishes.get(source, asked), asked)
    return stored


def _reads_int8(node: Node, role: str) -> bool:
    if node.op == "elementwise":
        is_smooth = all(step.op in _SMOOTH for step in node["expression"].instructions)
        return is_smooth and node.inputs[role].shape == node.shape
    if node.op == "normalize":
        return role in ("x", "z") and node["kind"] in ("group", "instance")
    if node.op in _CONVOLUTIONS:
        return _is_shortcut(node, role)
    return node.op in ("pool", "resize", "reduce", "concat")


def _is_shortcut(node: Node, role: str) -> bool:
    """Whether a convolution adds this input, before its activation or after."""
    if node.op not in _CONVOLUTIONS or node.inputs[role].shape != node.shape:
        return False
    binaries = (step for step in node["post_ops"] if isinstance(step, str))
    return role == "z" or (role, "add") in ((f"binary{i}", s) for i, s in enumerate(binaries))


def _feature_maps(graph: Graph) -> set[Node]:
    """The results of convolutions, for as long as they keep their channels on axis 1."""
    maps: set[Node] = set()
    for node in graph.nodes:
        follows = node.op in ("elementwise", "concat", "normalize", "pool", "resize", "slice")
        sources = (each for each in node.inputs.values() if each.rank == node.rank)
        if node.op in _CONVOLUTIONS or (follows and not maps.isdisjoint(sources)):
            maps.add(node)
    return maps


def behind_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.x
    return node


def sharing_a_scale(graph: Graph, stored: Collection[Node]) -> list[list[Node]]:
    """Concatenation, max pooling and nearest resizing then only move bytes."""
    groups: dict[Node, list[Node]] = {}
    for node in filter(stored.__contains__, graph.nodes):
        group = groups[node] = [node]
        only_moves = (
            node.op == "concat"
            or (node.op == "pool" and node["kind"] == "max")
            or (node.op == "resize" and node["mode"] == "nearest")
        )
        for source in map(behind_views, node.inputs.values() if only_moves else ()):
            if (other := groups.get(source, group)) is not group:
                group += other
                groups.update(dict.fromkeys(other, group))
    return list({id(group): group for group in groups.values()}.values())


def observed_axes(
    graph: Graph, layers: Collection[Node], stored: Collection[Node]
) -> dict[Node, int | None]:
    """The tensors whose ranges are needed, each with the axis of its channels."""
    axes: dict[Node, int | None] = {
        layer.x: channel_axis(layer) for layer in layers if layer.op != "gather"
    }
    covered, maps = set(map(same_values, axes)), _feature_maps(graph)
    for node in graph.nodes:
        if node in stored and node not in covered:
            axes[node] = 1 if node in maps else None
    return axes


def same_values(node: Node) -> Node:
    """The tensor of which this one is only another arrangement."""
    while node.op in ("reshape", "permute"):
        node = node.x
    return node
