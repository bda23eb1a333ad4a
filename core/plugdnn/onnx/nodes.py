"""ONNX's convolutions and products, in plugdnn's terms. The evaluator finds each by its name."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.onnx.geometry import conv_geometry
from plugdnn.onnx.planned import Array, PlannedNode, is_supported
from plugdnn.onnx.scales import QuantisedWeights


def _dtype(like: Array, scale: Array, zero_point: Array, axis: int = 0) -> dnn.DType:
    family = dnn.qint8 if like.dtype == np.int8 else dnn.quint8
    return family(1 if scale is None else scale, 0 if zero_point is None else zero_point, axis)


def _quantised(values: Array, scale: Array, zero_point: Array, axis: int = 0) -> dnn.Tensor:
    return dnn.Tensor(values, dtype=_dtype(values, scale, zero_point, axis))


def _are_positive(*scales: Array) -> bool:
    return all(np.all(scale > 0) for scale in scales)


class _Convolution(PlannedNode):
    def convolve(
        self,
        x: dnn.Tensor,
        weights: Sequence[Array],
        attributes: dict[str, Any],
        operands: Callable[[], dict[str, Any]],
    ) -> tuple[Array]:
        """`weights` starts with the filter."""
        is_transposed = isinstance(self, ConvTranspose)

        def arguments() -> dict[str, Any]:
            geometry = conv_geometry(attributes, x.shape, weights[0].shape, is_transposed)
            return operands() | geometry | {"out_layout": f"N{'DHW'[5 - len(x.shape) :]}C"}

        function = dnn.conv_transpose if is_transposed else dnn.conv
        # Inside an ONNX function, attributes may differ from call to call.
        traits = repr(attributes) if self.has_linked_attribute else None
        return (self.compute(function, x, weights, arguments, traits),)


class Conv(_Convolution):
    def _run(self, x: Array, w: Array, bias: Array = None, **attributes: Any) -> Any:
        if not is_supported(x, w):
            return self.leave_to_onnx(x, w, bias, **attributes)
        return self.convolve(dnn.Tensor(x), (w, bias), attributes, lambda: {"w": w, "bias": bias})


class ConvTranspose(Conv):
    pass


class ConvInteger(_Convolution):
    def _run(
        self, x: Array, w: Array, x_zero: Array = None, w_zero: Array = None, **attributes: Any
    ) -> Any:
        if not is_supported(x, w):
            return self.leave_to_onnx(x, w, x_zero, w_zero, **attributes)

        def operands() -> dict[str, Any]:
            return {"w": _quantised(w, None, w_zero), "out_dtype": dnn.int32}

        return self.convolve(_quantised(x, None, x_zero), (w, w_zero), attributes, operands)


class QLinearConv(_Convolution):
    def _run(self, *inputs: Array, **attributes: Any) -> Any:
        with_bias: Sequence[Array] = (*inputs, None)[:9]
        x, x_scale, x_zero, *weights = with_bias
        w, w_scale, w_zero, y_scale, y_zero, bias = weights
        if not is_supported(x, w) or not _are_positive(x_scale, y_scale):
            return self.leave_to_onnx(*inputs, **attributes)

        def operands() -> dict[str, Any]:
            out_dtype = _dtype(y_zero, y_scale, y_zero)
            found = QuantisedWeights(w, w_scale, w_zero, bias).with_positive_scales(0)
            return {"w": _quantised(*found[:3]), "bias": found.bias, "out_dtype": out_dtype}

        return self.convolve(_quantised(x, x_scale, x_zero), weights, attributes, operands)


class _Product(PlannedNode):
    def multiply(
        self,
        a: Sequence[Array],
        b: Sequence[Array],
        out: Sequence[Array] = (),
        bias: Array = None,
        out_dtype: object = None,
    ) -> Array:
        """a, b and out are each (values, scale, zero point), or a float array alone."""

        def tensor(values: Array, form: Sequence[Array], axis: int) -> dnn.Tensor:
            return _quantised(values, form[0], form[1], axis) if form else dnn.Tensor(values)

        def arguments() -> dict[str, Any]:
            values, *form = b
            if form and form[0] is not None:
                values, *form, _ = QuantisedWeights(*b).with_positive_scales(-1)
            if w.ndim == 2:  # A plan takes the order that `plugdnn tune` times, to share results.
                factor = {"w": tensor(values.T if self.weights_vary else values.T.copy(), form, 0)}
            else:
                factor = {"b": tensor(values, form, -1)}
            return factor | {"bias": bias, "out_dtype": _dtype(*out) if out else out_dtype}

        x, w, weights = a[0], b[0], (*b, *out, bias)
        if w.ndim != 2:
            return self.compute(dnn.matmul, tensor(x, a[1:], 0), weights, arguments)
        # All of a's leading axes are rows for the one matrix, so one plan serves any number.
        rows = tensor(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), a[1:], 0)
        y = self.compute(dnn.inner_product, rows, weights, arguments, out_dtype)
        return y.reshape(*x.shape[:-1], w.shape[1])


def _takes(a: Sequence[Array], b: Sequence[Array]) -> bool:
    """plugdnn has one scale and zero point for a, and one for b or for each of its columns."""
    by_row = any(p is not None and p.size > 1 for p in a[1:])
    by_matrix = any(p is not None and math.prod(p.shape[:-1]) > 1 for p in b[1:])
    return is_supported(a[0], b[0]) and not by_row and not by_matrix


def _as_column(parameter: Array) -> Array:
    """A vector of parameters for a is one for each row, which ONNX's own nodes overlook."""
    is_vector = parameter is not None and parameter.ndim == 1 and parameter.size > 1
    return parameter[:, None] if is_vector else parameter


class MatMul(_Product):
    def _run(self, a: Array, b: Array) -> Any:
        return (self.multiply([a], [b]),) if is_supported(a, b) else self.leave_to_onnx(a, b)


class MatMulInteger(_Product):
    def _run(self, a: Array, b: Array, a_zero: Array = None, b_zero: Array = None) -> Any:
        factors = (a, None, a_zero), (b, None, b_zero)
        if not _takes(*factors):
            return self.leave_to_onnx(a, b, _as_column(a_zero), b_zero)
        return (self.multiply(*factors, out_dtype=dnn.int32),)


class QLinearMatMul(_Product):
    def _run(self, *inputs: Array) -> Any:
        a, b, (y_scale, y_zero) = inputs[:3], inputs[3:6], inputs[6:]
        takes_output = y_scale.size == 1 and y_zero.dtype.kind in "iu"
        if not (_takes(a, b) and takes_output and _are_positive(a[1], y_scale)):
            return self.leave_to_onnx(a[0], *map(_as_column, a[1:]), *inputs[3:])
        return (self.multiply(a, b, (y_zero, y_scale, y_zero)),)


class Gemm(_Product):
    def _run(self, a: Array, b: Array, c: Array = None, **attributes: Any) -> Any:
        if not is_supported(a, b) or b.ndim != 2:
            return self.leave_to_onnx(a, b, c, **attributes)
        alpha, beta = attributes["alpha"], attributes["beta"]
        a = a.swapaxes(-1, -2) if attributes["transA"] and a.ndim > 1 else a
        b = b.T if attributes["transB"] else b
        c = c if beta else None
        if alpha == 1 and (c is None or (beta == 1 and c.shape == b.shape[1:])):
            return (self.multiply([a], [b], bias=c),)
        wide = np.float64 if a.itemsize == 8 else np.float32
        y = self.multiply([a], [b], out_dtype=wide)
        y *= alpha
        if c is not None:
            y += beta * c.astype(wide)
        return (y.astype(a.dtype, copy=False),)
