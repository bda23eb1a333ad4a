"""Normalisation."""

from __future__ import annotations

import plugdnn as dnn
from plugdnn import ArgumentError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import product
from plugdnn.onnx.call import Call, Unsupported, along, imports, wide


@imports("BatchNormalization")
def _batch_norm(call: Call) -> Node:
    if call.get("training_mode") or call.output_count > 1 or not call.get("spatial", 1):
        raise Unsupported("it is in training mode")
    x, scale, bias, mean, variance = call.inputs
    for each in scale, bias, mean, variance:
        call.require_equal(
            each.size, product(x.shape[1:2]), "the statistics' size and the channels"
        )
    factor = call.compute("x0 / sqrt(x1 + x2)", scale, variance, call["epsilon"], dtype=wide(x))
    shift = call.compute("x0 - x1 * x2", bias, mean, factor, dtype=wide(x))
    scaled = call.compute("x0 * x1", x, along(factor, 1, x.rank), dtype=wide(x))
    return call.compute("x0 + x1", scaled, along(shift, 1, x.rank), dtype=x.dtype)


@imports("LayerNormalization")
def _layer_norm(call: Call) -> tuple[Node, Node, Node]:
    y = normalize(call, call.x, call.input(1), call.optional(2), "layer")
    x = ops.convert(call.x, wide(call.x))
    axes = range(call.axis(x.rank, -1), x.rank)
    mean = ops.reduce(x, "mean", axes, True, call.name)
    variance = ops.reduce(call.compute("square(x0 - x1)", x, mean), "mean", axes, True, call.name)
    inverse = call.compute("1 / sqrt(x0 + x1)", variance, call.get("epsilon", 1e-5))
    stash = call.dtype("stash_type") if "stash_type" in call.attributes else dnn.float32
    return y, ops.convert(mean, stash), ops.convert(inverse, stash)


@imports("RMSNormalization")
def _rms_norm(call: Call) -> Node:
    return ops.convert(normalize(call, call.x, call.input(1), None, "rms"), call.input(1).dtype)


def normalize(
    call: Call, x: Node, weight: Node, bias: Node | None, kind: str, epsilon: float = 1e-5
) -> Node:
    axis = call.axis(x.rank, -1)
    y = call.make("normalize", x=x, kind=kind, axis=axis, epsilon=call.get("epsilon", epsilon))
    if all(each is None or each.shape == x.shape[axis:] for each in (weight, bias)):
        return ops.remake(y, weight=weight, bias=bias)
    y = call.compute("x0 * x1", y, ops.broadcast(weight, x.shape), dtype=x.dtype)
    return call.compute("x0 + x1", y, ops.broadcast(bias, x.shape), dtype=x.dtype) if bias else y


@imports("InstanceNormalization")
def _instance_norm(call: Call) -> Node:
    x, weight, bias = call.inputs
    return call.make(
        "normalize", x=x, weight=weight, bias=bias, kind="instance", epsilon=call["epsilon"]
    )


@imports("GroupNormalization")
def _group_norm(call: Call) -> Node:
    x, weight, bias = call.inputs
    if (groups := call["num_groups"]) < 1:
        raise ArgumentError(f"num_groups must be positive; got {groups}.")
    if call.opset < 21:  # It had a weight and a bias for each group.
        each_channel = groups, x.shape[1] // groups
        weight, bias = (
            ops.reshape(ops.broadcast(ops.reshape(each, (groups, 1)), each_channel), x.shape[1:2])
            for each in (weight, bias)
        )
    given = {"kind": "group", "groups": groups, "epsilon": call["epsilon"]}
    return call.make("normalize", x=x, weight=weight, bias=bias, **given)


@imports("LpNormalization")
def _lp_norm(call: Call) -> Node:
    x, is_euclidean = call.x, call.choice("p", 2, 1) == 2
    terms = call.compute("x0 * x0" if is_euclidean else "abs(x0)", x, dtype=wide(x))
    total = ops.reduce(terms, "sum", [call.axis(x.rank)], True, call.name)
    norm = call.compute("sqrt(x0)", total) if is_euclidean else total
    return call.compute("where(x1 == 0, 0.0, x0 / x1)", x, norm, dtype=x.dtype)


@imports("LRN")
def _local_response_norm(call: Call) -> Node:
    """The mean over neighbouring channels is a pooling, with the channels as its one axis."""
    x, size = call.x, call["size"]
    squares = call.compute("x0 * x0", x, dtype=wide(x))
    pixels = ops.transpose(ops.reshape(squares, (*x.shape[:2], product(x.shape[2:]))))
    padding = [((size - 1) // 2, size // 2)]
    mean = call.make("pool", x=pixels, kind="average", size=[size], stride=1, padding=padding)
    mean = ops.reshape(ops.transpose(mean), x.shape)
    numbers = call["bias"], call["alpha"], -call["beta"]
    return call.compute("x0 * (x2 + x3 * x1) ** x4", x, mean, *numbers, dtype=x.dtype)
