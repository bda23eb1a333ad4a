"""Running sums, from nodes that every device has."""

from __future__ import annotations

import numpy as np

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import at_least, product

_BLOCK = 32
_LEVELS = 3  # of blocks, which keep the work linear up to a length of _BLOCK ** 5


def running_sum(
    x: Node, axis: int, name: str, exclusive: bool = False, reverse: bool = False
) -> Node:
    """Integers are summed in int64, and 16-bit floats in float32."""
    if x.dtype.bits < 64:
        x = ops.convert(x, dnn.float32 if x.dtype.is_float else dnn.int64)
    if x.size == 0:
        return x
    x = ops.transpose(x, axis, -1)
    size = x.shape[-1]

    def in_order(rows: Node) -> Node:
        return ops.sliced(rows, 1, size - 1, size, -1) if reverse else rows

    rows = in_order(ops.reshape(x, (product(x.shape[:-1]), size)))
    sums = in_order(_along_rows(rows, name, exclusive, _LEVELS))
    return ops.transpose(ops.reshape(sums, x.shape), axis, -1)


def _along_rows(rows: Node, name: str, exclusive: bool, levels: int) -> Node:
    """Masked sums within blocks, and the same of the blocks' totals."""
    count, size = rows.shape
    if levels == 0 or at_least(_BLOCK, size):
        places = ops.arange(size)
        terms = ops.elementwise(
            f"where(x0 {'<' if exclusive else '<='} x1, x2, 0)",
            *(places, ops.reshape(places, (size, 1)), ops.reshape(rows, (count, 1, size))),
            dtype=rows.dtype,
            name=name,
        )
        return ops.reduce(terms, "sum", [2], name=name)
    blocks = (size + _BLOCK - 1) // _BLOCK
    zero = ops.constant(np.zeros((), rows.dtype.unpacked))
    padded = ops.concat([rows, ops.broadcast(zero, (count, blocks * _BLOCK - size))], 1, name)
    padded = ops.reshape(padded, (count * blocks, _BLOCK))
    totals = ops.reshape(ops.reduce(padded, "sum", [1], name=name), (count, blocks))
    before = ops.reshape(_along_rows(totals, name, True, levels - 1), (count * blocks, 1))
    sums = ops.elementwise("x0 + x1", _along_rows(padded, name, exclusive, 0), before, name=name)
    return ops.sliced(ops.reshape(sums, (count, blocks * _BLOCK)), 1, 0, size)
