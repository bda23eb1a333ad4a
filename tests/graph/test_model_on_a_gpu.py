"""Streams, graphs and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import assert_close, conv, graph_of, interpret, random_inputs
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def graph():
    rng = np.random.default_rng(0)
    x = ops.graph_input("x", (symbol("n"), 32, 8, 8), "float32")
    for _ in range(5):
        x = ops.elementwise("relu(x0 + x1)", conv(rng, x, 32), x)
    return graph_of(ops.make("pool", x=x, kind="max", size=2))


@pytest.fixture
def model(graph):
    return dnn.Model.from_graph(graph, "cuda", "float16")


def test_each_library_gets_its_own_kind_back(graph, model, rng):
    import cupy
    import torch

    for place in np.asarray, torch.from_numpy, cupy.asarray, lambda x: torch.from_numpy(x).cuda():
        inputs = [random_inputs(graph, rng, n=2)[0] for _ in range(4)]
        placed = [place(x) for x in inputs]
        for x, given, result in zip(inputs, placed, [model(x) for x in placed], strict=True):
            assert (
                type(result) is type(given)
                and dnn.Tensor(result).device == dnn.Tensor(given).device
            )
            assert_close(dnn.Tensor(result).numpy(), interpret(graph, [x]), 5e-3)
    with pytest.raises(dnn.DeviceError, match="x is on cuda:0, but the model is on cpu"):
        model.to("cpu")(given)


def test_many_threads_and_streams(graph, model):
    import torch

    def serve(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = torch.randn(20, batch, 32, 8, 8, device="cuda")
            return inputs.cpu(), torch.stack([model(x) for x in inputs]).cpu()

    with ThreadPoolExecutor(6) as pool:
        served = list(pool.map(serve, [1, 2, 2, 3, 3, 3]))
    for inputs, results in served:
        assert torch.equal(results, torch.stack([model(x) for x in inputs]))


def test_inside_the_callers_capture(model):
    import torch

    x = torch.randn(2, 32, 8, 8, device="cuda")
    model(x), model(x)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        y = model(x)
    for _ in range(2):
        x.normal_()
        captured.replay()
        assert torch.equal(y, model(x))
    larger = torch.zeros(5, 32, 8, 8, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(dnn.DeviceError, match="captur"):
        x.zero_()
        model(larger)


def test_profile(model):
    steps = model.profile(np.zeros((1, 32, 8, 8), "f4")).steps
    assert all(0 < step.seconds < 1e-3 for step in steps)
