"""`squeeze` is a branch on sizes for which PyTorch records no guard."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten
SQUEEZES = {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}


def guard_squeezes(flat: fx.GraphModule) -> list[fx.Node]:
    """Gives the new guards, which say that an open size that was not squeezed out is not 1."""
    graph, guards = flat.graph, []
    for node in [node for node in graph.nodes if node.target in SQUEEZES]:
        for axis, size in _candidates(node).items():
            if not isinstance(size, int) and size.node.hint != 1:
                with graph.inserting_before(node):
                    length = graph.call_function(aten.sym_size.int, (node.args[0], axis))
                    stays = graph.call_function(operator.ne, (length, 1))
                    stays.meta["val"] = True
                    reason = f"squeeze would drop axis {axis}, which the captured graph keeps"
                    guards.append(graph.call_function(aten._assert_scalar.default, (stays, reason)))
    flat.recompile()
    return guards


def squeezed_axes(node: fx.Node) -> list[int]:
    """Those that it dropped in the trace."""
    sizes = _candidates(node).items()
    return [axis for axis, n in sizes if (n if isinstance(n, int) else n.node.hint) == 1]


def _candidates(node: fx.Node) -> dict[int, Any]:
    shape = node.all_input_nodes[0].meta["val"].shape
    given: Any = node.args[1] if len(node.args) > 1 else range(len(shape))
    axes = [given] if isinstance(given, int) else given
    return {axis % len(shape): shape[axis] for axis in axes if shape}
