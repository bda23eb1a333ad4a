"""Runs a graph one node at a time, so that each tensor can be looked at, or replaced."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import Device, Layout, Options, array_operand, library_of
from plugdnn.graph import ops
from plugdnn.graph.execution.arguments import solve_sizes
from plugdnn.graph.execution.executor import Executor
from plugdnn.graph.execution.launching import Arenas
from plugdnn.graph.ir import LEAVES, Graph, Node

Values = NDArray[Any]
_MOST_ON_HOST = 1 << 21
SAMPLED_VALUES = 1 << 18  # of a batch, which are enough for means and histograms
_reduce = dnn.operator("reduce")


class Batch(NamedTuple):
    arrays: Sequence[Any]  # on the model's device, in the order of its inputs
    sizes: Mapping[str, int]
    samples: int


class Interpreter:
    """It keeps each node's kernel and packed weights for as long as it lives."""

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self._arenas = Arenas()
        self._executors: dict[Node, Executor] = {}

    def executor(self, node: Node) -> Executor:
        """Its inputs are those of the node that are computed."""
        if node not in self._executors:
            inputs = {
                role: ops.graph_input(role, each.shape, each.dtype)
                for role, each in node.inputs.items()
                if _is_computed(each)
            }
            graph = Graph(tuple(inputs.values()), {"out": node.with_inputs(**inputs)})
            self._executors[node] = Executor(graph, self.device, self._arenas)
        return self._executors[node]

    def forget(self, keep: Container[Node] = ()) -> None:
        self._executors = {n: each for n, each in self._executors.items() if n in keep}


class Run:
    """The tensors of one batch, on the device."""

    def __init__(self, interpreter: Interpreter, graph: Graph, batch: Batch) -> None:
        self.batch, self.sizes = batch, batch.sizes
        self.values: dict[Node, Any] = dict(zip(graph.inputs, batch.arrays, strict=True))
        self._interpreter, self._library = interpreter, library_of(batch.arrays[0])

    def walk(self, graph: Graph) -> Iterator[Node]:
        """Each node while its value and its inputs are there. Only the outputs are kept."""
        uses = graph.use_counts()
        for node in filter(_is_computed, graph.nodes):
            self.get(node)
            yield node
            for finished in last_uses(node, uses):
                self.values.pop(finished, None)

    def get(self, node: Node) -> Any:
        if node not in self.values:
            self.values[node] = self.compute(node)
        return self.values[node]

    def stored(self, node: Node) -> Values:
        """Its values on the host, with a quantised node's as levels."""
        values = np.asarray(self._library.to_numpy(self.get(node)))
        return values.astype(np.float32, copy=False) if node.dtype.is_float else values

    def is_large(self, node: Node) -> bool:
        """Too large to be worth bringing to the host whole."""
        return math.prod(self.get(node).shape) > _MOST_ON_HOST

    def reduced(self, node: Node, kind: str, kept: Container[int | None]) -> Values:
        """Its real values, reduced on the device over all other axes, which get size 1."""
        axes = [axis for axis in range(node.rank) if axis not in kept]
        if not axes:
            return self.stored(node)
        x = dnn.Tensor(self.get(node), dtype=node.dtype)
        return dnn.Tensor(_reduce(x, kind, axes, keepdims=True, out_dtype=dnn.float32)).numpy()

    def thinned(self, node: Node, whole: int | None, most: float = math.inf) -> Values:
        """A float node's values. If it is large, only some along each axis but the `whole` one."""
        array = self.get(node)
        steps, counts = [1] * node.rank, list(array.shape)
        while math.prod(counts) > min(most, _MOST_ON_HOST):
            axis = max(range(node.rank), key=lambda each: counts[each] * (each != whole))
            if axis == whole or counts[axis] == 1:
                break
            steps[axis] += 2  # An odd step does not keep meeting one phase of a strided layer.
            counts[axis] = -(-array.shape[axis] // steps[axis])
        part = array[tuple(slice(None, None, step) for step in steps)] if node.rank else array
        return np.asarray(self._library.to_numpy(part)).astype(np.float32, copy=False)

    def compute(self, node: Node) -> Any:
        if node.op == "foreign":
            given = [n.data if n.is_constant else self.get(n) for n in node.inputs.values()]
            return node["call"](given, self.sizes)
        if node.op == "result":
            array = self.get(node.x)[node["index"]]
            array = np.asarray(array) if isinstance(array, np.generic) else array
            self.sizes = solve_sizes([node], [array.shape], self.sizes, "result of")
            return array
        arrays = [self.get(each) for each in node.inputs.values() if _is_computed(each)]
        if node.op in ("conv", "conv_transpose") and _is_computed(node.x):
            arrays[0] = _channels_last(arrays[0])  # Then the result is too, and so on from there.
        executor, options = self._interpreter.executor(node), self._interpreter.options
        call, addresses = executor.segment_call(arrays, self.sizes, self._library, options)
        return call(arrays, addresses)[0]


def last_uses(node: Node, uses: Counter[Node]) -> list[Node]:
    """Counts the node's reads off `uses`, and gives the inputs that nothing else will read."""
    uses.subtract(node.inputs.values())
    return [each for each in node.inputs.values() if not uses[each]]


def _is_computed(node: Node) -> bool:
    return node.op == "input" or node.op not in LEAVES


def _channels_last(array: Any) -> Any:
    wanted = Layout.channels_last(len(array.shape))
    is_ready = len(array.shape) < 4 or array_operand(array, "x").layout.order == wanted.order
    return array if is_ready else dnn.relayout(array, wanted)
