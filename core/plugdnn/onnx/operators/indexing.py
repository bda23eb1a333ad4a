"""Gathers, scatters and masks by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import plugdnn as dnn
from plugdnn import ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import axis_of
from plugdnn.graph.sizes import Size, product
from plugdnn.onnx.call import Call, Unsupported, along, fixed, imports, positions, scalar


@imports("Gather")
def _gather(call: Call) -> Node:
    table, indices = call.inputs
    axis = call.axis(table.rank)
    if (view := _as_slice(table, axis, indices)) is not None:
        return ops.reshape(view, (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]))
    return call.make("gather", indices=indices, table=table, axis=axis)


def _as_slice(table: Node, axis: int, indices: Node) -> Node | None:
    """Evenly spaced indices need no copy."""
    if not indices.is_constant or not (values := indices.data.reshape(-1).astype(np.int64)).size:
        return None
    steps = np.unique(np.diff(values)).tolist() or [1]
    if len(steps) > 1 or steps == [0] or (values[0] < 0) != (values[-1] < 0):
        return None
    size, first = table.shape[axis], int(values[0])
    if isinstance(size, int) and not -size <= values.min() <= values.max() < size:
        raise ShapeError(f"an index is outside the {size} entries of axis {axis}.")
    return ops.sliced(table, axis, first + size * (first < 0), values.size, steps[0])


def _flat_index(call: Call, indices: Sequence[Node], sizes: Sequence[Size]) -> Node:
    """The place of an element, from its index on each axis. Out of range stays out of range."""
    flat, total = indices[0], sizes[0]
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        flat = call.compute(
            "inside = (x0 >= -x1) & (x0 < x1) & (x2 >= -x3) & (x2 < x3);"
            "place = where(x0 < 0, x0 + x1, x0) * x3 + where(x2 < 0, x2 + x3, x2);"
            "where(inside, place, x1 * x3)",
            *(flat, scalar(total), index, scalar(size)),
            dtype=dnn.int64,
        )
        total = total * size
    return flat


def _element_places(call: Call, x: Node, indices: Node) -> Node:
    if indices.rank != x.rank:
        raise ShapeError(f"the indices have shape {indices.shape}, and the data {x.shape}.")
    axis = call.axis(x.rank)
    each = [indices if other == axis else positions(indices, other) for other in range(x.rank)]
    return _flat_index(call, each, x.shape)


def _slice_places(call: Call, x: Node, indices: Node, batch: int) -> tuple[Node, Node]:
    """x with the indexed axes as one, and the places along that axis."""
    depth = batch + fixed(indices.shape[-1], "the length of an index")
    if depth == 0:
        raise Unsupported("its indices are empty")
    if not 0 <= batch < indices.rank or not batch < depth <= x.rank:
        raise ShapeError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}.")
    last = indices.rank - 1
    each = [along(ops.arange(indices.shape[axis]), axis, last) for axis in range(batch)]
    for column in range(depth - batch):
        each.append(ops.reshape(ops.sliced(indices, last, column, 1), indices.shape[:-1]))
    rows = ops.reshape(x, (product(x.shape[:depth]), *x.shape[depth:]))
    return rows, _flat_index(call, each, x.shape[:depth])


@imports("GatherElements")
def _gather_elements(call: Call) -> Node:
    x, indices = call.inputs
    places = _element_places(call, x, indices)
    return call.make("gather", indices=places, table=ops.reshape(x, (x.size,)))


@imports("GatherND")
def _gather_nd(call: Call) -> Node:
    rows, places = _slice_places(call, call.x, call.input(1), call.get("batch_dims", 0))
    return call.make("gather", indices=places, table=rows)


@imports("ScatterND", "ScatterElements", "Scatter")
def _scatter(call: Call) -> Node:
    """With constant indices, each result is one entry of the data or of the updates."""
    x, indices, updates = call.inputs
    call.array(1)
    if call.op_type == "ScatterND":
        rows, places = _slice_places(call, x, indices, 0)
    else:
        rows, places = ops.reshape(x, (x.size,)), _element_places(call, x, indices)
    count = fixed(rows.shape[0], "the size of the indexed axes")
    if not (places := call.arithmetic.settle(places)).is_constant:
        raise Unsupported("it has too many indices")
    targets = places.data.reshape(-1)
    if targets.size and not -count <= targets.min() <= targets.max() < count:
        raise ShapeError(f"an index is outside the data, of shape {x.shape}.")
    updates = ops.reshape(updates, (targets.size, *rows.shape[1:]))
    if (kind := call.choice("reduction", "none", "add", "mul", "max", "min", "mean")) != "none":
        if kind == "mean" or len(np.unique(targets % count)) < targets.size:
            raise Unsupported("it takes means, or reduces over repeated indices")
        old = call.make("gather", indices=ops.constant(targets), table=rows)
        updates = call.compute(f"{kind}(x0, x1)", old, updates, dtype=x.dtype)
    sources = np.arange(count)
    sources[targets] = count + np.arange(targets.size)
    both = ops.concat([rows, updates], 0, call.name)
    return ops.reshape(call.make("gather", indices=ops.constant(sources), table=both), x.shape)


@imports("Trilu")
def _trilu(call: Call) -> Node:
    x, k = call.x, ops.reshape(call.input(1), ()) if call.has(1) else 0
    rows, columns = (positions(x, axis_of(axis, x.rank)) for axis in (-2, -1))
    kept = call.compute(f"x1 - x0 {'>=' if call['upper'] else '<='} x2", rows, columns, k)
    return call.compute("where(x0, x1, 0)", kept, x, dtype=x.dtype)


@imports("OneHot")
def _one_hot(call: Call) -> Node:
    indices, values = call.x, call.input(2)
    (depth,) = [int(call.array(1).item())] if call.input(1).dtype.is_float else call.sizes(1)
    axis = call.axis(indices.rank + 1)
    indices = ops.reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    off, on = (ops.reshape(ops.sliced(values, 0, place, 1), ()) for place in (0, 1))
    return call.compute(
        "i = int(x0); where(where(i < 0, i + x1, i) == x2, x3, x4)",
        *(indices, scalar(depth), along(ops.arange(depth), axis, indices.rank), on, off),
        dtype=values.dtype,
    )
