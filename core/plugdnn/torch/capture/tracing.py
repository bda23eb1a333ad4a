"""A model's inference graph, from torch.export."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.torch import internals
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.carried_state import check_state, check_writes
from plugdnn.torch.capture.key_order import required_orders
from plugdnn.torch.capture.layouts import free_layouts
from plugdnn.torch.capture.model_state import preserved
from plugdnn.torch.capture.recurrent import WholeRecurrentLayers
from plugdnn.torch.capture.signature import by_path
from plugdnn.torch.capture.single_sample import admit_one_sample, batch_size, first_samples
from plugdnn.torch.internals import tree_leaves, tree_map_only, tree_unflatten

Ranges = dict[Any, tuple[float, float]]  # the bounds of each symbol
OpenAxes = Callable[[str, Tensor], Iterable[int]]  # those of an input, from its path and example


class Captured(NamedTuple):
    module: fx.GraphModule  # It takes the arguments' leaves, and returns a list of the results'.
    forward: Forward
    example: Mapping[str, Any]  # the leaves that it was traced with, by path
    ranges: Ranges
    returned: Any  # what the model returns, with each leaf's place instead of the leaf
    squeezed: Sequence[int] = ()  # the results that lose their first axis if its size is 1
    orders: dict[str, list[str]] | None = None  # of the keys of the dicts that it reads by position


class _Caller(nn.Module):
    """Takes all the arguments in one dict, since torch.export cannot match sizes to **kwargs."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model, self._split = model, forward.split

    def forward(self, arguments: dict[str, Any]) -> Any:
        args, kwargs = self._split(arguments)
        with WholeRecurrentLayers() if internals.is_exporting() else nullcontext():
            return self.model(*args, **kwargs)


def capture(
    model: nn.Module, forward: Forward, batch: dict[str, Any], any_size: bool | OpenAxes
) -> Captured:
    """The model in eval mode. Its batch axis is open, and with `any_size` the others too."""

    def leading_axes(path: str, tensor: Tensor) -> range:
        return range(tensor.dim())[: None if any_size else 1]

    caller, open_axes = _Caller(model, forward), any_size if callable(any_size) else leading_axes
    try:
        changing = _checked_state(caller, batch)
        return _capture(caller, forward, batch, open_axes, changing)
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
    model: _Caller, forward: Forward, batch: dict[str, Any], open_axes: OpenAxes, changing: set[str]
) -> Captured:
    # Export would take one tensor in two places for one input, and a size of 1 to be fixed.
    example = tree_map_only(Tensor, _doubled if batch_size(batch) == 1 else torch.clone, batch)
    with preserved(model):
        program, module = _export(model, example, open_axes)
    check_writes(model, module.graph, changing)
    captured = _flattened(program, module, forward, example)
    squeezed = admit_one_sample(captured.module, captured.ranges, model, example)
    orders = required_orders(model, batch, forward.defaults)
    return captured._replace(squeezed=squeezed, orders=orders)


def trace(
    model: nn.Module, forward: Forward, example: dict[str, Any], open_axes: OpenAxes
) -> Captured:
    """For a model that is known to keep no state outside its tensors, such as a graph."""
    return _flattened(*_export(_Caller(model, forward), example, open_axes), forward, example)


def _flattened(program: Any, module: Any, forward: Forward, example: dict[str, Any]) -> Captured:
    graph = fx.Graph()
    results = tree_leaves(graph.graph_copy(module.graph, {}))
    graph.output(results)
    free_layouts(graph)
    ranges = {s: (float(r.lower), float(r.upper)) for s, r in program.range_constraints.items()}
    returned = tree_unflatten(range(len(results)), program.call_spec.out_spec)
    return Captured(fx.GraphModule(module, graph), forward, by_path(example), ranges, returned)


def _export(model: _Caller, example: dict[str, Any], open_axes: OpenAxes) -> tuple[Any, Any]:
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for path, leaf in by_path(example).items():
        wanted = open_axes(path, leaf) if isinstance(leaf, Tensor) else ()
        if axes := [axis for axis in wanted if leaf.shape[axis] > 1]:
            shapes[leaf] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    in_written_order = torch.backends.opt_einsum.flags(enabled=False)  # Its search fixes all sizes.
    with internals.sizes_of_one_allowed(), in_written_order, warnings.catch_warnings():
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
            f"{gist(own)}. Give batches that it takes, such as a DataLoader's."
        )
    is_branch = isinstance(error, internals.DataDependentBranch)
    cause = "it branches on a tensor's values" if is_branch else gist(error)
    return dnn.ArgumentError(
        f"torch.export cannot capture the model: {cause}. Quantise the parts that it can, as in "
        "model.backbone = quantize(model.backbone, batches)."
    )


def gist(error: Exception) -> str:
    """PyTorch's messages may run to pages. The whole one stays in the traceback."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or repr(error)


def _doubled(tensor: Tensor) -> Tensor:
    return tensor.repeat_interleave(2, 0) if tensor.shape[:1] == (1,) else tensor.clone()
