"""Sums, extremes, moments and running sums."""

from __future__ import annotations

import math
from typing import Any

import torch

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import product
from plugdnn.torch.importer.arrays import DTYPES
from plugdnn.torch.importer.converter import (
    AtenCall,
    as_node,
    axis_in,
    converts,
    fixed,
    positions,
    replaced,
    require,
)

_LONGEST_SQUARED_SCAN = 64


def _axes(x: Node, given: Any) -> list[int]:
    """None, and an empty list too, mean all of them."""
    given = [given] if isinstance(given, int) else given
    axes = [axis_in(x, axis) for axis in given or range(x.rank)]
    require(axes and all(x.shape[axis] != 0 for axis in axes))
    return axes


def _reduced(call: AtenCall, x: Node, kind: str, axes: Any, keepdims: bool) -> Node:
    return ops.reduce(x, kind, _axes(x, axes), keepdims, call.name)


def _wide(x: Node) -> Node:
    """Squares of 16-bit floats may overflow."""
    return x if x.dtype.bits == 64 else ops.convert(x, dnn.float32)


@converts("sum.dim_IntList mean.dim")
def _sum(call: AtenCall, x: Node, axes: Any, keepdims: bool, _: Any) -> Node:
    x = ops.convert(x, call.dtype) if call.dtype != "int64" or x.dtype.is_float else x
    return ops.convert(_reduced(call, x, call.operator, axes, keepdims), call.dtype)


@converts("sum.default mean.default")
def _sum_of_all(call: AtenCall, x: Node, dtype: Any) -> Node:
    return _sum(call, x, None, False, dtype)


@converts("amax amin max.default min.default")
def _extreme(call: AtenCall, x: Node, axes: Any = None, keepdims: bool = False) -> Node:
    return _reduced(call, x, call.operator[-3:], axes, keepdims)


@converts("any all")
def _any(call: AtenCall, x: Node, axes: Any = None, keepdims: bool = False) -> Node:
    require(axes != [])
    kind = "max" if call.operator == "any" else "min"
    return ops.convert(
        _reduced(call, ops.convert(x, DTYPES[torch.bool]), kind, axes, keepdims), call.dtype
    )


@converts("argmax argmin max.dim min.dim")
def _place_of_extreme(
    call: AtenCall, x: Node, axis: int | None, keepdims: bool
) -> list[Node] | Node:
    """The first such place. NaN wins."""
    if axis is None:
        place: Any = _place_of_extreme(call, ops.reshape(x, (x.size,)), 0, False)
        return ops.reshape(place, (1,) * x.rank * keepdims)
    axis = axis_in(x, axis)
    extreme = _reduced(call, x, call.operator[-3:], axis, True)
    places = positions(x.shape[axis], axis, x.rank)
    expression = f"where((x0 == x1) | (x0 != x0), x2, {2**62})"
    candidates = call.compute(expression, x, extreme, places, dtype=dnn.int64)
    place = _reduced(call, candidates, "min", axis, keepdims)
    return place if call.operator.startswith("arg") else [ops.reshape(extreme, place.shape), place]


@converts("var.correction std.correction var_mean.correction std_mean.correction")
def _variance(
    call: AtenCall, x: Node, axes: Any, correction: Any, keepdims: bool
) -> list[Node] | Node:
    x = _wide(x)
    mean = _reduced(call, x, "mean", axes, True)
    centred = call.compute("x0 - x1", x, mean, dtype=x.dtype)
    squares = call.compute("x0 * x0", centred, dtype=x.dtype)
    y = _reduced(call, squares, "mean", axes, keepdims)
    if correction != 0:
        count = as_node(product(x.shape[axis] for axis in _axes(x, axes)), x.dtype)
        correction = 1 if correction is None else correction
        y = call.compute("x0 * (x1 / max(x1 - x2, 0))", y, count, correction, dtype=x.dtype)
    y = (
        call.compute("sqrt(x0)", y)
        if call.operator.startswith("std")
        else ops.convert(y, call.dtype)
    )
    return (
        [y, ops.convert(ops.reshape(mean, y.shape), call.dtype)] if "mean" in call.operator else y
    )


@converts("var.dim std.dim var_mean.dim std_mean.dim")
def _variance_along(call: AtenCall, x: Node, axes: Any, unbiased: bool, keepdims: bool) -> Any:
    return _variance(call, x, axes, int(unbiased), keepdims)


@converts("var.default std.default")
def _variance_of_all(call: AtenCall, x: Node, unbiased: bool) -> Any:
    return _variance(call, x, None, int(unbiased), False)


@converts("linalg_vector_norm norm.ScalarOpt_dim")
def _norm(call: AtenCall, x: Node, order: Any, axes: Any, keepdims: bool, _: Any = None) -> Node:
    require(order in (1, 2, math.inf))
    x = _wide(x)
    terms = call.compute("x0 * x0" if order == 2 else "abs(x0)", x, dtype=x.dtype)
    total = _reduced(call, terms, "max" if order == math.inf else "sum", axes, keepdims)
    return call.compute("sqrt(x0)", total) if order == 2 else ops.convert(total, call.dtype)


@converts("linalg_norm.default")
def _default_norm(call: AtenCall, x: Node, order: Any, axes: Any, keepdims: bool, _: Any) -> Node:
    require(order is None or len(_axes(x, axes)) == 1)
    return _norm(call, x, 2 if order is None else order, axes, keepdims)


@converts("cumsum.default")
def _running_sum(call: AtenCall, x: Node, axis: int, _: Any) -> Node:
    """Models take it of masks, for positions. Those are short, so it needs no kernel."""
    (axis,) = _axes(x, axis)
    length = x.shape[axis]
    if x.dtype.is_float:
        x = ops.convert(x, call.dtype)
    if isinstance(length, int) and length > _LONGEST_SQUARED_SCAN:
        total = _wide(x) if x.dtype.is_float else ops.convert(x, dnn.int64)
        for level in range((length - 1).bit_length()):
            padding = replaced([(0, 0)] * x.rank, axis, (1 << level, -(1 << level)))  # type: ignore[arg-type, list-item]
            earlier = ops.make("pad", x=total, padding=padding)
            total = call.compute("x0 + x1", total, earlier, dtype=total.dtype)
        return ops.convert(total, call.dtype)
    if not _is_mask(x):
        fixed(length)
    rows, columns = (positions(length, each, x.rank + 1) for each in (axis, axis + 1))
    spread = ops.reshape(x, replaced(x.shape, axis, 1, length))
    terms = call.compute("where(x1 <= x0, x2, 0)", rows, columns, spread, dtype=x.dtype)
    return ops.convert(_reduced(call, terms, "sum", axis + 1, False), call.dtype)


def _is_mask(x: Node) -> bool:
    while ops.is_convert(x) or x.op in ("reshape", "broadcast"):
        x = x.x
    return x.is_constant or not x.dtype.is_float
