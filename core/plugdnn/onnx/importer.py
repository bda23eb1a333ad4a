"""From an ONNX model to a graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import numpy_helper

import plugdnn as dnn
from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, in_order
from plugdnn.graph.sizes import InvolvedSizeError, symbols
from plugdnn.onnx.call import Call, Unsupported
from plugdnn.onnx.fallback import Fallbacks, names_read, subgraphs
from plugdnn.onnx.operators import IMPORTERS
from plugdnn.onnx.schemas import Schema, attribute_value, schema_of
from plugdnn.onnx.structure import Scope, graph_input, graph_output, in_dependency_order
from plugdnn.onnx.symbolic import SizeArithmetic
from plugdnn.onnx.tensors import (
    ForeignStep,
    TensorReader,
    Value,
    as_value,
)

OLDEST_OPSET = 7  # Before it, broadcasting had other rules.
NEWEST_OPSET = 29  # An operator that changed after it may have a meaning that we lack.
# ONNX Runtime writes these in the default domain, even in opsets that lack them.
_OF_RUNTIMES = ("LayerNormalization", "SimplifiedLayerNormalization")
Opsets = Mapping[str, int]
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
)


class Importer:
    """`given` has nodes to stand for some of the model's inputs: constants, or inputs."""

    def __init__(
        self,
        model: onnx.ModelProto,
        reader: TensorReader | None = None,
        given: Mapping[str, Value] | None = None,
    ) -> None:
        self._model, self._reader, self._given = model, reader or TensorReader(), given or {}
        stated = (*model.graph.value_info, *model.graph.output)
        self._fallbacks = Fallbacks({each.name: each.type for each in stated})
        self._arithmetic = SizeArithmetic()
        self._float_forms: dict[Node, Node] = {}
        self.wanted: set[Node] = set()  # whose values a node would have used, had they been known

    def graph(self) -> Graph:
        graph, opsets = self._model.graph, _opsets(self._model.opset_import)
        if (newest := onnx.defs.onnx_opset_version()) < opsets.get("", 0):
            raise ArgumentError(
                f"it has opset {opsets['']}, but the installed onnx knows those up to {newest}. "
                "Upgrade onnx, or export with an older opset."
            )
        with _blaming("its inputs and initialisers"):
            scope = self._initialisers(graph)
            scope.update(self._given)
            scope.update({i.name: graph_input(i) for i in graph.input if i.name not in scope})
        given = [scope[name] for name in dict.fromkeys(each.name for each in graph.input)]
        inputs = tuple(node for node in given if isinstance(node, Node) and node.op == "input")
        self.run(graph.node, scope, opsets)
        return self._pruned(inputs, self._outputs(scope))

    def _outputs(self, scope: Scope) -> dict[str, Node]:
        return {str(each.name): graph_output(each.name, scope) for each in self._model.graph.output}

    def _pruned(self, inputs: tuple[Node, ...], outputs: dict[str, Node]) -> Graph:
        """A fallback stays if the outputs need it, or a size that it gives."""
        sources: list[Node] = []
        while True:
            nodes = in_order([*inputs, *sources, *outputs.values()])
            used = symbols(tuple((node.shape, *node.attributes.values()) for node in nodes))
            needed = [node for node, new in self._fallbacks.size_sources.items() if new & used]
            if needed == sources:
                break
            sources = needed
        required = {r.margin: r for r in self._arithmetic.requirements if symbols(r.margin) <= used}
        return Graph(inputs, outputs, tuple(required.values()), tuple(sources))

    def _initialisers(self, graph: onnx.GraphProto) -> dict[str, Value]:
        names = [each.name for each in graph.initializer]
        arrays = dict(zip(names, self._reader.all_dense(graph.initializer), strict=True))
        arrays |= {each.values.name: self._reader.sparse(each) for each in graph.sparse_initializer}
        return {name: as_value(array, str(name)) for name, array in arrays.items()}

    def run(
        self, nodes: Sequence[onnx.NodeProto], scope: Scope, opsets: Opsets, within: str = ""
    ) -> None:
        """`within` names the node that these are the expansion of, which falls back as a whole."""
        for node in in_dependency_order(nodes, scope):
            # Protobuf gives bytes for a name that is not UTF-8.
            name = str(within or node.name or next(filter(None, node.output), ""))
            with _blaming(f"the node {name} ({node.op_type})", is_outermost=not within):
                results = self._results(node, name, scope, opsets, bool(within))
                for output, result in zip(node.output, results, strict=False):
                    if output and result is not None:
                        scope[output] = self._settled(result)

    def _settled(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self._arithmetic.settle(each) for each in value]
        if not isinstance(value, Node):
            return value
        settled = self._arithmetic.settle(value)
        if value in self._float_forms:
            self._float_forms[settled] = self._float_forms[value]
        return settled

    def _results(
        self, node: onnx.NodeProto, name: str, scope: Scope, opsets: Opsets, is_inner: bool
    ) -> list[Value | None]:
        results: list[Value | None] = []
        try:
            lowered = self._lowered(node, name, scope, opsets, is_inner)
            _ = [each.size for each in lowered if isinstance(each, Node)]  # Strides need these.
            results, reason = lowered, "plugdnn lacks one of its outputs"
        except (Unsupported, InvolvedSizeError) as error:  # A fallback's sizes are new symbols.
            reason = str(error)
        results += [None] * (len(node.output) - len(results))
        named = [index for index, output in enumerate(node.output) if output]
        if all(results[index] is not None for index in named):
            return results
        arguments = {each: scope[each] for each in names_read(node)}
        signal = arguments[node.input[0]] if node.op_type == "STFT" else None
        if isinstance(signal, Node) and signal.rank == 2:
            # PyTorch's exporter leaves out the last axis, which only ONNX Runtime does without.
            arguments[node.input[0]] = ops.reshape(signal, (*signal.shape, 1))
        if is_inner and not all(isinstance(v, Node) and v.is_constant for v in arguments.values()):
            raise Unsupported(reason)
        step = ForeignStep(self._self_contained(node), opsets, arguments)
        for index, value in zip(named, self._fall_back(step, name, reason), strict=True):
            if results[index] is None:
                results[index] = value
        return results

    def _fall_back(self, step: ForeignStep, name: str, reason: str) -> list[Value]:
        return self._fallbacks.results(step, name, reason)

    def _lowered(
        self, node: onnx.NodeProto, name: str, scope: Scope, opsets: Opsets, is_inner: bool
    ) -> list[Value | None]:
        domain = _domain(node.domain)
        if domain not in opsets:
            raise ArgumentError(f"the model imports no opset for the domain {node.domain!r}.")
        opset, values = opsets[domain], [scope[each] if each else None for each in node.input]
        schema = schema_of(domain, node.op_type, opset)
        if schema is None and not domain and node.op_type not in _OF_RUNTIMES:
            raise ArgumentError(f"opset {opset} has no such operator.")
        if schema and not is_inner:
            schema.check(node, values)
        if not domain and opset < OLDEST_OPSET and not _is_unchanged(node.op_type, schema):
            raise Unsupported(f"opset {opset} is too old")
        if not domain and schema and schema.version > NEWEST_OPSET:
            raise Unsupported(f"plugdnn does not know its form of opset {schema.version}")
        given = (schema.defaults if schema else {}) | {each.name: each for each in node.attribute}
        attributes = {key: attribute_value(each, self._reader) for key, each in given.items()}
        call = Call(
            node.op_type, name, opset, attributes, values, len(node.output),
            self._arithmetic, self.wanted, self._float_forms,
        )  # fmt: skip
        if (domain, node.op_type) == ("", "If"):
            return self._branch(call, scope, opsets, name * is_inner)
        if function := IMPORTERS.get((domain, node.op_type)):
            results = function(call)
            return list(results) if isinstance(results, tuple) else [results]
        if schema and (body := schema.expansion(node, values, opset)):
            inner = {n: v for n, v in zip(body.input, values, strict=False) if v is not None}
            for each in body.node:
                each.input[:] = (
                    "" if n in body.input and n not in inner else n for n in each.input
                )
            self.run(body.node, inner, {**opsets, **_opsets(body.opset_import)}, name)
            return [inner.get(output) for output in body.output]
        raise Unsupported("plugdnn lacks this operator")

    def _branch(self, call: Call, scope: Scope, opsets: Opsets, within: str) -> list[Value | None]:
        branch = call["then_branch" if call.array(0).item() else "else_branch"]
        if len(branch.output) != call.output_count:
            raise ArgumentError(
                f"its branch has {len(branch.output)} outputs of {call.output_count}."
            )
        inner = ChainMap(self._initialisers(branch), scope)
        self.run(branch.node, inner, opsets, within)
        return [inner[each.name] for each in branch.output]

    def _self_contained(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """A copy with its external data, which the evaluator would seek in the working folder."""
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        copy.domain = _domain(node.domain)
        for tensor in _tensors_in(copy):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(self._reader.dense(tensor), tensor.name))
        return copy


def _tensors_in(node: onnx.NodeProto) -> Iterator[onnx.TensorProto]:
    for attribute in node.attribute:
        sparse = attribute.sparse_tensor
        yield from (attribute.t, *attribute.tensors, sparse.values, sparse.indices)
    for graph in subgraphs(node):
        yield from graph.initializer
        yield from (t for each in graph.sparse_initializer for t in (each.values, each.indices))
        yield from (tensor for inner in graph.node for tensor in _tensors_in(inner))


@contextmanager
def _blaming(culprit: str, is_outermost: bool = True) -> Iterator[None]:
    """A file may hold any values, and NumPy and Python refuse the absurd ones for us."""
    try:
        with np.errstate(all="ignore"):
            yield
    except (dnn.Error, *_MALFORMED) as error:
        if not is_outermost:
            raise
        if isinstance(error, dnn.Error):
            raise type(error)(printable(f"in {culprit}, {error}")) from None
        raise ArgumentError(printable(f"{culprit} is not valid: {error!s:.300}.")) from error


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imports}


def _is_unchanged(op_type: str, schema: Schema | None) -> bool:
    later = schema_of("", op_type, OLDEST_OPSET)
    return bool(schema and later and schema.version == later.version)
