"""Small float models with an open batch, and their quantisation."""

import numpy as np

import plugdnn as dnn
from graph_support.building import graph_of, random_inputs
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol


def batched(*shape, name="x"):
    return ops.graph_input(name, (symbol("n"), *shape), "float32")


def apply(text, *inputs):
    return ops.elementwise(text, *inputs)


def dense(rng, x, outputs, name="", w=None):
    if w is None:
        w = rng.standard_normal((outputs, x.shape[-1])) / np.sqrt(x.shape[-1])
    return ops.make("inner_product", None, name, x=x, w=ops.constant(np.float32(w)))


def model_of(*outputs):
    return dnn.Model.from_graph(graph_of(*outputs))


def quantized(rng, *outputs, error=0.04, **settings):
    """Plain int8 unless told otherwise, once it is seen to be close on new data."""
    model = model_of(*outputs)
    batches = [tuple(random_inputs(model.graph, rng, n=16)) for _ in range(4)]
    int8 = dnn.quantize(model, batches[1:], **{"tolerance": None} | settings)
    assert relative_error(int8(*batches[0]), model(*batches[0])) < error
    return int8


def relative_error(actual, expected):
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


def precisions(model):
    return {layer.name: layer.precision for layer in model.report.layers}


def nodes(model, *kinds):
    return [node for node in model.graph.nodes if node.op in kinds]
