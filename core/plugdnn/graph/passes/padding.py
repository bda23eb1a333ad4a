"""Fold padding into the window that reads it. Any other becomes a concatenation of views."""

from __future__ import annotations

import math

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.sizes import Size, at_least, maximum


def fold(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op not in ("conv", "pool") or "padding" not in node.attributes:
        return None
    pad = node.x
    if pad.op != "pad" or pad["mode"] != "constant" or pad["padding"][:2] != ((0, 0), (0, 0)):
        return None
    axes = zip(node["padding"], pad["padding"][2:], strict=True)
    total = tuple((a + c, b + d) for (a, b), (c, d) in axes)
    # A crop that the window's own padding follows does not add up with it.
    if not all(at_least(size, 0) for pair in pad["padding"] for size in pair):
        return None
    if node.op == "conv":
        return ops.remake(node, x=pad.x, padding=total) if pad["value"] == 0 else None
    is_inside = all(
        at_least(k - 1, size) for k, pair in zip(node["size"], total, strict=True) for size in pair
    )
    if node["ceil_mode"] or not is_inside or set(node["dilation"]) != {1}:
        return None
    if node["kind"] == "max":
        return ops.remake(node, x=pad.x, padding=total) if pad["value"] == -math.inf else None
    is_counted = node["count_padding"] or total == pad["padding"][2:]
    return (
        ops.remake(node, x=pad.x, padding=total, count_padding=True)
        if is_counted and pad["value"] == 0
        else None
    )


def expand(node: Node, _: IsOnlyUse) -> Node | None:
    if node.op != "pad":
        return None
    x = node.x
    for axis, (before, after) in enumerate(node["padding"]):
        if (before, after) == (0, 0):
            continue
        start, cut = maximum(-before, 0), maximum(-after, 0)
        x = ops.sliced(x, axis, start, x.shape[axis] - start - cut)
        first, last = maximum(before, 0), maximum(after, 0)
        parts = [*_border(node, x, axis, first, True), x, *_border(node, x, axis, last, False)]
        x = ops.concat(parts, axis, node.name)
    return x if x.shape == node.shape else ops.make("reshape", x=x, shape=node.shape)


def _border(pad: Node, x: Node, axis: int, count: Size, is_before: bool) -> list[Node]:
    size, mode = x.shape[axis], pad["mode"]
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    if count == 0:
        return []
    if mode == "constant":
        value = ops.constant(
            np.float32(pad["value"])
            if x.dtype.is_quantised
            else np.array(pad["value"], x.dtype.unpacked)
        )
        return [ops.broadcast(ops.convert(value, x.dtype), shape)]
    if mode == "edge":
        return [ops.broadcast(ops.sliced(x, axis, 0 if is_before else size - 1, 1), shape)]
    if mode == "reflect":
        return [ops.sliced(x, axis, count if is_before else size - 2, count, -1)]
    return [ops.sliced(x, axis, size - count if is_before else 0, count)]
