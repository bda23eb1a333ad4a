"""The fused and quantised nodes that ONNX Runtime's tools write, as the nodes that they replace."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn import ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.onnx.call import MICROSOFT, Call, Unsupported, fixed, imports
from plugdnn.onnx.operators import layers, pooling, quantised
from plugdnn.onnx.operators.norms import normalize
from plugdnn.onnx.operators.views import split
from plugdnn.onnx.scales import QuantisedWeights, in_groups

# Each with the defaults of its parameters.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "Relu": ("relu", ()),
    "Tanh": ("tanh", ()),
    "Sigmoid": ("sigmoid", ()),
    "Softplus": ("softplus", ()),
    "HardSwish": ("hardswish", ()),
    "LeakyRelu": ("leaky_relu", (0.01,)),
    "Elu": ("elu", (1.0,)),
    "HardSigmoid": ("hardsigmoid", (0.2, 0.5)),
    "Clip": ("clip", (-math.inf, math.inf)),
}

imports("QuantizeLinear", domain=MICROSOFT)(quantised.quantize_linear)
imports("DequantizeLinear", domain=MICROSOFT)(quantised.dequantize_linear)
imports("QLinearConv", domain=MICROSOFT)(quantised.qlinear_conv)


def _plus(call: Call, x: Node, other: Node | None) -> Node:
    return x if other is None else call.compute("x0 + x1", x, other, dtype=x.dtype)


def _activated(call: Call, x: Node, given: list[float | None]) -> Node:
    if not (name := call.get("activation")):
        return x
    if name not in _ACTIVATIONS:
        raise Unsupported(f"plugdnn does not know the fused activation {name!r:.40}")
    function, defaults = _ACTIVATIONS[name]
    numbers = (
        d if n is None else float(n) for d, n in zip(defaults, [*given, None, None], strict=False)
    )
    return call.compute(f"{function}({', '.join(['x0', *map(str, numbers)])})", x)


@imports("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(call: Call) -> Node:
    function = "gelu_tanh" if call.op_type == "FastGelu" else "gelu"
    return call.compute(f"{function}(x0)", _plus(call, call.x, call.optional(1)))


@imports("QuickGelu", domain=MICROSOFT)
def _quick_gelu(call: Call) -> Node:
    return call.compute(f"silu(x0, {float(call.get('alpha', 1.702))})", call.x)


@imports("FusedConv", domain=MICROSOFT)
def _fused_conv(call: Call) -> Node:
    y = layers.convolve(call, call.x, call.input(1), call.optional(2))
    return _activated(call, _plus(call, y, call.optional(3)), call.get("activation_params", []))


@imports("FusedGemm", domain=MICROSOFT)
def _fused_gemm(call: Call) -> Node:
    y = layers.gemm(call, call.x, call.input(1), call.optional(2))
    return _activated(call, y, [call.get("activation_alpha"), call.get("activation_beta")])


@imports("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(call: Call) -> Node:
    factors = []
    for x, side in zip(call.inputs, "AB", strict=True):
        if call.get(f"transBatch{side}"):
            x = ops.permute(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        factors.append(ops.transpose(x) if call.get(f"trans{side}") and x.rank > 1 else x)
    y, alpha = layers.multiply(call, *factors), float(call.get("alpha", 1))
    return y if alpha == 1 else call.compute("x0 * x1", y, alpha)


@imports("SimplifiedLayerNormalization")  # ONNX Runtime puts this one in the default domain.
def _simplified_layer_norm(call: Call) -> Node:
    return ops.convert(normalize(call, call.x, call.input(1), None, "rms"), call.input(1).dtype)


@imports("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_layer_norm(call: Call) -> tuple[Node | None, ...]:
    is_rms = "Simplified" in call.op_type
    total = _plus(call, _plus(call, call.x, call.optional(3 if is_rms else 4)), call.input(1))
    shift = None if is_rms else call.optional(3)
    y = normalize(call, total, call.input(2), shift, "rms" if is_rms else "layer", 1e-12)
    return y, None, None, total


@imports("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_layer_norm(call: Call) -> tuple[Node, Node, Node]:
    tokens = call.x
    places = call.optional(8) or ops.arange(tokens.shape[1])
    total = call.make("gather", indices=tokens, table=call.input(2))
    total = _plus(call, total, call.make("gather", indices=places, table=call.input(3)))
    if call.has(1):
        total = _plus(call, total, call.make("gather", indices=call.input(1), table=call.input(4)))
    if call.has(7):
        lengths = ops.reduce(call.compute("x0 == 1", call.input(7)), "sum", [1], name=call.name)
    else:
        lengths = ops.broadcast(ops.constant(np.int32(0)), tokens.shape[:1])
    y = normalize(call, total, call.input(5), call.input(6), "layer", 1e-12)
    return y, ops.convert(lengths, dnn.int32), total


@imports("Attention", domain=MICROSOFT)
def _attention(call: Call) -> Node:
    if call.has(4) or call.get("do_rotary"):
        raise Unsupported("plugdnn lacks its forms with a past or rotary embeddings")
    packed = _plus(call, layers.multiply(call, call.x, call.input(1)), call.optional(2))
    sizes = call.get("qkv_hidden_sizes") or [packed.shape[-1] // 3] * 3
    return _attend(call, split(call, packed, 2, sizes), call.optional(3), call.optional(5))


@imports("QAttention", domain=MICROSOFT)
def _quantised_attention(call: Call) -> Node:
    if call.has(8) or call.get("do_rotary"):
        raise Unsupported("plugdnn lacks its forms with a past or rotary embeddings")
    sums = quantised.integer_product(
        call, call.x, call.input(1), call.optional(6), call.optional(7)
    )
    packed = _plus(call, _scaled(call, sums, call.input(3), call.input(4)), call.input(2))
    return _attend(
        call, split(call, packed, 2, [packed.shape[-1] // 3] * 3), call.optional(5), None
    )


@imports("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: Call) -> Node:
    qkv = [call.input(index) for index in range(3) if call.has(index)]
    if [each.rank for each in qkv] != [3, 3, 3] or call.has(6):
        raise Unsupported("plugdnn lacks its packed forms, and those with a past")
    if bias := call.optional(3):
        biases = split(call, bias, 0, [each.shape[2] for each in qkv])
        qkv = [_plus(call, *pair) for pair in zip(qkv, biases, strict=True)]
    return _attend(call, qkv, call.optional(4), call.optional(5))


def _attend(call: Call, qkv: list[Node], keys_seen: Node | None, bias: Node | None) -> Node:
    """On (batch, length, heads * head size). `keys_seen` is a mask, or each sequence's length."""
    heads = call["num_heads"]
    q, k, v = (
        ops.transpose(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2) for x in qkv
    )
    if is_causal := bool(call.get("unidirectional")):
        call.require_equal(q.shape[2], k.shape[2], "the lengths of a causal attention")
    if keys_seen is not None:
        if keys_seen.rank == 1:
            call.require_equal(keys_seen.size, q.shape[0], "the number of lengths and the batch")
            lengths = ops.reshape(keys_seen, (keys_seen.size, 1))
            keys_seen = call.compute("x0 < x1", ops.arange(k.shape[2]), lengths)
        if keys_seen.rank > 3:
            raise Unsupported("plugdnn lacks its masks of four axes")
        ones = (1,) * (4 - keys_seen.rank)
        keys_seen = ops.reshape(keys_seen, (keys_seen.shape[0], *ones, *keys_seen.shape[1:]))
        hidden = float(call.get("mask_filter_value", -10000))
        bias = _plus(call, call.compute("where(x0 > 0, 0.0, x1)", keys_seen, hidden), bias)
    scale = call.get("scale") or 1 / math.sqrt(fixed(q.shape[3], "the head size"))
    y = call.make("attention", q=q, k=k, v=v, mask=bias, scale=scale, causal=is_causal)
    return ops.reshape(ops.transpose(y, 1, 2), (*qkv[0].shape[:2], qkv[2].shape[2]))


def _scaled(call: Call, sums: Node, a_scale: Node, b_scale: Node) -> Node:
    real = call.float_forms.get(sums) or ops.convert(sums, dnn.float32)
    return call.compute(
        "x0 * x1", real, call.compute("x0 * x1", a_scale, b_scale), dtype=b_scale.dtype
    )


@imports("MatMulIntegerToFloat", domain=MICROSOFT)
def _matmul_integer_to_float(call: Call) -> Node:
    sums = quantised.integer_product(
        call, call.x, call.input(1), call.optional(4), call.optional(5)
    )
    return _plus(call, _scaled(call, sums, call.input(2), call.input(3)), call.optional(6))


@imports("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_quantize_matmul(call: Call) -> Node:
    a, scale, zero_point = quantised.dynamically_quantised(call, call.x)
    sums = quantised.integer_product(call, a, call.input(1), zero_point, call.optional(3))
    return _plus(call, _scaled(call, sums, scale, call.input(2)), call.optional(4))


@imports("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(call: Call) -> Node:
    """`accuracy_level` only allows less precise sums, so it is not read."""
    bits, block, rows = call.get("bits", 4), call["block_size"], call["N"]
    if bits not in (2, 4, 8) or call.has(4):
        raise Unsupported("plugdnn lacks its forms with other bits, or with reordered groups")

    def unpacked(packed: NDArray[Any]) -> Any:
        parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(parts, -1).reshape(rows, -1)

    scales, name = call.array(2).reshape(rows, -1), call.input(1).name
    zero_points = call.array(3) if call.has(3) else np.full(scales.shape, 2.0 ** (bits - 1))
    if zero_points.dtype == np.uint8:
        zero_points = unpacked(zero_points)[:, : scales.shape[1]]
    zero_points = zero_points.reshape(scales.shape).astype(np.float32)
    levels = unpacked(call.array(1)).reshape(rows, scales.shape[1] * block)[:, : call["K"]]
    weights = QuantisedWeights(levels, scales, zero_points)
    if w := in_groups(weights, dnn.quint8 if bits == 8 else dnn.quint4, block, name):
        w = ops.convert(w, call.x.dtype)
    else:
        groups = np.arange(levels.shape[1]) // block
        w = ops.constant((levels - zero_points[:, groups]) * scales[:, groups], call.x.dtype, name)
    return _plus(call, layers.multiply(call, call.x, ops.transpose(w)), call.optional(5))


@imports("QGemm", domain=MICROSOFT)
def _qgemm(call: Call) -> Node:
    a = quantised.dequantised(call, 0)
    b = quantised.dequantised(call, 3, axis=0 if call.get("transB") else 1)
    y = layers.gemm(call, a, b, None)
    if bias := quantised.integer_bias(call, 6, (1, 4)):
        alpha = float(call.get("alpha", 1))
        y = _plus(call, y, bias if alpha == 1 else call.compute("x0 * x1", bias, alpha))
    return quantised.quantised(call, y, 7, call.x.dtype) if call.has(7) else y


@imports("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _qlinear_binary(call: Call) -> Node:
    text = "x0 + x1" if call.op_type == "QLinearAdd" else "x0 * x1"
    y = call.compute(text, quantised.dequantised(call, 0), quantised.dequantised(call, 3))
    return quantised.quantised(call, y, 6, call.x.dtype)


@imports("QLinearWhere", domain=MICROSOFT)
def _qlinear_where(call: Call) -> Node:
    choices = quantised.dequantised(call, 1), quantised.dequantised(call, 4)
    y = call.compute("where(x0, x1, x2)", call.x, *choices)
    return quantised.quantised(call, y, 7, call.input(1).dtype)


@imports("QLinearSigmoid", "QLinearLeakyRelu", domain=MICROSOFT)
def _qlinear_activation(call: Call) -> Node:
    leaky = f"leaky_relu(x0, {float(call.get('alpha', 0.01))})"
    y = call.compute(
        leaky if "Leaky" in call.op_type else "sigmoid(x0)", quantised.dequantised(call, 0)
    )
    return quantised.quantised(call, y, 3, call.x.dtype)


@imports("QLinearSoftmax", domain=MICROSOFT)
def _qlinear_softmax(call: Call) -> Node:
    x = quantised.dequantised(call, 0)
    axis = call.axis(x.rank, -1)
    rows = x if call["opset"] >= 13 else ops.reshape(x, (*x.shape[:axis], -1))
    y = ops.reshape(call.make("softmax", x=rows, axis=axis), x.shape)
    return quantised.quantised(call, y, 3, call.x.dtype)


@imports("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def _qlinear_pool(call: Call) -> Node:
    x, is_last = quantised.dequantised(call, 0), call.get("channels_last")
    x = ops.permute(x, (0, -1, *range(1, x.rank - 1))) if is_last else x
    y = (pooling.global_pool if "Global" in call.op_type else pooling.pool)(call, x, "average")
    y = ops.permute(y, (0, *range(2, y.rank), 1)) if is_last else y
    return quantised.quantised(call, y, 3, call.x.dtype)


@imports("QLinearConcat", domain=MICROSOFT)
def _qlinear_concat(call: Call) -> Node:
    if len(call.values) < 5 or len(call.values) % 3 != 2:
        raise ShapeError("it takes a scale and a zero point, and then three inputs for each part.")
    parts = [quantised.dequantised(call, index) for index in range(2, len(call.values), 3)]
    y = ops.concat(parts, call["axis"], call.name)
    return quantised.quantised(call, y, 0, call.input(2).dtype)
