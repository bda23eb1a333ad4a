"""Fold a constant scale or shift for each channel, as of a batch norm, into the layer before it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from plugdnn.graph import folding, ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import Term, as_call, through_views

Vector = NDArray[Any]


@through_views
def fold(node: Node, is_only_use: IsOnlyUse) -> Node | None:
    name, terms = as_call(node)
    if name not in ("add", "sub", "mul", "div") or not node.dtype.is_float:
        return None
    for layer, other in [terms, terms[::-1]] if name in ("add", "mul") else [terms]:
        if not isinstance(layer, Node) or layer.shape != node.shape or not is_only_use(layer):
            continue
        axes = _channel_axes(layer)
        if axes and (values := _along(other, layer, axes)) is not None:
            if name in ("add", "sub"):
                folded: Node | None = _shifted(layer, values if name == "add" else -values)
            else:
                with np.errstate(divide="ignore"):
                    folded = _scaled(layer, values if name == "mul" else 1 / values)
            if folded is not None:
                return folded.with_dtype(node.dtype)
    return None


def _channel_axes(layer: Node) -> range:
    """Those that its bias runs along. There are none if nothing can be folded into it."""
    bias = layer.inputs.get("bias")
    if not layer.dtype.is_float or (bias and not (bias.is_constant and bias.dtype.is_float)):
        return range(0)
    if layer.op == "normalize" and layer["activation"] is None:
        return (
            range(layer["axis"], layer.rank) if layer["kind"] in ("layer", "rms") else range(1, 2)
        )
    if (
        layer.op not in ("conv", "conv_transpose", "inner_product")
        or layer["post_ops"]
        or (bias and bias.rank != 1)
    ):
        return range(0)
    return range(layer.rank - 1, layer.rank) if layer.op == "inner_product" else range(1, 2)


def _along(term: Term, layer: Node, axes: range) -> Vector | None:
    """A constant's values, if it varies only along these axes."""
    if isinstance(term, Node) and not (term := _unfolded(term)).is_constant:
        return None
    values = np.array(
        folding.real_values(term) if isinstance(term, Node) else term, np.float64, ndmin=layer.rank
    )
    shape = [size for axis in axes if isinstance(size := layer.shape[axis], int)]
    if len(shape) != len(axes) or any(
        n != 1 for axis, n in enumerate(values.shape) if axis not in axes
    ):
        return None
    return np.broadcast_to(values.reshape(values.shape[axes.start : axes.stop]), shape)


def _unfolded(node: Node) -> Node:
    """Seeing through a view leaves views of constants."""
    if node.op in ("permute", "reshape"):
        return folding.folded(node.with_inputs(x=_unfolded(node.x)))
    return node


def _constant(values: Vector, layer: Node, like: Node | None) -> Node:
    return ops.constant(
        values.astype(np.float64 if layer.dtype.bits == 64 else np.float32),
        name=like.name if like else "",
    )


def _shifted(layer: Node, shift: Vector) -> Node:
    bias = layer.inputs.get("bias")
    return layer.with_inputs(
        bias=_constant(shift + (bias.data.astype(np.float64) if bias else 0), layer, bias)
    )


def _scaled(layer: Node, scale: Vector) -> Node | None:
    role = "weight" if layer.op == "normalize" else "w"
    w, bias = layer.inputs.get(role), layer.inputs.get("bias")
    if (w and not (w.is_constant and w.dtype.is_float)) or not np.isfinite(scale).all():
        return None
    if w is None or layer.op == "normalize":
        scaled = _constant(scale * (w.data.astype(np.float64) if w else 1), layer, w)
    elif "z" in layer.inputs:
        return None
    else:
        factors = scale.reshape(-1, 1)
        if layer.op == "conv_transpose":  # The weights are (C, OC / groups, ...).
            factors = scale.reshape(layer["groups"], -1).repeat(len(w.data) // layer["groups"], 0)
        factors = factors.reshape(*factors.shape, *(1,) * (w.rank - 2))
        real = np.float64 if w.dtype.bits == 64 else np.float32
        with np.errstate(over="ignore"):
            scaled = ops.constant(w.data * factors.astype(real), w.dtype, w.name)
        if not np.isfinite(scaled.data).all():  # as in float16
            return None
    layer = layer.with_inputs(**{role: scaled})
    return (
        layer.with_inputs(bias=_constant(bias.data.astype(np.float64) * scale, layer, bias))
        if bias
        else layer
    )
