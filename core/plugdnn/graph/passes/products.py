"""Write every product with a constant matrix as an inner product, on its input's own axes."""

from __future__ import annotations

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node


def simplify(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if node.op == "matmul" and len(node.inputs) == 2:
        return _as_inner_product(node)
    if node.op != "reshape" or (layer := node.x).op != "inner_product" or not is_only_use(layer):
        return None
    if node.shape[-1:] != layer.shape[-1:] or not set(layer.inputs) <= {"x", "w", "bias"}:
        return None
    # PyTorch flattens the leading axes around a linear layer, which hides it from its epilogue.
    x = layer.x.x if layer.x.op == "reshape" else layer.x
    return ops.remake(layer, x=ops.reshape(x, (*node.shape[:-1], layer.x.shape[-1])))


def _as_inner_product(node: Node) -> Node | None:
    a, b = node.inputs.values()
    while b.op == "broadcast" and b.x.shape[-2:] == b.shape[-2:]:
        b = b.x
    if b.op == "permute" and ops.is_convert(b.x) and b.x.x.dtype.per_group:
        return ops.make(
            "inner_product", node.dtype, node.name, x=a, w=b.x, post_ops=node["post_ops"]
        )
    stored = b.x if ops.is_convert(b) else b
    if not stored.is_constant:
        return None
    # PyTorch expands a weight matrix over the batch, in which case it repeats with stride 0.
    if any(
        size > 1 and stride
        for size, stride in zip(stored.data.shape[:-2], stored.data.strides, strict=False)
    ):
        return None
    for axis in range(b.rank - 2):
        b = ops.sliced(b, axis, 0, 1)
    w = ops.transpose(ops.reshape(b, b.shape[-2:]))
    layer = ops.make("inner_product", node.dtype, node.name, x=a, w=w, post_ops=node["post_ops"])
    return ops.broadcast(layer, node.shape)
