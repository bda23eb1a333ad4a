"""Post-training quantisation of a module: capture it, import it, and call the quantiser."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from tempfile import SpooledTemporaryFile
from typing import Any

import torch
from torch import fx, nn

import plugdnn as dnn
from plugdnn.graph.model import Model
from plugdnn.graph.passes.merging import SEPARATOR
from plugdnn.graph.quantization.quantizer import DEFAULT_TOLERANCE
from plugdnn.graph.quantization.ranking import Progress
from plugdnn.graph.report import Report
from plugdnn.torch.capture.batches import Forward, SpooledBatches
from plugdnn.torch.capture.tracing import capture
from plugdnn.torch.importer import Imported, import_graph
from plugdnn.torch.importer.arrays import carried
from plugdnn.torch.importer.names import module_path, own_name
from plugdnn.torch.quantized.attributes import describe
from plugdnn.torch.quantized.migration import outline_of
from plugdnn.torch.quantized.module import QuantizedModule
from plugdnn.torch.quantized.wrappers import device_of, float_dtype_of, float_model, unwrapped

_MOST_BYTES_IN_MEMORY = 1 << 24  # of the batches. The rest wait in a temporary file.


def quantize(
    model: nn.Module,
    calibration_batches: Iterable[Any],
    *,
    dtype: str = "int8",
    keep_float: str | Iterable[str] = (),
    any_size: bool = False,
    tolerance: float | None = DEFAULT_TOLERANCE,
    exact: bool = False,
    progress: Progress | None = None,
) -> QuantizedModule:
    """A quantised copy of the model, for inference. The model itself is left as it is.

    A batch is a tensor, a tuple or dict of the model's arguments, or a data loader's [inputs,
    labels]. `keep_float` names modules to leave in float, with globs. The copy takes any batch
    size and, with `any_size` or batches of several sizes, any size on the other axes too.
    `dtype`, `tolerance`, `exact` and `progress` are those of `dnn.quantize`.
    """
    model = float_model(model)
    kept, forward = _modules_named(model, keep_float), Forward(model)
    with SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY) as file:
        batches = SpooledBatches(forward.batches(calibration_batches), file, device_of(model))
        first = next(iter(batches))
        if progress:
            progress("capturing the module")
        captured = capture(model, forward, first, any_size or batches.differ_in_size)
        imported, device = import_graph(captured), device_of(model, first)
        whole = Model.from_graph(imported.graph, str(device))
        try:
            result = dnn.quantize(
                whole, _feeds(whole, imported, batches),
                keep_float=_node_names(captured.module.graph, whole, kept),
                dtype=dtype, tolerance=tolerance, exact=exact, progress=progress,
            )  # fmt: skip
        except dnn.ShapeError as error:
            raise dnn.ShapeError(
                f"{error} The first batch decides which branches are captured."
            ) from None
    result.warn_of_fallbacks("PyTorch")
    assert result.report is not None
    like = torch.empty(0, dtype=float_dtype_of(model, first), device=device)
    imported = imported._replace(graph=result.graph)
    return QuantizedModule(imported, result.report, describe(model), like, outline_of(captured))


def report(module: nn.Module) -> Report:
    """What `quantize` did to the module, and the error that it measured."""
    module = unwrapped(module)
    if not isinstance(module, QuantizedModule):
        raise dnn.ArgumentError(
            f"report takes a module that quantize returned; got a {type(module).__name__}."
        )
    return module._content.report


def _feeds(model: Model, imported: Imported, batches: SpooledBatches) -> Iterator[tuple[Any, ...]]:
    """The state of a streaming model goes from batch to batch, as it would in use."""
    state = [carried(tensor) for tensor in imported.state.values()]
    for batch in batches:
        inputs = [*map(carried, imported.signature.inputs(batch, None)), *state]
        yield tuple(inputs)
        if state:
            results = [*model.run(dict(zip(model.inputs, inputs, strict=True))).values()]
            for place, value in zip(
                imported.written, results[-len(imported.written) :], strict=True
            ):
                inputs[place] = value
            state = inputs[-len(state) :]


def _modules_named(model: nn.Module, patterns: Any) -> set[str]:
    """All the names of each module that matches, or that lies inside one that does."""
    modules, found = dict(model.named_modules(remove_duplicate=False)), set[nn.Module]()
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str | nn.Module)
    for pattern in patterns if is_many else [patterns] * (patterns is not None):
        matches = {n for n in modules if isinstance(pattern, str) and fnmatchcase(n, pattern)}
        if not matches:
            raise dnn.ArgumentError(
                f"keep_float: {pattern!r} matches no module's name. Use the names that "
                f"model.named_modules() gives, such as {[*modules][-1]!r}."
            )
        found.update(inner for name in matches for inner in modules[name].modules())
    return {name for name, module in modules.items() if module in found}


def _node_names(graph: fx.Graph, model: Model, kept: set[str]) -> list[str]:
    """Patterns for the model's nodes that these modules make. Some modules make none."""
    names = set()
    for node in graph.nodes:
        callers = (own_name(path) for path, _ in node.meta.get("nn_module_stack", {}).values())
        if "" in kept or not kept.isdisjoint([module_path(node), *callers]):
            names.add(module_path(node))
    computed = (node for node in model.graph.nodes if node.op not in ("constant", "input"))
    present = {name for node in computed for name in node.name.split(SEPARATOR)}
    return [glob.escape(name) for name in sorted(names & present)]
