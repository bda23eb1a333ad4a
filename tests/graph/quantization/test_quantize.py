"""What a user of dnn.quantize sees."""

import numpy as np

import plugdnn as dnn
from graph_support.building import assert_close, conv, graph_of
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol


def test_a_small_network_becomes_int8(rng):
    x = ops.graph_input("x", (symbol("n"), 3, 8, 8), "float32")
    y = conv(rng, ops.elementwise("relu(x0)", conv(rng, x, 16)), 8)
    model, data = dnn.Model.from_graph(graph_of(y)), rng.standard_normal((32, 3, 8, 8), np.float32)
    int8 = dnn.quantize(model, [data])
    assert int8.report.int8_share == 1 and int8.exact
    assert_close(int8(data), [model(data)], 0.03)
