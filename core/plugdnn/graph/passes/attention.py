"""Recognise attention: a product, scales and masks, a softmax, and a second product."""

from __future__ import annotations

import math
from typing import NamedTuple

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import as_call
from plugdnn.graph.sizes import Shape, product

_LARGEST_HEAD = 128  # Beyond it, two plain products are faster.
_HIDING = -1e30  # Adding this much to a float32 score is the same as replacing the score.
_DEEPEST = 12


class _Mask(NamedTuple):
    values: Node
    shape: Shape  # that it broadcasts to
    replaces: bool  # Where it hides a score, it takes the place of the earlier masks too.


class _Scores(NamedTuple):
    """scale * product + the masks."""

    product: Node
    scale: float
    masks: tuple[_Mask, ...]


def recognise(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if not _is_bare_product(node) or (softmax := _softmax(node.x, is_only_use)) is None:
        return None
    if (scores := _scores(softmax.x, is_only_use, 0)) is None:
        return None
    first, v = scores.product, node.inputs["b"]
    (q, q_scale), (keys, k_scale) = map(_unscaled, first.inputs.values())
    scale, sizes = scores.scale * q_scale * k_scale, (q.shape[-1], v.shape[-1])
    if not all(isinstance(size, int) and size <= _LARGEST_HEAD for size in sizes):
        return None
    if product(node.shape[:-2]) != product(first.shape[:-2]) or not math.isfinite(scale):
        return None
    heads = _batch_and_heads(first, q, softmax, node)
    mask = None
    for each in scores.masks:
        values = _regrouped(each.values, each.shape, heads)
        text = "where(x1 < 0, x1, x0)" if each.replaces else "x0 + x1"
        mask = values if mask is None else ops.elementwise(text, mask, values)
    attention = ops.make(
        "attention",
        node.dtype,
        node.name,
        q=_in_heads(q, first.shape, heads),
        k=_in_heads(ops.transpose(keys), first.shape, heads),
        v=_in_heads(v, node.shape, heads),
        mask=mask,
        scale=scale,
    )
    return ops.reshape(attention, node.shape)


def _is_bare_product(node: Node) -> bool:
    if node.op != "matmul" or len(node.inputs) != 2 or node["post_ops"]:
        return False
    return all(each.dtype.is_float and each.dtype.bits <= 32 for each in node.inputs.values())


def _is_transparent(node: Node) -> bool:
    """Whether it only regroups the leading axes, or changes the float type."""
    if node.op == "reshape":
        return node.rank > 1 and node.x.shape[-2:] == node.shape[-2:]
    return ops.is_convert(node) and node.dtype.is_float and node.x.dtype.is_float


def _softmax(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    is_private = is_only_use(node)
    while _is_transparent(node):
        node = node.x
        is_private &= is_only_use(node)
    match as_call(node):
        # Attention gives zeros by itself for a query that sees nothing.
        case "where", [Node() as is_nan, 0, Node() as weights] if as_call(is_nan) == (
            "ne",
            [weights] * 2,
        ):
            node = weights
    is_softmax = node.op == "softmax" and not node["log"] and node["axis"] == node.rank - 1
    return node if is_private and is_softmax and node.dtype.is_float else None


def _scores(node: Node, is_only_use: IsOnlyUse, depth: int) -> _Scores | None:
    if depth > _DEEPEST or not is_only_use(node) or not node.dtype.is_float:
        return None
    if _is_bare_product(node):
        return _Scores(node, 1.0, ())
    if _is_transparent(node):
        return _scores(node.x, is_only_use, depth + 1)
    source, factor = _scaled(node)
    if source is not node:
        inner = _scores(source, is_only_use, depth + 1)
        return None if inner is None or inner.masks else inner._replace(scale=inner.scale * factor)
    for source, mask in _maskings(node):
        if source.shape == node.shape and (inner := _scores(source, is_only_use, depth + 1)):
            replaces = as_call(node)[0] == "where"
            return inner._replace(masks=(*inner.masks, _Mask(mask, node.shape, replaces)))
    return None


def _maskings(node: Node) -> list[tuple[Node, Node]]:
    """The ways to read a node as scores plus a mask."""
    match as_call(node):
        case "add", [Node() as a, Node() as b] if a.dtype.is_float and b.dtype.is_float:
            return [(a, b), (b, a)]
        case "where", [Node() as seen, Node() as scores, float() as fill] if fill <= _HIDING:
            return [(scores, ops.elementwise("where(x0, 0.0, x1)", seen, fill))]
        case "where", [Node() as hidden, float() as fill, Node() as scores] if fill <= _HIDING:
            return [(scores, ops.elementwise("where(x0, x1, 0.0)", hidden, fill))]
    return []


def _scaled(node: Node) -> tuple[Node, float]:
    match as_call(node):
        case "mul", [Node() as x, float() | int() as factor] | [
            float() | int() as factor,
            Node() as x,
        ]:
            return x, factor
        case "div", [Node() as x, float() | int() as divisor] if divisor:
            return x, 1 / divisor
    return node, 1.0


def _unscaled(node: Node) -> tuple[Node, float]:
    x, factor = _scaled(node)
    return (x, factor) if x.dtype == node.dtype else (node, 1.0)


def _batch_and_heads(first: Node, q: Node, *others: Node) -> Shape:
    """The two leading sizes, as the model had them if it ever had just two."""
    count = product(first.shape[:-2])
    for each in (first, *others, q.x if _is_transparent(q) else q):
        if each.rank == 4 and product(each.shape[:2]) == count:
            return each.shape[:2]
    return count, 1


def _in_heads(x: Node, like: Shape, heads: Shape) -> Node:
    return ops.reshape(ops.broadcast(x, (*like[:-2], *x.shape[-2:])), (*heads, *x.shape[-2:]))


def _regrouped(mask: Node, shape: Shape, heads: Shape) -> Node:
    mask = ops.with_rank(mask, len(shape))
    if shape[:-2] == heads:
        return mask
    if product(mask.shape[:-2]) == 1:
        return ops.reshape(mask, (1, 1, *mask.shape[-2:]))
    return _in_heads(mask, shape, heads)
