"""Normalisation and softmax."""

from __future__ import annotations

from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.torch.importer.converter import AtenCall, axis_in, converts, fixed, require


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    call: AtenCall,
    x: Node,
    weight: Any,
    bias: Any,
    mean: Node,
    variance: Node,
    _: Any,
    epsilon: float,
) -> list[Node]:
    given: list[Any] = [weight or 1.0, bias or 0.0, mean, variance]
    real = dnn.float64 if x.dtype.bits == 64 else dnn.float32
    if all(each.is_constant for each in given if isinstance(each, Node)):
        w, b, m, v = (np.asarray(getattr(each, "data", each), np.float64) for each in given)
        with np.errstate(all="ignore"):
            gain = w / np.sqrt(v + fixed(epsilon))
            scale, shift = ops.constant(gain, real), ops.constant(b - m * gain, real)
    else:
        scale = call.compute("x0 / sqrt(x1 + x2)", given[0], variance, epsilon, dtype=real)
        shift = call.compute("x0 - x1 * x2", given[1], mean, scale, dtype=real)
    scale, shift = (ops.reshape(each, (-1, *(1,) * (x.rank - 2))) for each in (scale, shift))
    return [call.compute("x0 + x1", call.compute("x0 * x1", x, scale), shift)]


@converts("batch_norm native_batch_norm")
def _batch_norm_of_any_mode(
    call: AtenCall, x: Node, weight: Any, bias: Any, mean: Any, variance: Any, training: bool,
    momentum: Any, epsilon: float, *_: Any,
) -> list[Node] | Node:  # fmt: skip
    if not training:
        (y,) = _batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon)
    else:
        require(mean is None)
        (y,) = _batch_statistics(call, x, weight, bias, training, momentum, epsilon)
    return y if call.operator == "batch_norm" else [y]


@converts("_native_batch_norm_legit.no_stats")
def _batch_statistics(
    call: AtenCall, x: Node, weight: Any, bias: Any, training: bool, _: Any, epsilon: float
) -> list[Node]:
    """PyTorch writes an instance norm as this, of one sample that has all the channels."""
    require(training and x.shape[0] == 1)
    return [_normalize(call, x, weight, bias, epsilon, kind="instance")]


@converts("instance_norm")
def _instance_norm(
    call: AtenCall, x: Node, weight: Any, bias: Any, mean: Any, variance: Any, own_statistics: bool,
    momentum: Any, epsilon: float, _: Any,
) -> Node:  # fmt: skip
    if not own_statistics:
        return _batch_norm(call, x, weight, bias, mean, variance, momentum, epsilon)[0]
    require(mean is None)
    return _normalize(call, x, weight, bias, epsilon, kind="instance")


def _normalize(
    call: AtenCall, x: Node, weight: Any, bias: Any, epsilon: float, **kind: Any
) -> Node:
    require(x.size != 0)
    return call.make("normalize", x=x, weight=weight, bias=bias, epsilon=fixed(epsilon), **kind)


@converts("layer_norm native_layer_norm")
def _layer_norm(
    call: AtenCall, x: Node, shape: list[Any], weight: Any, bias: Any, epsilon: float, *_: Any
) -> list[Node] | Node:
    y = _normalize(call, x, weight, bias, epsilon, kind="layer", axis=-len(shape))
    return y if call.operator == "layer_norm" else [y]


@converts("rms_norm")
def _rms_norm(
    call: AtenCall, x: Node, shape: list[Any], weight: Any, epsilon: float | None
) -> Node:
    if epsilon is None:  # That of the type in which PyTorch computes
        epsilon = float(np.finfo(np.float64 if x.dtype.bits == 64 else np.float32).eps)
    return _normalize(call, x, weight, None, epsilon, kind="rms", axis=-len(shape))


@converts("group_norm")
def _group_norm(
    call: AtenCall, x: Node, groups: int, weight: Any, bias: Any, epsilon: float, _: Any
) -> Node:
    return _normalize(call, x, weight, bias, epsilon, kind="group", groups=fixed(groups))


@converts("softmax _softmax log_softmax _log_softmax")
def _softmax(call: AtenCall, x: Node, axis: int, _: Any) -> Node:
    require(x.size != 0)
    x = x if x.dtype.is_float else ops.convert(x, call.dtype)
    return call.make("softmax", x=x, axis=axis_in(x, axis), log="log" in call.operator)
