"""Models for ONNX graphs that are fed what is usually constant: axes, shapes, scales, weights."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import LruCache
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.model import Model
from plugdnn.onnx.importer import Importer
from plugdnn.onnx.tensors import Value, as_value

Feeds = Mapping[str, NDArray[Any]]
_MOST_MODELS = 16


class Specialised:
    """Imports a graph anew for each set of values of the inputs that a node wants as constants.

    `given` stands for some of the graph's inputs, as it does for the importer.
    """

    def __init__(
        self, proto: onnx.ModelProto, device: str = "cpu", given: Mapping[str, Value] | None = None
    ) -> None:
        self._proto, self._device, self._given = proto, device, dict(given or {})
        self._parameters: tuple[str, ...] = ()
        self._models: LruCache[Hashable, Model] = LruCache(_MOST_MODELS)

    def model_for(self, feeds: Feeds) -> Model:
        if (model := self._models.get(self._key(self._parameters, feeds))) is None:
            graph, parameters = self._import(feeds)
            model, self._parameters = Model.from_graph(graph, self._device), parameters
            self._models.put(self._key(parameters, feeds), model)
        return model

    @staticmethod
    def _key(parameters: tuple[str, ...], feeds: Feeds) -> Hashable:
        return frozenset((name, feeds[name].shape, feeds[name].tobytes()) for name in parameters)

    def _import(self, feeds: Feeds) -> tuple[Graph, tuple[str, ...]]:
        parameters = self._parameters
        while True:
            constants = {name: as_value(np.array(feeds[name]), name) for name in parameters}
            importer = Importer(self._proto, given=self._given | constants)
            try:
                graph = importer.graph()
            except dnn.Error:
                if not _fed(importer.wanted, feeds):
                    raise
            if not (more := _fed(importer.wanted, feeds)):
                return graph, parameters
            parameters += more


def _fed(nodes: set[Node], feeds: Feeds) -> tuple[str, ...]:
    return tuple(node.name for node in nodes if node.op == "input" and node.name in feeds)


def run(model: Model, feeds: Feeds) -> dict[str, Any]:
    return model.run({node.name: feeds[node.name] for node in model.graph.inputs})
