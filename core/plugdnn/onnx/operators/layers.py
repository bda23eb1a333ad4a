"""Convolutions and matrix products."""

from __future__ import annotations

import re
from collections.abc import Sequence

from plugdnn import ArgumentError, DType, ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import broadcast_shapes
from plugdnn.graph.sizes import Size, product
from plugdnn.onnx.call import Call, Unsupported, filled, imports
from plugdnn.onnx.geometry import conv_geometry

_MOST_AXES = 5


@imports("Conv", "ConvTranspose")
def _conv(call: Call) -> Node:
    return convolve(call, call.x, call.input(1), call.optional(2))


def convolve(call: Call, x: Node, w: Node, bias: Node | None) -> Node:
    is_transposed = call.op_type == "ConvTranspose"
    geometry = conv_geometry(call.attributes, x.shape, w.shape, is_transposed)
    if x.rank > _MOST_AXES or w.size == 0:
        raise Unsupported("it has no weights, or more than three spatial axes")
    y = call.make("conv_transpose" if is_transposed else "conv", x=x, w=w, bias=bias, **geometry)
    if bias is not None:
        call.require_equal(bias.size, y.shape[1], "the bias's size and the output channels")
    return y


@imports("MatMul")
def _matmul(call: Call) -> Node:
    return multiply(call, call.x, call.input(1))


def multiply(call: Call, a: Node, b: Node) -> Node:
    if not a.dtype.is_float:
        raise Unsupported("plugdnn has no product of wide integers")
    return checked_product(call, a, b)


def checked_product(call: Call, a: Node, b: Node, dtype: DType | None = None) -> Node:
    if not a.rank or not b.rank:
        raise ShapeError(f"it cannot multiply the shapes {a.shape} and {b.shape}.")
    call.require_equal(a.shape[-1], b.shape[-min(b.rank, 2)], "the sizes that a product sums over")
    y = ops.matmul(a, b, dtype, call.name)
    return filled(0, y.dtype, y.shape) if 0 in (a.size, b.size) else y


@imports("Gemm")
def _gemm(call: Call) -> Node:
    return gemm(call, call.x, call.input(1), call.optional(2))


def gemm(call: Call, a: Node, b: Node, c: Node | None) -> Node:
    if b.rank != 2:
        raise ShapeError(f"B must be a matrix; got the shape {b.shape}.")
    a = ops.transpose(a) if call.get("transA") and a.rank > 1 else a
    y = multiply(call, a, ops.transpose(b) if call.get("transB") else b)
    if (alpha := call.get("alpha", 1.0)) != 1:
        y = call.compute("x0 * x1", y, alpha)
    if c is None or (beta := call.get("beta", 1.0)) == 0:
        return y
    c = c if beta == 1 else call.compute("x0 * x1", c, beta)
    return call.compute("x0 + x1", y, ops.broadcast(c, y.shape))


@imports("Einsum")
def _einsum(call: Call) -> Node:
    if not call.x.dtype.is_float:
        raise Unsupported("plugdnn has no product of wide integers")
    terms, output = _einsum_terms(call["equation"], [each.rank for each in call.inputs])
    operands = [_diagonals(x, term) for x, term in zip(call.inputs, terms, strict=True)]
    x, labels = operands[0]
    for place, (other, other_labels) in enumerate(operands[1:], 2):
        later = output + "".join(terms[place:])
        x, labels = _summed(call, x, labels, later + other_labels)
        other, other_labels = _summed(call, other, other_labels, later + labels)
        x, labels = _contracted(call, (x, labels), (other, other_labels), later)
    x, labels = _summed(call, x, labels, output)
    return ops.permute(x, map(labels.index, output))


def _einsum_terms(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """An ellipsis becomes digits, which count the axes from its end."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    given = left.split(",")
    is_valid = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*given, output))
    if not is_valid or len(given) != len(ranks):
        raise ArgumentError(f"the equation {equation!r:.80} does not fit {len(ranks)} inputs.")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(given, ranks, strict=True)]
    terms = [t.replace("...", "76543210"[8 - n :]) for t, n in zip(given, spans, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    output = output.replace("...", "76543210"[8 - max(spans) :])
    is_known = len(set(output) & set("".join(terms))) == len(output)
    if [len(term) for term in terms] != list(ranks) or not is_known:
        raise ShapeError(f"the equation {equation!r:.80} does not fit inputs of ranks {ranks}.")
    return terms, output


def _diagonals(x: Node, labels: str) -> tuple[Node, str]:
    for label in sorted(set(labels)):
        if len(axes := [axis for axis, each in enumerate(labels) if each == label]) > 1:
            others, size = [a for a in range(x.rank) if a not in axes], x.shape[axes[0]]
            if not isinstance(size, int):
                raise Unsupported("it takes the diagonal of open axes")
            x = ops.permute(x, [*others, *axes])
            x = ops.reshape(x, (*x.shape[: len(others)], size ** len(axes)))
            x = ops.sliced(x, -1, 0, size, sum(size**power for power in range(len(axes))))
            labels = labels.replace(label, "") + label
    return x, labels


def _summed(call: Call, x: Node, labels: str, needed: str) -> tuple[Node, str]:
    if axes := [axis for axis, label in enumerate(labels) if label not in needed]:
        x = ops.reduce(x, "sum", axes, name=call.name)
    return x, "".join(label for label in labels if label in needed)


def _contracted(
    call: Call, left: tuple[Node, str], right: tuple[Node, str], needed: str
) -> tuple[Node, str]:
    (a, a_labels), (b, b_labels) = left, right
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows = [label for label in a_labels if label not in b_labels]
    columns = [label for label in b_labels if label not in a_labels]
    a = ops.permute(a, map(a_labels.index, [*batch, *rows, *inner]))
    b = ops.permute(b, map(b_labels.index, [*batch, *columns, *inner]))
    summed = broadcast_shapes(a.shape[a.rank - len(inner) :], b.shape[b.rank - len(inner) :])
    free: list[Size] = []
    matrices = []
    for x in a, b:
        outer = x.shape[: x.rank - len(inner)]
        free += outer[len(batch) :]
        shape = (*outer[: len(batch)], product(outer[len(batch) :]), product(summed))
        matrices.append(ops.reshape(ops.broadcast(x, (*outer, *summed)), shape))
    y = multiply(call, matrices[0], ops.transpose(matrices[1]))
    return ops.reshape(y, (*y.shape[:-2], *free)), "".join([*batch, *rows, *columns])
