"""A PyTorch module as a plugdnn Model."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

import plugdnn as dnn
from plugdnn.graph.model import Model
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.capture.tracing import capture
from plugdnn.torch.importer import import_graph
from plugdnn.torch.importer.arrays import DTYPES
from plugdnn.torch.internals import tree_map_only
from plugdnn.torch.quantized.module import QuantizedModule
from plugdnn.torch.quantized.wrappers import device_of, float_model, unwrapped


def export(model: nn.Module, batch: Any = None, *, any_size: bool = False) -> Model:
    """A float or quantised module as a Model on the same device, which needs no PyTorch.

    `batch` and `any_size` are as for `quantize`. A quantised module needs no batch, and keeps the
    sizes that it takes. The Model's inputs are the tensors among the arguments, in their order.
    """
    module = unwrapped(model)
    if isinstance(module, QuantizedModule):
        _check_ends(module._signature)
        exported = module._own_model()
    else:
        exported = _of_float(module, batch, any_size)
    if exported.fallbacks:
        raise dnn.ArgumentError(
            f"this model cannot be exported, since plugdnn lacks these nodes: "
            f"{', '.join(exported.fallbacks)}. Export the parts around them, or use "
            "plugdnn.torch.quantize or torch.compile, which leave them to PyTorch."
        )
    return exported


def _of_float(module: nn.Module, batch: Any, any_size: bool) -> Model:
    if batch is None:
        raise dnn.ArgumentError("a float module is traced, so export needs a batch of its inputs.")
    forward = Forward(float_model(module))
    example = next(forward.batches([batch]))
    device = device_of(module, example)
    example = tree_map_only(Tensor, lambda tensor: tensor.to(device), example)
    imported = import_graph(capture(module, forward, example, any_size))
    _check_ends(imported.signature)
    return Model.from_graph(imported.graph, str(device))


def _check_ends(signature: Signature) -> None:
    results = (detail for kind, detail in signature.results if kind not in ("number", "fixed"))
    for dtype in *signature.tensors.values(), *results:
        if dtype not in DTYPES:
            raise dnn.DTypeError(
                f"the model takes or returns {dtype}, which a Model cannot. Convert it outside."
            )
