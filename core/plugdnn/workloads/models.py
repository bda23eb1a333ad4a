"""The convolutions and products of a model, as they are once the passes have fused them."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import plugdnn as dnn
from plugdnn import loading
from plugdnn.backend import printable
from plugdnn.graph.ir import PRODUCTS, Graph, Node
from plugdnn.graph.passes import optimize
from plugdnn.graph.sizes import OpenSize, evaluate, symbols
from plugdnn.workloads.layers import Layer
from plugdnn.workloads.model_files import ModelFile, NoLayersError

_WINDOW = ("stride", "padding", "dilation", "groups")


def input_sizes(
    file: ModelFile, inputs: Sequence[Node], batch: int | None = None
) -> dict[str, int]:
    return file.values([[sorted(symbols(size)) for size in each.shape] for each in inputs], batch)


def read_layers(file: ModelFile) -> list[Layer]:
    graph, sizes, unread = _graph_of(file)
    first = _at(graph.inputs[0].shape, sizes) if graph.inputs else ()
    layers = []
    for node in (node for node in graph.nodes if node.op in PRODUCTS):
        if symbols((node.shape, node.x.shape)) <= sizes.keys():
            layers.append(_layer(node, sizes, max((*first, 1)[0], 1)))
        else:
            unread.append(node.name)
    name = printable(str(file.path))
    if unread:
        cause = (
            f"{name}: {len(unread)} of {len(unread) + len(layers)} layers, from {unread[0]!r} on, "
            "have shapes that depend on data or on operators that ONNX does not know"
        )
        if not layers:
            raise dnn.ShapeError(f"{cause}. Export it with standard operators and sized inputs.")
        warnings.warn(f"{cause}. They are left out.", stacklevel=2)
    if not layers:
        raise NoLayersError(f"{name} has no convolution or matrix product.")
    return layers


def _graph_of(file: ModelFile) -> tuple[Graph, dict[str, int], list[str]]:
    """With its input sizes, and the names of the layers that could not be imported."""
    if loading.is_saved_model(file.path):
        graph = loading.load(file.path).graph
        return graph, input_sizes(file, graph.inputs), []
    from plugdnn.onnx.outline import read_outline  # Saved models need no ONNX.

    graph, unread = read_outline(file.path, lambda inputs: input_sizes(file, inputs))
    return optimize(graph), {}, unread


def _at(value: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(value, tuple):
        return tuple(_at(each, sizes) for each in value)
    return evaluate(value, sizes) if isinstance(value, OpenSize) else value


def _layer(node: Node, sizes: Mapping[str, int], batch: int) -> Layer:
    x, w = list(node.inputs.values())[:2]
    x_shape, w_shape = _at((x.shape, w.shape), sizes)
    if node.op == "inner_product":
        x_shape = math.prod(x_shape[:-1]), x_shape[-1]
    x_shape = (1,) * (len(w_shape) - len(x_shape)) + x_shape
    x_type, w_type, out_type = (each.dtype.form() for each in (x, w, node))
    name = node.name.partition(" + ")[0]  # Merged products have all their names.
    return Layer(
        name, node.op, x_shape, w_shape,
        **{key: _at(node[key], sizes) for key in _WINDOW if key in node.attributes},
        bias="bias" in node.inputs,
        residual="z" in node.inputs,
        activation=_activation(node["post_ops"]),
        rows=max(x_shape[0] // batch, 1),
        dtypes=(x_type, x_type if x_type.is_float else w_type, out_type),
    )  # fmt: skip


def _activation(post_ops: Sequence[object]) -> str | None:
    """A layer has only the activations that a name alone gives."""
    if not post_ops or not isinstance(step := post_ops[0], dnn.Eltwise):
        return None
    for name in step.name, "relu6":
        with suppress(dnn.Error):
            if dnn.Eltwise(name).steps() == step.steps():
                return name
    return None
