"""Small graphs for tests, and an interpreter that uses neither the passes nor the schedule."""

from collections import Counter

import numpy as np

import plugdnn as dnn
from plugdnn.graph import folding, ops
from plugdnn.graph.execution.arguments import solve_sizes
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.ir import Graph, in_order
from plugdnn.graph.sizes import symbol


def graph_of(*outputs):
    inputs = sorted((n for n in in_order(outputs) if n.op == "input"), key=lambda n: n.name)
    return Graph(tuple(inputs), {f"y{i}": node for i, node in enumerate(outputs)})


def weights(rng, *shape):
    return ops.constant((rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f4"))


def conv(rng, x, channels, size=3, **more):
    w = weights(rng, channels, x.shape[1] // more.get("groups", 1), *[size] * (x.rank - 2))
    return ops.make(
        "conv", x=x, w=w, **{"bias": weights(rng, channels), "padding": size // 2} | more
    )


def linear(rng, x, channels):
    product = ops.matmul(x, ops.transpose(weights(rng, channels, x.shape[-1])))
    return ops.elementwise("x0 + x1", product, weights(rng, channels))


def every_operator(rng):
    """Every operator between the layers, at open sizes."""
    x = ops.graph_input("x", (symbol("n"), 16, 6, symbol("w")), "float32")
    x = ops.make("pool", x=conv(rng, x, 32), kind="max", size=3, stride=1, padding=1)
    x = ops.make("resize", x=x, size=(4, x.shape[3] * 2), mode="linear", coordinates="half_pixel")
    x = ops.make("normalize", x=x, kind="group", groups=4)
    q = linear(rng, ops.permute(x, (0, 2, 3, 1)), 16)
    y = ops.make("attention", q=q, k=q, v=q, scale=0.25)
    places = ops.elementwise("x0 % 5", ops.arange(y.shape[2]))
    y = ops.elementwise("x0 + x1", y, ops.make("gather", indices=places, table=weights(rng, 5, 16)))
    return graph_of(ops.make("softmax", x=ops.reduce(y, "mean", [1]), axis=-1))


def fake_quantised(x, dtype):
    return ops.convert(ops.convert(x, dtype), x.dtype)


def quantised_weights(w):
    scale = np.abs(w.data).reshape(len(w.data), -1).max(1) / 127
    levels = dnn.relayout(w.data, dtype=dnn.qint8(scale))
    return ops.convert(ops.constant(levels.numpy(), levels.dtype), dnn.float32)


def random_inputs(graph, rng, **sizes):
    return [
        rng.standard_normal(Sizes(sizes).of(node.shape)).astype(node.dtype.unpacked)
        for node in graph.inputs
    ]


def operators(model):
    """How many nodes of each kind do work."""
    idle = ("input", "constant", "reshape", "permute", "slice", "broadcast")
    return Counter(node.op for node in model.graph.nodes if node.op not in idle)


def interpret(graph, arrays):
    sizes = Sizes(solve_sizes(graph.inputs, [array.shape for array in arrays], {}))
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        if node.op != "input":
            attributes = {name: sizes.of(value) for name, value in node.attributes.items()}
            values[node] = _value(
                node, [values[n] for n in node.inputs.values()], attributes, sizes
            )
    return [values[node] for node in graph.outputs.values()]


def _value(node, inputs, given, sizes):
    match node.op:
        case "constant" | "arange" | "sizes":
            return folding.leaf_values(node, sizes.values)
        case "reshape":
            return inputs[0].reshape(given["shape"])
        case "permute":
            return inputs[0].transpose(given["axes"])
        case "slice":
            return inputs[0].take(
                given["start"] + given["step"] * np.arange(given["count"]), given["axis"]
            )
        case "broadcast":
            return np.broadcast_to(inputs[0], given["shape"])
        case "reinterpret":
            return inputs[0]
        case "concat":
            return np.concatenate(inputs, given["axis"])
        case "pad":
            fill = {"constant_values": given["value"]} if given["mode"] == "constant" else {}
            return np.pad(inputs[0], given["padding"], given["mode"], **fill)
    if ops.is_convert(node) and node.x.is_constant:
        return folding.real_values(node.x).astype(node.dtype.unpacked)
    tensors = {
        role: dnn.Tensor(np.asarray(array), dtype=each.dtype)
        for (role, each), array in zip(node.inputs.items(), inputs, strict=True)
    }
    ordered = [tensors.pop(role) for role in node.inputs] if node.op == "elementwise" else []
    return dnn.operator(node.op)(
        *ordered, **tensors, **given, out_dtype=node.dtype, algo="reference.*"
    ).numpy()


def assert_close(actual, expected, tolerance=1e-4):
    actual = actual if isinstance(actual, tuple | list) else [actual]
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        error = np.linalg.norm(got.astype("f8") - wanted)
        assert error <= tolerance * max(np.linalg.norm(wanted.astype("f8")), 1)


def checked(rng, *outputs, tolerance=1e-4, **sizes):
    """The optimised model, once it is seen to give what the graph means."""
    graph = graph_of(*outputs)
    model, arrays = dnn.Model.from_graph(graph), random_inputs(graph, rng, **sizes)
    assert_close(model(*arrays), interpret(graph, arrays), tolerance)
    return model
