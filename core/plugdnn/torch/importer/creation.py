"""Tensors that are made from sizes: fills, ranges and triangular masks."""

from __future__ import annotations

from typing import Any

from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Size, maximum
from plugdnn.torch.importer import scalars
from plugdnn.torch.importer.converter import AtenCall, as_node, converts, fixed, positions, require


@converts("full")
def _full(call: AtenCall, shape: Any, value: Any, *_: Any) -> Node:
    return ops.broadcast(as_node(value, call.dtype), shape)


@converts("zeros ones empty.memory_format")
def _zeros_or_ones(call: AtenCall, shape: Any, *_: Any) -> Node:
    return _full(call, shape, int("ones" in call.operator))


@converts("new_zeros new_ones new_empty")
def _new_zeros_or_ones(call: AtenCall, x: Node, shape: Any, *_: Any) -> Node:
    return _zeros_or_ones(call, shape)


@converts("zeros_like ones_like empty_like zero")
def _zeros_or_ones_like(call: AtenCall, x: Node, *_: Any) -> Node:
    return _zeros_or_ones(call, x.shape)


@converts("new_full")
def _new_full(call: AtenCall, x: Node, shape: Any, value: Any, *_: Any) -> Node:
    return _full(call, shape, value)


@converts("full_like fill")
def _full_like(call: AtenCall, x: Node, value: Any, *_: Any) -> Node:
    return _full(call, x.shape, value)


@converts("scalar_tensor")
def _scalar(call: AtenCall, value: Any, *_: Any) -> Node:
    return as_node(value, call.dtype)


@converts("arange.start_step")
def _arange(call: AtenCall, start: Any, end: Any, step: Any, *_: Any) -> Node:
    require(not isinstance(start, Node) and not isinstance(end, Node))
    span = scalars.apply("truediv", [scalars.apply("sub", [end, start]), fixed(step)])
    y = ops.arange(maximum(scalars.apply("ceil", [span]), 0))
    if (start, step) == (0, 1):
        return ops.convert(y, call.dtype)
    return call.compute("x0 * x1 + x2", y, step, start)


@converts("arange.start")
def _arange_from(call: AtenCall, start: Any, end: Any, *_: Any) -> Node:
    return _arange(call, start, end, 1)


@converts("arange.default")
def _arange_to(call: AtenCall, end: Any, *_: Any) -> Node:
    return _arange(call, 0, end, 1)


@converts("tril triu")
def _triangle(call: AtenCall, x: Node, diagonal: Size) -> Node:
    sign = "<=" if call.operator == "tril" else ">="
    rows, columns = positions(x.shape[-2], 0, 2), ops.arange(x.shape[-1])
    return call.compute(f"where(x2 - x1 {sign} x3, x0, 0)", x, rows, columns, diagonal)
