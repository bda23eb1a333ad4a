"""ONNX's standard interface to a runtime, which its backend tests use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

import plugdnn as dnn
from plugdnn.backend import get_device, printable
from plugdnn.onnx.reading import inlined
from plugdnn.onnx.specialised import Feeds, Specialised, run
from plugdnn.onnx.tensors import single_node_model, type_of


class BackendRep(base.BackendRep):
    """A prepared model. It is imported when it first runs, since its inputs may hold its axes."""

    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        constants = {each.name for each in model.graph.initializer}
        self._names = [each.name for each in model.graph.input if each.name not in constants]
        self._outputs = [each.name for each in model.graph.output]
        self._specialised = Specialised(inlined(model), device)
        self._results = base.namedtupledict("Outputs", self._outputs)

    def model_for(self, inputs: Any) -> dnn.Model:
        """The Model that runs these inputs."""
        return self._specialised.model_for(self._feeds(inputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The inputs are an array, a list of them or a dict. The outputs go by position or name."""
        feeds = self._feeds(inputs)
        results = run(self._specialised.model_for(feeds), feeds)
        return self._results(*(results[name] for name in self._outputs))

    def _feeds(self, inputs: Any) -> Feeds:
        arrays = inputs if isinstance(inputs, Mapping | list | tuple) else [inputs]
        named = (
            arrays if isinstance(arrays, Mapping) else dict(zip(self._names, arrays, strict=False))
        )
        if len(arrays) != len(self._names) or set(named) != set(self._names):
            given = ", ".join(map(str, arrays)) if isinstance(arrays, Mapping) else len(arrays)
            raise dnn.ArgumentError(
                printable(f"the model takes the inputs {', '.join(self._names)}; got {given}.")
            )
        return {name: np.asarray(array) for name, array in named.items()}


class Backend(base.Backend):
    """`Backend.prepare(model, "CPU").run(inputs)`, on NumPy arrays. "CUDA:0" is a GPU."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        return BackendRep(model, get_device(device.lower()).name)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`opset_version` is the newest by default."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        feeds = {name: np.asarray(array) for name, array in inputs.items()}
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        types = {name: type_of(array) for name, array in feeds.items()}
        model = single_node_model(node, types, {node.domain: 1, "": opset})
        return cls.prepare(model, device).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_device(device.lower())
        except dnn.Error:
            return False
        return True
