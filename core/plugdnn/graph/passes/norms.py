"""Recognise layer, RMS and group norm where an exporter wrote out their arithmetic.

Their weight and bias are left to the affine pass.
"""

from __future__ import annotations

import numpy as np

from plugdnn.graph import ops
from plugdnn.graph.ir import IsOnlyUse, Node
from plugdnn.graph.passes.matching import as_call, function_of, sampled

_VARIANCES = (0.0, *np.logspace(-14, 30, 45).tolist())
_VALUES = (*(-v for v in _VARIANCES), *_VARIANCES)


def recognise_layer_norm(node: Node, _: IsOnlyUse) -> Node | None:
    """centred / sqrt(mean(centred^2) + epsilon), where RMS norm leaves out the centring."""
    name, terms = as_call(node)
    tensors = [term for term in terms if isinstance(term, Node)]
    if name not in ("mul", "div") or len(tensors) != 2 or not node.dtype.is_float:
        return None
    for centred, factor in [tensors, tensors[::-1]] if name == "mul" else [tensors]:
        variance = factor
        while variance.op == "elementwise" and len(variance.inputs) == 1:
            variance = variance.x
        if (
            not _is_mean(variance)
            or centred.shape != node.shape
            or not _is_square(variance.x, centred)
        ):
            continue
        if (epsilon := _epsilon(factor, variance, inverted=name == "mul")) is not None:
            return _norm(node, centred, variance["axes"], epsilon)
    return None


def _is_mean(node: object) -> bool:
    return (
        isinstance(node, Node)
        and node.op == "reduce"
        and node["kind"] == "mean"
        and bool(node["axes"])
    )


def _is_square(node: Node, x: Node) -> bool:
    function = function_of(node, x)
    return function is not None and np.allclose(
        sampled(function, _VALUES), np.square(_VALUES), 1e-7, 0
    )


def _epsilon(factor: Node, variance: Node, inverted: bool) -> float | None:
    if (function := function_of(factor, variance)) is None:
        return None
    with np.errstate(all="ignore"):
        root = sampled(function, _VARIANCES) ** (-1 if inverted else 1)
        epsilon = float(root[0] ** 2)
        is_root = np.allclose(root, np.sqrt(np.add(_VARIANCES, epsilon)), 1e-7, 0)
    return epsilon if is_root and epsilon < 1e30 else None


def _norm(node: Node, centred: Node, axes: tuple[int, ...], epsilon: float) -> Node:
    x, kind = centred, "rms"
    match as_call(centred):
        case "sub", [Node() as source, Node() as mean] if _is_mean(mean):
            if mean.x is source and mean["axes"] == axes:
                x, kind = source, "layer"
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    norm = ops.make(
        "normalize",
        node.dtype,
        node.name,
        x=ops.permute(x, order),
        kind=kind,
        axis=-len(axes),
        epsilon=epsilon,
    )
    return ops.permute(norm, np.argsort(order).tolist())


def recognise_group_norm(node: Node, _: IsOnlyUse) -> Node | None:
    """Instance norm between a reshape to (N, groups, ...) and one back."""
    if node.op != "reshape" or (norm := node.x).op != "normalize" or norm.x.op != "reshape":
        return None
    x, affine = norm.x.x, {role: each for role, each in norm.inputs.items() if role != "x"}
    if x.shape != node.shape or min(x.rank, norm.rank) < 2 or norm.shape[0] != x.shape[0]:
        return None
    channels, groups = x.shape[1], norm.shape[1]
    if (
        not isinstance(channels, int)
        or not isinstance(groups, int)
        or not groups
        or channels % groups
    ):
        return None
    is_instance = norm["kind"] == "instance" or (
        norm["kind"] == "group" and norm["groups"] == groups
    )
    if not is_instance and ((norm["kind"], norm["axis"]) != ("layer", 2) or affine):
        return None
    if "z" in affine or not all(each.is_constant for each in affine.values()):
        return None
    repeated = {
        r: ops.constant(n.data.repeat(channels // groups), name=n.name) for r, n in affine.items()
    }
    return ops.remake(norm, x=x, **repeated, kind="group", groups=groups)


RULES = (recognise_layer_norm, recognise_group_norm)
