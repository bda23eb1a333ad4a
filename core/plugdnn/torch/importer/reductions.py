"""Sums, extremes, moments and running sums."""

from __future__ import annotations

import math
from typing import Any

import torch

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.scans import running_sum
from plugdnn.graph.sizes import product
from plugdnn.torch.importer.arrays import DTYPES
from plugdnn.torch.importer.converter import (
    AtenCall,
    as_node,
    axis_in,
    converts,
    fixed,
    positions,
    require,
)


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


@converts("diff")
def _differences(call: AtenCall, x: Node, order: int, axis: int, before: Any, after: Any) -> Node:
    """transformers takes it of the positions, to find sequences that are packed together."""
    require(fixed(order) == 1)
    parts = [ops.convert(each, call.dtype) for each in (before, x, after) if each]
    x = ops.concat(parts, axis, call.name)
    later, earlier = (ops.sliced(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
    return call.compute("x0 - x1", later, earlier)


@converts("cumsum.default")
def _running_sum(call: AtenCall, x: Node, axis: int, _: Any) -> Node:
    x = ops.convert(x, call.dtype)
    return ops.convert(running_sum(x, axis_in(x, axis), call.name), call.dtype)
