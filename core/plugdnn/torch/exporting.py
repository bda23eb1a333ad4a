"""A PyTorch module as a plugdnn Model."""

from __future__ import annotations

from itertools import chain
from typing import Any

from torch import Tensor, nn

import plugdnn as dnn
from plugdnn.graph.model import Model
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.tracing import capture
from plugdnn.torch.importer import import_graph
from plugdnn.torch.internals import keystr, tree_leaves_with_path, tree_map_only
from plugdnn.torch.quantization import _unwrapped


def export(model: nn.Module, batch: Any, *, any_size: bool = False) -> Model:
    """A Model that runs without PyTorch, on the module's device."""
    model = _unwrapped(model)
    forward = Forward(model)
    device = next((t.device for t in chain(model.parameters(), model.buffers())), "cpu")
    example = tree_map_only(Tensor, lambda t: t.to(device), forward.batches([batch])[0])
    captured, _ = capture(model, forward, example, any_size)
    outputs = [f"output{keystr(path)}" for path, _ in tree_leaves_with_path(captured._outputs)]
    signature = captured.signature
    imported = import_graph(captured.graph, [*signature._patterns], outputs, signature._ranges)
    exported = Model.from_graph(imported.graph, str(device))
    if exported.fallbacks:
        raise dnn.ArgumentError(f"plugdnn lacks these nodes: {', '.join(exported.fallbacks)}.")
    return exported
