"""Quantising, dequantising, and the layers on integers.

A layer with scales is written as dequantise, float layer, quantise. The passes make that one
integer layer, just as they do for a QDQ model.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn import DType, ShapeError
from plugdnn.backend import QuantisedFamily
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import axis_of
from plugdnn.graph.sizes import product
from plugdnn.onnx.call import Call, Unsupported, along, imports, scalar
from plugdnn.onnx.geometry import conv_geometry
from plugdnn.onnx.operators.layers import checked_product, convolve, multiply
from plugdnn.onnx.operators.views import padded_with
from plugdnn.onnx.scales import QuantisedWeights, in_groups

_FAMILIES: dict[str, QuantisedFamily] = {
    "int8": dnn.qint8,
    "uint8": dnn.quint8,
    "int4": dnn.qint4,
    "uint4": dnn.quint4,
    "int32": dnn.qint32,
    "qfloat8_e4m3": dnn.qfloat8_e4m3,
    "qfloat8_e5m2": dnn.qfloat8_e5m2,
}
_NARROW = ("int2", "uint2", "int4", "uint4", "int16", "uint16")


def _integers(call: Call, index: int) -> Node:
    """An input, where a constant of an integer type that we lack is widened."""
    value = call.values[index] if call.has(index) else None
    if isinstance(value, np.ndarray) and value.dtype.name in _NARROW:
        return ops.constant(value.astype(np.int32 if value.itemsize > 1 else np.int8))
    return call.input(index)


def _parameters(call: Call, first: int) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The scale at this input and the zero point at the next, if they are constant vectors."""
    scale = call.known(first)
    zero_point = call.known(first + 1) if call.has(first + 1) else np.zeros((), np.int32)
    if scale is None or zero_point is None or max(scale.ndim, zero_point.ndim) > 1:
        return None
    return scale.astype(np.float32).reshape(-1), zero_point.astype(np.int32).reshape(-1)


def _zero_point(call: Call, index: int) -> Node | None:
    zero_point = _integers(call, index) if call.has(index) else None
    if zero_point is None or not zero_point.dtype.is_float8:
        return zero_point
    if call.array(index).astype(np.float32).any():  # Runtimes disagree on what it would mean.
        raise Unsupported("its FP8 zero point is not 0")
    return None


def _spread(call: Call, parameter: Node, x: Node, axis: int) -> Node:
    """A scale or zero point, shaped to broadcast against x."""
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    axis = axis_of(axis, x.rank)
    if block := call.get("block_size", 0):
        size = x.shape[axis]
        call.require_equal(
            parameter.shape[axis], (size + block - 1) // block, "the counts of blocks"
        )
        before, after = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
        repeated = ops.broadcast(
            ops.reshape(parameter, (*before, 1, *after)), (*before, block, *after)
        )
        whole = ops.reshape(repeated, (*before[:-1], before[-1] * block, *after))
        return ops.sliced(whole, axis, 0, size)
    if parameter.rank > 1:
        return parameter
    call.require_equal(parameter.size, x.shape[axis], "the number of scales and the channels")
    return along(parameter, axis, x.rank)


def dequantised(call: Call, index: int, axis: int = 1, dtype: DType = dnn.float32) -> Node:
    """The input at `index`, by the scale and the zero point that follow it."""
    x, scale = _integers(call, index), call.input(index + 1)
    zero_point = _zero_point(call, index + 2)
    name = call.values[index].dtype.name  # type: ignore[union-attr]
    if call.get("block_size") and (matrix := _blocked_matrix(call, x, name, axis, dtype)):
        return matrix
    found = None if call.get("block_size") else _parameters(call, index + 1)
    if found and name in _FAMILIES and (levels := _as_quantised(x, name, *found, axis)):
        return ops.convert(levels, dtype)
    shift = _spread(call, zero_point, x, axis) if zero_point else 0
    return call.compute("(x0 - x1) * x2", x, shift, _spread(call, scale, x, axis), dtype=dtype)


def _blocked_matrix(call: Call, x: Node, name: str, axis: int, dtype: DType) -> Node | None:
    """A DequantizeLinear of a constant matrix, in the form that an inner product takes."""
    if not (x.is_constant and x.rank == 2 and name in ("int4", "uint4", "int8", "uint8")):
        return None
    scale, size, axis = call.known(1), call["block_size"], axis_of(axis, 2)
    zero_point = call.known(2) if call.has(2) else np.zeros(())
    if scale is None or zero_point is None or zero_point.shape not in ((), scale.shape):
        return None
    levels, scale, zero_point = (a if axis else a.T for a in (x.data, scale, zero_point))
    if size < 0 or scale.shape != (len(levels), -(-levels.shape[1] // size)):
        return None
    weights = QuantisedWeights(np.ascontiguousarray(levels), scale, zero_point.astype(np.int32))
    if (w := in_groups(weights, _FAMILIES[name], size, x.name)) is None:
        return None
    return ops.convert(w, dtype) if axis else ops.transpose(ops.convert(w, dtype))


def _as_quantised(
    x: Node, name: str, scale: NDArray[Any], zero_point: NDArray[Any], axis: int
) -> Node | None:
    is_per_channel = max(scale.size, zero_point.size) > 1
    if not np.isfinite(scale).all() or (not x.is_constant and (is_per_channel or name == "int32")):
        return None
    axis = axis_of(axis, x.rank) if is_per_channel else 0
    if x.is_constant and x.rank and name in ("int8", "uint8"):
        weights = QuantisedWeights(x.data, scale, zero_point).with_positive_scales(axis)
        x, scale, zero_point = ops.constant(weights.values, name=x.name), *weights[1:3]
    if not (scale > 0).all():
        return None
    dtype = _FAMILIES[name](scale, zero_point, axis)
    return ops.constant(x.data, dtype, x.name) if x.is_constant else ops.reinterpret(x, dtype)


def quantised(call: Call, x: Node, index: int, default: DType, axis: int = 1) -> Node:
    """x by the scale at `index`, and the zero point that follows it."""
    scale, zero_point = call.input(index), call.optional(index + 1)
    dtype = zero_point.dtype if zero_point else default
    if dtype.name not in ("int8", "uint8") and not dtype.is_float8:
        raise Unsupported(f"plugdnn does not quantise to {dtype}")
    call.require_saturation(dtype)
    zero_point = _zero_point(call, index + 1)
    found = _parameters(call, index)
    is_plain = found and found[0].size == found[1].size == 1 and 0 < found[0][0] < math.inf
    if found and is_plain and x.dtype.is_float:
        levels = call.compute("x0", x, dtype=_FAMILIES[dtype.name](*found))
        return ops.reinterpret(levels, dtype)
    shift = _spread(call, zero_point, x, axis) if zero_point else 0
    text = f"clip(round(x0 / x1) + x2, {dtype.lowest}, {dtype.highest})"
    text = "x0 / x1" if dtype.is_float8 else text
    return call.compute(text, x, _spread(call, scale, x, axis), shift, dtype=dtype)


@imports("QuantizeLinear")
def quantize_linear(call: Call) -> Node:
    default = call.dtype("output_dtype") if call.get("output_dtype") else dnn.uint8
    return quantised(call, call.x, 1, default, call.get("axis", 1))


@imports("DequantizeLinear")
def dequantize_linear(call: Call) -> Node:
    dtype = call.dtype("output_dtype") if call.get("output_dtype") else call.input(1).dtype
    return dequantised(call, 0, call.get("axis", 1), dtype)


@imports("DynamicQuantizeLinear")
def _dynamic_quantize(call: Call) -> tuple[Node, Node, Node]:
    return dynamically_quantised(call, call.x)


def dynamically_quantised(call: Call, x: Node) -> tuple[Node, Node, Node]:
    """The levels, the scale and the zero point."""
    low, high = (ops.reduce(x, kind, range(x.rank), name=call.name) for kind in ("min", "max"))
    # One step finds both.
    text = (
        "r = max(x1, 0) - min(x0, 0); scale = where(r == 0, 1, r / 255); "
        "where(x2, round(clip(-min(x0, 0) / scale, 0, 255)), scale)"
    )
    pair = call.compute(text, low, high, ops.constant(np.array([False, True])))
    scale, shift = (ops.reshape(ops.sliced(pair, 0, index, 1), ()) for index in (0, 1))
    zero_point = call.compute("x0", shift, dtype=dnn.uint8)
    call.float_forms[zero_point] = shift
    levels = call.compute("round(x0 / x1) + x2", x, scale, shift, dtype=dnn.quint8(1))  # saturates
    return ops.reinterpret(levels, dnn.uint8), scale, zero_point


def integer_bias(call: Call, index: int, scales: Sequence[int]) -> Node | None:
    """It is in units of the product of the scales at these inputs."""
    if (bias := call.optional(index)) is None:
        return None
    units = [ops.reshape(call.input(place), (-1,)) for place in scales]
    unit = call.arithmetic.settle(call.compute("x0 * x1", *units, dtype=dnn.float32))
    if call.known(index) is None or not unit.is_constant or bias.rank != 1:
        return call.compute("x0 * x1", bias, unit, dtype=dnn.float32)
    # A weight scale that is not positive has been made so, and the bias follows it.
    scale = np.where(unit.data == 0, call.array(scales[0]).item() or 1, unit.data)
    levels = ops.constant(bias.data * np.sign(unit.data).astype(np.int32), name=bias.name)
    return ops.convert(ops.reinterpret(levels, dnn.qint32(np.abs(scale))), dnn.float32)


@imports("QLinearConv")
def qlinear_conv(call: Call) -> Node:
    call.known(3)
    x, w = dequantised(call, 0), dequantised(call, 3, axis=0)
    if call.get("channels_last"):
        x = ops.permute(x, (0, -1, *range(1, x.rank - 1)))
    y = convolve(call, x, w, integer_bias(call, 8, (1, 4)))
    if call.get("channels_last"):
        y = ops.permute(y, (0, *range(2, y.rank), 1))
    return quantised(call, y, 6, call.x.dtype)


@imports("QLinearMatMul")
def _qlinear_matmul(call: Call) -> Node:
    y = multiply(call, dequantised(call, 0, axis=-2), dequantised(call, 3, axis=-1))
    return quantised(call, y, 6, call.x.dtype, axis=-2)


def _centred(
    call: Call, x: Node, zero_point: Node | None, axis: int | None
) -> tuple[Node, Node | None]:
    """x with its zero point in its dtype or, where that cannot be, with 0 and the zero point.

    Only a constant has one for each channel, along `axis`.
    """
    family = _FAMILIES[x.dtype.name]
    if zero_point is None:
        return ops.reinterpret(x, family(1)), None
    if zero_point.is_constant and zero_point.size == 1:
        return ops.reinterpret(x, family(1, zero_point.data.item())), None
    if zero_point.is_constant and zero_point.rank == 1 and x.is_constant and axis is not None:
        return ops.reinterpret(x, family(1, zero_point.data, axis)), None
    return ops.reinterpret(x, family(1)), zero_point


def _sums(call: Call, x: Node, axes: Sequence[int]) -> Node:
    """Of a result of `_centred`, with the axes kept."""
    zero_point = np.asarray(x.dtype.broadcast(x.rank)[1], np.int64)
    if x.is_constant:
        count = math.prod(x.data.shape[axis] for axis in axes)
        return ops.constant(x.data.sum(tuple(axes), np.int64, keepdims=True) - count * zero_point)
    plain = ops.reinterpret(x, dnn.int8 if x.dtype.is_signed else dnn.uint8)
    total = ops.reduce(plain, "sum", axes, True, call.name)
    terms = scalar(product(x.shape[axis] for axis in axes))
    return call.compute("x0 - x1 * x2", total, terms, int(zero_point))


def _corrected(call: Call, y: Node, corrections: Sequence[tuple[Node, Node]]) -> Node:
    """The int32 sum y, less each of these products. Its float form fuses them as post-ops."""
    real = y.with_dtype(dnn.float32)
    for pair in corrections:
        y = call.compute(
            "x0 - x1", y, call.compute("x0 * x1", *pair, dtype=dnn.int64), dtype=y.dtype
        )
        factors = (_exactly_as_float(call, each) for each in pair)
        real = call.compute("x0 - x1", real, call.compute("x0 * x1", *factors, dtype=dnn.float32))
    call.float_forms[y] = real
    return y


def _exactly_as_float(call: Call, whole: Node) -> Node:
    """Floats, where those are at hand and exact, since they multiply faster."""
    if whole.is_constant and np.abs(whole.data.astype(np.int64)).max(initial=0) <= 1 << 24:
        return ops.constant(whole.data.astype(np.float32))
    return call.float_forms.get(whole, whole) if whole.dtype.bits == 8 else whole


@imports("MatMulInteger")
def _matmul_integer(call: Call) -> Node:
    return integer_product(call, call.x, call.input(1), call.optional(2), call.optional(3))


def integer_product(call: Call, a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    if min(a.rank, b.rank) < 2:
        rows = ops.with_rank(a, 2)
        columns = ops.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
        y = integer_product(call, rows, columns, a_zero, b_zero)
        kept = (*y.shape[-2:-1] * (a.rank > 1), *y.shape[-1:] * (b.rank > 1))
        return ops.reshape(y, (*y.shape[:-2], *kept))
    (a, a_zero), (b, b_zero) = (
        _centred(call, a, a_zero, None),
        _centred(call, b, b_zero, b.rank - 1),
    )
    y = checked_product(call, a, b, dnn.int32)
    if y.op != "matmul":  # It is empty, or a sum of no terms.
        return y
    corrections = []
    if a_zero is not None:
        a_zero = _spread(call, a_zero, a, -2)
        corrections.append((a_zero, _sums(call, b, [b.rank - 2])))
    if b_zero is not None:
        sums = _sums(call, a, [a.rank - 1])
        if a_zero is not None:
            sums = call.compute("x0 - x1 * x2", sums, a_zero, scalar(a.shape[-1]), dtype=dnn.int64)
        corrections.append((_spread(call, b_zero, b, -1), sums))
    return _corrected(call, y, corrections)


@imports("ConvInteger")
def _conv_integer(call: Call) -> Node:
    x, w, x_zero = call.x, call.input(1), call.optional(2)
    geometry = conv_geometry(call.attributes, x.shape, w.shape, transposed=False)
    if x.rank > 5 or w.size == 0:
        raise Unsupported("it has no weights, or more than three spatial axes")
    if x_zero is not None and x_zero.size != 1:
        raise ShapeError(f"the input has one zero point; got {x_zero.size}.")
    if x_zero is not None and not x_zero.is_constant:
        x = padded_with(x, [(0, 0), (0, 0), *geometry.pop("padding")], x_zero, call.name)
    (x, x_zero), (w, w_zero) = (
        _centred(call, x, x_zero, None),
        _centred(call, w, call.optional(3), 0),
    )
    if w_zero is not None:
        call.wanted.update([call.input(1), w_zero])
        raise Unsupported("the weights' zero point is not a constant")
    y = call.make("conv", dnn.int32, x=x, w=w, **geometry)
    if x_zero is None:
        return _corrected(call, y, [])
    sums = along(_sums(call, w, range(1, w.rank)), 1, y.rank)
    return _corrected(call, y, [(ops.reshape(x_zero, ()), sums)])
