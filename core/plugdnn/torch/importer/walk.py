"""The walk over a captured graph, which converts each call or leaves it to PyTorch."""

from __future__ import annotations

import json
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.document import size_to_json
from plugdnn.graph.ir import Graph, Node, Requirement
from plugdnn.graph.sizes import OpenSize, Shape, Size, at_least, evaluate, symbol, symbols
from plugdnn.torch.capture.layouts import READ_STRIDES, written
from plugdnn.torch.importer import program, scalars
from plugdnn.torch.importer.arrays import DTYPES, carried, carrier_dtype, form_of, to_numpy
from plugdnn.torch.importer.converter import CONVERTERS, Call, Unsupported, as_node, require
from plugdnn.torch.internals import schema_of, tree_leaves

aten = torch.ops.aten
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
_BRANCH = "the model or PyTorch would take another branch than the captured one, which needs"


class Imported(NamedTuple):
    """The graph's inputs are the tensor arguments and then the state. Its outputs are the results
    that are not fixed, and then the new values of the inputs in `written`.
    """

    graph: Graph
    fixed: dict[int, Any]  # the results that are plain values, by their place
    state: dict[str, Tensor]  # the buffers that change in place
    written: list[int]


def import_graph(
    module: fx.GraphModule,
    input_names: Sequence[str],
    output_names: Sequence[str],
    ranges: Mapping[Any, tuple[float, float]],
    frozen: Mapping[int, Tensor] | None = None,
) -> Imported:
    """`ranges` bound the tracer's symbols. `frozen` has the arguments to take as constants."""
    walk = _Walk(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    walk.constants.update({placeholders[place]: value for place, value in (frozen or {}).items()})
    walk.take_inputs(dict(zip(placeholders, input_names, strict=True)), ranges)
    with torch.no_grad():
        for node in module.graph.nodes:
            if node.op in ("get_attr", "call_function") and node not in walk.values:
                walk.visit(node)
    return walk.finish(output_names)


def module_path(node: fx.Node) -> str:
    """The innermost module that makes the call or, within that, the one that owns its weights."""
    path: str = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1][0]
    weight = next((each for each in node.all_input_nodes[1:2] if each.op == "get_attr"), None)
    owner = str(weight.target).rpartition(".")[0] if weight else ""
    path = owner if owner.startswith(f"{path}.") else path
    return own_name(path) if path.startswith("model.") else node.name


def own_name(target: object) -> str:
    return str(target).removeprefix("model.")


class _Walk:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self.constants: dict[fx.Node, Any] = {}  # as PyTorch computes them
        # A number that is in neither is computed again in each program that needs it.
        self.values: dict[fx.Node, Any] = {}
        self._inputs: dict[fx.Node, Node] = {}
        self._state: dict[str, Tensor] = {}
        self._sizes: dict[Any, Size] = {}  # by the tracer's expressions
        self._example: dict[str, int] = {}  # the inputs' open sizes, as they were traced
        self._requirements: dict[Size, str] = {}
        self._size_sources: list[Node] = []
        self._writes: dict[fx.Node, Node] = {}

    def take_inputs(
        self, names: Mapping[fx.Node, str], ranges: Mapping[Any, tuple[float, float]]
    ) -> None:
        tensors: dict[fx.Node, Any] = {}
        for node in names:
            if node not in self.constants:
                value = node.meta.get("val")
                (tensors if isinstance(value, Tensor) else self.constants)[node] = value
        self._name_sizes({names[node]: tensor.shape for node, tensor in tensors.items()})
        for node, tensor in tensors.items():
            self._add_input(node, names[node], tensor)
        changing = written(self._module.graph)
        for node in self._module.graph.find_nodes(op="get_attr"):
            if node in changing:
                name = own_name(node.target)
                name += " (state)" * (name in names.values())
                self._state[name] = operator.attrgetter(node.target)(self._module)
                self._add_input(node, name, self._state[name])
        for expression, (low, high) in ranges.items():
            if expression.free_symbols <= self._sizes.keys():
                size = scalars.from_sympy(expression, self._sizes)
                for name, bound in ("ge", low), ("le", high):
                    if 0 < bound < 2**62:
                        self._add_requirement(scalars.apply(name, [size, int(bound)]))

    def _name_sizes(self, shapes: Mapping[str, Any]) -> None:
        """The tracer may write an input's size in terms of another symbol, as in 4 * s."""
        axes = [
            (name, axis, size.node)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if isinstance(size, torch.SymInt)
        ]
        values: dict[Any, int] = {}
        for name, axis, size in sorted(axes, key=lambda each: not each[2].expr.is_Symbol):
            expression = size.expr.xreplace(values)
            for each in getattr(expression, "free_symbols", ()):
                label = re.sub(r"\W+", "_", f"{name}_{axis}") if axis or values else "batch"
                while label in self._example:
                    label += "_"
                self._sizes[each] = symbol(label)
                base, step = (int(expression.xreplace({each: n})) for n in (0, 1))
                self._example[label] = values[each] = (size.hint - base) // (step - base)

    def _add_input(self, node: fx.Node, name: str, tensor: Tensor) -> None:
        shape, dtype = self._shape(tensor), DTYPES[carrier_dtype(tensor.dtype)]
        self.values[node] = self._inputs[node] = ops.graph_input(name, shape, dtype)

    def _size(self, size: Any) -> Size:
        return size if isinstance(size, int) else scalars.from_sympy(size.node.expr, self._sizes)

    def _shape(self, tensor: Tensor) -> Shape:
        """A size that depends on data, or that plugdnn cannot write, becomes a new symbol."""
        shape: list[Size] = []
        sizes: Any = tensor.shape
        for size in sizes:
            try:
                shape.append(self._size(size))
            except Unsupported:
                self._sizes[size.node.expr] = symbol(f"size_{len(self._sizes)}")
                shape.append(self._sizes[size.node.expr])
        return (*shape, *(2,) * tensor.is_complex())

    def visit(self, node: fx.Node) -> None:
        if node.op == "get_attr":
            self.constants[node] = operator.attrgetter(str(node.target))(self._module)
        elif node.target == aten.copy_.default:
            target, source = node.all_input_nodes[0], node.all_input_nodes[-1]
            self._writes[target] = self.values[node] = self._value(source)
        elif node.target == aten._assert_scalar.default:
            self._guard(node)
        elif re.match(r"aten\.(_assert|sym_constrain|_functional_assert)", str(node.target)):
            return  # Checking values would make a GPU wait for the host.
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
        return is_known and not node.is_impure() and "quantize" not in str(node.target)

    def _value(self, node: fx.Node) -> Any:
        if node not in self.values:
            require(node in self.constants)
            self.values[node] = _constant(self.constants[node], _constant_name(node))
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
        call = Call(
            node, name, module_path(node), dtype, lambda a: self._size(expected[0].shape[a])
        )
        result = converter(call, *arguments)
        for ours, theirs in zip(
            result if isinstance(result, list) else [result], expected, strict=False
        ):
            require(self._agrees(ours, theirs))
        if isinstance(result, list) and len(result) < len(expected):
            require(all(user.args[1] < len(result) for user in node.users if user.users))  # type: ignore[operator]
            return result + [None] * (len(expected) - len(result))
        return result

    def _traced(self, node: fx.Node) -> Any:
        return self.constants[node] if node in self.constants else node.meta.get("val")

    def _agrees(self, ours: Node, theirs: Tensor) -> bool:
        """Whether it has the dtype and the shape that PyTorch gave for the example."""
        if ours.dtype != DTYPES[theirs.dtype] or ours.rank != theirs.dim():
            return False
        sizes: Any = theirs.shape
        for size, traced in zip(ours.shape, sizes, strict=True):
            hint = traced if isinstance(traced, int) else traced.node.hint
            is_known = hint is not None and symbols(size) <= self._example.keys()
            if is_known and evaluate(size, self._example) != hint:
                return False
        return True

    def _foreign(self, node: fx.Node) -> Any:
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
            "result": {"value": places[node]},
        }
        traced, known = node.meta["val"], len(self._sizes)
        leaves = [each for each in tree_leaves(traced) if each is not None]
        tensors = [each if isinstance(each, Tensor) else _like_number(each) for each in leaves]
        results = ops.foreign(
            program.operator_name(node.target).removesuffix(".default"),
            program.Program(json.dumps(content)),
            [self._value(each) for each in inputs],
            [(self._shape(each), DTYPES[carrier_dtype(each.dtype)]) for each in tensors],
            module_path(node),
        )
        self._size_sources += results * (len(self._sizes) > known)
        made = iter(results)
        if isinstance(traced, Tensor):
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
            elif is_view or not (
                source in self.constants or isinstance(self.values.get(source), OpenSize)
            ):
                self._gather(source, inputs, steps, is_view)
        steps[node] = None

    def _guard(self, node: fx.Node) -> None:
        condition: Any = node.args[0]
        try:
            self._add_requirement(self._value(condition) if node.all_input_nodes else condition)
        except (Unsupported, dnn.Error):
            # A condition that plugdnn cannot write holds at least for the traced sizes.
            traced = condition.meta.get("val")
            found = traced.node.expr.free_symbols if isinstance(traced, _SYMBOLIC) else self._sizes
            names = symbols(tuple(self._sizes.get(each) for each in found))
            for name in sorted(names & self._example.keys()):
                self._add_requirement(scalars.apply("eq", [symbol(name), self._example[name]]))

    def _add_requirement(self, condition: Any) -> None:
        margin, text = scalars.as_condition(condition)
        if not at_least(margin, 0) and symbols(margin) <= self._example.keys():
            self._requirements.setdefault(margin, f"{_BRANCH} {text}")

    def finish(self, names: Sequence[str]) -> Imported:
        outputs, fixed = {}, {}
        results: Any = self._module.graph.output_node().args[0]
        for place, (name, result) in enumerate(zip(names, results, strict=True)):
            value = self._traced(result) if isinstance(result, fx.Node) else result
            if isinstance(result, fx.Node) and (
                isinstance(value, Tensor) or result not in self.constants
            ):
                outputs[name] = self._output(result)
            else:
                fixed[place] = value
        for target, value in self._writes.items():
            outputs[f"{self._inputs[target].name} (new)"] = value
        requirements = tuple(Requirement(*each) for each in self._requirements.items())
        graph = Graph(
            tuple(self._inputs.values()), outputs, requirements, tuple(self._size_sources)
        )
        return Imported(graph, fixed, self._state, list(map([*self._inputs].index, self._writes)))

    def _output(self, node: fx.Node) -> Node:
        """A number comes as a tensor with no axes."""
        is_known = node in self.constants or isinstance(self.values.get(node), Node | OpenSize)
        return as_node(self._value(node) if is_known else self._foreign(node)[0])


def _constant(value: Any, name: str) -> Any:
    if isinstance(value, list | tuple):
        return [_constant(item, name) for item in value]
    return ops.constant(to_numpy(carried(value)), name=name) if isinstance(value, Tensor) else value


def _constant_name(node: fx.Node) -> str:
    """That of the parameter or buffer that it comes from."""
    while node.op != "get_attr" and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return own_name(node.target) if node.op == "get_attr" else ""


def _like_number(number: Any) -> Tensor:
    is_float, is_bool = (
        isinstance(number, float | torch.SymFloat),
        isinstance(number, bool | torch.SymBool),
    )
    return torch.tensor(0.0 if is_float else False if is_bool else 0)
