"""A model's inference graph, from torch.export."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.torch import internals
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.carried_state import check_state, check_writes
from plugdnn.torch.capture.layouts import free_layouts, written
from plugdnn.torch.capture.model_state import preserved
from plugdnn.torch.capture.module import CapturedModel
from plugdnn.torch.capture.signature import Signature, by_path
from plugdnn.torch.capture.single_sample import admit_one_sample, batch_size, first_samples
from plugdnn.torch.internals import tree_leaves, tree_map_only, tree_unflatten

aten = torch.ops.aten


class Captured(NamedTuple):
    model: CapturedModel
    constants: dict[fx.Node, Any]  # the value of each node that depends on no input


class _Caller(nn.Module):
    """Takes all the arguments in one dict, since torch.export cannot match sizes to **kwargs."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self._split = model, forward.split

    def forward(self, arguments: dict[str, Any]) -> Any:
        args, kwargs = self._split(arguments)
        return self.model(*args, **kwargs)


def captured_name(name: str) -> str:
    """What the graph calls a module that `named_modules` calls `name`."""
    return f"model.{name}".rstrip(".")


def capture(model: nn.Module, forward: Forward, batch: dict[str, Any], any_size: bool) -> Captured:
    """A copy of the model in eval mode."""
    caller = _Caller(model, forward)
    try:
        changing = _checked_state(caller, batch)
        return _capture(caller, forward, batch, any_size, changing)
    except dnn.Error:
        raise
    except Exception as error:
        with preserved(model):
            raise _why_not(error, caller, batch) from error


def _checked_state(model: _Caller, batch: dict[str, Any]) -> set[str]:
    """Two samples show as much as many do, if the model takes so few."""
    try:
        return check_state(model, first_samples(batch, 2))
    except Exception as error:
        if isinstance(error, dnn.Error) or batch_size(batch) <= 2:
            raise
    return check_state(model, batch)


def _capture(
    model: _Caller, forward: Forward, batch: dict[str, Any], any_size: bool, changing: set[str]
) -> Captured:
    # Export would take one tensor in two places for one input, and a size of 1 to be fixed.
    example = tree_map_only(Tensor, _doubled if batch_size(batch) == 1 else torch.clone, batch)
    with preserved(model):
        program, module = _export(model, example, any_size)
    check_writes(model, module.graph, changing)
    graph = fx.Graph()
    results = tree_leaves(graph.graph_copy(module.graph, {}))
    graph.output(results)
    free_layouts(graph)
    flat = fx.GraphModule(module, graph)
    placeholders = (node.meta.get("val") for node in graph.find_nodes(op="placeholder"))
    traced = dict(zip(by_path(example), placeholders, strict=True))
    signature = Signature(traced, program.range_constraints, forward.defaults)
    outputs = tree_unflatten(range(len(results)), program.call_spec.out_spec)
    admit_one_sample(flat, signature, model, example)
    return Captured(CapturedModel(flat, forward.positional, signature, outputs), _constants(flat))


def _export(model: _Caller, example: dict[str, Any], any_size: bool) -> tuple[Any, Any]:
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for leaf in tree_leaves(example):
        sizes = leaf.shape[: None if any_size else 1] if isinstance(leaf, Tensor) else ()
        if axes := [axis for axis, size in enumerate(sizes) if size > 1]:
            shapes[leaf] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    with internals.sizes_of_one_allowed(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # PyTorch's, to itself
        warnings.filterwarnings("ignore", ".* assigned during export")  # `preserved` undoes it
        # Its guards become assertions in the graph, and so outlive the rewriting.
        program = torch.export.export(
            model, (example,),
            dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True,
        )  # fmt: skip
        # With no operator in place, a layer may be computed later than it was written.
        return program, program.run_decompositions({}).module(check_guards=False)


def _why_not(error: Exception, model: _Caller, batch: dict[str, Any]) -> dnn.Error:
    """The fault lies with the batch if the float model cannot run it either."""
    try:
        with torch.no_grad():
            model(tree_map_only(Tensor, torch.clone, batch))
    except Exception as own:
        given = (
            f"{path} = {tuple(leaf.shape)} {leaf.dtype}"
            for path, leaf in by_path(batch).items()
            if isinstance(leaf, Tensor)
        )
        return dnn.ArgumentError(
            f"the model itself fails on the first calibration batch, {', '.join(given)}: "
            f"{_gist(own)}. Give batches that it takes, such as a DataLoader's."
        )
    is_branch = isinstance(error, internals.DataDependentBranch)
    cause = "it branches on a tensor's values" if is_branch else _gist(error)
    return dnn.ArgumentError(
        f"torch.export cannot capture the model: {cause}. Quantise the parts that it can, as in "
        "model.backbone = quantize(model.backbone, batches)."
    )


def _gist(error: Exception) -> str:
    """PyTorch's messages may run to pages. The whole one stays in the traceback."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or repr(error)


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.repeat_interleave(2, 0) if tensor.shape[:1] == (1,) else tensor.clone()


def _constants(module: fx.GraphModule) -> dict[fx.Node, Any]:
    interpreter, changing = fx.Interpreter(module), written(module.graph)
    for node in (node for node in module.graph.nodes if node not in changing):
        is_known = all(source in interpreter.env for source in node.all_input_nodes)
        if node.op in ("get_attr", "call_function") and is_known and not node.is_impure():
            interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env
