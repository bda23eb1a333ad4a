"""Opening the pickles and state_dicts of release 0.1, which ran an FX graph of int8 modules.

A pickle holds that graph. A state_dict holds only its tensors, so the graph is made again from an
outline of the float model's, which every quantised module keeps for this. Either way, the int8
modules become float operators between roundings, and the importer and the passes do the rest.
"""

from __future__ import annotations

import json
import operator
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, fx, nn

import plugdnn as dnn
from plugdnn.graph import ops, sizes
from plugdnn.graph.ir import Graph, Node, Requirement, transform
from plugdnn.graph.model import Model
from plugdnn.graph.report import Report
from plugdnn.torch import functional
from plugdnn.torch.capture.batches import Forward
from plugdnn.torch.capture.layouts import state_restored, written
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.capture.tracing import Captured, capture
from plugdnn.torch.importer import Imported, import_graph, program, scalars
from plugdnn.torch.importer.converter import AtenCall, converts
from plugdnn.torch.importer.names import module_path
from plugdnn.torch.internals import schema_of
from plugdnn.torch.quantized.formats import VERSION, MissingKeys, check_version

_ACTIVATIONS = (
    "relu relu6 hardswish hardsigmoid sigmoid tanh silu mish hardtanh clamp leaky_relu gelu elu"
)
_GEOMETRY = "stride", "padding", "output_padding", "dilation", "groups"
_converting = threading.Lock()


# The int8 modules


@torch.library.custom_op("plugdnn::dequantize", mutates_args=())
def _dequantize(levels: Tensor, scale: Tensor, axis: int) -> Tensor:
    return levels.float() * scale.view(-1, *(1,) * (levels.dim() - 1 - axis))


_dequantize.register_fake(lambda levels, scale, axis: levels.float())


@converts("dequantize", library="plugdnn")
def _as_quantised(call: AtenCall, levels: Node, scale: Node, axis: int) -> Node:
    family = dnn.qint8 if levels.dtype.bits == 8 else dnn.qint32
    return ops.convert(ops.reinterpret(levels, family(scale.data, axis=axis)), dnn.float32)


@torch.library.custom_op("plugdnn::requantize", mutates_args=())
def _requantize(x: Tensor, scale: float, zero_point: int) -> Tensor:
    return (x / scale).round().clamp(-zero_point, 255 - zero_point) * scale


_requantize.register_fake(lambda x, scale, zero_point: torch.empty_like(x))


@converts("requantize", library="plugdnn")
def _through_levels(call: AtenCall, x: Node, scale: float, zero_point: int) -> Node:
    return ops.convert(ops.convert(x, dnn.quint8(scale, zero_point)), dnn.float32)


class _Scaled(nn.Module):
    """The attributes of these modules are those that the release pickled."""

    _scales: dict[str, Tensor]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: scale for name, scale in self._scales.items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        missing += [prefix + name for name in self._scales if prefix + name not in state]
        for name, own in self._scales.items():
            self._scales[name] = state.pop(prefix + name, own).to(own, copy=True)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)


class _Int8Layer(_Scaled):
    operator: str
    weight: Tensor
    bias: Tensor
    float_like: Tensor
    keywords: dict[str, Any]
    activation: tuple[Any, ...] = ()
    order: tuple[int, ...] = ()  # a permutation of the result's axes, in which z has them too

    def prepare(self) -> None:
        """The tracer cannot read numbers off tensors."""
        scales = self._scales
        self.levels = {n: _levels(scales, n) for n in ("x", "out") if f"{n}_scale" in scales}
        self.weight_scale = scales["weight_scale"].to(self.weight.device)
        units = self.weight_scale * self.levels["x"][0]
        self.bias_scale = units.repeat(len(self.bias) // len(units))

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        w = _dequantize(self.weight, self.weight_scale, int(self.operator == "conv_transpose"))
        if z is not None and self.order:
            z = z.permute(sorted(range(len(self.order)), key=self.order.__getitem__))
        y: Tensor = getattr(functional, self.operator.replace("inner_product", "linear"))(
            _rounded(x, *self.levels["x"]), w, _dequantize(self.bias, self.bias_scale, 0),
            **self.keywords, z=z if z is None else z.float(),
            activation=dnn.Eltwise(*self.activation) if self.activation else None,
        )  # fmt: skip
        y = (
            _rounded(y, *self.levels["out"])
            if "out" in self.levels
            else y.to(self.float_like.dtype)
        )
        return y.permute(self.order) if self.order else y


class _MaxPool(nn.Module):
    name: str
    window: tuple[Any, ...]

    def forward(self, x: Tensor) -> Any:
        return getattr(torch, self.name)(x, *self.window)


class _Quantize(_Scaled):
    """The layer that follows rounds its own input."""

    def forward(self, x: Tensor) -> Tensor:
        return x


def _levels(scales: Mapping[str, Tensor], name: str) -> tuple[float, int]:
    return float(scales[f"{name}_scale"]), int(scales[f"{name}_zero_point"])


def _rounded(x: Tensor, scale: float, zero_point: int) -> Tensor:
    rounded: Tensor = _requantize(x.float(), scale, zero_point)
    return rounded


# From their graph to ours


class _Leaves(nn.Module):
    """Takes the graph's inputs by their paths. Its attributes keep the names that they had."""

    def __init__(self, graph: fx.GraphModule, paths: Sequence[str]) -> None:
        super().__init__()
        self.graph, self.paths = graph, paths

    def forward(self, **leaves: Any) -> Any:
        return self.graph(*(leaves[path] for path in self.paths))


def _imported(
    module: fx.GraphModule, example: dict[str, Any], shapes: Mapping[str, sizes.Shape],
    requirements: Sequence[Requirement], returned: Any, paths: Mapping[str, str],
) -> Imported:  # fmt: skip
    """`requirements` are in the symbols of `shapes`, which the tensors of `example` have.

    `paths` has the float model's names for the layers, if those are known.
    """
    for layer in module.modules():
        if isinstance(layer, _Int8Layer):
            layer.prepare()

    def open_axes(path: str, _: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(shapes[path]) if sizes.symbols(size)]

    whole = _Leaves(module, list(example))
    captured = capture(whole, Forward(whole), example, open_axes)
    for node in captured.module.graph.nodes:
        for key, (path, kind) in (stack := node.meta.get("nn_module_stack", {})).items():
            name = path.removeprefix("model.graph.int8_")
            stack[key] = path if name == path else f"model.{paths.get(name, name)}", kind
    imported = import_graph(captured._replace(returned=returned))
    pairs = [
        pair
        for x in imported.graph.inputs
        for pair in zip(shapes.get(x.name, ()), x.shape, strict=False)
    ]
    values: dict[str, sizes.Size] = {}
    for old, new in sorted(pairs, key=lambda pair: len(str(pair[0]))):
        if len(unknown := sizes.symbols(old) - values.keys()) == 1:
            base, more = (_substituted(old, values | dict.fromkeys(unknown, n)) for n in (0, 1))
            values[min(unknown)] = (new - base) // (more - base)
    equal = (scalars.apply("eq", [_substituted(old, values), new]) for old, new in pairs)
    kept = [Requirement(margin, f"the captured graph needs {text}") for margin, text in equal]
    kept += (Requirement(_substituted(margin, values), why) for margin, why in requirements)
    graph = replace(
        imported.graph,
        requirements=(*imported.graph.requirements, *(r for r in kept if r.margin != 0)),
    )
    state = {name.removeprefix("graph.model."): value for name, value in imported.state.items()}
    inputs = {x: replace(x, name=x.name.removeprefix("graph.model.")) for x in graph.inputs}
    graph = transform(graph, lambda old, node: inputs.get(old, node))
    outputs = {name.removeprefix("graph.model."): node for name, node in graph.outputs.items()}
    graph = replace(graph, inputs=tuple(inputs.values()), outputs=outputs)
    return imported._replace(graph=Model.from_graph(graph).graph, state=state)


def _substituted(size: sizes.Size, values: Mapping[str, sizes.Size]) -> sizes.Size:
    if isinstance(size, int):
        return size
    functions: Any = {"min": sizes.minimum, "max": sizes.maximum, "floor_div": operator.floordiv}
    return sum(
        count
        * sizes.product(
            values[args[0]]
            if kind == "symbol"
            else functions[kind](*(_substituted(a, values) for a in args))
            for kind, args in monomial
        )
        for monomial, count in size.terms.items()
    )


# Pickles


class _Signature:
    """It has each argument's shape or fixed value, the ranges of the sizes, and the defaults."""


class _Reference:
    name: str  # of an earlier node, or of a constant such as torch.channels_last


class _StoredGraph(NamedTuple):
    nodes: list[tuple[str, str, Any, Any, Any]]  # name, kind, target, arguments and keywords
    attributes: dict[str, Any]  # the tensors, layers and inner graphs, by their targets

    def module(self) -> fx.GraphModule:
        graph, made = fx.Graph(), dict[str, fx.Node]()

        def resolved(value: Any) -> Any:
            if not isinstance(value, _Reference):
                return value
            return made.get(value.name) or getattr(torch, value.name.removeprefix("torch."))

        for name, kind, target, *given in self.nodes:
            if kind == "call_function" and isinstance(target, str):
                target = program.operator_named(target)
            arguments, keywords = fx.node.map_aggregate(given, resolved)
            made[name] = graph.create_node(kind, target, arguments, keywords, name)
        attributes = {
            k: v.module() if isinstance(v, _StoredGraph) else v for k, v in self.attributes.items()
        }
        return fx.GraphModule(attributes, graph).eval()


class Unconverted(nn.Module):
    """A pickled model. The release stored no dtypes or example, so its first call converts it."""

    current: ClassVar[Any]  # the class that it then has

    def __getstate__(self) -> dict[str, Any]:
        return self._stored | {"converted_like": self.float_like}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["format_version"], (1,))
        nn.Module.__init__(self)
        self._stored = state
        self._modules.update(state["_modules"], graph=state["_modules"]["graph"].module())
        tensors = [*(getattr(m, "float_like", None) for m in self.modules()), *self.parameters()]
        self._like = next(each for each in tensors if each is not None).new_empty(0)
        self.float_like = state.get("converted_like", self._like)
        self.eval()

    def _apply(self, function: Any, recurse: bool = True) -> Unconverted:
        self.float_like = function(self.float_like)
        return self

    def get_extra_state(self) -> Tensor:
        return torch.tensor(1)

    def set_extra_state(self, state: Tensor) -> None:
        if check_version(int(state), (1, VERSION)) != 1:
            raise dnn.ArgumentError(
                "call this model of release 0.1 once, which converts it, first."
            )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with (
            _converting,
            torch.inference_mode(False),
            torch.autocast(self._like.device.type, enabled=False),
        ):
            if isinstance(self, Unconverted):
                self._convert(args, kwargs)
        return self.forward(*args, **kwargs)

    def _convert(self, args: Any, kwargs: Any) -> None:
        stored, old, like, target = (
            self._stored,
            self._stored["signature"],
            self._like,
            self.float_like,
        )
        fixed = {path: each for path, each in old._patterns.items() if not isinstance(each, tuple)}
        patterns = {path: each for path, each in old._patterns.items() if path not in fixed}
        defaults = {name: [value] for name, value in old._defaults.items()}
        signature = Signature(
            stored["_names"], defaults, [], dict.fromkeys(patterns, like.dtype), fixed, None, []
        )
        given = signature.leaves(signature.arguments(args, kwargs))
        example = {path: given[path] for path in old._patterns}
        for path in patterns:
            dtype = like.dtype if given[path].dtype == target.dtype else given[path].dtype
            example[path] = given[path].detach().to(like.device, dtype, copy=True)
        names = {
            s: sizes.symbol(str(s))
            for shape in patterns.values()
            for n in shape
            for s in n.free_symbols
        }
        shapes = {
            p: tuple(scalars.from_sympy(n, names) for n in shape) for p, shape in patterns.items()
        }
        requirements = []
        for symbol in names.keys() & old._ranges.keys():
            low, high = old._ranges[symbol]
            why = f"the captured graph takes a size only from {low:.0f} to {high:.0f}"
            requirements += [Requirement(names[symbol] - int(low), why)] * (low > 1)
            requirements += [Requirement(int(high) - names[symbol], why)] if high < 2**62 else []
        module: Any = self._modules["graph"]
        imported = _imported(module, example, shapes, requirements, stored["_outputs"], {})
        signature = imported.signature._replace(positional=stored["_names"], defaults=defaults)
        description: Any = "model of release 0.1", None, {}, {}
        parts = imported._replace(signature=signature), Report.of(imported.graph), description
        new = self.current(*parts, like, "").to(target)
        new._modules.update({name: each for name, each in self._modules.items() if name != "graph"})
        hooks = {name: value for name, value in vars(self).items() if "hook" in name}
        self.__dict__, self.__class__ = vars(new) | hooks, type(new)


def register_old_names(current: type[nn.Module]) -> None:
    """pickle imports `plugdnn.torch` first, and then finds these modules without a file."""
    Unconverted.current = current
    classes: dict[str, type] = {
        "capture.CapturedModel": Unconverted, "signature.Signature": _Signature,
        "stored.Reference": _Reference, "stored.StoredGraph": _StoredGraph,
        "int8.Int8Layer": _Int8Layer, "int8.MaxPool": _MaxPool, "int8.Quantize": _Quantize,
    }  # fmt: skip
    for path, kind in classes.items():
        kind.__module__, _, kind.__qualname__ = f"plugdnn.torch.{path}".rpartition(".")
        module = sys.modules.setdefault(kind.__module__, ModuleType(kind.__module__))
        setattr(module, kind.__qualname__, kind)


# state_dicts


def outline_of(captured: Captured) -> str:
    """The float model's graph, with the shapes of its tensors but not their values."""
    graph = captured.module.graph
    values = {
        node: operator.attrgetter(node.target)(captured.module)
        for node in graph.find_nodes(op="get_attr")
    }
    tensors = {node: value for node, value in values.items() if isinstance(value, Tensor)}
    calls = [node for node in graph.nodes if node.op == "call_function"]
    return json.dumps(
        program.content_of(captured.module, list(tensors))
        | {
            "inputs": [[path, _outlined(leaf)] for path, leaf in captured.example.items()],
            "tensors": [[node.target, _outlined(value)] for node, value in tensors.items()],
            "names": [[node.name, module_path(node)] for node in calls],
        }
    )


def _outlined(leaf: Any) -> Any:
    return (
        [str(leaf.dtype).removeprefix("torch."), *leaf.shape] if isinstance(leaf, Tensor) else None
    )


def _ones(outlined: Sequence[Any]) -> Tensor:
    return torch.ones(outlined[1:], dtype=getattr(torch, outlined[0]), device="cpu")


def _rebuilt(content: Mapping[str, Any]) -> fx.GraphModule:
    graph, attributes = (
        fx.Graph(),
        {target: _ones(each) for target, each in content.get("tensors", ())},
    )
    values = [
        graph.placeholder(f"leaf_{i}") for i in range(len(content["forms"]) - len(attributes))
    ]
    values += map(graph.get_attr, list(attributes))
    root: dict[str, Any] = dict(attributes)

    def resolved(given: Any) -> Any:
        def inner_graph(inner: Mapping[str, Any]) -> fx.Node:
            root[name := f"inner_{len(root)}"] = _rebuilt(inner)
            return graph.get_attr(name)

        return program.resolved(given, values, {}, torch.device("cpu"), inner_graph)

    names = iter(content.get("names", ()))
    for target, arguments, keywords in content["steps"]:
        given = resolved(arguments), {key: resolved(value) for key, value in keywords.items()}
        name, _ = next(names, (None, ""))
        values.append(
            graph.create_node("call_function", program.operator_named(target), *given, name)
        )
    graph.output(resolved(content["result"]))
    return fx.GraphModule(root, graph)


def from_state_dict(
    state: Mapping[str, Tensor], outline: str, own: Graph, signature: Signature
) -> Imported:
    """`own` is the graph that it replaces, whose sizes it takes."""
    if not outline:
        raise dnn.ArgumentError(
            "a pickle of release 0.1 takes that release's state_dict only before its first call. "
            "Load it then, or into a quantised copy of the float model."
        )
    content, state = json.loads(outline), {k: v.detach().cpu().clone() for k, v in state.items()}
    module = _rebuilt(content)
    example = {
        path: _ones(each) if each else signature.fixed[path] for path, each in content["inputs"]
    }
    for node in module.graph.find_nodes(op="get_attr"):
        if (key := f"graph.{node.target}") in state:
            _check_shape(key, state[key], ones := operator.attrgetter(node.target)(module))
            ones.copy_(state[key])
    results = _Results(module)
    with torch.no_grad(), state_restored(module):
        results.run(*example.values())
    taken: set[fx.Node] = set()
    for node in list(module.graph.nodes):
        prefix = f"graph.int8_{node.name}."
        if tensors := {
            key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)
        }:
            if (
                missing := {"weight", "bias", "weight_scale", "x_scale", "x_zero_point"}
                - tensors.keys()
            ):
                raise MissingKeys(*(prefix + name for name in sorted(missing)))
            _become_int8(module, node, tensors, results, taken)
    module.graph.eliminate_dead_code()
    module = fx.GraphModule(module, module.graph)
    needed = [
        n.target
        for n in module.graph.find_nodes(op="get_attr")
        if not n.target.startswith("inner_")
    ]
    if missing_keys := [key for target in needed if (key := f"graph.{target}") not in state]:
        raise MissingKeys(*missing_keys)
    shapes = {node.name: node.shape for node in own.inputs}
    return _imported(
        module, example, shapes, own.requirements, signature.returned, dict(content["names"])
    )


def _check_shape(key: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        raise dnn.ArgumentError(
            f"the state_dict is that of another model: {key} has shape {tuple(given.shape)}, and "
            f"this model's has {tuple(own.shape)}."
        )


class _Results(fx.Interpreter):
    """Each node's result for an example, and which nodes depend on no input."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self.constants: set[fx.Node] = set()
        changing = written(module.graph)
        for node in module.graph.nodes:
            is_known = self.constants.issuperset(node.all_input_nodes)
            if is_known and node not in changing and not node.is_impure():
                self.constants.add(node)


def _kind(node: fx.Node) -> str:
    return str(getattr(node.target, "overloadpacket", "")).partition(".")[2]


def _arguments(node: fx.Node) -> dict[str, Any]:
    schema = schema_of(node.target)
    given = {a.name: value for a, value in zip(schema, node.args, strict=False)}
    return {a.name: a.default_value for a in schema} | given | dict(node.kwargs)


def _become_int8(
    module: fx.GraphModule,
    node: fx.Node,
    tensors: dict[str, Tensor],
    results: _Results,
    taken: set[fx.Node],
) -> None:
    given, layer = _arguments(node), _Int8Layer()
    x, w, *_ = given.values()
    _check_shape(f"the weight of {node.name}", tensors["weight"], results.env[w])
    layer.operator = "inner_product" if _kind(node) == "linear" else _kind(node).rstrip("123d")
    layer.weight, layer.bias, layer.float_like = (
        tensors["weight"],
        tensors["bias"],
        results.env[node].new_empty(0),
    )
    layer.keywords = {key: given[key] for key in _GEOMETRY if key in given}
    if "w" in given and "padding" in given:  # plugdnn's own, with before and after in one list
        layer.keywords["padding"] = list(
            zip(given["padding"][::2], given["padding"][1::2], strict=True)
        )
    if given.get("activation"):
        layer.activation = given["activation"], given["alpha"], given["beta"]
    layer._scales = {name: value for name, value in tensors.items() if not name.startswith("out")}
    last = _drop_folded(node, layer, results, taken)
    if "out_scale" in tensors:
        with module.graph.inserting_after(last):
            rounded = module.graph.call_function(_rounded_alike, (last, *_levels(tensors, "out")))
        last.replace_all_uses_with(rounded, lambda user: user is not rounded)
        results.env[rounded] = results.env[last]
    module.add_module(name := f"int8_{node.name}", layer)
    node.op, node.target, node.args, node.kwargs = "call_module", name, (x, given.get("z")), {}


def _rounded_alike(x: Tensor, scale: float, zero_point: int) -> Tensor:
    return _rounded(x, scale, zero_point).to(x.dtype)


def _drop_folded(
    first: fx.Node, layer: _Int8Layer, results: _Results, taken: set[fx.Node]
) -> fx.Node:
    """Gives the last node of the release's kernel, and drops those that its weights include.

    That was any number of scalings, shifts and permutations, a residual, and an activation.
    """
    last, values, has_residual = first, results.env, _arguments(first).get("z") is not None
    rank = values[first].dim()
    axis = rank - 1 if layer.operator == "inner_product" else 1  # of the channels
    while (
        not layer.activation
        and len(last.users) == 1
        and (node := next(iter(last.users))) not in taken
    ):
        taken.add(node)
        kind = _kind(node)
        others: list[Any] = [each for each in node.args[:2] if each is not last]
        if kind in _ACTIVATIONS.split() and len(node.all_input_nodes) == 1:
            if kind != "elu" or [*_arguments(node).values()][2:] == [1, 1]:
                return node
        elif has_residual:
            pass
        elif kind == "_native_batch_norm_legit_no_training" and axis == 1:
            if results.constants.issuperset(node.all_input_nodes[1:]) and len(node.users) == 1:
                _bypass([node, *node.users], last)
                continue
        elif kind in ("permute", "transpose"):
            given: Any = node.args[1:]
            axes = [each % rank for each in (given[0] if kind == "permute" else given)]
            swapped = axes[axes.index(axis) - 1] if axis in axes else axis
            last, axis = node, axes.index(axis) if kind == "permute" else swapped
            continue
        elif kind in ("add", "mul") and str(node.target).endswith("Tensor") and others:
            other, result = values.get(others[0], others[0]), values[node]
            is_plain = node.kwargs.get("alpha", 1) == 1 and _is_alike(result, values[last])
            is_constant = not isinstance(others[0], fx.Node) or others[0] in results.constants
            if is_plain and is_constant and _is_per_channel(torch.as_tensor(other), axis - rank):
                _bypass([node], last)
                continue
            if is_plain and kind == "add" and _is_alike(other, result):
                last, has_residual = node, True
                continue
        taken.remove(node)
        break
    return last


def _bypass(nodes: list[fx.Node], source: fx.Node) -> None:
    nodes[-1].replace_all_uses_with(source)
    for node in reversed(nodes):
        node.graph.erase_node(node)


def _is_alike(a: Any, b: Tensor) -> bool:
    return isinstance(a, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _is_per_channel(value: Tensor, axis: int) -> bool:
    return value.numel() == (value.shape[axis] if -axis <= value.dim() else 1) and bool(
        value.isfinite().all()
    )
