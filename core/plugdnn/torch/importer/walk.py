"""The walk over a captured graph, which converts each call or leaves it to PyTorch."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.document import size_to_json
from plugdnn.graph.ir import Graph, Node
from plugdnn.graph.sizes import OpenSize, at_least
from plugdnn.torch.capture.layouts import READ_STRIDES, written
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.capture.tracing import Captured
from plugdnn.torch.importer import program, scalars
from plugdnn.torch.importer.arrays import DTYPES, carried, carrier_dtype, form_of, to_numpy
from plugdnn.torch.importer.converter import CONVERTERS, AtenCall, Unsupported, as_node, require
from plugdnn.torch.importer.names import constant_name, module_path, output_names, own_name
from plugdnn.torch.importer.shapes import TracedSizes
from plugdnn.torch.internals import schema_of, tree_leaves

aten = torch.ops.aten
_READ_VALUES = {aten.item.default, aten._local_scalar_dense.default}


class Imported(NamedTuple):
    """The graph's inputs are the tensor arguments and then the state. Its outputs are the results
    that are not fixed, and then the new values of the inputs in `written`.
    """

    graph: Graph
    signature: Signature
    state: dict[str, Tensor]  # the buffers that change in place
    written: list[int]


def import_graph(captured: Captured, frozen: Mapping[str, Tensor] | None = None) -> Imported:
    """`frozen` has the arguments to take as constants, by their paths."""
    walk = _Walk(captured, frozen or {})
    with torch.no_grad():
        for node in captured.module.graph.nodes:
            if node.op in ("get_attr", "call_function") and node not in walk.values:
                walk.visit(node)
    return walk.finish()


class _Walk:
    def __init__(self, captured: Captured, frozen: Mapping[str, Tensor]) -> None:
        self._module, self._captured = captured.module, captured
        self.constants: dict[fx.Node, Any] = {}  # as PyTorch computes them
        # A number that is in neither is computed again in each program that needs it.
        self.values: dict[fx.Node, Any] = {}
        self._inputs: dict[fx.Node, Node] = {}
        self._state: dict[str, Tensor] = {}
        self._size_sources: list[Node] = []
        self._writes: dict[fx.Node, Node] = {}

        graph = self._module.graph
        tensors: dict[str, fx.Node] = {}
        for node, (path, leaf) in zip(
            graph.find_nodes(op="placeholder"), captured.example.items(), strict=True
        ):
            if isinstance(leaf, Tensor) and path not in frozen:
                tensors[path] = node
            else:
                self.constants[node] = frozen.get(path, leaf)
        self._tensors = {path: node.meta["val"] for path, node in tensors.items()}
        self._sizes = TracedSizes(self._tensors, captured.ranges)
        for path, node in tensors.items():
            self._add_input(node, path, node.meta["val"])
        changing = written(graph)
        for node in filter(changing.__contains__, graph.find_nodes(op="get_attr")):
            name = own_name(node.target)
            name += "_state" * (name in tensors)
            self._state[name] = operator.attrgetter(node.target)(self._module)
            self._add_input(node, name, self._state[name])

    def _add_input(self, node: fx.Node, name: str, tensor: Tensor) -> None:
        shape, dtype = self._sizes.shape(tensor), DTYPES[carrier_dtype(tensor.dtype)]
        self.values[node] = self._inputs[node] = ops.graph_input(name, shape, dtype)

    def visit(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.constants[node] = operator.attrgetter(str(node.target))(self._module)
        elif node.target == aten.copy_.default:
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            self._writes[target] = self.values[node] = self._value(source)
        elif node.target == aten._assert_scalar.default and not self._needs_values(node):
            self._guard(node)
        elif re.match(r"aten\._assert_(scalar|async)", str(node.target)):
            self._assert(node)
        elif re.match(r"aten\.(_assert|sym_constrain|_functional_assert)", str(node.target)):
            return  # These speak only to the tracer.
        elif self._is_constant(node):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.constants.__getitem__)
            self.constants[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        else:
            try:
                self.values[node] = self._converted(node)
            except (Unsupported, dnn.Error):
                if any(isinstance(leaf, Tensor) for leaf in tree_leaves(node.meta.get("val"))):
                    self.values[node] = self._foreign(node)
            if isinstance(value := self.values.get(node), int):
                self.constants[node] = value

    def _is_constant(self, node: fx.Node) -> bool:
        """Quantised weights are to stay quantised."""
        is_known = all(source in self.constants for source in node.all_input_nodes)
        return (
            is_known and not node.is_impure() and str(node.target) != "plugdnn.dequantize.default"
        )

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            require(node in self.constants)
            self.values[node] = _constant(self.constants[node], constant_name(node))
        return self.values[node]

    def _converted(self, node: fx.Node) -> Any:
        target: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        if target is operator.getitem:
            return cast(Any, args[0])[args[1]]
        if not hasattr(target, "overloadpacket"):
            require(not isinstance(node.meta.get("val"), Tensor | list | tuple))
            return scalars.apply(target.__name__, list(args))
        packet = str(target.overloadpacket)
        converter = CONVERTERS.get(str(target)) or CONVERTERS.get(packet)
        expected = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, Tensor)]
        given = tree_leaves([self._traced(source) for source in node.all_input_nodes])
        is_ordinary = not any(isinstance(t, Tensor) and form_of(t) for t in [*given, *expected])
        if not converter or not (is_ordinary or packet == "aten.sym_size"):
            raise Unsupported
        schema = schema_of(target)
        arguments = [*args, *(kwargs.get(a.name, a.default_value) for a in schema[len(args) :])]
        arguments = [each.node() if isinstance(each, scalars.Ratio) else each for each in arguments]
        for argument, parameter in zip(arguments, schema, strict=True):
            # A number that depends on data is a node, which can be an operand but not a size.
            if not re.search("Tensor|number", str(parameter.type)):
                require(not any(isinstance(each, Node) for each in tree_leaves(argument)))
            require(not isinstance(argument, scalars.Condition))
        dtype = DTYPES[expected[0].dtype] if expected else dnn.int64
        name = packet.partition(".")[2]
        call = AtenCall(
            node, name, module_path(node), dtype, lambda a: self._sizes.size(expected[0].shape[a])
        )
        result = converter(call, *arguments)
        for ours, theirs in zip(
            result if isinstance(result, list) else [result], expected, strict=False
        ):
            require(ours.dtype == DTYPES[theirs.dtype] and self._sizes.agree(ours, theirs))
        if isinstance(result, list) and len(result) < len(expected):
            require(all(user.args[1] < len(result) for user in node.users if user.users))  # type: ignore[operator]
            return result + [None] * (len(expected) - len(result))
        return result

    def _traced(self, node: fx.Node) -> Any:
        return self.constants[node] if node in self.constants else node.meta.get("val")

    def _foreign(self, node: fx.Node, result: fx.Node | None = None) -> Any:
        """An operator that returns nothing has one of its arguments as its `result`."""
        result = result or node
        inputs: dict[fx.Node, None] = {}
        steps: dict[fx.Node, None] = {}
        self._gather(node, inputs, steps, node.target in READ_STRIDES)
        if all(self._value(each).is_constant for each in inputs):
            inputs[next(iter(self._inputs))] = None  # It tells the program its device.
        places = {each: place for place, each in enumerate([*inputs, *steps])}

        def refer(source: fx.Node) -> Any:
            if source in places:
                return {"value": places[source]}
            if isinstance(value := self._value(source), OpenSize):
                return {"size": size_to_json(value)}
            return program.attribute_argument(value) if source.op == "get_attr" else value

        content = {
            "forms": [form_of(self._traced(each)) for each in inputs],
            "steps": [program.step_of(each, refer) for each in steps],
            "result": {"value": places[result]},
        }
        traced, known = result.meta["val"], self._sizes.count
        leaves = [each for each in tree_leaves(traced) if each is not None]
        tensors = [each if isinstance(each, Tensor) else _like_number(each) for each in leaves]
        results = ops.foreign(
            program.operator_name(node.target).removesuffix(".default"),
            program.Program(json.dumps(content)),
            [self._value(each) for each in inputs],
            [(self._sizes.shape(each), DTYPES[carrier_dtype(each.dtype)]) for each in tensors],
            module_path(node),
        )
        self._size_sources += results * (self._sizes.count > known)
        made = iter(results)
        if not isinstance(traced, list | tuple):
            return next(made)
        return [None if each is None else next(made) for each in traced]

    def _gather(
        self, node: fx.Node, inputs: dict[fx.Node, None], steps: dict[fx.Node, None], views: bool
    ) -> None:
        """With `views`, the program takes the views that its operator reads the strides of."""
        for source in node.all_input_nodes:
            traced = self._traced(source)
            owner: Any = source.args[0] if source.target is operator.getitem else source
            is_view = views and getattr(owner.target, "is_view", False)
            if isinstance(traced, Tensor) and not is_view:
                inputs[source] = None
            elif is_view or not self._is_known_at_start(source):
                self._gather(source, inputs, steps, is_view)
        steps[node] = None

    def _is_known_at_start(self, node: fx.Node) -> bool:
        value = self.values.get(node)
        is_size = isinstance(value, OpenSize) and self._sizes.follows_from_inputs(value)
        return is_size or node in self.constants

    def _needs_values(self, node: fx.Node) -> bool:
        """Whether a number depends on more than the inputs' sizes."""
        if self._is_known_at_start(node) or isinstance(self._traced(node), Tensor):
            return False
        if node.target in _READ_VALUES or isinstance(self.values.get(node), OpenSize):
            return True
        return any(map(self._needs_values, node.all_input_nodes))

    def _assert(self, node: fx.Node) -> None:
        """PyTorch checks it. As a source of sizes it is kept, though no output needs it."""
        condition = node.all_input_nodes[0]
        value = self.values.get(condition)
        is_sure = isinstance(value, scalars.Condition) and at_least(value.margin, 0)
        if not is_sure and not self.constants.get(condition):
            self._size_sources.append(self._foreign(node, condition))

    def _guard(self, node: fx.Node) -> None:
        condition: Any = node.args[0]
        try:
            self._sizes.require(self._value(condition) if node.all_input_nodes else condition)
        except (Unsupported, dnn.Error):
            self._sizes.require_as_traced(condition.meta.get("val"))

    def finish(self) -> Imported:
        captured, outputs, kinds = self._captured, {}, list[tuple[str, Any]]()
        results: Any = self._module.graph.output_node().args[0]
        for name, result in zip(output_names(captured.returned), results, strict=True):
            value = self._traced(result) if isinstance(result, fx.Node) else result
            if isinstance(value, Tensor):
                is_contiguous = (
                    value.dim() > 2 and not form_of(value) and str(value.stride(-1)) == "1"
                )
                kind = "contiguous" if is_contiguous else "tensor"
                kinds.append(("squeezed" if len(kinds) in captured.squeezed else kind, value.dtype))
            elif isinstance(result, fx.Node) and result not in self.constants:
                kinds.append(("number", None))
            else:
                kinds.append(("fixed", value))
                continue
            outputs[name] = self._output(result)
        for target, value in self._writes.items():
            outputs[f"{self._inputs[target].name} (new)"] = value
        inputs, sources = tuple(self._inputs.values()), tuple(self._size_sources)
        forward = captured.forward
        signature = Signature(
            forward.positional, forward.defaults, forward.ignored,
            {path: tensor.dtype for path, tensor in self._tensors.items()},
            {path: leaf for path, leaf in captured.example.items() if not isinstance(leaf, Tensor)},
            captured.returned, kinds, captured.orders,
        )  # fmt: skip
        graph = Graph(inputs, outputs, self._sizes.requirements, sources)
        return Imported(graph, signature, self._state, [*map([*self._inputs].index, self._writes)])

    def _output(self, node: fx.Node) -> Node:
        """A number comes as a tensor with no axes."""
        is_known = node in self.constants or isinstance(self.values.get(node), Node | OpenSize)
        return as_node(self._value(node) if is_known else self._foreign(node))


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_constant(item, name) for item in value]
    return ops.constant(to_numpy(carried(value)), name=name) if isinstance(value, Tensor) else value


def _like_number(number: Any) -> Tensor:
    is_float, is_bool = (
        isinstance(number, float | torch.SymFloat),
        isinstance(number, bool | torch.SymBool),
    )
    return torch.tensor(0.0 if is_float else False if is_bool else 0)
