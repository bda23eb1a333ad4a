"""Embeddings, and the kinds of indexing that are a look-up in a table."""

from __future__ import annotations

from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import REFUSED_INDEX
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import broadcast_shapes
from plugdnn.graph.sizes import Size, product
from plugdnn.torch.importer.converter import (
    AtenCall,
    axis_in,
    converts,
    fixed,
    per_axis,
    positions,
    replaced,
    require,
)
from plugdnn.torch.importer.elementwise import masked_fill


def _take(call: AtenCall, table: Node, indices: Node, axis: int) -> Node:
    require(table.size != 0 and indices.size != 0)
    return ops.make("gather", None, call.name, indices=indices, table=table, axis=axis)


def _never_negative(call: AtenCall, indices: Node) -> Node:
    """For the operators in which PyTorch does not count from the end."""
    if indices.is_constant and not (indices.data < 0).any():
        return indices
    return call.compute("where(x0 < 0, x1, x0)", indices, REFUSED_INDEX, dtype=dnn.int64)


@converts("embedding")
def _embedding(call: AtenCall, table: Node, indices: Node, *_: Any) -> Node:
    return _take(call, table, _never_negative(call, indices), 0)


@converts("index_select.default")
def _index_select(call: AtenCall, x: Node, axis: int, indices: Node) -> Node:
    return _take(call, x, ops.with_rank(_never_negative(call, indices), 1), axis_in(x, axis))


@converts("index.Tensor _unsafe_index.Tensor")
def _index(call: AtenCall, x: Node, indices: list[Node | None]) -> Node:
    """By NumPy's rule, the new axes come first if the indexed ones are not side by side."""
    chosen = {axis: each for axis, each in enumerate(indices) if each}
    require(all(each.dtype.name in ("int32", "int64") for each in chosen.values()))
    first, count = min(chosen), len(chosen)
    if count == x.rank and (corner := _corner(x, list(chosen.values()))):
        return corner
    if max(chosen) - first >= count:
        x, first = ops.permute(x, [*chosen, *(a for a in range(x.rank) if a not in chosen)]), 0
    sizes = x.shape[first : first + count]
    merged = ops.reshape(x, (*x.shape[:first], product(sizes), *x.shape[first + count :]))
    return _take(call, merged, _flat_index(call, list(chosen.values()), sizes), first)


def _corner(x: Node, indices: list[Node]) -> Node | None:
    """x[arange(m)[:, None], arange(n)] is a view. transformers reads its masks so."""
    last = -len(shape := broadcast_shapes(*(index.shape for index in indices))) - 1
    for axis, index in enumerate(indices):
        own = [place - index.rank for place, size in enumerate(index.shape) if size != 1]
        if len(own) != 1 or own[0] <= last or not _counts_up(index):
            return None
        x, last = ops.sliced(x, axis, 0, index.size), own[0]
    return ops.reshape(x, shape)


def _counts_up(index: Node) -> bool:
    while index.op == "reshape":
        index = index.x
    if index.is_constant:
        return np.array_equal(index.data.ravel(), np.arange(index.data.size))
    return index.op == "arange"


def _flat_index(call: AtenCall, indices: list[Node], sizes: tuple[Size, ...]) -> Node:
    """One that is outside its axis gives one that is outside the table."""
    if len(indices) == 1:
        return indices[0]
    total: Any = 0
    expression = (
        "i = where(x1 < 0, x1 + x2, x1); where((x0 >= 0) & (i >= 0) & (i < x2), x0 * x2 + i, x3)"
    )
    for index, size in zip(indices, sizes, strict=True):
        total = call.compute(expression, total, index, size, REFUSED_INDEX, dtype=dnn.int64)
    return total  # type: ignore[no-any-return]


@converts("gather.default")
def _gather(call: AtenCall, x: Node, axis: int, indices: Node, _: Any) -> Node:
    require(indices.rank == x.rank)
    axis, indices = axis_in(x, axis), _never_negative(call, indices)
    every = [indices if a == axis else positions(n, a, x.rank) for a, n in enumerate(indices.shape)]
    return _index(call, x, [*every])


@converts("index_put")
def _index_put(call: AtenCall, x: Node, indices: list[Any], value: Node, accumulate: bool) -> Node:
    """Only x[mask] = a number."""
    *skipped, mask = indices
    require(
        not any(skipped) and mask and mask.dtype == "bool" and value.size == 1 and not accumulate
    )
    mask = ops.reshape(mask, (*mask.shape, *(1,) * (x.rank - len(skipped) - mask.rank)))
    return masked_fill(call, x, mask, ops.reshape(value, ()))


def _windows(call: AtenCall, x: Node, axis: int, size: Size, step: Size, dilation: int = 1) -> Node:
    """The axis becomes two: the window, and the place within it."""
    count = (x.shape[axis] - (size - 1) * dilation - 1) // step + 1
    if size == step and dilation == 1:
        return ops.reshape(
            ops.sliced(x, axis, 0, count * size), replaced(x.shape, axis, count, size)
        )
    operands = positions(count, 0, 2), step, ops.arange(size), dilation
    return _take(call, x, call.compute("x0 * x1 + x2 * x3", *operands, dtype=dnn.int64), axis)


@converts("unfold")
def _unfold(call: AtenCall, x: Node, axis: int, size: Size, step: Size) -> Node:
    axis = axis_in(x, axis)
    order = [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1]
    return ops.permute(_windows(call, x, axis, size, step), order)


@converts("im2col")
def _im2col(call: AtenCall, x: Node, *window: Any) -> Node:
    size, dilation, padding, stride = (fixed(per_axis(each, 2)) for each in window)
    y = call.make("pad", x=ops.with_rank(x, 4), padding=(0, 0, *padding))
    for axis in 1, 0:
        y = _windows(call, y, 2 + axis, size[axis], stride[axis], dilation[axis])
    y = ops.permute(y, (0, 1, 3, 5, 2, 4))
    return ops.reshape(y, (*x.shape[:-3], product(y.shape[1:4]), product(y.shape[4:])))
