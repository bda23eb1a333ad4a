"""An inner product's tensors as matrices, and when two of them must be reordered to multiply.

A tensor (rows, C, space...) is a matrix if its features, the axes after the first, lie evenly
spaced in some order. Two tensors multiply with no copy if that order is the same in both.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

from plugdnn.backend import Layout, Operand, Problem

Run = tuple[int, int, int]  # a logical axis, the step of its coordinate, and how many steps


class Flat(NamedTuple):
    """An operand as a matrix (rows, features), and the order of its features, outermost first."""

    matrix: Operand
    order: tuple[Run, ...]


def _is_row_major(operand: Operand) -> bool:
    """The usual case, which needs no work."""
    is_dense = operand.strides is None and operand.is_plain and operand.groups == 1
    return is_dense and operand.layout.order == (0, 1)


def _flattened(operand: Operand) -> Flat | None:
    """The same memory as a matrix, padding lanes included, or None if it is no matrix."""
    layout = operand.layout
    if _is_row_major(operand):
        return Flat(operand, ((1, 1, operand.shape[1]),) * (operand.shape[1] > 1))
    if layout.grouped or layout.block(0) > 1 or operand.dtype.bits < 8:
        return None
    order: list[Run] = []
    row_stride = stride = 0
    for (axis, step, extent), own in zip(operand.digits, operand.array_strides, strict=True):
        if extent == 1:
            continue
        if axis == 0:
            row_stride = own
            continue
        if order and stride != own * extent:
            return None
        if order and order[-1][:2] == (axis, step * extent):
            extent *= order.pop()[2]
        order.append((axis, step, extent))
        stride = own
    if order and order[0][:2] == (1, 1):  # Padding lanes that come last can be left off.
        order[:1] = [(1, 1, operand.shape[1])] * (operand.shape[1] > 1)
    shape = operand.shape[0], math.prod(extent for _, _, extent in order)
    return Flat(operand.replace(groups=1).viewed(shape, (row_stride, stride)), tuple(order))


@lru_cache(maxsize=64)  # A layer's weights are the same at every batch size.
def transposed(matrix: Operand) -> Operand:
    transposed = matrix.viewed(matrix.shape[::-1], matrix.logical_strides[::-1])
    return transposed.replace(dtype=matrix.dtype.along(1), batched=False)


def as_data(matrix: Operand) -> Operand:
    layout = matrix.layout.lettered(for_weights=False)
    return matrix if layout is matrix.layout else matrix.replace(layout=layout)


def rows_first(layout: Layout, keep_blocks: bool = True) -> Layout:
    """The layout with the same order of features, and rows outermost."""
    if layout.grouped:
        return Layout.logical(layout.rank)
    blocks = tuple(block for block in layout.blocks if block[0] and keep_blocks)
    return Layout((0, *(axis for axis in layout.order if axis)), blocks)


def wide_copy(operand: Operand, layout: Layout) -> Operand:
    """Dense in this layout, and in whole bytes."""
    wide = operand.dtype.stored_as(operand.dtype.name.replace("int4", "int8"))
    return operand.dense(layout).replace(dtype=wide, groups=1)


class Pairing(NamedTuple):
    """The data and the weights in forms that agree, and why either had to change."""

    data: Operand
    weights: Operand
    remark: str


def paired(problem: Problem, data_name: str, weights_name: str) -> Pairing:
    """The order follows from the data's layout and not its strides, as a plan's weights need."""
    data, weights = problem.operands[data_name], problem.operands[weights_name]
    agree = f"one GEMM with no copy: {data.layout} and {weights.layout} agree in order"
    if _is_row_major(data) and _is_row_major(weights):
        return Pairing(data, weights, agree)
    # Padding lanes may hold anything. Only the integer zeros of a plan's own weights cancel that.
    cancels = data.dtype.holds_integers and weights.constant and not weights.dtype.has_zero_point
    dense = wide_copy(data, rows_first(data.layout))
    remarks = []
    if matrix_of(dense).size != data.size and not cancels:
        why = "has padding lanes that must not be summed"
        dense = wide_copy(data, rows_first(data.layout, keep_blocks=False))
    else:
        why = "" if _is_matrix(problem, data_name, like=dense) else "is no matrix"
    if why:
        remarks.append(f"reorders {data_name} on each run, because as {data.layout} it {why}")
        data = dense
    if not _is_matrix(problem, weights_name, like=data):
        when = "once, when planned" if weights.constant else "on each run"
        wanted = wide_copy(weights, rows_first(data.layout))
        remarks.append(
            f"reorders {weights_name} between {weights.layout} and {wanted.layout} {when}, "
            f"because its features do not lie as those of {data_name}, {data.layout}, do"
        )
        weights = wanted
    elif matrix_of(weights).size != weights.size:  # The copy that a relayout writes has the zeros.
        weights = wide_copy(weights, rows_first(data.layout))
    return Pairing(data, weights, "; ".join(remarks) or agree)


def matrix_of(operand: Operand) -> Operand:
    flat = _flattened(operand)
    assert flat is not None
    return flat.matrix


def _is_matrix(problem: Problem, name: str, like: Operand) -> bool:
    """Whether an operand can be used as it lies, with its features in another's order."""
    operand = problem.operands[name]
    own, other = _flattened(operand), _flattened(like)
    has_lanes_to_zero = name == "out" and math.prod(operand.array_shape) != operand.size
    return bool(own and other and own.order == other.order and not has_lanes_to_zero)
