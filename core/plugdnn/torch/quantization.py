"""Post-training quantisation: capture the graph, watch its ranges, and rewrite it in int8."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.parameter import is_lazy

import plugdnn as dnn
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.layouts import state_restored
from plugdnn.torch.capture.model_state import frozen_copy
from plugdnn.torch.capture.module import CapturedModel, explained_guards
from plugdnn.torch.capture.signature import by_path
from plugdnn.torch.capture.tracing import capture, captured_name
from plugdnn.torch.fusion import Fusion, family, find_fusions, plain, readers
from plugdnn.torch.int8 import Int8Layer, Levels, MaxPool, Quantize
from plugdnn.torch.internals import tree_map_only, uncompiled
from plugdnn.torch.modules import check_model

aten = torch.ops.aten
_POOLS = {aten.max_pool1d, aten.max_pool2d, aten.max_pool3d}
_MOVES = {aten.reshape, aten.permute, aten.transpose, aten.squeeze, aten.unsqueeze, aten.clone}


def quantize(
    model: nn.Module,
    calibration_batches: Iterable[Any],
    *,
    keep_float: str | Iterable[str] = (),
    any_size: bool = False,
) -> nn.Module:
    """An int8 copy of the model, for inference. The model itself is left as it is.

    A batch is a tensor, a tuple or dict of the model's arguments, or a data loader's [inputs,
    labels]. `keep_float` names modules to leave to PyTorch, with globs. The copy takes any
    batch size and, with `any_size` or batches of several sizes, any size on the other axes too.
    """
    model = _unwrapped(model)
    kept, forward = _modules_named(model, keep_float), Forward(model)
    device = next((t.device for t in chain(model.parameters(), model.buffers())), None)
    batches = forward.batches(calibration_batches)
    sizes = {
        frozenset((path, t.shape[1:]) for path, t in by_path(b).items() if isinstance(t, Tensor))
        for b in batches
    }
    moved = (tree_map_only(Tensor, lambda t: t.to(device), batch) for batch in batches)

    captured, constants = capture(model, forward, first := next(moved), any_size or len(sizes) > 1)
    fusions = list(find_fusions(captured.graph.graph, constants, {*map(captured_name, kept)}))
    if not fusions and not kept:
        raise dnn.ArgumentError(
            "the model runs no convolution or linear layer with constant weights, so nothing would "
            "be int8. If it does, check that each calibration batch has a batch axis."
        )
    watched = {node for fusion in fusions for node in (fusion.x, fusion.last)}
    observer = _Observer(captured.graph, watched)
    with torch.no_grad(), state_restored(captured.graph):
        for batch in chain([first], moved):
            with explained_guards(leaves := captured.signature.leaves(batch)):
                observer.run(*leaves)
    captured.graph = _rewrite(captured.graph, fusions, observer.levels)
    _share_nothing(captured.graph)
    return captured.eval()


def _share_nothing(module: fx.GraphModule) -> None:
    """A tensor that the model keeps in a tuple or another object was captured as it is."""
    for node in module.graph.find_nodes(op="get_attr"):
        path, _, name = node.target.rpartition(".")
        if isinstance(value := getattr(owner := module.get_submodule(path), name), Tensor):
            # Assigning a buffer that is not persistent would take it out of the state_dict.
            store = setattr if isinstance(value, nn.Parameter) else nn.Module.register_buffer
            store(owner, name, frozen_copy(value))


def _unwrapped(model: nn.Module) -> nn.Module:
    check_model(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if isinstance(model, CapturedModel):
        raise dnn.ArgumentError("the model is quantised already. Start from the float model.")
    if any(map(is_lazy, model.parameters())):
        raise dnn.ArgumentError("the model has lazy layers with no weights yet. Run it once first.")
    return model if (inner := uncompiled(model)) is model else _unwrapped(inner)


def _modules_named(model: nn.Module, patterns: Any) -> set[str]:
    names, found = [name for name, _ in model.named_modules(remove_duplicate=False)], set()
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str | nn.Module)
    for pattern in patterns if is_many else [patterns] * (patterns is not None):
        matches = {n for n in names if isinstance(pattern, str) and fnmatchcase(n, pattern)}
        if not matches:
            raise dnn.ArgumentError(
                f"keep_float: {pattern!r} matches no module's name. Use the names that "
                f"model.named_modules() gives, such as {names[-1]!r}."
            )
        found |= matches
    return found


class _Observer(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watched: Collection[fx.Node]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._ranges = dict.fromkeys(watched, (0.0, 0.0))

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n in self._ranges and value.numel():
            low, high = float(value.min()), float(value.max())
            low = -math.inf if math.isnan(low) else low
            self._ranges[n] = min(low, self._ranges[n][0]), max(high, self._ranges[n][1])
        return value

    def levels(self, node: fx.Node) -> Levels:
        """A value that stays in float, such as masked attention scores, may be infinite."""
        if not all(map(math.isfinite, self._ranges[node])):
            raise dnn.ArgumentError(
                f"calibration gave NaN or infinity at {node.name}, so it has no range to "
                "quantise. Check the batches and the model's weights."
            )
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
            parts = fusion.operator, fusion.weight, fusion.bias, fusion.keywords, fusion.activation
            layer = Int8Layer(*parts, known, node.meta["val"].dtype, fusion.order)
            become(node, layer, fusion.nodes[0].name, *sources.values())
        elif _keeps_levels(node) and node.all_input_nodes[0] in levels:
            source = node.all_input_nodes[0]
            levels[node] = levels[source]
            if family(node) in _POOLS:
                window = tuple(map(plain, node.args[1:]))
                become(node, MaxPool(family(node).__name__, window), node.name, source)

    graph.eliminate_dead_code()
    # A new GraphModule holds only what its graph refers to, so the float weights are dropped.
    return fx.GraphModule(module, graph)
