"""As much of a model as can be imported without its external data, for timing its layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.sizes import evaluate, symbols
from plugdnn.onnx.fallback import UnknownOperatorError
from plugdnn.onnx.files import naming
from plugdnn.onnx.importer import Importer
from plugdnn.onnx.reading import read_inlined
from plugdnn.onnx.structure import Scope, graph_input
from plugdnn.onnx.tensors import (
    DTYPES,
    Deferred,
    ForeignStep,
    MissingDataError,
    TensorReader,
    Value,
)


def read_outline(
    path: Path, sizes_for: Callable[[Sequence[Node]], Mapping[str, int]]
) -> tuple[Graph, list[str]]:
    """The graph at the sizes chosen for its inputs, and the names of the layers that it lacks."""
    model = read_inlined(path)
    constants = {each.name for each in model.graph.initializer}
    with naming(path):
        inputs = [graph_input(each) for each in model.graph.input if each.name not in constants]
    sizes = sizes_for(inputs)
    with naming(path):
        importer = _Outline(model, path, inputs, sizes)
        return importer.graph(), importer.unread


class _Placeholders(TensorReader):
    def external(self, tensor: onnx.TensorProto) -> NDArray[Any]:
        try:
            return super().external(tensor)
        except MissingDataError:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return np.broadcast_to(np.ones((), dtype), tuple(tensor.dims))


class _Outline(Importer):
    """An unknown operator's results become inputs, where the model states their shapes."""

    def __init__(
        self, model: onnx.ModelProto, path: Path, inputs: Sequence[Node], sizes: Mapping[str, int]
    ) -> None:
        self._sizes, self._stated = sizes, {each.name: each for each in model.graph.value_info}
        self._loose_ends: list[Value] = []
        self.unread: list[str] = []
        super().__init__(model, _Placeholders(path), {n.name: self._fixed(n) for n in inputs})

    def _fixed(self, node: Node) -> Node:
        if not symbols(node.shape) <= self._sizes.keys():
            return node
        return ops.graph_input(
            node.name, (evaluate(n, self._sizes) for n in node.shape), node.dtype
        )

    def _fall_back(self, step: ForeignStep, name: str, reason: str) -> list[Value]:
        if re.search("Conv|Gemm|MatMul", step.node.op_type):
            self.unread.append(name)
        self._loose_ends += step.arguments.values()
        try:
            return super()._fall_back(step, name, reason)
        except UnknownOperatorError:
            outputs = enumerate(filter(None, step.node.output))
            return [self._stated_as(n) or Deferred(step, i, onnx.TypeProto()) for i, n in outputs]

    def _stated_as(self, name: str) -> Node | None:
        tensor = (info := self._stated.get(name, onnx.ValueInfoProto())).type.tensor_type
        is_stated = tensor.elem_type in DTYPES and tensor.HasField("shape")
        return self._fixed(graph_input(info)) if is_stated else None

    def _outputs(self, scope: Scope) -> dict[str, Node]:
        ends = [*self._loose_ends, *(scope.get(each.name) for each in self._model.graph.output)]
        return {str(place): end for place, end in enumerate(ends) if isinstance(end, Node)}
