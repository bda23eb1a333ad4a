"""An int8 graph as a LiteRT model: NHWC, signed, with int32 biases and residuals as ADD."""

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node

_TYPES = {"float32": "FLOAT32", "qint8": "INT8", "quint8": "INT8"}
_ACTIVATIONS = {(): "NONE", (dnn.Eltwise("relu"),): "RELU", (dnn.Eltwise("clip", 0, 6),): "RELU6"}


def _record(kind: Any, **fields: object) -> Any:
    record = kind()
    vars(record).update(fields)
    return record


def _window(node: Node) -> dict[str, object]:
    """LiteRT has no other padding than "same"."""
    padding = schema.Padding.SAME if any(map(any, node["padding"])) else schema.Padding.VALID
    return {"padding": padding, "strideH": node["stride"][0], "strideW": node["stride"][1]}


def _activation(node: Node) -> dict[str, object]:
    name = _ACTIVATIONS[tuple(node["post_ops"])]
    return {"fusedActivationFunction": getattr(schema.ActivationFunctionType, name)}


class _Writer:
    """Its methods give the index of the tensor that they add."""

    def __init__(self, logits: dnn.DType) -> None:
        self.logits = logits
        self.tensors: list[Any] = []
        self.operators: list[Any] = []
        self.codes: list[Any] = []
        self.buffers = [_record(schema.BufferT)]

    def tensor(self, shape: Any, kind: str, scale: Any, zero_point: int, axis: int = 0) -> int:
        scales = np.atleast_1d(scale).tolist()
        quantisation = _record(
            schema.QuantizationParametersT,
            scale=scales,
            zeroPoint=[zero_point] * len(scales),
            quantizedDimension=axis,
        )
        tensor = _record(schema.TensorT, shape=list(shape), type=getattr(schema.TensorType, kind))
        tensor.quantization = None if kind == "FLOAT32" else quantisation
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, data: Any, scale: Any = (), axis: int = 0) -> int:
        index = self.tensor(data.shape, data.dtype.name.upper(), scale, 0, axis)
        self.tensors[index].buffer = len(self.buffers)
        self.buffers.append(_record(schema.BufferT, data=np.frombuffer(data.tobytes(), np.uint8)))
        return index

    def result(self, node: Node) -> int:
        dtype, (_, channels, *space) = node.dtype, node.shape
        zero_point = int(dtype.zero_point) - 128 * (dtype.name == "quint8")
        return self.tensor((1, *space, channels), _TYPES[dtype.name], dtype.scale, zero_point)

    def operator(self, name: str, inputs: list[int], node: Node, kind: str, **options: Any) -> int:
        code, out = getattr(schema.BuiltinOperator, name), self.result(node)
        operator = _record(
            schema.OperatorT,
            opcodeIndex=len(self.codes),
            inputs=inputs,
            outputs=[out],
            builtinOptionsType=getattr(schema.BuiltinOptions, f"{kind}Options"),
            builtinOptions=_record(getattr(schema, f"{kind}OptionsT"), **options),
        )
        self.operators.append(operator)
        self.codes.append(
            _record(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code, version=2)
        )
        return out

    def parameters(self, node: Node, weights: Any, axis: int = 0) -> list[int]:
        scales, bias = node.inputs["w"].dtype.scale, node.inputs["bias"].data
        steps = node.x.dtype.scale * scales
        bias = np.rint(bias / steps).astype(np.int32) if bias.dtype.kind == "f" else bias
        return [self.constant(weights, scales, axis), self.constant(bias, steps)]

    def conv(self, node: Node, x: int) -> int:
        weights, (rows, columns) = node.inputs["w"].data.transpose(0, 2, 3, 1), node["dilation"]
        options = _window(node) | _activation(node)
        options |= {"dilationHFactor": rows, "dilationWFactor": columns}
        if node["groups"] == 1 or weights.shape[3] > 1:
            inputs = [x, *self.parameters(node, weights)]
            return self.operator("CONV_2D", inputs, node, "Conv2D", **options)
        inputs = [x, *self.parameters(node, weights.swapaxes(0, 3), axis=3)]
        options["depthMultiplier"] = len(weights) // node["groups"]
        return self.operator("DEPTHWISE_CONV_2D", inputs, node, "DepthwiseConv2D", **options)

    def node(self, node: Node, x: int, z: int | None) -> int:
        if ops.is_convert(node):
            return self.operator("QUANTIZE", [x], node, "Quantize")
        if node.op == "conv" and z is not None:
            sums = node.with_attributes(post_ops=()).with_dtype(dnn.qint8(2 * node.dtype.scale))
            return self.operator("ADD", [self.conv(sums, x), z], node, "Add", **_activation(node))
        if node.op == "conv":
            return self.conv(node, x)
        if node.op == "pool" and node["kind"] == "max":
            size = dict(zip(("filterHeight", "filterWidth"), node["size"], strict=True))
            return self.operator("MAX_POOL_2D", [x], node, "Pool2D", **_window(node), **size)
        if node.op == "pool" and node.shape[2:] == (1, 1):
            axes = self.constant(np.array([1, 2], np.int32))
            return self.operator("MEAN", [x, axes], node, "Reducer", keepDims=True)
        if node.op == "reshape" and node.x.shape[2:] == (1, 1):
            return x  # FULLY_CONNECTED flattens its input.
        if node.op == "inner_product":
            inputs, levels = (
                self.parameters(node, node.inputs["w"].data),
                node.with_dtype(self.logits),
            )
            x = self.operator("FULLY_CONNECTED", [x, *inputs], levels, "FullyConnected")
            return self.operator("DEQUANTIZE", [x], node, "Dequantize")
        raise ValueError(f"only the layers of a ResNet or a MobileNetV2 are translated; got {node}")


def interpreter_for(graph: Graph, x: Any, largest: float) -> Any:
    """On one thread, with the NHWC array `x` as its input. `largest` bounds any logits."""
    writer = _Writer(dnn.qint8(largest / 127))
    (first,), (last,) = graph.inputs, graph.outputs.values()
    places = {first: writer.result(first)}
    for node in graph.nodes:
        if node.inputs:
            z = places[node.inputs["z"]] if "z" in node.inputs else None
            places[node] = writer.node(node, places[node.x], z)
    ends = {"inputs": [places[first]], "outputs": [places[last]]}
    subgraph = _record(schema.SubGraphT, tensors=writer.tensors, operators=writer.operators, **ends)
    model = _record(
        schema.ModelT,
        version=3,
        operatorCodes=writer.codes,
        subgraphs=[subgraph],
        buffers=writer.buffers,
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    interpreter = Interpreter(model_content=bytes(builder.Output()), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(places[first], x)
    return interpreter


def output_of(interpreter: Any) -> Any:
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
