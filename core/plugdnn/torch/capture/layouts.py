"""A Model lays tensors out in its own way, whatever was traced. A graph must be right even so."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
_VIEWS = {aten.view.default, aten._unsafe_view.default}
_COPIES = {aten.clone.default, aten.alias.default, aten.detach.default}
_MAY_RETURN_INPUT = {
    aten._unsafe_view.default, aten.type_as.default, aten.dropout.default,
    aten.feature_dropout.default, aten.alpha_dropout.default, aten.feature_alpha_dropout.default,
    aten.atleast_1d.default, aten.atleast_2d.default, aten.atleast_3d.default,
}  # fmt: skip
READ_STRIDES = {
    aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default,
    aten.view_as_complex.default, aten.view.dtype,
}  # fmt: skip


def written(graph: fx.Graph) -> set[Any]:
    """The inputs and buffers that the model changes in place."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {copy.args[0] for copy in copies}


@contextmanager
def state_restored(module: fx.GraphModule) -> Iterator[None]:
    """A streaming model writes to its buffers, and must start from where the float one stood."""
    nodes = (node for node in written(module.graph) if node.op == "get_attr")
    buffers = [attrgetter(str(node.target))(module) for node in nodes]
    before = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        for buffer, value in zip(buffers, before, strict=True):
            buffer.copy_(value)


def free_layouts(graph: fx.Graph) -> None:
    bases = {_base(node.args[0]) for node in graph.nodes if node.target in READ_STRIDES}
    for base in [node for node in graph.nodes if node in bases and node.op != "get_attr"]:
        _restore_order(graph, base)
    (output,) = graph.find_nodes(op="output")
    needs_copies, copied_results = bool(written(graph)), set(map(owner, output.all_input_nodes))
    for node in list(graph.nodes):
        if node.target in _VIEWS:
            node.target = aten.reshape.default
        elif node.target in _COPIES and not node.kwargs and not needs_copies:
            if node not in copied_results:  # The caller may change a result in place.
                node.replace_all_uses_with(node.args[0])
                graph.erase_node(node)
        elif node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)


def _base(node: Any) -> Any:
    """The tensor that owns the memory of a view."""
    source = node.args[0] if node.target is operator.getitem else node
    return _base(source.args[0]) if getattr(source.target, "is_view", False) else node


def owner(node: Any) -> Any:
    """Like `_base`, but also through operators that return their input when they have no work."""
    base = _base(node)
    return owner(base.args[0]) if base.target in _MAY_RETURN_INPUT else base


def _restore_order(graph: fx.Graph, node: fx.Node) -> None:
    order = node.meta["val"].dim_order()
    inverse = sorted(range(len(order)), key=order.__getitem__)
    users = [user for user in node.users if user.target != aten.copy_.default]
    with graph.inserting_before(min(users)):
        stored = graph.call_function(aten.permute.default, (node, list(order)))
        dense = graph.call_function(aten.contiguous.default, (stored,))
        restored = graph.call_function(aten.permute.default, (dense, inverse))
    stored.meta["val"] = dense.meta["val"] = node.meta["val"].permute(order)
    restored.meta["val"] = node.meta["val"]
    for user in users:
        user.replace_input_with(node, restored)
