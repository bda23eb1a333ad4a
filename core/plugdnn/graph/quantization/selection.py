"""Which layers may become int8: all that have float weights, less those named in keep_float."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import folding, ops
from plugdnn.graph.ir import Graph, Node, transform
from plugdnn.graph.passes.merging import SEPARATOR
from plugdnn.graph.weighted import is_layer, merged_parts, weights_of


def checked_patterns(graph: Graph, keep_float: Iterable[str] | str) -> list[str]:
    is_single = isinstance(keep_float, str) or not isinstance(keep_float, Iterable)
    patterns = [keep_float] if is_single else list(keep_float)
    names = sorted({name for node in graph.nodes for name in _names(node)})
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ArgumentError(f"keep_float takes names; got {type(pattern).__name__}.")
        if not any(matches(name, pattern) for name in names):
            layers = [n for node in graph.nodes if is_layer(node) for n in _names(node)]
            near = get_close_matches(pattern, layers, cutoff=0.3) or layers[:3]
            raise ArgumentError(
                printable(
                    f"keep_float names {pattern!r}, which matches nothing in the model. Use names "
                    f"such as {', '.join(map(repr, near))}; model.report.layers has them all."
                )
            )
    return [str(pattern) for pattern in patterns]


def matches(name: str, pattern: str) -> bool:
    """A pattern names a module with all that is inside it. ONNX's paths have slashes."""
    name, pattern = name.lstrip("/"), pattern.strip().strip("/")
    ends = [place for place, letter in enumerate(name) if letter in "./"]
    paths = (name[:end] for end in (*ends, len(name)))
    return any(path == pattern or fnmatchcase(path, pattern) for path in paths)


def is_named(node: Node, patterns: list[str]) -> bool:
    return any(matches(name, pattern) for name in _names(node) for pattern in patterns)


def _names(node: Node) -> list[str]:
    """A layer also goes by the name of its weights."""
    if node.is_constant or node.op == "input":
        return []
    named = [node, weights_of(node)] if is_layer(node) else [node]
    return [name for each in named for name in each.name.split(SEPARATOR) if name]


def is_quantisable(node: Node) -> bool:
    if not is_layer(node) or node.x.is_constant or weights_of(node).dtype.per_group:
        return False
    dtype = weights_of(node).dtype if node.op == "gather" else node.x.dtype
    return dtype.is_float and dtype.bits <= 32


def prepare(graph: Graph, patterns: list[str]) -> Graph:
    """Put weights on the right of products, and part merged layers if keep_float names some."""

    def change(old: Node, node: Node) -> Node:
        if node.op == "matmul" and node.x.is_constant and not weights_of(node).is_constant:
            return _with_weights_second(node)
        if old.op == "slice" and is_layer(old.x) and is_named(old.x, patterns):
            for name, start, count in merged_parts(graph, old.x):
                if start == node["start"]:
                    return _part(node.x, name, start, count)
        return node

    return transform(graph, change)


def _with_weights_second(node: Node) -> Node:
    """w @ x is the transpose of x.T @ w.T."""
    w, x = node.inputs["a"], node.inputs["b"]
    if "bias" in node.inputs:
        return node
    rest = {
        role: folding.folded(ops.transpose(folding.folded(ops.with_rank(each, node.rank))))
        for role, each in node.inputs.items()
        if role not in ("a", "b")
    }
    if w.rank == 2:
        op, factors = "inner_product", {"x": ops.transpose(x), "w": w}
    else:
        op, factors = "matmul", {"a": ops.transpose(x), "b": folding.folded(ops.transpose(w))}
    return ops.transpose(ops.make(op, node.dtype, node.name, **factors, **rest, **node.attributes))


def _part(layer: Node, name: str, start: int, count: int) -> Node:
    parts = {
        role: folding.folded(ops.sliced(layer.inputs[role], 0, start, count))
        for role in layer.inputs.keys() - {"x"}
    }
    w = ops.constant(parts["w"].data, parts["w"].dtype)
    names, weights = layer.name.split(SEPARATOR), weights_of(layer).name.split(SEPARATOR)
    if len(names) == len(weights):
        w = ops.constant(w.data, w.dtype, weights[names.index(name)])
    return ops.make(layer.op, layer.dtype, name, x=layer.x, w=w, bias=parts.get("bias"))
