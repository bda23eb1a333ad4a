"""Reductions, running sums and softmax."""

from __future__ import annotations

import math

import plugdnn as dnn
from plugdnn import ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.scans import running_sum
from plugdnn.graph.shapes import axis_of
from plugdnn.graph.sizes import product
from plugdnn.onnx.call import Call, filled, fixed, imports, positions, scalar, wide

# What is done to each value, the reduction, and what is done to its result.
_REDUCTIONS = {
    "ReduceL1": ("abs(x0)", "sum", ""),
    "ReduceL2": ("x0 * x0", "sum", "sqrt(x0)"),
    "ReduceLogSum": ("", "sum", "log(x0)"),
    "ReduceLogSumExp": ("", "log_sum_exp", ""),
    "ReduceMax": ("", "max", ""),
    "ReduceMean": ("", "mean", ""),
    "ReduceMin": ("", "min", ""),
    "ReduceProd": ("", "product", ""),
    "ReduceSum": ("", "sum", ""),
    "ReduceSumSquare": ("x0 * x0", "sum", ""),
}


@imports(*_REDUCTIONS)
def _reduce(call: Call) -> Node:
    x, (before, kind, after) = call.x, _REDUCTIONS[call.op_type]
    axes = call.axes(1, x.rank)
    if not axes and not call.get("noop_with_empty_axes"):
        axes = list(range(x.rank))
    y = call.compute(before, x, dtype=wide(x) if x.dtype.is_float else dnn.int64) if before else x
    y = _reduced(call, y, kind, axes) if axes else y
    y = call.compute(after, y, dtype=x.dtype) if after else ops.convert(y, x.dtype)
    if call["keepdims"]:
        return y
    return ops.reshape(y, (size for axis, size in enumerate(x.shape) if axis not in axes))


def _reduced(call: Call, x: Node, kind: str, axes: list[int]) -> Node:
    count = product(x.shape[axis] for axis in axes)
    if count == 0:
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return filled(_of_nothing(kind, x.dtype), x.dtype, shape)
    if kind == "product":
        x = ops.convert(x, wide(x)) if x.dtype.is_float else x
        for axis in axes:
            x = _product_along(call, x, axis)
        return x
    if kind == "log_sum_exp":
        top = call.compute("where(abs(x0) < inf, x0, 0)", _reduced(call, x, "max", axes))
        total = _reduced(call, call.compute("exp(x0 - x1)", x, top, dtype=wide(x)), "sum", axes)
        return call.compute("log(x0) + x1", total, top)
    if kind == "mean" and not x.dtype.is_float:
        total = _reduced(call, x, "sum", axes)
        return call.compute("q = abs(x0) // x1; where(x0 < 0, -q, q)", total, scalar(count))
    return ops.reduce(x, kind, axes, keepdims=True, name=call.name)


def _of_nothing(kind: str, dtype: dnn.DType) -> float:
    if dtype.is_float:
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = (0, 1) if dtype == "bool" else (dtype.lowest, dtype.highest)
    return {"max": lowest, "log_sum_exp": lowest, "min": highest, "product": 1}.get(kind, 0)


def _product_along(call: Call, x: Node, axis: int) -> Node:
    """One half times the other, until one value is left."""
    while (size := fixed(x.shape[axis], "the length of a product")) > 1:
        half = size // 2
        halves = ops.sliced(x, axis, 0, half), ops.sliced(x, axis, half, half)
        parts = [call.compute("x0 * x1", *halves), *[ops.sliced(x, axis, size - 1, 1)] * (size % 2)]
        x = ops.concat(parts, axis, call.name)
    return x


@imports("ArgMax", "ArgMin")
def _arg_extreme(call: Call) -> Node:
    axis, kind = call.axis(call.x.rank), call.op_type[3:].lower()
    places = _place_of(call, call.x, kind, axis, bool(call.get("select_last_index")))
    kept = (*places.shape[:axis], *places.shape[axis + 1 :])
    return places if call["keepdims"] else ops.reshape(places, kept)


def _place_of(call: Call, x: Node, kind: str, axis: int, is_last: bool = False) -> Node:
    extreme = ops.reduce(x, kind, [axis], keepdims=True, name=call.name)
    nowhere = -1 if is_last else scalar(x.shape[axis])
    places = call.compute(
        "where((x0 == x1) | (x0 != x0), x2, x3)", x, extreme, positions(x, axis), nowhere
    )
    return ops.reduce(places, "max" if is_last else "min", [axis], keepdims=True, name=call.name)


@imports("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call) -> Node:
    x, axis = call.x, call.axis(call.x.rank)
    if call.opset < 13:  # It spanned all the axes from that one on.
        x = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    if call.op_type == "Hardmax":
        place = _place_of(call, x, "max", axis)
        y = call.compute("x0 == x1", place, positions(x, axis), dtype=x.dtype)
    else:
        y = call.make("softmax", x=x, axis=axis, log=call.op_type == "LogSoftmax")
    return ops.reshape(y, call.x.shape)


@imports("CumSum")
def _cumulative_sum(call: Call) -> Node:
    if len(axes := call.ints(1)) != 1:
        raise ShapeError(f"it takes one axis; got {axes}.")
    x, axis = call.x, axis_of(axes[0], call.x.rank)
    sums = running_sum(x, axis, call.name, bool(call["exclusive"]), bool(call["reverse"]))
    return ops.convert(sums, x.dtype)
