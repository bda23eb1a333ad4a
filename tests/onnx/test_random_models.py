"""Random models give ONNX Runtime's results, and damaged ones raise only our own errors."""

import random
from contextlib import nullcontext, suppress
from itertools import islice

import numpy as np
import onnx
import pytest

import plugdnn as dnn
from graph_support.guard_pages import guard_pages
from onnx_support.damage import damage_onnx, damaged_document
from onnx_support.random_models import RandomModel, session_of
from onnx_support.random_nodes import DRAWS
from plugdnn.graph import file


@pytest.fixture
def load(tmp_path):
    def load(proto):
        onnx.save(proto, tmp_path / "model.onnx")
        return dnn.load(tmp_path / "model.onnx")

    return load


def assert_matches(grown, model, place):
    is_half = any(value.dtype == np.float16 for value in grown.results)
    tolerance = 2e-2 if is_half else 2e-4
    wanted = session_of(grown.proto()).run(None, {"x": grown.x.array})
    for got, each in zip(model.run({"x": place(grown.x.array)}).values(), wanted, strict=True):
        if each.dtype.kind == "f":
            np.testing.assert_allclose(got, each, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, each, strict=True)


def grown_from(seeds, length, draws=DRAWS):
    models = (RandomModel(seed, length, draws) for seed in seeds)
    return (each for each in models if each.nodes)


@pytest.mark.parametrize("draw", dict.fromkeys(DRAWS), ids=lambda draw: draw.__name__)
def test_each_family_of_nodes_beside_guard_pages(draw, load):
    seeds = (DRAWS.index(draw) * 1000 + each for each in range(1000))
    models = islice(grown_from(seeds, 1, [draw]), 4)
    for side, grown in zip(["before", "after"] * 2, models, strict=True):
        model = load(grown.proto())
        with nullcontext(np.asarray) if model.fallbacks else guard_pages(side) as place:
            assert_matches(grown, model, place)


def use(load, x):
    """Whether it ran."""
    try:
        model = load()
        assert "\x1b" not in f"{model} {model.exact} {model.report}"
        with suppress(MemoryError):  # The sizes that a file asks for may be valid, but vast.
            model(x)
    except dnn.Error as error:
        assert "\x1b" not in str(error)
        return False
    return True


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 999), marks=pytest.mark.slow)])
def test_a_damaged_onnx_model_runs_or_raises_our_own_error(seeds, load):
    draw, taken = random.Random(0), []
    for grown in grown_from(seeds, 2):
        for _ in range(8):
            damage_onnx(draw, proto := grown.proto())
            taken.append(use(lambda proto=proto: load(proto), grown.x.array))
    assert 0.2 < np.mean(taken) < 0.8


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.slow)])
def test_a_damaged_file_with_the_right_checksum_does_too(seeds, load, tmp_path):
    draw, taken, path = random.Random(0), [], tmp_path / "model.safetensors"
    for grown in grown_from(seeds, 4):
        with suppress(dnn.Error):
            content = load(grown.proto()).encode()
            for _ in range(25):
                file.write(damaged_document(draw, content), path)
                taken.append(use(lambda: dnn.load(path), grown.x.array))
    assert 0.1 < np.mean(taken) < 0.8
