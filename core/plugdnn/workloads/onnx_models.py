"""The convolutions and products of an ONNX model, as layers."""

from __future__ import annotations

import math
import shlex
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import plugdnn as dnn
from plugdnn.backend import printable
from plugdnn.extras import require
from plugdnn.workloads.layers import DTypes, Layer, Sizes

require("onnx", "reading an .onnx file")
import onnx

from plugdnn.onnx.geometry import conv_geometry
from plugdnn.onnx.reading import read_inlined
from plugdnn.workloads.onnx_shapes import Shapes

# For each node type: its operator, and the positions of its weights and its bias.
_NODES = {
    "Conv": ("conv", 1, 2),
    "FusedConv": ("conv", 1, 2),
    "ConvInteger": ("conv", 1, None),
    "QLinearConv": ("conv", 3, 8),
    "ConvTranspose": ("conv_transpose", 1, 2),
    "Gemm": ("inner_product", 1, 2),
    "FusedGemm": ("inner_product", 1, 2),
    "QGemm": ("inner_product", 3, 6),
    "MatMul": ("matmul", 1, None),
    "MatMulInteger": ("matmul", 1, None),
    "QLinearMatMul": ("matmul", 3, None),
}
_DTYPES = {
    "float32": dnn.float32, "float16": dnn.float16, "bfloat16": dnn.bfloat16,
    "float64": dnn.float64, "int32": dnn.int32, "int8": dnn.qint8(1), "uint8": dnn.quint8(1),
    "int4": dnn.qint4(1), "uint4": dnn.quint4(1),
}  # fmt: skip
# ONNX's checker refuses models that we can read, such as those without their external data. So a
# missing input or a tensor of the wrong size shows only when it is used, as one of these.
_MALFORMED = (LookupError, TypeError, ValueError, RuntimeError, onnx.checker.ValidationError)


def read_model(path: Path, sizes: str = "") -> list[Layer]:
    """`sizes` fixes open axes, as in "height=224,width=224". An open batch size is taken as 1."""
    model = read_inlined(path)
    try:
        return _layers(model, path, _parse_sizes(sizes))
    except dnn.Error:
        raise
    except _MALFORMED as error:
        raise dnn.ArgumentError(
            f"{path} is not a valid ONNX model ({type(error).__name__}: {printable(error)}). "
            "onnx.checker.check_model may say more."
        ) from error


def _layers(model: onnx.ModelProto, path: Path, sizes: dict[str, int]) -> list[Layer]:
    constants = {tensor.name for tensor in model.graph.initializer}
    fed = [value for value in model.graph.input if value.name not in constants]
    shapes = Shapes(model, _fix_inputs(fed, sizes, path))
    graph = _Graph(shapes, max((shapes.of(fed[0].name) or (1,))[0], 1) if fed else 1)
    nodes = [
        node
        for node in shapes.nodes
        if node.op_type in _NODES and node.domain in ("", "ai.onnx", "com.microsoft")
    ]
    if not nodes:
        raise dnn.ArgumentError(f"{path} has none of these nodes: {', '.join(_NODES)}.")
    if unknown := [_name(node) for node in nodes if not graph.knows(node)]:
        cause = (
            f"{path}: {len(unknown)} of {len(nodes)} layers, from {unknown[0]!r} on, have shapes "
            "that depend on data or on operators that ONNX does not know"
        )
        if len(unknown) == len(nodes):
            raise dnn.ShapeError(f"{cause}. Export it with standard operators and sized inputs.")
        warnings.warn(f"{cause}. They are left out.", stacklevel=2)
    layers = []
    for node in filter(graph.knows, nodes):
        try:
            layers.append(graph.layer(node))
        except dnn.Error as error:
            raise type(error)(f"{path}, {node.op_type} node {_name(node)!r}: {error}") from None
    return layers


def _parse_sizes(text: str) -> dict[str, int]:
    pairs = [part.rpartition("=") for part in text.split(",") if part.strip()]
    if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
        raise dnn.ArgumentError(
            f"{text!r} does not give sizes. Write them as in model.onnx:height=224,width=224."
        )
    return {name.strip(): int(size) for name, _, size in pairs}


def _fix_inputs(
    inputs: list[onnx.ValueInfoProto], given: dict[str, int], path: Path
) -> dict[str, int]:
    """Gives all open sizes by name. One with no name of its own is called `input.axis`."""
    axes = [
        (dim.dim_param if dim.dim_param.strip("?") else f"{value.name}.{axis}", axis, dim)
        for value in inputs
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        if not dim.HasField("dim_value") or dim.dim_value < 0
    ]
    names = list(dict.fromkeys(name for name, _, _ in axes))
    if strange := [name for name in given if name not in names]:
        raise dnn.ArgumentError(
            f"{path} has no open size {strange[0]!r}. It has: "
            f"{printable(', '.join(names)) or 'none'}."
        )
    sizes = {name: 1 for name, axis, _ in axes if axis == 0} | given
    if missing := [name for name in names if name not in sizes]:
        example = ",".join(f"{name}={given.get(name, 128)}" for name in (*given, *missing))
        raise dnn.ShapeError(
            f"{path} leaves {printable(', '.join(missing))} open. Give sizes after its name, as in "
            f"{printable(shlex.quote(f'{path}:{example}'))}"
        )
    for name, _, dim in axes:
        dim.dim_value = sizes[name]
    return sizes


class _Graph:
    def __init__(self, shapes: Shapes, batch: int) -> None:
        self._shapes, self._constants, self._batch = shapes, shapes.constants, batch
        self._producers = {name: node for node in shapes.nodes for name in node.output}
        self._consumers = {name: node for node in shapes.nodes for name in node.input}

    def knows(self, node: onnx.NodeProto) -> bool:
        return all(shape and min(shape) > 0 for shape in self._factors(node))

    def _factors(self, node: onnx.NodeProto) -> Iterator[Sizes]:
        for position in 0, _NODES[node.op_type][1]:
            yield self._shapes.of(_input(node, position)) or ()

    def layer(self, node: onnx.NodeProto) -> Layer:
        operator, _, bias = _NODES[node.op_type]
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        x, w = self._factors(node)
        geometry = {}
        if operator.startswith("conv"):
            geometry = conv_geometry(attributes, x, w, operator == "conv_transpose")
        elif len(w) <= 2:  # All of x's leading axes are rows for the one matrix.
            x = (*x[:-2], *x[-2:][::-1]) if attributes.get("transA") else x
            operator, x = "inner_product", (math.prod(x[:-1]), x[-1])
            w = w if attributes.get("transB") else (math.prod(w[1:]), w[0])
        else:
            x = (1,) * (len(w) - len(x)) + x
        return Layer(
            _name(node), operator, x, w, **geometry,
            bias=bool(bias and _input(node, bias)),
            rows=max(x[0] // self._batch, 1),
            dtypes=self._dtypes(node),
        )  # fmt: skip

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
        levels = [
            self._form(*source.input)
            for source in sources
            if source and source.op_type == "DequantizeLinear" and self._is_level(source.input[0])
        ]
        if len(levels) < 2:
            return self._form(x), self._form(x), self._form(x)
        after = self._consumers.get(y)
        if after and after.op_type == "QuantizeLinear" and self._is_level(after.output[0]):
            return levels[0], levels[1], self._form(after.output[0], *after.input[1:])
        return levels[0], levels[1], self._form(y)

    def _element(self, name: str) -> str:
        code = self._shapes.types.get(name, onnx.TypeProto()).tensor_type.elem_type
        return str(onnx.helper.tensor_dtype_to_np_dtype(code).name) if code else "an unknown type"

    def _is_level(self, name: str) -> bool:
        """A layer between 16-bit levels or float8 values runs in float."""
        return _DTYPES.get(self._element(name), dnn.float32).is_quantised

    def _form(self, name: str, scale: str = "", zero_point: str = "") -> dnn.DType:
        if (element := self._element(name)) not in _DTYPES:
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


def _name(node: onnx.NodeProto) -> str:
    return str(node.name or node.output[0])  # Protobuf gives bytes for a name that is not UTF-8.


def _input(node: onnx.NodeProto, position: int) -> str:
    """The name of an optional input, or "" if it is left out."""
    return "".join(node.input[position : position + 1])
