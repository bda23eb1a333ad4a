"""Post-training quantisation: capture the graph, watch its ranges, and rewrite it in int8."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.torch.capture import capture
from plugdnn.torch.fusion import Fusion, family, find_fusions, readers
from plugdnn.torch.int8 import Int8Layer, Levels, MaxPool, Quantize

aten = torch.ops.aten
_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_MOVES = {aten.reshape, aten.permute, aten.transpose, aten.squeeze, aten.unsqueeze, aten.clone}


def quantize(model: nn.Module, calibration_batches: Iterable[Any]) -> nn.Module:
    """An int8 copy of the model, for inference. The model itself is left as it is.

    A batch is a tensor, a tuple or dict of the model's arguments, or a data loader's (inputs,
    labels). The copy takes any batch size, and any size on axes that differ between the batches.
    """
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    is_one = isinstance(calibration_batches, Tensor | Mapping)
    given = [calibration_batches] if is_one else calibration_batches
    batches = [_by_name(batch, names) for batch in given]
    if not batches:
        raise dnn.ArgumentError("calibration_batches is empty. Give at least one batch of inputs.")

    captured, constants = capture(model, names, batches)
    fusions = list(find_fusions(captured.graph.graph, constants))
    watched = {node for fusion in fusions for node in (fusion.x, fusion.last)}
    observer = _Observer(captured.graph, watched)
    with torch.no_grad():
        for batch in batches:
            observer.run(*captured.leaves(batch))
    captured.graph = _rewrite(captured.graph, fusions, observer.levels)
    return captured.eval()


def _by_name(batch: Any, names: list[str]) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        return dict(batch)
    if not names:
        raise dnn.ArgumentError(
            "the model's forward names no positional parameter. Give each batch as a dict, or "
            "quantise the module that this one wraps."
        )
    # What is left over once every parameter has a value is taken to be labels.
    return dict(zip(names, batch if isinstance(batch, list | tuple) else [batch], strict=False))


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watched: Collection[fx.Node]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._ranges = dict.fromkeys(watched, (0.0, 0.0))

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n in self._ranges and value.numel():
            low, high = float(value.min()), float(value.max())
            if not math.isfinite(high - low):
                raise dnn.ArgumentError(
                    f"calibration gave NaN or infinity at {n.name}, so it has no range to "
                    "quantise. Check the batches and the model's weights."
                )
            self._ranges[n] = min(low, self._ranges[n][0]), max(high, self._ranges[n][1])
        return value

    def levels(self, node: fx.Node) -> Levels:
        return Levels.spanning(*self._ranges[node])


def _keeps_levels(node: fx.Node) -> bool:
    """Whether it only moves or picks values, and so works on levels too."""
    return family(node) in _MOVES or (family(node) in _POOLS and len(node.all_input_nodes) == 1)


def _wanted_as_levels(graph: fx.Graph, fusions: list[Fusion]) -> set[fx.Node]:
    """The values that no reader needs in float, and that one would quantise in any case."""
    fused = {node: fusion for fusion in fusions for node in fusion.nodes}
    wanted: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        votes: list[bool | None] = []  # True for levels, False for floats, None for either
        for user in readers(node):
            if fusion := fused.get(user):
                votes.append(user is fusion.nodes[0] or fusion.last in wanted or None)
            else:
                votes.append(_keeps_levels(user) and user in wanted)
        if True in votes and False not in votes:
            wanted.add(node)
    return wanted


def _rewrite(
    module: fx.GraphModule, fusions: list[Fusion], observed: Callable[[fx.Node], Levels]
) -> fx.GraphModule:
    graph = module.graph
    wanted = _wanted_as_levels(graph, fusions)
    ending_at = {fusion.last: fusion for fusion in fusions}
    levels: dict[fx.Node, Levels] = {}  # of the nodes that now give levels
    quantised: dict[tuple[fx.Node, bool], fx.Node] = {}

    def become(node: fx.Node, layer: nn.Module, name: str, *sources: fx.Node) -> None:
        module.add_module(name := f"int8_{name}", layer)
        node.op, node.target, node.args, node.kwargs = "call_module", name, sources, {}

    def as_levels(node: fx.Node, for_convolution: bool, before: fx.Node) -> fx.Node:
        if node not in levels and (node, for_convolution) not in quantised:
            with graph.inserting_before(before):
                new = graph.create_node("call_function", torch.clone, name=f"quantize_{node.name}")
            levels[new], quantised[node, for_convolution] = observed(node), new
            become(new, Quantize(levels[new], for_convolution), new.name, node)
        return quantised.get((node, for_convolution), node)

    for node in list(graph.nodes):
        if fusion := ending_at.get(node):
            sources = {"x": as_levels(fusion.x, fusion.operator != "inner_product", node)}
            sources |= {"z": fusion.z} if fusion.z else {}
            if node in wanted:
                levels[node] = observed(node)
            known = {k: levels[v] for k, v in (sources | {"out": node}).items() if v in levels}
            parts = fusion.operator, fusion.weight, fusion.bias, fusion.keywords, known
            layer = Int8Layer(*parts, node.meta["val"].dtype)
            become(node, layer, fusion.nodes[0].name, *sources.values())
        elif _keeps_levels(node) and node.all_input_nodes[0] in levels:
            source = node.all_input_nodes[0]
            levels[node] = levels[source]
            if family(node) in _POOLS:
                become(node, MaxPool(family(node).__name__, *node.args[1:]), node.name, source)

    graph.eliminate_dead_code()
    # A new GraphModule holds only what its graph refers to, so the float weights are dropped.
    return fx.GraphModule(module, graph)
