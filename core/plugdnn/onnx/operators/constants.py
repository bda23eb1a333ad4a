"""Tensors made from attributes and from shapes."""

from __future__ import annotations

import math

import numpy as np

from plugdnn import ArgumentError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Size, at_least, maximum
from plugdnn.onnx.call import Call, Unsupported, imports, positions, scalar
from plugdnn.onnx.symbolic import as_ratio
from plugdnn.onnx.tensors import Value, as_value


@imports("Constant")
def _constant(call: Call) -> Value:
    if len(call.attributes) != 1:
        raise ArgumentError(f"it needs one value, and has {len(call.attributes)}.")
    ((kind, value),) = call.attributes.items()
    if "string" in kind:
        raise Unsupported("plugdnn has no strings")
    dtype = np.float32 if "float" in kind else np.int64 if "int" in kind else None
    return as_value(np.asarray(value, dtype), call.name)


@imports("ConstantOfShape")
def _constant_of_shape(call: Call) -> Node:
    value = as_value(call.get("value", np.zeros(1, np.float32)).reshape(()))
    if not isinstance(value, Node):
        raise Unsupported(f"plugdnn has no {value.dtype}")
    return ops.broadcast(value, call.sizes(0))


@imports("Shape")
def _shape(call: Call) -> Node:
    sizes = call.x.shape[call.get("start", 0) : call.get("end")]
    return ops.size_tensor(sizes, [len(sizes)])


@imports("Size")
def _size(call: Call) -> Node:
    return scalar(call.x.size)


@imports("Range")
def _range(call: Call) -> Node:
    start, _, delta = (ops.reshape(each, ()) for each in call.inputs)
    steps = ops.arange(_range_count(*(call.symbolic(index)[0] for index in range(3))))
    if start.is_constant and delta.is_constant and start.data == 0 and delta.data == 1:
        return ops.convert(steps, start.dtype)
    return call.compute("x0 * x1 + x2", steps, delta, start, dtype=start.dtype)


def _range_count(start: object, limit: object, delta: object) -> Size:
    if delta == 0:
        raise ArgumentError("its delta is 0.")
    if isinstance(start, float) and isinstance(limit, float) and isinstance(delta, float):
        return max(math.ceil((limit - start) / delta), 0)
    first, last, step = map(as_ratio, (start, limit, delta))
    if not (first and last and step and first.is_exact and last.is_exact and step.is_exact):
        raise Unsupported("its length is a rounded function of the input sizes")
    over = (last.over * first.under - first.over * last.under) * step.under
    under = first.under * last.under * step.over
    if at_least(-1, under):
        over, under = -over, -under
    return maximum((over + under - 1) // under, 0)


@imports("EyeLike")
def _eye_like(call: Call) -> Node:
    x = call.x
    if x.rank != 2:
        raise ArgumentError(f"it takes a matrix; got the shape {x.shape}.")
    dtype = call.dtype("dtype") if "dtype" in call.attributes else x.dtype
    return call.compute("x1 - x0 == x2", positions(x, 0), positions(x, 1), call["k"], dtype=dtype)
