"""Int8 stays int8 between convolutions, and a transformer's streams stay float."""

import numpy as np

from graph_support.building import conv, operators, weights
from graph_support.quantizing import apply, batched, dense, nodes, quantized
from plugdnn.graph import ops


def relu(x):
    return apply("relu(x0)", x)


def floats(model):
    """The kinds of the nodes that write floats, but for the output."""
    working = (node for node in model.graph.nodes[:-1] if node.op in operators(model))
    return [node.op for node in working if node.dtype.is_float]


def test_residuals_and_pooling(rng):
    y = ops.make("pool", x=relu(conv(rng, batched(3, 8, 8), 16)), kind="max", size=2)
    for shortcut in conv(rng, y, 16, 1), None:
        y = relu(apply("x0 + x1", conv(rng, relu(conv(rng, y, 16)), 16), shortcut or y))
    int8 = quantized(rng, dense(rng, ops.reduce(y, "mean", (2, 3)), 8))
    assert not floats(int8) and int8.exact
    assert operators(int8)["elementwise"] == 1  # the input's quantisation
    (pool,) = nodes(int8, "pool")
    assert pool.dtype == pool.x.dtype and (pool.dtype.name, pool.dtype.zero_point) == ("quint8", 0)


def test_resizing_concatenation_and_batch_norms(rng):
    skip = relu(conv(rng, batched(3, 8, 8), 8))
    y = relu(conv(rng, ops.make("pool", x=skip, kind="average", size=2), 8))
    y = ops.make("resize", x=y, size=8, mode="linear", coordinates="half_pixel")
    y = ops.concat([skip, y], 1)
    y = relu(apply("x0 * x1 + x2", y, weights(rng, 16, 1, 1), weights(rng, 16, 1, 1)))
    int8 = quantized(rng, conv(rng, y, 8))
    assert not floats(int8)
    assert [part.op for part in nodes(int8, "concat")[0].inputs.values()] == ["conv", "resize"]
    assert [len(node.inputs) for node in nodes(int8, "elementwise")] == [1, 3]


def test_a_shortcut_after_the_activation(rng):
    y = apply("silu(x0)", conv(rng, batched(3, 8, 8), 16))
    first, second = (ops.sliced(y, 1, start, 8) for start in (0, 8))
    last = apply("x0 + x1", second, apply("silu(x0)", conv(rng, second, 8)))
    assert not floats(quantized(rng, conv(rng, ops.concat([first, second, last], 1), 8)))


def test_only_a_gate_itself_is_float(rng):
    y = apply("silu(x0)", conv(rng, batched(3, 8, 8), 16))
    gate = apply("sigmoid(x0)", conv(rng, ops.reduce(y, "mean", (2, 3), keepdims=True), 16, 1))
    assert floats(quantized(rng, conv(rng, apply("x0 * x1", y, gate), 8))) == ["conv"]


def test_a_float_layer_does_not_spread(rng):
    y = relu(conv(rng, batched(3, 8, 8), 16))
    for _ in range(2):
        y = relu(apply("x0 + x1", conv(rng, relu(conv(rng, y, 16)), 16), y))
    y = ops.make("conv", None, "head", x=y, w=weights(rng, 8, 16, 1, 1))
    assert floats(quantized(rng, y, keep_float="head")) == ["conv"]


def test_a_stream_with_outliers_stays_float(rng):
    y = conv(rng, batched(3, 8, 8), 16, bias=ops.constant(np.float32([2000, *[0] * 15])))
    normal = ops.make("normalize", x=y, kind="instance")
    assert list(quantized(rng, conv(rng, normal, 8)).report.float_tensors.values()) == [
        "has outliers"
    ]


def test_a_transformer_block(rng):
    x = batched(12, 32)
    y = ops.make("normalize", x=x, kind="layer")
    q, k, v = (
        ops.permute(ops.reshape(dense(rng, y, 32), (-1, 12, 2, 16)), (0, 2, 1, 3)) for _ in "qkv"
    )
    y = ops.permute(ops.make("attention", q=q, k=k, v=v, scale=0.25), (0, 2, 1, 3))
    x = apply("x0 + x1", x, dense(rng, ops.reshape(y, x.shape), 32))
    y = apply("gelu(x0)", dense(rng, ops.make("normalize", x=x, kind="layer"), 64))
    int8 = quantized(rng, apply("x0 + x1", x, dense(rng, y, 32)))
    assert operators(int8) == {"normalize": 2, "attention": 1, "inner_product": 4}
    assert floats(int8) == ["inner_product"] * 2  # q, k and v; and the stream
