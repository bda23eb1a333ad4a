"""A graph as plain data. A pickled GraphModule is traced again on loading, which many fail."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import fx


class Reference:
    """An argument that is an earlier node, or a constant such as torch.channels_last."""

    def __init__(self, name: str) -> None:
        self.name = name


class StoredGraph(NamedTuple):
    nodes: list[tuple[str, str, Any, Any, Any]]  # name, kind, target, arguments and keywords
    attributes: dict[str, Any]  # the tensors, layers and inner graphs, by their targets

    @staticmethod
    def of(module: fx.GraphModule) -> StoredGraph:
        stored = StoredGraph([], {})
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_module"):
                value = attrgetter(node.target)(module)
                is_graph = isinstance(value, fx.GraphModule)
                stored.attributes[node.target] = StoredGraph.of(value) if is_graph else value
            given = fx.node.map_aggregate((node.args, node.kwargs), _referred)
            stored.nodes.append((node.name, node.op, _named(node.target), *given))
        return stored

    def module(self) -> fx.GraphModule:
        graph, made = fx.Graph(), dict[str, fx.Node]()

        def resolved(value: Any) -> Any:
            if not isinstance(value, Reference):
                return value
            return made.get(value.name) or getattr(torch, value.name.removeprefix("torch."))

        for name, kind, target, *given in self.nodes:
            if kind == "call_function" and isinstance(target, str):
                target = attrgetter(target)(torch.ops)
            arguments, keywords = fx.node.map_aggregate(given, resolved)
            made[name] = graph.create_node(kind, target, arguments, keywords, name)
        attributes = {
            target: value.module() if isinstance(value, StoredGraph) else value
            for target, value in self.attributes.items()
        }
        return fx.GraphModule(attributes, graph).eval()


def _referred(value: Any) -> Any:
    is_named = isinstance(value, fx.Node | torch.memory_format | torch.layout | torch.dtype)
    return Reference(str(value)) if is_named else value


def _named(target: Any) -> Any:
    """PyTorch's operators cannot be pickled, so they go by their names in torch.ops."""
    if getattr(target, "namespace", None) == "higher_order":
        return f"higher_order.{target.__name__}"
    return str(target) if hasattr(target, "overloadpacket") else target
