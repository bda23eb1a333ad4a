"""Quantised networks whose layers a device may fuse."""

import numpy as np

import plugdnn as dnn
from graph_support.building import graph_of
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol

RELU = dnn.Eltwise("relu")


def stem_graph(rng, x_dtype, activation=RELU, largest_bias=5000, keeps_sums=False):
    x = ops.graph_input("x", (symbol("n"), 3, symbol("h"), symbol("w")), "float32")
    scales = rng.uniform(0.001, 0.002, 64)
    w = ops.constant(rng.integers(-127, 128, (64, 3, 7, 7)), dnn.qint8(scales, axis=0))
    bias = ops.constant(np.linspace(-largest_bias, largest_bias, 64).astype(np.int32))
    window = {"stride": 2, "padding": 3, "post_ops": (activation,)}
    levels = ops.convert(x, x_dtype)
    conv = ops.make("conv", dnn.quint8(0.04, 9), x=levels, w=w, bias=bias, **window)
    pool = ops.make("pool", x=conv, kind="max", size=3, stride=2, padding=1)
    return graph_of(*(ops.convert(each, dnn.float32) for each in [pool, *[conv] * keeps_sums]))


def layer(rng, op, x, outputs, dtype, taps=1, **more):
    inputs = x.shape[1 if op == "conv" else -1]
    shape = (outputs, inputs, taps, taps) if op == "conv" else (outputs, inputs)
    scales = rng.uniform(0.7, 1.4, outputs) / (74 * taps * inputs**0.5)
    w = ops.constant(rng.integers(-127, 128, shape), dnn.qint8(scales, axis=0))
    bias = ops.constant(rng.integers(-5000, 5000, outputs, np.int32))
    return ops.make(op, dtype, x=x, w=w, bias=bias, **more)


def bottlenecks(rng, channels=(64, 256)):
    """Each block's last layer makes a pair with the next one's first."""
    image = ops.graph_input("x", (symbol("n"), channels[1], symbol("h"), symbol("w")), "float32")
    x, relu = ops.convert(image, dnn.qint8(0.03)), {"post_ops": (RELU,)}
    for block in range(3):
        y = layer(rng, "conv", x, channels[0], dnn.quint8(0.02 + block / 100), **relu)
        y = layer(rng, "conv", y, channels[0], dnn.quint8(0.02), 3, padding=1, **relu)
        x = layer(rng, "conv", y, channels[1], dnn.quint8(0.03 + block / 100), z=x, **relu)
    return graph_of(ops.convert(x, dnn.float32))


def two_stages(rng, rereads=False):
    """A ResNet's blocks that have a 1x1 layer in their shortcuts, around one that has none."""
    image = ops.graph_input("x", (symbol("n"), 64, symbol("h"), symbol("w")), "float32")
    x, relu, read = ops.convert(image, dnn.qint8(0.03)), {"post_ops": (RELU,)}, []
    for width, stride in (64, 1), (64, 1), (128, 2):
        y, z = layer(rng, "conv", x, width, dnn.quint8(0.02), **relu), x
        y = layer(rng, "conv", y, width, dnn.quint8(0.02), 3, padding=1, stride=stride, **relu)
        if x.shape[1] != 4 * width:
            z = layer(rng, "conv", x, 4 * width, dnn.qint8(0.05), stride=stride)
        x = layer(rng, "conv", y, 4 * width, dnn.quint8(0.03), z=z, **relu)
        read.append(z if stride == 1 and not read else x)
    return graph_of(*(ops.convert(each, dnn.float32) for each in (read if rereads else [x])))


def perceptrons(rng, channels=96):
    """Two blocks, with GELU, equalised channels and a float16 residual."""
    tokens = ops.graph_input("x", (symbol("n"), symbol("length"), channels), "float32")
    x = ops.convert(tokens, dnn.float16)
    for _ in range(2):
        factors = ops.constant(rng.uniform(0.3, 1, 4 * channels).astype(np.float32))
        tail = {"post_ops": (dnn.Eltwise("gelu"), "attenuate"), "binary0": factors}
        y = ops.convert(x, dnn.qint8(0.04))
        y = layer(rng, "inner_product", y, 4 * channels, dnn.quint8(0.02, 9), **tail)
        x = layer(rng, "inner_product", y, channels, dnn.float16, z=x)
    return graph_of(ops.convert(x, dnn.float32))


PAIRED = [(bottlenecks, (2, 256, 5, 7)), (perceptrons, (2, 19, 96))]
