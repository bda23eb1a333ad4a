"""Convolutions, matrix products and attention."""

from __future__ import annotations

from typing import Any

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import broadcast_shapes
from plugdnn.graph.sizes import product
from plugdnn.torch.importer.converter import AtenCall, batched, converts, fixed, per_axis, require


def _window(call: AtenCall, op: str, x: Node, w: Node, bias: Node | None, **window: Any) -> Node:
    require(w.size != 0)
    rank, (x, w) = w.rank - 2, _factors(call, x, w)
    for name in "stride", "dilation":
        window[name] = fixed(per_axis(window[name], rank))
    return batched(x, rank, lambda x: call.make(op, x=x, w=w, bias=bias, **window))


def _factors(call: AtenCall, *factors: Node) -> list[Node]:
    """Autocast may leave them in other types than the result's."""
    require(call.dtype.is_float and all(each.size != 0 for each in factors))
    return [ops.convert(each, call.dtype) for each in factors]


@converts("conv1d conv2d conv3d")
def _conv(
    call: AtenCall,
    x: Node,
    w: Node,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Node:
    if isinstance(padding, str):
        axes = zip(w.shape[2:], per_axis(dilation, w.rank - 2), strict=True)
        totals = [(size - 1) * step * (padding == "same") for size, step in axes]
        padding = [(total // 2, total - total // 2) for total in totals]
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    return _window(call, "conv", x, w, bias, padding=per_axis(padding, w.rank - 2), **settings)


@converts("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    call: AtenCall, x: Node, w: Node, bias: Any, stride: Any, padding: Any, output_padding: Any,
    groups: int, dilation: Any,
) -> Node:  # fmt: skip
    axes = zip(per_axis(padding, w.rank - 2), per_axis(output_padding, w.rank - 2), strict=True)
    pairs = [(size, size - extra) for size, extra in axes]
    settings = {"stride": stride, "dilation": dilation, "groups": groups}
    return _window(call, "conv_transpose", x, w, bias, padding=pairs, **settings)


@converts("convolution _convolution")
def _convolution(
    call: AtenCall, x: Node, w: Node, bias: Any, stride: Any, padding: Any, dilation: Any,
    transposed: bool, output_padding: Any, groups: int, *_: Any,
) -> Node:  # fmt: skip
    if transposed:
        return _conv_transpose(call, x, w, bias, stride, padding, output_padding, groups, dilation)
    return _conv(call, x, w, bias, stride, padding, dilation, groups)


@converts("linear")
def _linear(call: AtenCall, x: Node, w: Node, bias: Node | None) -> Node:
    x, w = _factors(call, x, w)
    if w.rank == 2 and (bias is None or bias.shape == w.shape[:1]):
        return call.make("inner_product", x=x, w=w, bias=bias)
    y = _matmul(call, x, ops.transpose(w) if w.rank == 2 else w)
    return call.compute("x0 + x1", y, bias) if bias else y


@converts("conv conv_transpose", library="plugdnn")
def _own_window(
    call: AtenCall, x: Node, w: Node, bias: Any, z: Any, stride: Any, padding: Any, dilation: Any,
    groups: int, *activation: Any,
) -> Node:  # fmt: skip
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    settings = {"stride": stride, "padding": pairs, "dilation": dilation, "groups": groups}
    return _with_epilogue(
        call, _window(call, call.operator, x, w, bias, **settings), z, *activation
    )


@converts("linear", library="plugdnn")
def _own_linear(call: AtenCall, x: Node, w: Node, bias: Any, z: Any, *activation: Any) -> Node:
    return _with_epilogue(call, _linear(call, x, w, bias), z, *activation)


def _with_epilogue(call: AtenCall, y: Node, z: Node | None, name: str | None, *given: Any) -> Node:
    y = call.compute("x0 + x1", y, z) if z else y
    if name is None:
        return y
    activation = dnn.Eltwise(name, *given)
    return call.compute(f"{activation.name}(x0, {', '.join(map(str, activation.parameters))})", y)


@converts("matmul mm.default bmm.default mv dot linalg_matmul")
def _matmul(call: AtenCall, a: Node, b: Node) -> Node:
    a, b = _factors(call, a, b)
    return ops.matmul(a, b, call.dtype, call.name)


@converts("addmm.default baddbmm.default addmv")
def _add_product(call: AtenCall, z: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Node:
    y = _matmul(call, a, b)
    y = y if alpha == 1 else call.compute("x0 * x1", y, alpha)
    if beta == 0:  # PyTorch then ignores even a NaN.
        return y
    return call.compute("x0 + x1", y, z if beta == 1 else call.compute("x0 * x1", z, beta))


@converts("outer")
def _outer(call: AtenCall, a: Node, b: Node) -> Node:
    return call.compute("x0 * x1", ops.reshape(a, (*a.shape, 1)), b)


@converts("einsum")
def _einsum(call: AtenCall, equation: str, operands: list[Node], path: Any) -> Node:
    terms, output = _subscripts(equation, operands)
    require(all(len(set(term)) == len(term) for term in terms))
    x, labels = operands[0], terms[0]
    for place, (other, others) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        x, labels = _contracted(call, x, labels, other, others, output + "".join(terms[place:]))
    x, labels = _summed(call, x, labels, output)
    return ops.permute(x, map(labels.index, output))


def _subscripts(equation: str, operands: list[Node]) -> tuple[list[str], str]:
    """Digits stand for the axes of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [
        term.replace("...", "76543210"[8 - (x.rank - len(term) + 3) :])
        for term, x in zip(left.split(","), operands, strict=True)
    ]
    every = "".join(terms)
    shared = "".join(sorted(set(filter(str.isdigit, every)), reverse=True))
    once = "".join(sorted(label for label in every if every.count(label) == 1 and label.isalpha()))
    return terms, right.replace("...", shared) if arrow else shared + once


def _summed(call: AtenCall, x: Node, labels: str, needed: str) -> tuple[Node, str]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    kept = "".join(label for label in labels if label in needed)
    return ops.reduce(x, "sum", axes, name=call.name) if axes else x, kept


def _contracted(
    call: AtenCall, a: Node, left: str, b: Node, right: str, needed: str
) -> tuple[Node, str]:
    (a, left), (b, right) = (
        _summed(call, a, left, right + needed),
        _summed(call, b, right, left + needed),
    )
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def sizes(x: Node, labels: str, group: list[str]) -> list[Any]:
        return [x.shape[labels.index(label)] for label in group]

    def as_matrices(x: Node, labels: str, *groups: list[str]) -> Node:
        moved = ops.permute(x, map(labels.index, [*batch, *groups[0], *groups[1]]))
        merged = (product(sizes(x, labels, group)) for group in groups)
        return ops.reshape(moved, (*sizes(x, labels, batch), *merged))

    require(sizes(a, left, inner) == sizes(b, right, inner))
    factors = as_matrices(a, left, rows, inner), as_matrices(b, right, inner, columns)
    y = _matmul(call, *factors) if inner else call.compute("x0 * x1", *factors)
    shape = *y.shape[:-2], *sizes(a, left, rows), *sizes(b, right, columns)
    return ops.reshape(y, shape), "".join([*batch, *rows, *columns])


@converts("scaled_dot_product_attention")
def _attention(
    call: AtenCall, q: Node, k: Node, v: Node, mask: Node | None, dropout: float, causal: bool,
    scale: float | None, grouped: bool,
) -> Node:  # fmt: skip
    require(dropout == 0 and isinstance(causal, bool))
    q, k, v = _factors(call, q, k, v)
    scale = fixed(q.shape[-1]) ** -0.5 if scale is None else fixed(scale)
    own = 3 if grouped else 2  # the axes that do not broadcast
    outer = broadcast_shapes(*(each.shape[:-own] for each in (q, k, v)))
    q, k, v = (ops.broadcast(each, (*outer, *each.shape[-own:])) for each in (q, k, v))
    shape = *q.shape[:-1], v.shape[-1]
    if mask and q.rank > 4:
        mask = ops.with_rank(mask, q.rank)
        if product(mask.shape[:-3]) != 1:
            mask = ops.broadcast(mask, (*q.shape[:-3], *mask.shape[-3:]))
    tensors = {"q": q, "k": k, "v": v, "mask": mask}
    in_heads = {role: _with_four_axes(each) for role, each in tensors.items() if each}
    return ops.reshape(call.make("attention", **in_heads, scale=scale, causal=causal), shape)


def _with_four_axes(x: Node) -> Node:
    return ops.reshape(x, (product(x.shape[:-3]), *(1, 1, 1, *x.shape)[-3:]))
