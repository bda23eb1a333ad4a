"""Whatever the passes and the schedule do, a graph means the same."""

from functools import partial

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import assert_close, interpret, random_inputs
from graph_support.guard_pages import guard_pages
from graph_support.mixed_graphs import mixed_graph
from graph_support.random_graphs import random_graph
from plugdnn.backend import get_device
from plugdnn.graph.ir import rewrite
from plugdnn.graph.passes import padding


@pytest.mark.parametrize("seed", range(24))
def test_with_the_passes_on_and_off(seed, rng, monkeypatch):
    # Half are scheduled as for a GPU, with padded channels and a part that is replayed.
    monkeypatch.setattr(get_device("cpu"), "replays", seed % 2 == 1)
    monkeypatch.setattr(get_device("cpu"), "vector_bytes", 64 if seed % 2 else 1)
    graph = random_graph(seed)
    models = dnn.Model.from_graph(graph), dnn.Model(rewrite(graph, padding.expand))
    for sizes in {"n": 2, "w": 3}, {"n": 1, "w": 1}:
        (x,) = random_inputs(graph, rng, **sizes)
        expected = interpret(graph, [x])
        for model in models:
            for _ in range(2):
                assert_close(model(x.copy()), expected)
    channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    for alike in channels_last, x[..., ::-1].copy()[..., ::-1]:
        assert_close(models[0](alike), expected)


@pytest.mark.parametrize("seed", range(24))
def test_with_integers_masks_and_sizes_of_0_and_1(seed, rng, monkeypatch):
    monkeypatch.setattr(get_device("cpu"), "replays", seed % 2 == 1)
    monkeypatch.setattr(get_device("cpu"), "vector_bytes", 64 if seed % 2 else 1)
    graph = mixed_graph(seed, 7)
    model = dnn.Model.from_graph(graph)
    for sizes in {"n": 2, "w": 5}, {"n": 1, "w": 1}, {"n": 0, "w": 2}:
        arrays = random_inputs(graph, rng, **sizes)
        assert_close(model(*arrays), interpret(graph, arrays))


@pytest.mark.parametrize("guard", ["before", "after"])
@pytest.mark.parametrize("make", [random_graph, mixed_graph])
@pytest.mark.parametrize("seed", range(200, 204))
def test_inputs_outputs_and_the_arena_beside_guard_pages(seed, make, guard, rng):
    graph = make(seed, 6)
    arrays, model = random_inputs(graph, rng, n=2, w=3), dnn.Model.from_graph(graph)
    expected = interpret(graph, arrays)
    with guard_pages(guard) as place:
        assert_close(model(*map(place, arrays)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("make", [random_graph, partial(mixed_graph, length=7)])
def test_on_a_gpu(seed, make, rng):
    graph = make(seed)
    model = dnn.Model.from_graph(graph, "cuda")
    for _ in range(3):
        arrays = random_inputs(graph, rng, n=2, w=3)
        assert_close(model(*arrays), interpret(graph, arrays))


@pytest.mark.parametrize("seed", range(100, 106))
def test_in_float16_and_through_a_file(seed, rng, tmp_path):
    graph = random_graph(seed, 8)
    arrays = random_inputs(graph, rng, n=2, w=2)
    model = dnn.Model.from_graph(graph, dtype="float16")
    model.save(tmp_path / "model.safetensors")
    assert_close(model(*arrays), interpret(graph, arrays), 1e-2)
    loaded = dnn.load(tmp_path / "model.safetensors")
    assert_close(loaded(*arrays), list(model.run({"x": arrays[0]}).values()), 0)
