"""A model's inference graph, from torch.export, with nothing in it that a layout could break."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_unflatten

import plugdnn as dnn
from plugdnn.torch.modules import decelerate

aten = torch.ops.aten
_VIEWS = {aten.view.default, aten._unsafe_view.default}
_COPIES = {aten.clone.default, aten.alias.default, aten.detach.default}


class CapturedModel(nn.Module):
    """Takes the arguments that the model took, and returns what it did. For inference only."""

    def __init__(self, graph: fx.GraphModule, names: list[str], inputs: Any, outputs: Any) -> None:
        """`inputs` holds each argument's `_pattern`; `outputs` has numbers for the results."""
        super().__init__()
        self.graph, self._names, self._inputs, self._outputs = graph, names, inputs, outputs
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            results = self.graph(*self.leaves(dict(zip(self._names, args, strict=False)) | kwargs))
        return tree_map(results.__getitem__, self._outputs)

    def leaves(self, arguments: dict[str, Any]) -> list[Any]:
        """The graph's inputs, once they are seen to fit it."""
        if arguments.keys() != self._inputs.keys():
            raise dnn.ArgumentError(
                f"the model was quantised with the arguments {', '.join(self._inputs)}; got "
                f"{', '.join(arguments) or 'none'}. Pass the same ones."
            )
        found = []
        for name, patterns in self._inputs.items():
            leaves = tree_leaves(arguments[name])
            if len(leaves) != len(patterns) or not all(map(_fits, leaves, patterns)):
                given = [tuple(leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
                raise dnn.ShapeError(
                    f"the model was quantised for {name} like {', '.join(map(str, patterns))}, "
                    f"where None is any size; got {', '.join(map(str, given))}. Quantise it with "
                    "batches like these: an axis stays open if its size differs between them."
                )
            found += leaves
        return found


def _pattern(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return tuple(size if isinstance(size, int) else None for size in value.shape)


def _fits(value: Any, pattern: Any) -> bool:
    if not isinstance(pattern, tuple):
        return not isinstance(value, Tensor) and bool(value == pattern)
    if not isinstance(value, Tensor) or value.dim() != len(pattern):
        return False
    return all(wanted in (None, size) for size, wanted in zip(value.shape, pattern, strict=True))


class Captured(NamedTuple):
    model: CapturedModel
    constants: dict[fx.Node, Any]  # the value of each node that depends on no input


def capture(model: nn.Module, names: list[str], batches: Sequence[dict[str, Any]]) -> Captured:
    """A copy of the model in eval mode. `names` are its positional parameters."""
    example = tree_map(_with_batch_of_two, batches[0]) if _is_single(batches[0]) else batches[0]
    others = (tree_leaves(batch) for batch in batches)
    open_axes = [_open_axes(*alike) for alike in zip(tree_leaves(example), *others, strict=False)]
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for leaf, axes in zip(tree_leaves(example), open_axes, strict=True):
        if axes:
            shapes[leaf] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    copied = decelerate(copy.deepcopy(model)).eval().requires_grad_(False)
    # Its guards become assertions in the graph, and so outlive the rewriting.
    program = torch.export.export(
        copied, (), example, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
    )
    # With no operator in place, a layer may be computed later than it was written.
    module = program.run_decompositions({}).module(check_guards=False)

    graph = fx.Graph()
    results = tree_leaves(graph.graph_copy(module.graph, {}))
    graph.output([_laid_out_as_traced(graph, result) for result in results])
    _simplify(graph)
    flat = fx.GraphModule(module, graph)
    placeholders = iter(graph.find_nodes(op="placeholder"))
    inputs = {
        name: [_pattern(next(placeholders).meta.get("val")) for _ in tree_leaves(value)]
        for name, value in example.items()
    }
    outputs = tree_unflatten(range(len(results)), program.call_spec.out_spec)
    return Captured(CapturedModel(flat, names, inputs, outputs), _constants(flat))


def _is_single(batch: dict[str, Any]) -> bool:
    return any(
        isinstance(leaf, Tensor) and leaf.shape[:1] == (1,) for leaf in tree_leaves(batch)[:1]
    )


def _with_batch_of_two(value: Any) -> Any:
    """Export takes a size of 1 to be fixed."""
    is_single = isinstance(value, Tensor) and value.shape[:1] == (1,)
    return value.repeat_interleave(2, 0) if is_single else value


def _open_axes(first: Any, *others: Any) -> list[int]:
    """The batch, and every axis whose size differs between batches."""
    if not isinstance(first, Tensor):
        return []
    shapes = [other.shape for other in others if isinstance(other, Tensor)]
    return [
        axis
        for axis, size in enumerate(first.shape)
        if axis == 0 or any(shape[axis : axis + 1] != (size,) for shape in shapes)
    ]


def _laid_out_as_traced(graph: fx.Graph, result: Any) -> Any:
    value = result.meta.get("val") if isinstance(result, fx.Node) else None
    is_contiguous = isinstance(value, Tensor) and value.dim() > 2 and str(value.stride(-1)) == "1"
    return graph.call_function(aten.contiguous.default, (result,)) if is_contiguous else result


def _simplify(graph: fx.Graph) -> None:
    """int8 layers give channels-last tensors, on any device, whatever was traced."""
    for node in list(graph.nodes):
        if node.target in _VIEWS:
            node.target = aten.reshape.default
        elif node.target in _COPIES and not node.kwargs:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
        elif node.target == aten._assert_tensor_metadata.default:
            graph.erase_node(node)


def _constants(module: fx.GraphModule) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(module)
    for node in module.graph.nodes:
        is_known = all(source in interpreter.env for source in node.all_input_nodes)
        if node.op in ("get_attr", "call_function") and is_known and not node.is_impure():
            interpreter.env[node] = interpreter.run_node(node)
    return interpreter.env
