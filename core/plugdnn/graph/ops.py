"""Making nodes. Importers and passes build graphs from these functions alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

import plugdnn as dnn
from plugdnn import ArgumentError, DType, DTypeError, ShapeError
from plugdnn.backend import (
    Expression,
    ExpressionBuilder,
    Layout,
    Operand,
    as_dtype,
    as_expression,
    pack,
)
from plugdnn.graph import shapes
from plugdnn.graph.ir import VIEWS, Node
from plugdnn.graph.sizes import OpenSize, Shape, Size, product

MAX_RANK = 8
IDENTITY = as_expression("x0")
# call(arrays, sizes) gives a foreign node's results. The arrays are the model's caller's kind, but
# constants come as NumPy arrays. `sizes` has the values of the open sizes that are known so far.
ForeignCall = Callable[[Sequence[Any], Mapping[str, int]], Sequence[Any]]


def make(op: str, /, dtype: DType | None = None, name: str = "", **given: Any) -> Node:
    """Any node of `shapes.RULES`, as in make("conv", x=x, w=w, bias=None, stride=2).

    The keywords whose values are nodes are its inputs, and the main one comes first.
    """
    given = {key: value for key, value in given.items() if value is not None}
    try:
        shape, default, attributes = shapes.RULES[op](**given)
    except dnn.Error:
        raise
    except (TypeError, ValueError, KeyError, AttributeError, StopIteration) as error:
        raise ArgumentError(f"the inputs or attributes of {op} are not valid: {error}.") from None
    inputs = {key: value for key, value in given.items() if isinstance(value, Node)}
    node = Node(op, inputs, attributes, shape, dtype or default, name)
    if len(shape) > MAX_RANK or any(isinstance(n, int) and n < 0 for n in shapes.margins(node)):
        sources = ", ".join(str(each.shape) for each in inputs.values())
        raise ShapeError(f"{op} cannot give the shape {shape} from {sources}.")
    if (
        node.dtype != default
        and op != "reinterpret"
        and op in (*VIEWS, "concat", "pad", "sizes", "arange")
    ):
        raise DTypeError(f"{op} cannot convert {default} to {dtype}.")
    if op == "reinterpret" and node.dtype.storage != default.storage:
        raise DTypeError(f"{default} is not stored as {dtype} is.")
    return node


def remake(node: Node, **changed: Any) -> Node:
    """With inputs or attributes changed, or removed by None, and its shape worked out again."""
    dtype = (
        None if node.op in (*VIEWS, "concat", "pad") and node.op != "reinterpret" else node.dtype
    )
    return make(node.op, dtype, node.name, **{**node.inputs, **node.attributes, **changed})


def graph_input(name: str, shape: Iterable[Size], dtype: object) -> Node:
    return Node("input", {}, {}, shapes.as_shape(shape), as_dtype(dtype), name)


def constant(values: ArrayLike, dtype: DType | None = None, name: str = "") -> Node:
    """With a quantised dtype, the values are its stored levels. Only 4-bit ones are copied."""
    data = np.asarray(values, dtype.unpacked if dtype else None)
    if dtype is not None and dtype.per_channel:
        dtype = dnn.Spec(data.shape, dtype).dtype  # This checks the scales against the shape.
    if dtype is not None and dtype.bits == 4 and data.ndim:
        if data.min(initial=0) < dtype.lowest or data.max(initial=0) > dtype.highest:
            raise DTypeError(f"the constant {name!r} does not fit in {dtype.name}.")
        nibbles = pack(data, Operand(data.shape, dtype, Layout.logical(data.ndim)))
        return held_constant(nibbles, dtype, data.shape, name)
    return Node("constant", {}, {"data": data}, data.shape, dtype or as_dtype(data.dtype), name)


def held_constant(array: NDArray[Any], dtype: DType, shape: Sequence[int], name: str = "") -> Node:
    """A constant from what `Node.array` is to be."""
    tensor = dnn.Tensor(array, dtype=dtype, shape=shape)
    return Node("constant", {}, {"data": array}, tensor.shape, tensor.dtype, name)


def size_tensor(values: Sequence[Size], shape: Sequence[int]) -> Node:
    """Sizes as an int64 tensor, for arithmetic with data."""
    if any(isinstance(value, OpenSize) for value in values):
        return make("sizes", values=values, shape=shape)
    return constant(np.array(values, np.int64).reshape(shape))


def arange(count: Size) -> Node:
    return make("arange", count=count)


def reshape(x: Node, shape: Iterable[Size]) -> Node:
    """One size may be -1, for whatever is left."""
    sizes = shapes.as_shape(shape)
    if sizes.count(-1) == 1 and (known := product(size for size in sizes if size != -1)) != 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    return x if sizes == x.shape else make("reshape", x=x, shape=sizes)


def with_rank(x: Node, rank: int) -> Node:
    """With leading axes of size 1, as broadcasting adds."""
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def permute(x: Node, axes: Iterable[int]) -> Node:
    node = make("permute", x=x, axes=tuple(axes))
    return x if node["axes"] == tuple(range(x.rank)) else node


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def sliced(x: Node, axis: int, start: Size, count: Size, step: int = 1) -> Node:
    """The indices start, start + step, ... of an axis, `count` of them. All must lie inside it."""
    node = make("slice", x=x, axis=axis, start=start, count=count, step=step)
    return x if (start, step, node.shape) == (0, 1, x.shape) else node


def broadcast(x: Node, shape: Iterable[Size]) -> Node:
    sizes = shapes.as_shape(shape)
    return x if sizes == x.shape else make("broadcast", x=x, shape=sizes)


def reinterpret(x: Node, dtype: DType) -> Node:
    """The same bytes, as from uint8 to quint8(scale) or back."""
    if x.is_constant and x.dtype.unpacked == dtype.unpacked:
        return constant(x.data, dtype, x.name)
    return x if dtype == x.dtype else make("reinterpret", dtype, x=x)


def concat(parts: Sequence[Node], axis: int, name: str = "") -> Node:
    if len(parts) == 1:
        return parts[0]
    return make("concat", None, name, **{f"x{i}": part for i, part in enumerate(parts)}, axis=axis)


def elementwise(
    expression: str | Expression, *inputs: Node | float, dtype: DType | None = None, name: str = ""
) -> Node:
    """An expression of x0, x1, ... Inputs that are numbers are written into it."""
    builder = ExpressionBuilder()
    tensors: dict[Node, int] = {}
    places = [
        builder.input(tensors.setdefault(each, len(tensors)))
        if isinstance(each, Node)
        else builder.constant(each)
        for each in inputs
    ]
    whole = builder.finish(builder.inline(as_expression(expression), places))
    nodes = list(tensors) or [constant(np.float32(0))]
    return make(
        "elementwise", dtype, name, **{f"x{i}": x for i, x in enumerate(nodes)}, expression=whole
    )


def convert(x: Node, dtype: DType) -> Node:
    """Quantise, dequantise or change type. Passes may skip a rounding from float to float."""
    return x if dtype == x.dtype else elementwise(IDENTITY, x, dtype=dtype, name=x.name)


def is_convert(node: Node) -> bool:
    return node.op == "elementwise" and len(node.inputs) == 1 and node["expression"] == IDENTITY


def matmul(a: Node, b: Node, dtype: DType | None = None, name: str = "") -> Node:
    """NumPy's, where either may be a vector."""
    left = reshape(a, (1, *a.shape)) if a.rank == 1 else a
    right = reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    node = make("matmul", dtype, name, a=left, b=right)
    rows, columns = node.shape[-2:-1] * (a.rank > 1), node.shape[-1:] * (b.rank > 1)
    return reshape(node, (*node.shape[:-2], *rows, *columns))


def reduce(x: Node, kind: str, axes: Iterable[int], keepdims: bool = False, name: str = "") -> Node:
    node = make("reduce", None, name, x=x, kind=kind, axes=tuple(axes))
    kept = (size for axis, size in enumerate(x.shape) if axis not in node["axes"])
    return node if keepdims else reshape(node, kept)


def foreign(
    kind: str,
    call: ForeignCall,
    inputs: Sequence[Node],
    results: Sequence[tuple[Shape, DType]],
    name: str = "",
) -> list[Node]:
    """The results of a node that its framework runs. `kind` is the framework's name for it.

    A size of a result may be a new symbol. That result then belongs in `Graph.size_sources`.
    """
    named = {f"x{i}": each for i, each in enumerate(inputs)}
    node = Node("foreign", named, {"kind": kind, "call": call}, (), dnn.uint8, name)
    return [
        replace(
            node, op="result", inputs={"x": node}, attributes={"index": i}, shape=shape, dtype=dtype
        )
        for i, (shape, dtype) in enumerate(results)
    ]
