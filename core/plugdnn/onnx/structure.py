"""An ONNX graph's inputs, its outputs, and the order of its nodes."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from plugdnn import ArgumentError, DTypeError, ShapeError
from plugdnn.backend import printable
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Size, symbol
from plugdnn.onnx.fallback import names_read
from plugdnn.onnx.tensors import DTYPES, Value, type_name, type_of

Scope = MutableMapping[str, Value]
_HELD = f"A model's inputs and outputs are tensors of {', '.join(map(str, DTYPES.values()))}."


def in_dependency_order(nodes: Sequence[onnx.NodeProto], scope: Scope) -> Sequence[onnx.NodeProto]:
    """ONNX wants each node after its inputs, but tools that edit graphs do not all keep to that."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    for index, node in enumerate(nodes):
        read = names_read(node)
        if missing := [name for name in read if name not in writers and name not in scope]:
            raise ArgumentError(
                printable(
                    f"the node {node.name} ({node.op_type}) reads {missing[0]!r}, which no node, "
                    "input or initialiser gives."
                )
            )
        needs[index] = [writers[name] for name in read if name in writers]
    if all(need < index for index, each in needs.items() for need in each):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        node = nodes[error.args[1][0]]
        raise ArgumentError(
            printable(f"the node {node.name} ({node.op_type}) depends on its own result.")
        ) from None


def graph_input(info: onnx.ValueInfoProto) -> Node:
    tensor = info.type.tensor_type
    if tensor.elem_type not in DTYPES:
        raise DTypeError(f"the input {info.name} is {_described(info.type)}. {_HELD}")
    if not tensor.HasField("shape"):
        raise ShapeError(f"the input {info.name} states no shape. Give it one, with open sizes.")
    return ops.graph_input(
        str(info.name),
        (_size(dim, f"{info.name}.{axis}") for axis, dim in enumerate(tensor.shape.dim)),
        DTYPES[tensor.elem_type],
    )


def _size(dim: Any, default_name: str) -> Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    # Some exporters give these names to sizes that have nothing to do with each other.
    return symbol(default_name if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param))


def _described(found: onnx.TypeProto) -> str:
    if found.tensor_type.elem_type in DTYPES:
        return "of a rank that the model does not state"
    if found.tensor_type.elem_type:
        return type_name(found.tensor_type.elem_type)
    return f"of the kind {found.WhichOneof('value') or 'unknown'}"


def graph_output(name: str, scope: Scope) -> Node:
    if name not in scope:
        raise ArgumentError(printable(f"no node gives the output {name!r}."))
    if not isinstance(value := scope[name], Node):
        raise DTypeError(printable(f"the output {name} is {_described(type_of(value))}. {_HELD}"))
    return value
