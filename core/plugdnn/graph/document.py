"""A graph as versioned JSON and named tensors: logical weights, no code, nothing tied to a device.

docs/model-file.md describes the format.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import floordiv
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn import ArgumentError, DType
from plugdnn.backend import Expression, QuantisedFamily, get_dtype, printable
from plugdnn.graph import ops, sizes, validation
from plugdnn.graph.ir import MAX_NODES, Graph, Node, Requirement
from plugdnn.graph.sizes import OpenSize, Size

VERSION = 1
Tensors = dict[str, NDArray[Any]]


class Document(NamedTuple):
    text: str
    tensors: Tensors
    calls: Sequence[ops.ForeignCall] = ()  # of the foreign nodes, which a file cannot hold


def encode(graph: Graph, report: object = None) -> Document:
    encoder, places = _Encoder(), {node: place for place, node in enumerate(graph.nodes)}
    content = {
        "version": VERSION,
        "nodes": [encoder.node(node, places) for node in graph.nodes],
        "inputs": [places[node] for node in graph.inputs],
        "outputs": [[name, places[node]] for name, node in graph.outputs.items()],
        "requirements": [[size_to_json(margin), reason] for margin, reason in graph.requirements],
        "size_sources": [places[node] for node in graph.size_sources],
        "report": report,
    }
    return Document(json.dumps(content, separators=(",", ":")), encoder.tensors, encoder.calls)


def check_version(text: str) -> dict[str, Any]:
    """The parsed JSON, if this release reads its version."""
    try:
        content: dict[str, Any] = json.loads(text)
        version = content["version"]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ArgumentError(f"its graph is not valid JSON with a version: {error}.") from None
    if version != VERSION:
        raise ArgumentError(
            f"its format has version {printable(str(version)[:40])}, and this release reads "
            f"version {VERSION}. Upgrade plugdnn."
        )
    return content


def decode(document: Document) -> tuple[Graph, Any]:
    """The graph, checked in full, and the report's JSON."""
    content = check_version(document.text)
    nodes: list[Node] = []
    try:
        if len(content["nodes"]) > MAX_NODES:
            raise ArgumentError(f"it has over {MAX_NODES} nodes.")
        for entry in content["nodes"]:
            nodes.append(_node(entry, nodes, document))
        graph = Graph(
            tuple(_item(nodes, place) for place in content["inputs"]),
            {_text(name): _item(nodes, place) for name, place in content["outputs"]},
            tuple(
                Requirement(size_from_json(margin), printable(_text(why)))
                for margin, why in content["requirements"]
            ),
            tuple(_item(nodes, place) for place in content["size_sources"]),
        )
        validation.check(graph)
        return graph, content["report"]
    except dnn.Error as error:
        raise ArgumentError(printable(f"its graph is not valid: {error}")) from None
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        RecursionError,
    ) as error:
        reason = f"{type(error).__name__}: {error}"[:200]
        raise ArgumentError(
            printable(f"its graph is malformed at node {len(nodes)}: {reason}.")
        ) from None


class _Encoder:
    def __init__(self) -> None:
        self.tensors: Tensors = {}
        self.calls: list[ops.ForeignCall] = []

    def node(self, node: Node, places: Mapping[Node, int]) -> dict[str, Any]:
        entry: dict[str, Any] = {"op": node.op, "name": node.name}
        entry["inputs"] = [[role, places[each]] for role, each in node.inputs.items()]
        label = node.name or str(places[node])
        entry["dtype"] = self._dtype(node.dtype, label)
        if node.is_constant:
            entry["tensor"] = self._store(label, node.array.view(_in_a_file(node.dtype)))
        elif node.op == "foreign":
            entry |= {"kind": node["kind"], "call": len(self.calls)}
            self.calls.append(node["call"])
        else:
            entry["attributes"] = {key: _to_json(value) for key, value in node.attributes.items()}
        if node.op in ("input", "result") or node.dtype.bits == 4:
            entry["shape"] = _to_json(node.shape)
        return entry

    def _dtype(self, dtype: DType, label: str) -> object:
        if not dtype.is_quantised:
            return dtype.name
        if not dtype.per_channel:
            return {
                "name": dtype.name,
                "scale": float(dtype.scale),
                "zero_point": int(dtype.zero_point),
            }
        if dtype.per_group:
            return self._in_groups(dtype, label)
        zero_point = (
            self._store(f"{label}.zero_point", dtype.zero_point) if dtype.has_zero_point else 0
        )
        scale = self._store(f"{label}.scale", dtype.scale)
        return {"name": dtype.name, "scale": scale, "zero_point": zero_point, "axis": dtype.axis}

    def _in_groups(self, dtype: DType, label: str) -> object:
        """Their tables are a good part of the file, so they are stored as narrow as they can be."""
        with np.errstate(over="ignore"):
            halves, zero_points = dtype.scale.astype(np.float16), dtype.zero_point
        scale = halves if np.array_equal(halves, dtype.scale) else dtype.scale
        zero_point: object = int(zero_points[0, 0])
        if (zero_points != zero_point).any():
            zero_point = self._store(f"{label}.zero_point", zero_points)
        return {
            "name": dtype.name,
            "scale": self._store(f"{label}.scale", scale),
            "zero_point": zero_point,
            "group_size": dtype.group_size,
        }

    def _store(self, label: str, values: NDArray[Any]) -> str:
        name = printable(label)[:200]
        if name in self.tensors or name == "__metadata__":
            name = f"{name}#{len(self.tensors)}"
        while name in self.tensors:
            name += "#"
        self.tensors[name] = np.asarray(values, order="C")
        return name


def _node(entry: Mapping[str, Any], earlier: list[Node], document: Document) -> Node:
    op, name, dtype = entry["op"], _text(entry["name"]), _dtype(entry["dtype"], document.tensors)
    inputs = {_text(role): _item(earlier, place) for role, place in entry["inputs"]}
    if op == "constant":
        values = document.tensors[entry["tensor"]]
        if dtype.bits == 4:
            return ops.held_constant(values, dtype, _from_json(entry["shape"]), name)
        if values.dtype != _in_a_file(dtype):
            raise ArgumentError(
                f"the tensor {entry['tensor']} is {values.dtype}, not {dtype.name}."
            )
        return ops.constant(values.view(dtype.unpacked), dtype, name)
    if op == "input":
        return ops.graph_input(name, _from_json(entry["shape"]), dtype)
    if op == "foreign":
        attributes = {"kind": _text(entry["kind"]), "call": document.calls[entry["call"]]}
        return Node(op, inputs, attributes, (), dtype, name)
    attributes = {key: _from_json(value) for key, value in entry["attributes"].items()}
    if op == "result" and inputs["x"].op == "foreign":
        return replace(
            inputs["x"],
            op=op,
            inputs=inputs,
            attributes=attributes,
            shape=_from_json(entry["shape"]),
            dtype=dtype,
        )
    return ops.make(op, dtype, name, **inputs, **attributes)


def _in_a_file(dtype: DType) -> np.dtype[Any]:
    """safetensors cannot read its own FP8 types into NumPy, so those are stored as their bytes."""
    return np.dtype(np.uint8) if dtype.is_float8 else dtype.storage


def _dtype(given: Any, tensors: Tensors) -> DType:
    found = get_dtype(given if isinstance(given, str) else given["name"])
    if not isinstance(found, QuantisedFamily):
        return found
    scale, zero_point = (
        tensors[v] if isinstance(v := given[key], str) else v for key in ("scale", "zero_point")
    )
    return found(scale, zero_point, given.get("axis", 0), group_size=given.get("group_size"))


def _item(nodes: list[Node], place: Any) -> Node:
    if type(place) is not int or not 0 <= place < len(nodes):
        raise ArgumentError(f"node {str(place)[:40]} is used before it is defined.")
    return nodes[place]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name must be a string")
    return value


def _to_json(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, OpenSize):
        return size_to_json(value)
    if isinstance(value, dnn.Eltwise):
        return {"activation": [value.name, *map(_to_json, value.parameters)]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    return str(value) if isinstance(value, Expression) else value


def _from_json(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_from_json, value))
    if not isinstance(value, dict):
        return value
    if "activation" in value:
        return dnn.Eltwise(*_from_json(value["activation"]))
    return float(value["float"]) if "float" in value else size_from_json(value)


def size_to_json(size: Size) -> Any:
    """A sum of terms, each a coefficient and its factors."""
    if isinstance(size, int):
        return size
    terms = [
        [
            count,
            *(
                args[0] if kind == "symbol" else [kind, *map(size_to_json, args)]
                for kind, args in monomial
            ),
        ]
        for monomial, count in size.terms.items()
    ]
    return {"sum": terms}


def size_from_json(given: Any) -> Size:
    if type(given) is int:
        return given
    functions: dict[str, Any] = {"min": sizes.minimum, "max": sizes.maximum, "floor_div": floordiv}
    functions["rounded"] = sizes.rounded
    total: Size = 0
    for count, *factors in given["sum"]:
        values = (
            sizes.symbol(f)
            if isinstance(f, str)
            else functions[f[0]](size_from_json(f[1]), size_from_json(f[2]))
            for f in factors
        )
        total = total + size_from_json(count) * sizes.product(values)
    return total
