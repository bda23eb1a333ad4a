"""Letting a graph take one sample, where PyTorch's reasoning about strides has ruled that out."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn

from plugdnn.torch.capture.layouts import state_restored
from plugdnn.torch.capture.model_state import preserved
from plugdnn.torch.capture.recorder import Recorder, Run, is_close
from plugdnn.torch.capture.squeezes import SQUEEZES, guard_squeezes, squeezed_axes
from plugdnn.torch.internals import tree_leaves, tree_map_only

aten = torch.ops.aten


def batch_size(batch: dict[str, Any]) -> int:
    """The first tensor's first size, or 0 if it has no axis."""
    first = next(leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor))
    return len(first) if first.dim() else 0


def first_samples(batch: dict[str, Any], count: int) -> Any:
    size = batch_size(batch)
    return tree_map_only(Tensor, lambda t: t[:count] if t.shape[:1] == (size,) else t, batch)


@torch.no_grad()
def admit_one_sample(
    flat: fx.GraphModule,
    ranges: dict[Any, tuple[float, float]],
    model: nn.Module,
    example: dict[str, Any],
) -> list[int]:
    """If the model takes the same steps for one sample as for the example, and so does `flat`.

    Gives the places of the results whose batch axis the model then squeezes out.
    """
    of_squeezes = guard_squeezes(flat)
    one, lenient = first_samples(example, 1), _Lenient(flat)
    inputs = (node.meta.get("val") for node in flat.graph.find_nodes(op="placeholder"))
    leading: list[Any] = [
        size for each in inputs if isinstance(each, Tensor) for size in each.shape[:1]
    ]
    batches = [size.node.expr for size in leading if not isinstance(size, int)]
    needing_two = [size for size in batches if ranges.get(size, (0, 0))[0] == 2]
    if not needing_two and not flat.graph.find_nodes(
        op="call_function", target=aten._assert_scalar.default
    ):
        return []
    try:
        with state_restored(flat):
            actual = lenient.run(*tree_leaves(tree_map_only(Tensor, torch.clone, one)))
        if not lenient.failed and not needing_two:
            return []
        single, whole = _recorded(model, one), _recorded(model, example)
    except Exception:  # Whatever the model raises, it means that one sample is no input for it.
        return []
    only_squeezes = not needing_two and set(lenient.failed) <= set(of_squeezes)
    if not only_squeezes and not _are_alike(single, whole, batch_size(example)):
        return []
    squeezed = [
        place
        for place, (ours, theirs) in enumerate(zip(actual, single.results, strict=False))
        if isinstance(ours, Tensor) and ours.shape == (1, *getattr(theirs, "shape", ()))
    ]
    actual = [each[0] if place in squeezed else each for place, each in enumerate(actual)]
    if not all(map(is_close, actual, single.results)):
        return []
    ranges.update({size: (1, ranges[size][1]) for size in needing_two})
    _waive_for_one_sample(flat, lenient.failed)
    return squeezed


def _recorded(model: nn.Module, batch: dict[str, Any]) -> Run:
    with preserved(model):
        return Recorder(model).run(batch)


def _are_alike(single: Run, whole: Run, samples: int) -> bool:
    """Their steps may differ only in sizes that grow with the batch."""
    if list(map(len, single.steps)) != list(map(len, whole.steps)):
        return False
    pairs = zip(tree_leaves(single.steps), tree_leaves(whole.steps), strict=False)
    return all(repr(a) == repr(b) or (type(a) is int and a * samples == b) for a, b in pairs)


def _waive_for_one_sample(flat: fx.GraphModule, guards: list[fx.Node]) -> None:
    """They still hold for all other sizes, about which one sample says nothing."""
    graph = flat.graph
    first = next(n for n in graph.find_nodes(op="placeholder") if isinstance(n.meta["val"], Tensor))
    for guard in guards:
        with graph.inserting_before(guard):
            size = graph.call_function(aten.sym_size.int, (first, 0))
            is_single = graph.call_function(operator.eq, (size, 1))
            either = graph.call_function(operator.or_, (guard.args[0], is_single))
        either.meta["val"] = True
        guard.update_arg(0, either)
    flat.recompile()


class _Lenient(fx.Interpreter):
    """Notes the guards that fail, and goes on."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.failed: list[fx.Node] = []

    def run_node(self, n: fx.Node) -> Any:
        if n.target in SQUEEZES:
            return self.env[n.all_input_nodes[0]].squeeze(squeezed_axes(n))
        if n.target != aten._assert_scalar.default:
            return super().run_node(n)
        if not self.fetch_args_kwargs_from_env(n)[0][0]:
            self.failed.append(n)
        return None
