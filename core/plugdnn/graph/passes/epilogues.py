"""Fuse residuals, activations and other elementwise steps into the layer that they follow."""

from __future__ import annotations

from plugdnn import DType
from plugdnn.graph.ir import PRODUCTS, IsOnlyUse, Node
from plugdnn.graph.passes.matching import as_activation, as_call, through_views, uses_doubles

_MOST_POST_OPS = 6


@through_views
def fuse(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if not _is_real(node.dtype) or uses_doubles(node):
        return None

    def is_open(layer: Node) -> bool:
        return layer.dtype.is_float and layer.shape == node.shape and is_only_use(layer)

    def takes_post_op(layer: Node) -> bool:
        return layer.op in PRODUCTS and is_open(layer) and len(layer["post_ops"]) < _MOST_POST_OPS

    if found := as_activation(node):
        layer, activation = found
        if takes_post_op(layer):
            return layer.with_attributes(post_ops=(*layer["post_ops"], activation)).with_dtype(
                node.dtype
            )
        if layer.op == "normalize" and is_open(layer) and layer["activation"] is None:
            return layer.with_attributes(activation=activation).with_dtype(node.dtype)
        return None

    name, terms = as_call(node)
    tensors = [term for term in terms if isinstance(term, Node) and _is_real(term.dtype)]
    if name not in ("add", "sub", "mul") or len(tensors) != 2 or tensors[0] is tensors[1]:
        return None
    pairs = [tensors] if name == "sub" else [tensors, tensors[::-1]]
    pairs = [(layer, other) for layer, other in pairs if takes_post_op(layer)]  # type: ignore[misc]
    for layer, other in pairs:
        if (
            name == "add"
            and other.shape == node.shape
            and not layer["post_ops"]
            and "z" not in layer.inputs
        ):
            return layer.with_inputs(z=other).with_dtype(node.dtype)
    for layer, other in pairs:
        role = f"binary{sum(isinstance(step, str) for step in layer['post_ops'])}"
        layer = layer.with_inputs(**{role: other}).with_attributes(
            post_ops=(*layer["post_ops"], name)
        )
        return layer.with_dtype(node.dtype)
    return None


def residual_into_norm(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if (
        node.op != "normalize"
        or "z" in node.inputs
        or not node.x.dtype.is_float
        or uses_doubles(node.x)
        or not is_only_use(node.x)
    ):
        return None
    match as_call(node.x):
        case "add", [Node() as x, Node() as z] if (
            x.shape == z.shape and _is_real(x.dtype) and _is_real(z.dtype)
        ):
            return node.with_inputs(x=x, z=z)
    return None


def _is_real(dtype: DType) -> bool:
    return dtype.is_float or (dtype.is_quantised and dtype.bits == 8 and not dtype.per_channel)
