"""One of Dynamo's graphs, run by Models that hold its weights as constants."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.backend import LruCache
from plugdnn.graph.ir import PRODUCTS
from plugdnn.graph.model import Model
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.layouts import owner, written
from plugdnn.torch.capture.tracing import Captured, gist, trace
from plugdnn.torch.compiler.weights import Snapshot
from plugdnn.torch.importer import import_graph
from plugdnn.torch.importer.calling import Caller, caller, overlaps_another
from plugdnn.torch.internals import is_module_state, tree_leaves

_MOST_MODELS = 128  # Dynamo gives all the blocks of one class the same graph.
_MOST_TRACES = 8


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """A graph that must record gradients, or that plugdnn cannot take, runs in PyTorch."""
    values = tree_leaves(
        [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    )
    computed = (
        node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"
    )
    tensors = [each for each in tree_leaves(list(computed)) if isinstance(each, Tensor)]
    if any(each.grad_fn is not None for each in tensors if each.requires_grad) or any(
        isinstance(each, Tensor) and each.requires_grad for each in values
    ):
        _warn("it needs gradients. Call it under torch.no_grad(), or train with accelerate")
        return module.forward
    given = [each for each in example_inputs if isinstance(each, Tensor)]
    devices = {each.device for each in [*given, *tensors] if each.dim()}
    is_plain = all(
        type(each) in (Tensor, nn.Parameter) and each.layout is torch.strided for each in given
    )
    if len(devices) != 1 or not is_plain or (device := devices.pop()).type not in ("cpu", "cuda"):
        _warn("its tensors are not all plain ones on one CPU or CUDA device")
        return module.forward
    return _CompiledGraph(module, device)


def _warn(cause: str) -> None:
    warnings.warn(f"a compiled graph runs in PyTorch, since {cause}.", dnn.PerformanceWarning, 2)


class _Body(nn.Module):
    """The graph with only its tensors as arguments, so that the tracer ties its sizes to theirs."""

    def __init__(self, module: fx.GraphModule, sizes: dict[int, tuple[int, int]]) -> None:
        super().__init__()
        self._run, self._sizes = module.forward, sizes

    def forward(self, **leaves: Any) -> Any:
        arguments = {int(name[1:]): leaf for name, leaf in leaves.items()}
        arguments |= {
            place: arguments[tensor].shape[axis] for place, (tensor, axis) in self._sizes.items()
        }
        return self._run(*(arguments[place] for place in sorted(arguments)))


class _Version:
    """The Models for one set of weights. There is one for each trace that it has met."""

    def __init__(self, weights: Sequence[Tensor], forget: Callable[[object], None]) -> None:
        self.snapshot = Snapshot(weights)
        self.owners = [weakref.ref(each, forget) for each in weights]
        self.calls: dict[int, Callable[[Sequence[Any]], Any] | None] = {}


class _CompiledGraph:
    """Calls wait for one another only while one of them checks the weights or builds."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        self._module, self._device = module, device
        inputs = module.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value") for node in inputs]
        self._open_axes: dict[int, list[int]] = {}
        axes: dict[str, tuple[int, int]] = {}
        for place, example in enumerate(examples):
            if isinstance(example, Tensor):
                sizes = {a: n for a, n in enumerate(example.shape) if not isinstance(n, int)}
                self._open_axes[place] = list(sizes)
                axes |= {str(size): (place, axis) for axis, size in sizes.items()}
        numbers = {p: str(each) for p, each in enumerate(examples) if p not in self._open_axes}
        self._sizes = {place: axes[name] for place, name in numbers.items() if name in axes}
        self._numbers = [place for place in numbers if place not in self._sizes]
        self._weights = [
            p
            for p, open_axes in self._open_axes.items()
            if not open_axes and is_module_state(inputs[p], examples[p])
        ]
        self._traces: list[tuple[list[Any], Captured | None]] = []
        self._versions: LruCache[tuple[int, ...], _Version] = LruCache(_MOST_MODELS)
        self._lock = threading.RLock()

    def __call__(self, *arguments: Any) -> Any:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return self._module.forward(*arguments)  # A replay must read the weights of its time.
        numbers = [arguments[place] for place in self._numbers]
        for index in range(_MOST_TRACES):
            with self._lock:
                is_new = index == len(self._traces)
                if is_new:
                    self._traces.append((numbers, self._traced(arguments)))
                if self._traces[index][0] != numbers:
                    continue
                call = self._call(index, arguments)
            if call is None:
                break
            try:
                return call(arguments)
            except dnn.ShapeError as error:  # These sizes may take another branch in PyTorch.
                if is_new or "outside the table" in str(error):
                    break
        return self._module.forward(*arguments)

    def _traced(self, arguments: Sequence[Any]) -> Captured | None:
        example = {
            f"x{place}": each.detach().clone() if isinstance(each, Tensor) else each
            for place, each in enumerate(arguments)
            if place not in self._sizes
        }
        body = _Body(self._module, self._sizes)
        try:
            with torch.no_grad():
                captured = trace(
                    body, Forward(body), example, lambda path, _: self._open_axes[int(path[1:])]
                )
        except Exception as error:  # PyTorch can run it all the same.
            _warn(f"torch.export cannot capture it: {gist(error)}")
            return None
        graph = captured.module.graph
        results: Any = graph.output_node().args[0]
        owners = [
            owner(each)
            for each in results
            if isinstance(each, fx.Node) and isinstance(each.meta.get("val"), Tensor)
        ]
        changing = written(graph)
        is_aliased = len(set(owners)) < len(owners) or any(
            each.op == "placeholder" for each in owners
        )
        if is_aliased or any(each.op != "placeholder" for each in changing):
            _warn("its results share memory with one another or with its inputs")
            return None
        inputs = zip(example, graph.find_nodes(op="placeholder"), strict=True)
        changed = {int(name[1:]) for name, node in inputs if node in changing}
        self._weights = [place for place in self._weights if place not in changed]
        return captured._replace(
            example={
                name: each.to("meta") if isinstance(each, Tensor) else each
                for name, each in example.items()
            }
        )

    def _call(self, index: int, arguments: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
        """None for weights that have just changed: they may change again before the next call."""
        if (captured := self._traces[index][1]) is None:
            return None
        weights = [arguments[place] for place in self._weights]
        version = self._versions.get(key := tuple(map(id, weights)))
        if version is not None and not version.snapshot.matches(weights):
            self._versions.put(key, _Version(weights, self._forget))
            return None
        if version is None:
            version = self._versions.put(key, _Version(weights, self._forget))
        if index not in version.calls:
            version.calls[index] = self._built(captured, version.snapshot.values, arguments)
        return version.calls[index]

    def _forget(self, dead: object) -> None:
        """Dynamo keeps a graph after its model has gone."""
        self._versions.discard_if(lambda version: any(each is dead for each in version.owners))

    def _built(
        self, captured: Captured, weights: Sequence[Tensor], arguments: Sequence[Any]
    ) -> Callable[[Sequence[Any]], Any] | None:
        try:
            imported = import_graph(
                captured, {f"x{p}": w for p, w in zip(self._weights, weights, strict=True)}
            )
            if not imported.graph.inputs or not any(
                n.op in (*PRODUCTS, "attention") for n in imported.graph.nodes
            ):
                return None  # There is little to gain.
            model = Model.from_graph(imported.graph, str(self._device))
        except dnn.Error as error:
            _warn(f"plugdnn cannot take it: {gist(error)}")
            return None
        model.warn_of_fallbacks("PyTorch")
        places = [int(path[1:]) for path in imported.signature.tensors]
        call: Caller = caller(
            model, imported.signature, imported.written, [arguments[p] for p in places]
        )
        traced = [
            node.meta.get("example_value")
            for node in tree_leaves(self._module.graph.output_node().args[0])
        ]
        orders = [
            each.dim_order() if isinstance(each, Tensor) and each.dim() > 1 else None
            for each in traced
        ]

        changed = [places[each] for each in imported.written]

        def run(arguments: Sequence[Any]) -> Any:
            if overlaps_another(arguments, changed):
                return self._module.forward(*arguments)
            results = call([arguments[place].detach() for place in places])
            return [
                each if order is None else _in_order(each, order)
                for each, order in zip(results, orders, strict=True)
            ]

        return run


def _in_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """Dynamo has traced the code that follows with PyTorch's strides."""
    stored = tensor.permute(order)
    if stored.is_contiguous():
        return tensor
    return stored.contiguous().permute(sorted(range(len(order)), key=order.__getitem__))
