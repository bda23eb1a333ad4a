"""Each kind of node's inputs, attributes, shape and default dtype.

A rule takes the inputs and attributes by name. It gives the shape, the dtype, and the attributes in
their one form. What it cannot decide for open sizes is checked when the sizes are known.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import index
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn import ArgumentError, DType, DTypeError, ShapeError
from plugdnn.backend import as_expression, elementwise_dtype, pooled_size, reduce_dtype
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import OpenSize, Shape, Size, product

Inferred = tuple[Shape, DType, dict[str, Any]]
RULES: dict[str, Callable[..., Inferred]] = {}


def _rule(function: Callable[..., Inferred]) -> Callable[..., Inferred]:
    RULES[function.__name__.lstrip("_")] = function
    return function


def as_size(size: Any) -> Size:
    return size if isinstance(size, OpenSize) else index(size)


def as_shape(sizes: Any) -> Shape:
    return tuple(map(as_size, sizes))


def axis_of(axis: Any, rank: int) -> int:
    if not -rank <= index(axis) < rank:
        raise ShapeError(f"there is no axis {axis} in a tensor of {rank} axes.")
    return index(axis) % rank


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Open sizes that meet are taken to be equal, and the fullest shape's name for them is kept."""
    rank = max(map(len, shapes), default=0)
    fullest_first = sorted(shapes, key=lambda shape: -sum(size != 1 for size in shape))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in fullest_first), strict=True):
        fixed = {size for size in sizes if isinstance(size, int) and size != 1}
        if len(fixed) > 1:
            raise ShapeError(f"the shapes {', '.join(map(str, shapes))} do not broadcast.")
        result.append([*fixed, *(size for size in sizes if size != 1), 1][0])
    return tuple(result)


def margins(node: Node) -> Iterator[Size]:
    """Sizes that must be at least 0, if a view or a copy is to stay within its tensors."""
    equal: list[tuple[Size, Size]] = []
    yield from node.shape
    if node.op == "reshape":
        equal = [(node.size, node.x.size)]
    elif node.op == "broadcast":
        yield from _broadcast_margins(node.x.shape, node.shape)
    elif node.op == "inner_product":  # The schedule broadcasts these, to make rows of them.
        for role in node.inputs.keys() - {"x", "w", "bias"}:
            yield from _broadcast_margins(node.inputs[role].shape, node.shape)
    elif node.op == "matmul":
        for role in "ab":
            yield from _broadcast_margins(node.inputs[role].shape[:-2], node.shape[:-2])
    elif node.op == "concat":
        for part in node.inputs.values():
            pairs = zip(part.shape, node.shape, strict=True)
            equal += [pair for axis, pair in enumerate(pairs) if axis != node["axis"]]
    elif node.op == "slice":
        count, size = node["count"], node.x.shape[node["axis"]]
        for place in node["start"], node["start"] + (count - 1) * node["step"]:
            yield from (place * count, (size - 1 - place) * count)
    for a, b in equal:
        yield from (a - b, b - a)


def _broadcast_margins(shape: Shape, wanted: Shape) -> Iterator[Size]:
    yield len(wanted) - len(shape)
    for size, to in zip(reversed(shape), reversed(wanted), strict=False):
        if size not in (1, to):
            yield from ((size - 1) * (size - to), (size - 1) * (to - size))


def _per_axis(value: Any, rank: int, name: str) -> Shape:
    sizes = as_shape(value if isinstance(value, Sequence | np.ndarray) else [value] * rank)
    if len(sizes) != rank:
        raise ShapeError(f"{name} has {len(sizes)} values, but needs {rank}.")
    return sizes


def _pairs(padding: Any, rank: int) -> tuple[Shape, ...]:
    items = padding if isinstance(padding, Sequence | np.ndarray) else [padding] * rank
    if len(items) != rank:
        raise ShapeError(f"the padding has {len(items)} axes, but needs {rank}.")
    return tuple(_per_axis(item, 2, "an axis's padding") for item in items)


def _positive(value: Any, rank: int, name: str) -> tuple[int, ...]:
    sizes = tuple(map(index, _per_axis(value, rank, name)))  # type: ignore[arg-type]
    if min(sizes, default=1) < 1:
        raise ShapeError(f"{name} must be positive; got {sizes}.")
    return sizes


def _spatial_rank(x: Node) -> int:
    if not 3 <= x.rank <= 5:
        raise ShapeError(f"x has shape {x.shape}, but needs (N, C, space...) with 3 to 5 axes.")
    return x.rank - 2


def _real(x: Node) -> DType:
    return x.dtype if x.dtype.is_float else dnn.float32


@_rule
def _sizes(*, values: Any, shape: Any) -> Inferred:
    if product(shape := as_shape(shape)) != len(values := as_shape(values)):
        raise ShapeError(f"{len(values)} sizes do not fill the shape {shape}.")
    return shape, dnn.int64, {"values": values, "shape": shape}


@_rule
def _arange(*, count: Any) -> Inferred:
    return (as_size(count),), dnn.int64, {"count": as_size(count)}


@_rule
def _reshape(x: Node, *, shape: Any) -> Inferred:
    return as_shape(shape), x.dtype, {"shape": as_shape(shape)}


@_rule
def _permute(x: Node, *, axes: Any) -> Inferred:
    axes = tuple(axis_of(axis, x.rank) for axis in axes)
    if sorted(axes) != list(range(x.rank)):
        raise ShapeError(f"{axes} does not name each of {x.rank} axes once.")
    return tuple(x.shape[axis] for axis in axes), x.dtype, {"axes": axes}


@_rule
def _slice(x: Node, *, axis: int, start: Any, count: Any, step: int = 1) -> Inferred:
    axis, count = axis_of(axis, x.rank), as_size(count)
    attributes = {"axis": axis, "start": as_size(start), "count": count, "step": index(step)}
    return (*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype, attributes


@_rule
def _broadcast(x: Node, *, shape: Any) -> Inferred:
    return as_shape(shape), x.dtype, {"shape": as_shape(shape)}


@_rule
def _reinterpret(x: Node) -> Inferred:
    return x.shape, x.dtype, {}


@_rule
def _concat(*, axis: int, **parts: Node) -> Inferred:
    first = next(iter(parts.values()))
    if any((part.dtype, part.rank) != (first.dtype, first.rank) for part in parts.values()):
        raise DTypeError(f"a concatenation's parts differ in dtype or rank: {[*parts.values()]}.")
    axis = axis_of(axis, first.rank)
    total = sum(part.shape[axis] for part in parts.values())
    return (*first.shape[:axis], total, *first.shape[axis + 1 :]), first.dtype, {"axis": axis}


@_rule
def _pad(x: Node, *, padding: Any, mode: str = "constant", value: float = 0) -> Inferred:
    if mode not in ("constant", "reflect", "edge", "wrap"):
        raise ArgumentError(f"there is no padding mode {mode!r}.")
    pairs = _pairs(padding, x.rank)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    value = value if isinstance(value, int) else float(value)
    return shape, x.dtype, {"padding": pairs, "mode": mode, "value": value}


def _window(
    x: Node, w: Node, stride: Any, padding: Any, dilation: Any, groups: int
) -> dict[str, Any]:
    if w.rank != (rank := _spatial_rank(x)) + 2:
        raise ShapeError(f"x has shape {x.shape} and the weights {w.shape}, with other ranks.")
    return {
        "stride": _positive(stride, rank, "stride"),
        "padding": _pairs(padding, rank),
        "dilation": _positive(dilation, rank, "dilation"),
        "groups": _positive(groups, 1, "groups")[0],
    }


def _axes(x: Node, w: Node, window: dict[str, Any]) -> Iterator[tuple[Size, Size, int, Size]]:
    """Each spatial axis's size, the filter's extent, the stride and the total padding."""
    for axis in range(x.rank - 2):
        extent = (w.shape[2 + axis] - 1) * window["dilation"][axis] + 1
        yield x.shape[2 + axis], extent, window["stride"][axis], sum(window["padding"][axis])


def _epilogue(post_ops: Any, tensors: dict[str, Node]) -> dict[str, Any]:
    """A post-op is an Eltwise, or the name of a Binary, whose tensor is the next binary input."""
    binaries = [step for step in post_ops if not isinstance(step, dnn.Eltwise)]
    if set(tensors) - {"bias", "z"} != {f"binary{i}" for i in range(len(binaries))}:
        raise ArgumentError(f"the post-ops {post_ops} do not fit the inputs {', '.join(tensors)}.")
    return {"post_ops": tuple(post_ops)}


@_rule
def _conv(
    x: Node, w: Node, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    post_ops: Any = (), **tensors: Node,
) -> Inferred:  # fmt: skip
    window = _window(x, w, stride, padding, dilation, groups)
    space = ((n + pad - extent) // step + 1 for n, extent, step, pad in _axes(x, w, window))
    return (x.shape[0], w.shape[0], *space), _real(x), window | _epilogue(post_ops, tensors)


@_rule
def _conv_transpose(
    x: Node, w: Node, *, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
    post_ops: Any = (), **tensors: Node,
) -> Inferred:  # fmt: skip
    """There is no output_padding: take it from the padding after, which may become negative."""
    window = _window(x, w, stride, padding, dilation, groups)
    space = ((n - 1) * step + extent - pad for n, extent, step, pad in _axes(x, w, window))
    shape = (x.shape[0], w.shape[1] * window["groups"], *space)
    return shape, _real(x), window | _epilogue(post_ops, tensors)


@_rule
def _inner_product(x: Node, w: Node, *, post_ops: Any = (), **tensors: Node) -> Inferred:
    """Unlike the operator, it takes x (..., C) with any number of axes, and w (OC, C)."""
    if not x.rank or w.rank != 2:
        raise ShapeError(f"x has shape {x.shape} and w {w.shape}. They must be (..., C), (OC, C).")
    return (*x.shape[:-1], w.shape[0]), _real(x), _epilogue(post_ops, tensors)


@_rule
def _matmul(a: Node, b: Node, *, post_ops: Any = (), **tensors: Node) -> Inferred:
    if min(a.rank, b.rank) < 2:
        raise ShapeError(f"a has shape {a.shape} and b {b.shape}, but both need two axes or more.")
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return shape, _real(a), _epilogue(post_ops, tensors)


@_rule
def _elementwise(*, expression: Any, **inputs: Node) -> Inferred:
    expression = as_expression(expression)
    if list(inputs) != [
        f"x{i}" for i in range(max(len(inputs), 1, *(i + 1 for i in expression.inputs)))
    ]:
        raise ArgumentError(
            f"the inputs {', '.join(inputs)} do not fit the expression {expression}."
        )
    shape = broadcast_shapes(*(node.shape for node in inputs.values()))
    dtype = elementwise_dtype(expression, [node.dtype for node in inputs.values()])
    return shape, dtype, {"expression": expression}


@_rule
def _pool(
    x: Node, *, kind: str, size: Any = None, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, count_padding: bool = True, output_size: Any = 1,
) -> Inferred:  # fmt: skip
    rank = _spatial_rank(x)
    if size is None:
        space = _per_axis(output_size, rank, "output_size")
        return (*x.shape[:2], *space), x.dtype, {"kind": kind, "output_size": space}
    size, pairs = _per_axis(size, rank, "size"), _pairs(padding, rank)
    stride = size if stride is None else _positive(stride, rank, "stride")
    dilation = _positive(dilation, rank, "dilation")
    axes = zip(x.shape[2:], size, stride, pairs, dilation, strict=True)
    space = tuple(pooled_size(n, (k - 1) * d + 1, s, pair, ceil_mode) for n, k, s, pair, d in axes)
    attributes = {"kind": kind, "size": size, "stride": stride, "padding": pairs}
    attributes |= {"dilation": dilation, "ceil_mode": bool(ceil_mode)}
    return (*x.shape[:2], *space), x.dtype, attributes | {"count_padding": bool(count_padding)}


@_rule
def _reduce(x: Node, *, kind: str, axes: Any, keepdims: bool = True) -> Inferred:
    """It always keeps its axes."""
    axes = tuple(sorted({axis_of(axis, x.rank) for axis in axes}))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return shape, reduce_dtype(kind, x.dtype), {"kind": kind, "axes": axes, "keepdims": True}


@_rule
def _resize(
    x: Node, *, size: Any, mode: str, coordinates: str, rounding: str = "pytorch", scale: Any = None
) -> Inferred:
    size = _per_axis(size, _spatial_rank(x), "size")
    attributes = {"size": size, "mode": mode, "coordinates": coordinates, "rounding": rounding}
    scale = None if scale is None else tuple(map(float, scale))
    return (*x.shape[:2], *size), x.dtype, attributes | {"scale": scale}


@_rule
def _normalize(
    x: Node, weight: Node | None = None, bias: Node | None = None, z: Node | None = None, *,
    kind: str, axis: int = -1, groups: int = 1, epsilon: float = 1e-5, activation: Any = None,
) -> Inferred:  # fmt: skip
    axis = axis_of(axis if kind in ("layer", "rms") else 1, x.rank)
    attributes = {"kind": kind, "axis": axis, "groups": index(groups), "epsilon": float(epsilon)}
    return x.shape, _real(x), attributes | {"activation": activation}


@_rule
def _softmax(x: Node, *, axis: int, log: bool = False) -> Inferred:
    return x.shape, _real(x), {"axis": axis_of(axis, x.rank), "log": bool(log)}


@_rule
def _attention(
    q: Node, k: Node, v: Node, mask: Node | None = None, *, scale: float, causal: bool = False
) -> Inferred:
    if not q.rank == k.rank == v.rank == 4:
        raise ShapeError(f"q has shape {q.shape}, k {k.shape} and v {v.shape}, but need 4 axes.")
    return (*q.shape[:3], v.shape[3]), _real(q), {"scale": float(scale), "causal": bool(causal)}


@_rule
def _gather(indices: Node, table: Node, *, axis: int = 0) -> Inferred:
    axis = axis_of(axis, table.rank)
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    return shape, dnn.float32 if table.dtype.is_quantised else table.dtype, {"axis": axis}
