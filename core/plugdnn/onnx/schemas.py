"""What ONNX's operator schemas say of a node: its valid forms, its defaults and its expansion."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, defs, helper

from plugdnn import ArgumentError, DTypeError
from plugdnn.graph.ir import Node
from plugdnn.onnx.fallback import subgraphs
from plugdnn.onnx.tensors import CODES, TensorReader, Value, type_name, type_of

_TYPE_STRINGS = {name: f"tensor({type_name(code)})" for name, code in CODES.items()}


class _Input(NamedTuple):
    types: frozenset[str]
    variable: str  # Inputs with the same one must have one type.
    is_optional: bool


class Schema:
    """Reading ONNX's own is slow, so this keeps what is asked of it."""

    def __init__(self, schema: defs.OpSchema) -> None:
        self._schema, self.version = schema, schema.since_version
        attributes: Mapping[str, Any] = schema.attributes
        self._types = {name: int(each.type) for name, each in attributes.items()}
        self._required = {name for name, each in attributes.items() if each.required}
        self.defaults = {
            name: each.default_value for name, each in attributes.items() if each.default_value.type
        }
        optional = defs.OpSchema.FormalParameterOption.Optional
        self._inputs = [
            _Input(frozenset(i.types), i.type_str * i.is_homogeneous, i.option == optional)
            for i in schema.inputs
        ]

    def check(self, node: onnx.NodeProto, values: Sequence[Value | None]) -> None:
        schema = self._schema
        for what, count, least, most in (
            ("inputs", len(values), schema.min_input, schema.max_input),
            ("outputs", len(node.output), schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                raise ArgumentError(f"it has {count} {what}, but takes from {least} to {most}.")
        for attribute in node.attribute:
            if attribute.name not in self._types and not attribute.name.startswith("__"):
                raise ArgumentError(f"it has no attribute {attribute.name!r} in this opset.")
            if attribute.type != (wanted := self._types.get(attribute.name, attribute.type)):
                kind = AttributeProto.AttributeType.Name(wanted).lower()
                raise ArgumentError(f"the attribute {attribute.name} must be of type {kind}.")
        if missing := self._required - {attribute.name for attribute in node.attribute}:
            raise ArgumentError(f"it needs the attribute {min(missing)}.")
        self._check_types(values)

    def _check_types(self, values: Sequence[Value | None]) -> None:
        bound: dict[str, str] = {}
        for index, value in enumerate(values):
            formal = self._inputs[min(index, len(self._inputs) - 1)]
            if value is None and not formal.is_optional and formal.variable:
                raise ArgumentError(f"it needs input {index}.")
            if not isinstance(value, Node):
                continue
            found = _TYPE_STRINGS[value.dtype.name]
            if found not in formal.types:
                raise DTypeError(f"input {index} cannot be {value.dtype}.")
            if formal.variable and bound.setdefault(formal.variable, found) != found:
                raise DTypeError(f"input {index} is {found}, but must be {bound[formal.variable]}.")

    def expansion(
        self, node: onnx.NodeProto, values: Sequence[Value | None], opset: int
    ) -> onnx.FunctionProto | None:
        """The function that defines the node, with its attributes filled in."""
        schema: Any = self._schema
        if versions := [v for v in schema.function_opset_versions if v <= opset]:
            data = schema.get_function_with_opset_version(max(versions))
        elif versions := [
            v for v in schema.context_dependent_function_opset_versions if v <= opset
        ]:
            types = (onnx.TypeProto() if value is None else type_of(value) for value in values)
            data = schema.get_context_dependent_function_with_opset_version(
                max(versions), node.SerializeToString(), [t.SerializeToString() for t in types]
            )
        else:
            return None
        function = onnx.FunctionProto.FromString(data)
        _fill_in(function.node, self.defaults | {each.name: each for each in node.attribute})
        return function if function.node else None


def _fill_in(nodes: Sequence[onnx.NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if (source := given.get(attribute.ref_attr_name)) is not None:
                name = attribute.name
                attribute.CopyFrom(source)
                attribute.name = name
            elif attribute.ref_attr_name:
                node.attribute.remove(attribute)
        for graph in subgraphs(node):
            _fill_in(graph.node, given)


@lru_cache(maxsize=1024)
def schema_of(domain: str, op_type: str, opset: int) -> Schema | None:
    try:
        return Schema(defs.get_schema(op_type, opset, domain))
    except defs.SchemaError:
        return None


def attribute_value(attribute: AttributeProto, reader: TensorReader) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return reader.dense(attribute.t)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return reader.sparse(attribute.sparse_tensor)
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value
