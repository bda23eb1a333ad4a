"""Reading a model file, within limits that are checked before anything slow is done."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.onnx import skimming

MOST_NODES = 100_000
DEEPEST = 32  # functions and subgraphs within each other
MOST_FILE_BYTES = 1 << 31  # protobuf's own limit
MOST_INLINED_BYTES = 1 << 30


def read_inlined(path: Path) -> onnx.ModelProto:
    """The model with each function call replaced by its body, and without its large weights."""
    try:
        if path.is_char_device() or path.stat().st_size > MOST_FILE_BYTES:
            raise ValueError(f"it is over {MOST_FILE_BYTES >> 30} GiB. Use external data.")
        return inlined(skimming.parse(path))
    except (OSError, DecodeError, ValueError) as error:
        raise ArgumentError(printable(f"{path} cannot be read as an ONNX model: {error}")) from None


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        if not model.HasField("graph") or not model.opset_import:
            raise ValueError(
                "it has no graph or names no opset, so it is truncated or is no model."
            )
        if model.ir_version > onnx.IR_VERSION:
            raise ValueError(
                f"it has IR version {model.ir_version}, but the installed onnx knows those up to "
                f"{onnx.IR_VERSION}. Upgrade onnx."
            )
        _Expansion(model).count(model.graph.node, {}, depth=0, is_copy=False)
        # The inliner copies the whole model. It leaves a function of another opset unless asked.
        for convert_version in False, True:
            if model.functions:
                model = onnx.inliner.inline_local_functions(model, convert_version)
    except (ValueError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ArgumentError(str(error)) from None
    return model


class _Argument(NamedTuple):
    """An attribute that a call passes to a function, with the arguments of its own scope."""

    attribute: onnx.AttributeProto
    scope: Mapping[str, _Argument]


class _Expansion:
    """Walks a model as if its functions were inlined, and stops at the first limit passed.

    A file of a few hundred bytes, whose functions each call the next twice, has billions of nodes.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._nodes = self._bytes = 0

    def count(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: Mapping[str, _Argument],
        depth: int,
        is_copy: bool,
    ) -> None:
        if depth > DEEPEST:
            raise ValueError(
                f"its functions and subgraphs nest over {DEEPEST} deep, or a function calls itself."
            )
        for node in nodes:
            self._add(1, node.ByteSize() if is_copy else 0)
            arguments = {}
            for attribute in node.attribute:
                if not attribute.ref_attr_name:
                    arguments[attribute.name] = _Argument(attribute, scope)
                elif passed := scope.get(attribute.ref_attr_name):
                    arguments[attribute.name] = passed
                    self._add(0, passed.attribute.ByteSize())
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                defaults = {a.name: _Argument(a, {}) for a in function.attribute_proto}
                self.count(function.node, defaults | arguments, depth + 1, is_copy=True)
                continue
            for attribute, its_scope in arguments.values():
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self.count(graph.node, its_scope, depth + 1, is_copy=False)

    def _add(self, nodes: int, nbytes: int) -> None:
        self._nodes += nodes
        self._bytes += nbytes
        if self._nodes > MOST_NODES:
            raise ValueError(
                f"with its functions inlined, it has over {MOST_NODES} nodes. Split it."
            )
        if self._bytes > MOST_INLINED_BYTES:
            raise ValueError(
                f"its functions, inlined, take over {MOST_INLINED_BYTES >> 30} GiB. Pass large "
                "constants to them as inputs."
            )
