"""A quantised module's state_dict and pickle. docs/pytorch.md describes them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.backend import printable
from plugdnn.graph import document
from plugdnn.graph.ir import Graph
from plugdnn.graph.report import Report
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.importer.arrays import to_numpy, to_tensor
from plugdnn.torch.importer.program import Program
from plugdnn.torch.quantized.variants import Content

VERSION = 2  # 1 is release 0.1's, which the migration reads.
_VERSION_KEY, _HEADER_KEY, _TENSORS = "_extra_state", "graph.header", "graph.tensors."


class MissingKeys(Exception):
    """Its arguments are the keys that a state_dict lacks."""


def check_version(version: int, readable: Sequence[int] = (VERSION,)) -> int:
    if version not in readable:
        raise dnn.ArgumentError(
            f"this quantised model has format {version}, and this plugdnn reads formats up to "
            f"{VERSION}. Upgrade plugdnn, or quantise the float model again."
        )
    return version


def to_plain(content: Content) -> dict[str, Any]:
    text, arrays, calls = document.encode(content.graph, content.report.to_json())
    return {
        "graph": text,
        "programs": [call.text for call in calls if isinstance(call, Program)],
        "float_dtype": str(content.float_dtype).removeprefix("torch."),
        "tensors": {name: to_tensor(array) for name, array in arrays.items()},
    }


def from_plain(plain: Mapping[str, Any]) -> Content:
    arrays = {name: to_numpy(tensor) for name, tensor in plain["tensors"].items()}
    programs = [Program(text) for text in plain["programs"]]
    graph, report = document.decode(document.Document(plain["graph"], arrays, programs))
    return Content(graph, Report.from_json(report), getattr(torch, plain["float_dtype"]))


def is_own(key: str) -> bool:
    return key == _VERSION_KEY or key.startswith("graph.")


def version_of(state: Mapping[str, Tensor]) -> int:
    if _VERSION_KEY not in state:
        raise MissingKeys(_VERSION_KEY)
    return check_version(int(state[_VERSION_KEY]), (1, VERSION))


def to_tensors(content: Content, signature: Signature) -> dict[str, Tensor]:
    plain = to_plain(content)
    header = plain | {"tensors": list(plain["tensors"]), "arguments": _arguments(signature)}
    return {
        _VERSION_KEY: torch.tensor(VERSION, device="cpu"),
        _HEADER_KEY: torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8),
        **{_TENSORS + name: tensor for name, tensor in plain["tensors"].items()},
    }


def from_tensors(state: Mapping[str, Tensor], own: Content, signature: Signature) -> Content:
    """The stored graph takes the place of `own`, whose layers may have other precisions."""
    if _HEADER_KEY not in state:
        raise MissingKeys(_HEADER_KEY)
    try:
        header = json.loads(to_numpy(state[_HEADER_KEY]).tobytes())
        keys = {name: _TENSORS + name for name in header["tensors"]}
        if missing := [key for key in keys.values() if key not in state]:
            raise MissingKeys(*missing)
        content = from_plain(header | {"tensors": {n: state[key] for n, key in keys.items()}})
        stored = _interface(content.graph, own.graph, header["arguments"])
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise dnn.ArgumentError(f"the quantised model's state_dict is damaged: {error}") from None
    for theirs, ours in zip_longest(
        stored, _interface(own.graph, content.graph, _arguments(signature))
    ):
        if theirs != ours:
            raise dnn.ArgumentError(
                printable(
                    f"the state_dict is that of another model: it has {theirs or 'nothing'} where "
                    f"this one has {ours or 'nothing'}. Load it into a copy of the same model."
                )
            )
    # A state_dict must never decide which of PyTorch's functions are called.
    if unknown := _operators(content.graph) - _operators(own.graph):
        raise dnn.ArgumentError(
            f"the state_dict calls {min(unknown)!r}, which this model does not. Load it into a "
            "copy of the same architecture that was quantised with the same arguments."
        )
    return content


def _arguments(signature: Signature) -> list[str]:
    return [f"{path} = {value!r}" for path, value in signature.fixed.items()]


def _interface(graph: Graph, other: Graph, arguments: Sequence[str]) -> list[str]:
    """What must agree with the other graph. A size may be open in one and fixed in the other."""
    ends, others = ([*((n.name, n) for n in g.inputs), *g.outputs.items()] for g in (graph, other))
    parts = []
    for (name, node), (_, twin) in zip(ends, [*others, *ends], strict=False):
        pairs = zip(node.shape, [*twin.shape, *node.shape], strict=False)
        shape = ", ".join(
            str(a) if isinstance(a, int) and isinstance(b, int) else "n" for a, b in pairs
        )
        parts.append(f"{name} = {node.dtype} ({shape})")
    return [*parts, *arguments]


def _operators(graph: Graph) -> set[str]:
    foreign = (node for node in graph.nodes if node.op == "foreign")
    return {name for node in foreign for name in node["call"].operators()}
