"""The convolutions and products of an ONNX model, as layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import plugdnn as dnn
from plugdnn.extras import require
from plugdnn.workloads.layers import DTypes, Layer, Sizes

require("onnx", "reading an .onnx file")
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

# For each node type: its operator, and the positions of its weights and its bias.
_NODES = {
    "Conv": ("conv", 1, 2),
    "ConvInteger": ("conv", 1, None),
    "QLinearConv": ("conv", 3, 8),
    "ConvTranspose": ("conv_transpose", 1, 2),
    "Gemm": ("inner_product", 1, 2),
    "QGemm": ("inner_product", 3, 6),
    "MatMul": ("matmul", 1, None),
    "MatMulInteger": ("matmul", 1, None),
    "QLinearMatMul": ("matmul", 3, None),
}
# ONNX cannot infer shapes through the nodes that ONNX Runtime's quantiser writes. For each of
# those: a standard node that gives the same shape, and the inputs that it takes.
_STAND_INS = {
    "QLinearAdd": ("Add", slice(0, 4, 3)),
    "QLinearMul": ("Mul", slice(0, 4, 3)),
    "QLinearConcat": ("Concat", slice(2, None, 3)),
    "QLinearAveragePool": ("AveragePool", slice(1)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", slice(1)),
    "QLinearLeakyRelu": ("Identity", slice(1)),
    "QLinearSigmoid": ("Identity", slice(1)),
    "QLinearSoftmax": ("Identity", slice(1)),
    "QGemm": ("Gemm", slice(0, 4, 3)),
}
_DTYPES = {
    "float32": dnn.float32, "float16": dnn.float16, "bfloat16": dnn.bfloat16,
    "float64": dnn.float64, "int32": dnn.int32, "int8": dnn.qint8(1), "uint8": dnn.quint8(1),
    "int4": dnn.qint4(1), "uint4": dnn.quint4(1),
}  # fmt: skip


def window(
    attributes: Mapping[str, Any], x_shape: Sizes, w_shape: Sizes, transposed: bool
) -> dict[str, Any]:
    """A Conv or ConvTranspose node's geometry, with all padding written out."""
    rank = len(x_shape) - 2
    given = {name: value for name, value in attributes.items() if value is not None}
    stride, dilation = (tuple(given.get(name, (1,) * rank)) for name in ("strides", "dilations"))
    pads, mode = given.get("pads", (0,) * 2 * rank), given.get("auto_pad", "NOTSET")
    mode = mode.decode() if isinstance(mode, bytes) else mode
    extra, wanted = given.get("output_padding", (0,) * rank), given.get("output_shape")
    padding = []
    for axis, (size, kernel) in enumerate(zip(x_shape[2:], w_shape[2:], strict=True)):
        step, extent = stride[axis], (kernel - 1) * dilation[axis] + 1
        before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[axis + rank])
        if mode.startswith("SAME") or wanted is not None:
            if transposed:
                out = size * step if wanted is None else wanted[axis - rank]
                total = (size - 1) * step + extra[axis] + extent - out
            else:
                total = max((size - 1) // step * step + extent - size, 0)
            # An output that is larger than the filter reaches grows at its end.
            before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        padding.append((before, after - extra[axis]))
    groups = given.get("group", 1)
    return {"stride": stride, "padding": tuple(padding), "dilation": dilation, "groups": groups}


def read_model(path: Path) -> list[Layer]:
    """An open batch size is taken as 1."""
    try:
        model = onnx.inliner.inline_local_functions(onnx.load(path, load_external_data=False))
        for value in model.graph.input:
            for batch in value.type.tensor_type.shape.dim[:1]:
                batch.dim_value = max(batch.dim_value, 1)
        nodes = [deepcopy(node) for node in model.graph.node]
        for node in model.graph.node:
            if node.domain == "com.microsoft" and node.op_type in _STAND_INS:
                node.op_type, kept = _STAND_INS[node.op_type]
                node.domain, node.input[:] = "", node.input[kept]
        graph = _Graph(nodes, onnx.shape_inference.infer_shapes(model, data_prop=True).graph)
    except (OSError, DecodeError, onnx.shape_inference.InferenceError) as error:
        raise dnn.ArgumentError(f"{path} cannot be read as an ONNX model: {error}") from None
    try:
        layers = list(graph.layers())
    except dnn.Error as error:
        raise type(error)(f"{path}: {error}") from None
    if not layers:
        raise dnn.ArgumentError(f"{path} has none of these nodes: {', '.join(_NODES)}.")
    return layers


class _Graph:
    def __init__(self, nodes: list[onnx.NodeProto], graph: onnx.GraphProto) -> None:
        """`graph` has the shapes."""
        self._nodes = nodes
        self._producers = {name: node for node in nodes for name in node.output}
        self._consumers = {name: node for node in nodes for name in node.input}
        self._constants = {tensor.name: tensor for tensor in graph.initializer} | {
            node.output[0]: node.attribute[0].t
            for node in graph.node
            if node.op_type == "Constant" and node.attribute[0].HasField("t")
        }
        self._types = {
            value.name: value.type.tensor_type
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        fed = [value.name for value in graph.input if value.name not in self._constants]
        self._batch = max(
            [d.dim_value for n in fed[:1] for d in self._types[n].shape.dim[:1]] or [1]
        )

    def layers(self) -> Iterator[Layer]:
        for node in self._nodes:
            if node.op_type in _NODES and node.domain in ("", "ai.onnx", "com.microsoft"):
                yield self._layer(node)

    def _layer(self, node: onnx.NodeProto) -> Layer:
        operator, weights, bias = _NODES[node.op_type]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        x, w = self._shape(node.input[0]), self._shape(node.input[weights])
        geometry = {}
        if operator.startswith("conv"):
            geometry = window(attributes, x, w, operator == "conv_transpose")
        elif len(w) <= 2:  # All of x's leading axes are rows for the one matrix.
            x = (*x[:-2], *x[-2:][::-1]) if attributes.get("transA") else x
            operator, x = "inner_product", (math.prod(x[:-1]), x[-1])
            w = w if attributes.get("transB") else (math.prod(w[1:]), w[0])
        else:
            x = (1,) * (len(w) - len(x)) + x
        return Layer(
            node.name or node.output[0], operator, x, w, **geometry,
            bias=bool(bias and _input(node, bias)),
            rows=max(x[0] // self._batch, 1),
            dtypes=self._dtypes(node),
        )  # fmt: skip

    def _shape(self, name: str) -> Sizes:
        if name in self._constants:
            return tuple(self._constants[name].dims)
        known = self._types.get(name)
        sizes = tuple(dim.dim_value for dim in known.shape.dim) if known else ()
        if not sizes or min(sizes) < 1:
            raise dnn.ShapeError(
                f"the shape of {name!r} is not known. Export the model with standard operators and "
                "fixed input sizes; only the batch may be left open."
            )
        return sizes

    def _dtypes(self, node: onnx.NodeProto) -> DTypes:
        x, y = node.input[0], node.output[0]
        if node.op_type.startswith("Q"):
            out = node.input[7:9] if node.op_type == "QGemm" else node.input[6:8]
            y_form = self._form(y, *out) if any(out) else dnn.float32
            return self._form(*node.input[:3]), self._form(*node.input[3:6]), y_form
        if node.op_type.endswith("Integer"):
            zero_x, zero_w = _input(node, 2), _input(node, 3)
            return self._form(x, "", zero_x), self._form(node.input[1], zero_w, zero_w), dnn.int32
        # Dequantise, compute, quantise is how most tools write a quantised layer.
        sources = [self._producers.get(name) for name in node.input[:2]]
        levels = [self._form(*s.input) for s in sources if s and s.op_type == "DequantizeLinear"]
        if len(levels) < 2:
            return self._form(x), self._form(x), self._form(x)
        after = self._consumers.get(y)
        if after and after.op_type == "QuantizeLinear":
            return levels[0], levels[1], self._form(after.output[0], *after.input[1:])
        return levels[0], levels[1], self._form(y)

    def _form(self, name: str, scale: str = "", zero_point: str = "") -> dnn.DType:
        constant = self._constants.get(name)
        code = constant.data_type if constant else self._types[name].elem_type
        element = onnx.helper.tensor_dtype_to_np_dtype(code).name
        if element not in _DTYPES:
            raise dnn.DTypeError(f"{name!r} holds {element}; plugdnn takes {', '.join(_DTYPES)}.")
        dtype = _DTYPES[element]
        if not dtype.is_quantised:
            return dtype
        scales, zeros = self._constants.get(scale), self._constants.get(zero_point)
        has_zero_point = bool(zero_point)
        if zeros and not onnx.external_data_helper.uses_external_data(zeros):
            has_zero_point = bool(onnx.numpy_helper.to_array(zeros).any())
        axis = 0 if scales and math.prod(scales.dims) > 1 else None
        return replace(dtype, zero_point=int(has_zero_point), axis=axis)


def _input(node: onnx.NodeProto, position: int) -> str:
    """The name of an optional input, or "" if it is left out."""
    return "".join(node.input[position : position + 1])
