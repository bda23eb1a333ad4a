"""One graph as Models for each device and float type that its module is used with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, transform
from plugdnn.graph.model import Model
from plugdnn.graph.passes.precision import with_float_dtype
from plugdnn.graph.report import Report
from plugdnn.torch.importer.arrays import DTYPES, carrier_dtype


class Content(NamedTuple):
    """What the quantiser made. `.half()` and `.to()` leave it as it is, so they lose nothing."""

    graph: Graph
    report: Report
    float_dtype: torch.dtype  # the float model's

    def __deepcopy__(self, memo: object) -> Content:
        return self

    def model(
        self, device: torch.device, float_dtype: torch.dtype, input_dtypes: Sequence[torch.dtype]
    ) -> Model:
        graph, own, wanted = self.graph, DTYPES[self.float_dtype], DTYPES[float_dtype]
        inputs = {
            node: node if dtype.is_complex else node.with_dtype(DTYPES[carrier_dtype(dtype)])
            for node, dtype in zip(graph.inputs, input_dtypes, strict=True)
        }
        if own == wanted and all(old is new for old, new in inputs.items()):
            return Model(graph, str(device), self.report)
        if own != wanted and wanted.bits <= 32:
            graph = with_float_dtype(graph, wanted)
        graph = transform(
            graph, lambda old, node: ops.convert(inputs[old], old.dtype) if old in inputs else node
        )
        outputs = {
            name: ops.convert(node, wanted) if node.dtype == own else node
            for name, node in graph.outputs.items()
        }
        graph = replace(graph, inputs=tuple(inputs.values()), outputs=outputs)
        return Model.from_graph(graph, str(device), report=self.report)
