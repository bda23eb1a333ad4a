"""The shapes of an ONNX model's values, found node by node.

ONNX's own inference gives up where a model computes with its sizes, as exported attention does.
So nodes whose inputs are small and known are also evaluated on the way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from plugdnn.workloads.layers import Sizes

_MOST_EVALUATED = 1024  # elements
# For each of the nodes that ONNX Runtime's quantiser and optimiser write: a standard node that
# gives the same shape, and the inputs that it takes.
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
    "QuantizeLinear": ("QuantizeLinear", slice(3)),
    "DequantizeLinear": ("DequantizeLinear", slice(3)),
    "FusedConv": ("Conv", slice(2)),
    "FusedGemm": ("Gemm", slice(2)),
}


class Shapes:
    """The model's inputs must have fixed sizes. `sizes` gives those that it names elsewhere."""

    def __init__(self, model: onnx.ModelProto, sizes: Mapping[str, int]) -> None:
        self.nodes: list[onnx.NodeProto] = []  # with each If that sizes decide replaced by a branch
        self.constants: dict[str, onnx.TensorProto] = {}
        self.types = {value.name: value.type for value in model.graph.input}
        self._opsets, self._sizes = model.opset_import, sizes
        self._walk(model.graph)

    def of(self, name: str) -> Sizes | None:
        return _fixed(self.types.get(name, onnx.TypeProto()))

    def _walk(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._define(tensor.name, tensor)
        declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        for node in graph.node:
            if node.op_type == "If" and (condition := self._small(node.input[0])):
                taken = "then_branch" if numpy_helper.to_array(condition).all() else "else_branch"
                self._walk(branch := helper.get_node_attr_value(node, taken))
                for inner, outer in zip(branch.output, node.output, strict=True):
                    self._visit(helper.make_node("Identity", [inner.name], [outer]))
            else:
                self._visit(node)
            for name in node.output:  # The file may know what a third party's node gives.
                if self.of(name) is None and _fixed(kind := self._sized(declared.get(name))):
                    self.types[name] = kind

    def _visit(self, node: onnx.NodeProto) -> None:
        self.nodes.append(node)
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            self._define(node.output[0], node.attribute[0].t)
        elif node.domain == "com.microsoft" and node.op_type in _STAND_INS:
            kind, kept = _STAND_INS[node.op_type]
            stand_in = helper.make_node(kind, node.input[kept], node.output)
            stand_in.attribute.extend(node.attribute)
            self._infer(stand_in)
        else:
            self._infer(node)
            if not _has_body(node):  # A Loop may never end.
                self._evaluate(node)

    def _infer(self, node: onnx.NodeProto) -> None:
        names = self.types if _has_body(node) else self.types.keys() & set(node.input)
        graph = helper.make_graph(
            [node], "", [helper.make_value_info(name, self.types[name]) for name in names], [],
            self._values(names),
        )  # fmt: skip
        model = helper.make_model(graph, opset_imports=self._opsets)
        with suppress(onnx.shape_inference.InferenceError):
            inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
            self.types |= {value.name: value.type for value in inferred}

    def _evaluate(self, node: onnx.NodeProto) -> None:
        shapes, names = [self.of(name) for name in node.output], set(node.input) - {""}
        if any(shape is None or math.prod(shape) > _MOST_EVALUATED for shape in shapes):
            return
        fed = {tensor.name: numpy_helper.to_array(tensor) for tensor in self._values(names)}
        if node.op_type in ("Shape", "Size") and (shape := self.of(node.input[0])) is not None:
            fed = {node.input[0]: np.broadcast_to(0, shape)}
        if fed.keys() == names:
            opsets = {opset.domain: opset.version for opset in self._opsets}
            graph = helper.make_graph([node], "", [], [])  # A bare node would ignore the opsets.
            with suppress(Exception):  # The evaluator lacks some nodes, whose values stay unknown.
                results = ReferenceEvaluator(graph, opsets).run(list(node.output), fed)
                for name, value in zip(node.output, results, strict=True):
                    self.constants[name] = numpy_helper.from_array(np.asarray(value))

    def _define(self, name: str, tensor: onnx.TensorProto) -> None:
        self.constants[name] = tensor
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)

    def _small(self, name: str) -> onnx.TensorProto | None:
        tensor = self.constants.get(name)
        is_here = tensor and not onnx.external_data_helper.uses_external_data(tensor)
        return tensor if tensor and is_here and math.prod(tensor.dims) <= _MOST_EVALUATED else None

    def _values(self, names: Iterable[str]) -> list[onnx.TensorProto]:
        found = {name: deepcopy(tensor) for name in names if (tensor := self._small(name))}
        for name, tensor in found.items():
            tensor.name = name
        return list(found.values())

    def _sized(self, declared: onnx.TypeProto | None) -> onnx.TypeProto:
        kind = deepcopy(declared) if declared else onnx.TypeProto()
        for dim in kind.tensor_type.shape.dim:
            if dim.dim_param in self._sizes:
                dim.dim_value = self._sizes[dim.dim_param]
        return kind


def _has_body(node: onnx.NodeProto) -> bool:
    return any(attribute.HasField("g") for attribute in node.attribute)


def _fixed(kind: onnx.TypeProto) -> Sizes | None:
    dims = kind.tensor_type.shape.dim
    is_fixed = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
    is_known = is_fixed and kind.tensor_type.HasField("shape")
    return tuple(dim.dim_value for dim in dims) if is_known else None
