"""Runs a graph on a device. The first call of each kind prepares what the later ones reuse."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import (
    ArrayLibrary,
    Context,
    Device,
    LruCache,
    Operand,
    Options,
    TracedError,
    array_operand,
    cached_property,
    delaying_fork,
    launch_traced,
    library_of,
    metadata_key,
    printable,
    refuse_during_capture,
    traced_input,
)
from plugdnn.graph.execution import arguments
from plugdnn.graph.execution.binding import Binder, Weights
from plugdnn.graph.execution.launching import Arenas, NativeCall, Result
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.execution.regions import Order
from plugdnn.graph.execution.schedule import schedule, stride_name
from plugdnn.graph.execution.segments import Segment, segments
from plugdnn.graph.ir import LEAVES, VIEWS, Graph, Node
from plugdnn.graph.sizes import symbols

# call(arrays, their addresses) gives the results.
PreparedCall = Callable[[Sequence[Any], list[int]], list[Any]]
# Is told of each native call with its addresses, and of each foreign node, before it runs.
Observer = Callable[[NativeCall | Node, list[int]], None]
_MOST_BOUND_NODES = 60_000  # over all the sizes that are remembered


class Executor:
    def __init__(self, graph: Graph, device: Device, arenas: Arenas | None = None) -> None:
        self.graph, self.device = graph, device
        self._weights, self._arenas = Weights(device), arenas or Arenas()
        self._has_foreign_nodes = any(node.op == "foreign" for node in graph.nodes)
        self._binders: LruCache[Hashable, Binder] = LruCache(16)
        nodes = sum(node.op not in (*LEAVES, *VIEWS) for node in graph.nodes)
        self._calls: LruCache[Hashable, PreparedCall] = LruCache(
            min(max(_MOST_BOUND_NODES // max(nodes, 1), 16), 512)
        )

    def __call__(self, arrays: Sequence[Any], options: Options) -> list[Any]:
        """The outputs, in order. Quantised ones come as their stored levels."""
        keys: list[Hashable] = [options.key]
        addresses = []
        try:
            for array, node in zip(arrays, self.graph.inputs):  # noqa: B905 (it is quicker)
                seen, address = metadata_key(array, node.name)
                keys.append(seen)
                addresses.append(address)
        except TracedError:
            return self._call_traced(arrays, options)
        call = self._calls.get(key := tuple(keys))
        try:
            if call is None:
                call = self._calls.put(key, self._prepare(arrays, options))
            return call(arrays, addresses)
        except dnn.ShapeError as error:
            raise arguments.with_shapes(error, self.graph.inputs, arrays) from None

    @property
    def is_captured(self) -> bool:
        return bool(self._arenas.captured)

    def observe(self, arrays: Sequence[Any], options: Options, observer: Observer) -> None:
        """Run once, and show each part to the observer while its inputs are there."""
        self._run_segments(self._sizes(arrays)[0], options, self._on_device(arrays), [], observer)

    @delaying_fork()
    def _prepare(self, arrays: Sequence[Any], options: Options) -> PreparedCall:
        sizes, operands = self._sizes(arrays)
        if any(
            self._needs_upload(array, node)
            for array, node in zip(arrays, self.graph.inputs, strict=True)
        ):
            return partial(self._run_from_host, options)
        if self._has_foreign_nodes:
            return partial(self._run_segments, sizes, options)
        return self._native_call(operands, sizes, self._library(arrays), options)

    @delaying_fork()
    def _call_traced(self, arrays: Sequence[Any], options: Options) -> list[Any]:
        """Under jax.jit, the whole model is one launch, and its arena is XLA's memory."""
        if self._has_foreign_nodes:
            raise dnn.DeviceError(
                "a model with `fallbacks` cannot run under jit. Call it outside, or through "
                "jax.pure_callback."
            )
        inputs = list(map(traced_input, arrays, self._input_names))
        operands = [each.operand for each in inputs]
        call = self._native_call(operands, self._solved(operands), self.device.library, options)
        stored = [(result.stored_shape, result.dtype) for result in call.results]
        outputs = launch_traced(call.run, inputs, stored, call.bound.arena_bytes, self.device.name)
        return [y.transpose(result.axes) for y, result in zip(outputs, call.results, strict=True)]

    @cached_property
    def _input_names(self) -> list[str]:
        return [printable(node.name) for node in self.graph.inputs]

    def _sizes(self, arrays: Sequence[Any]) -> tuple[dict[str, int], list[Operand]]:
        operands = list(map(array_operand, arrays, self._input_names))
        return self._solved(operands), operands

    def _solved(self, operands: Sequence[Operand]) -> dict[str, int]:
        arguments.check_dtypes(self.graph.inputs, operands)
        return arguments.solve_sizes(self.graph.inputs, [each.shape for each in operands], {})

    def _library(self, arrays: Sequence[Any]) -> ArrayLibrary:
        library = library_of(_bare(arrays[0])) if arrays else self.device.library
        return library.for_results(self.device.name)

    def _native_call(
        self,
        operands: Sequence[Operand],
        values: Mapping[str, int],
        library: ArrayLibrary,
        options: Options,
    ) -> NativeCall:
        refuse_during_capture(self.device)
        orders = tuple(map(arguments.dense_order, operands))
        strides = {
            stride_name(index, axis): stride
            for index, operand in enumerate(operands)
            if orders[index] is None
            for axis, stride in enumerate(operand.logical_strides)
        }
        binder = self._binders.get_or_make(orders, partial(self._binder, orders))
        sizes, context = Sizes({**values, **strides}), Context(self.device, options.resolved())
        bound = binder.bind(
            sizes, {i: operand.alignment for i, operand in enumerate(operands)}, context
        )
        results = [Result(sizes.of(y.shape), axes, y.dtype.storage) for y, axes in binder.outputs]
        return NativeCall(bound, results, library, self.device, self._arenas)

    def _binder(self, orders: Sequence[Order | None]) -> Binder:
        return Binder(schedule(self.graph, orders, self.device.replays), self._weights)

    def _needs_upload(self, array: Any, node: Node) -> bool:
        where = library_of(_bare(array)).facts(_bare(array)).device
        if where not in ("cpu", self.device.name):
            raise dnn.DeviceError(
                f"the input {printable(node.name)} is on {where}, but the model is on "
                f'{self.device}. Move the input, or use model.to("{where}").'
            )
        return where != self.device.name

    def _on_device(self, arrays: Sequence[Any]) -> list[Any]:
        tensors = (
            array if isinstance(array, dnn.Tensor) else dnn.Tensor(array) for array in arrays
        )
        moved = (tensor.to(self.device.name) for tensor in tensors)
        return [
            t if isinstance(a, dnn.Tensor) else t.array for a, t in zip(arrays, moved, strict=True)
        ]

    def _run_from_host(self, options: Options, arrays: Sequence[Any], _: list[int]) -> list[Any]:
        results = self(self._on_device(arrays), options)
        if not self._needs_upload(arrays[0], self.graph.inputs[0]):
            return results
        return [dnn.Tensor(result).to("cpu").array for result in results]

    @cached_property
    def _segments(self) -> list[tuple[Segment, Executor]]:
        if not self._has_foreign_nodes:
            graph = self.graph
            return [(Segment(graph, [*graph.inputs], [*graph.outputs.values()], [], []), self)]
        return [
            (segment, Executor(segment.graph, self.device, self._arenas))
            for segment in segments(self.graph)
        ]

    @cached_property
    def _symbols(self) -> list[str]:
        used = tuple((node.shape, *node.attributes.values()) for node in self.graph.nodes)
        return sorted(symbols(used))

    def _run_segments(
        self,
        sizes: Mapping[str, int],
        options: Options,
        arrays: Sequence[Any],
        _: list[int],
        observer: Observer | None = None,
    ) -> list[Any]:
        for margin, reason in self.graph.requirements:
            if symbols(margin) <= sizes.keys() and Sizes(sizes).of(margin) < 0:
                raise dnn.ShapeError(
                    f"the model cannot run with {Sizes(sizes).told(margin)}: {reason}."
                )
        values, library = dict(zip(self.graph.inputs, arrays, strict=True)), self._library(arrays)
        for segment, executor in self._segments:
            if segment.writes:
                given = [values[node] for node in segment.reads]
                call, addresses = executor.segment_call(given, sizes, library, options)
                if observer:
                    observer(call, addresses.copy())
                values |= zip(segment.writes, call(given, addresses), strict=True)
            for node in segment.foreign:
                if observer:
                    observer(node, [])
                sizes = self._run_foreign(node, values, sizes)
            for node in segment.finished:
                values.pop(node, None)
        return [values[node] for node in self.graph.outputs.values()]

    def segment_call(
        self,
        arrays: Sequence[Any],
        sizes: Mapping[str, int],
        library: ArrayLibrary,
        options: Options,
    ) -> tuple[NativeCall, list[int]]:
        """A segment cannot read all its sizes off its inputs, so those are part of its key."""
        seen = [metadata_key(array, "") for array in arrays]
        key = library, options.key, *(k for k, _ in seen), *(sizes[name] for name in self._symbols)
        if not isinstance(call := self._calls.get(key), NativeCall):
            with delaying_fork():
                call = self._native_call(
                    [array_operand(a, "") for a in arrays], sizes, library, options
                )
            self._calls.put(key, call)
        return call, [address for _, address in seen]

    def _run_foreign(
        self, node: Node, values: dict[Node, Any], sizes: Mapping[str, int]
    ) -> Mapping[str, int]:
        """Adds its results to `values`, and gives the sizes with those that they define."""
        given = [
            each.data if each.is_constant else arguments.in_logical_order(values[each])
            for each in node.inputs.values()
        ]
        arrays = node["call"](given, sizes)
        results = self.graph.users[node]
        made = [arrays[result["index"]] for result in results]
        made = [np.asarray(array) if isinstance(array, np.generic) else array for array in made]
        operands = [array_operand(array, printable(node.name)) for array in made]
        arguments.check_dtypes(results, operands)
        values |= zip(results, made, strict=True)
        return arguments.solve_sizes(results, [o.shape for o in operands], sizes, "result of")


def _bare(array: Any) -> Any:
    return array.array if isinstance(array, dnn.Tensor) else array
