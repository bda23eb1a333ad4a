"""Fold nearest upsampling into the convolution that reads it.

Taps that meet the same source pixel add up, which makes the pair one transposed convolution: for
3x3 after doubling, with 4 multiply-adds an output in place of 9, and no large tensor between.
"""

from __future__ import annotations

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node

# The rules by which a whole factor repeats each pixel that many times.
_REPEATING = {
    ("asymmetric", "floor"),
    ("asymmetric", "pytorch"),
    ("half_pixel", "pytorch"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}


def fold(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    if node.op != "conv" or (resize := node.x).op != "resize" or not is_only_use(resize):
        return None
    w, x = node.inputs["w"], resize.x
    is_plain = {*node["stride"], *node["dilation"], node["groups"]} == {1}
    if not (is_plain and w.is_constant and w.dtype.is_float and x.dtype == resize.dtype):
        return None
    if not _doubles(resize) or max(w.data.shape[2:]) == 1:
        return None
    taps = w.data.astype(np.float64)
    for axis in range(2, w.rank):
        padded = np.pad(taps, [(int(each == axis),) * 2 for each in range(w.rank)])
        taps = np.flip(np.delete(padded, 0, axis) + np.delete(padded, -1, axis), axis)
    axes = zip(w.shape[2:], node["padding"], strict=True)
    return ops.make(
        "conv_transpose",
        node.dtype,
        node.name,
        **{**node.inputs, "x": x, "w": ops.constant(taps.swapaxes(0, 1).copy(), w.dtype, w.name)},
        stride=2,
        padding=[(size - 1 - before, size - 1 - after) for size, (before, after) in axes],
        post_ops=node["post_ops"],
    )


def _doubles(resize: Node) -> bool:
    if resize["mode"] != "nearest" or (resize["coordinates"], resize["rounding"]) not in _REPEATING:
        return False
    is_doubled = resize.shape[2:] == tuple(2 * size for size in resize.x.shape[2:])
    return is_doubled and set(resize["scale"] or [2]) == {2}
