"""dnn.Model as its user meets it."""

import gc
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import python
from graph_support.building import (
    assert_close,
    conv,
    fake_quantised,
    graph_of,
    interpret,
    linear,
    quantised_weights,
    random_inputs,
    weights,
)
from plugdnn.backend import PlanFamily, Planning, get_device, pose, tuning_file
from plugdnn.graph import ops
from plugdnn.graph.ir import Requirement
from plugdnn.graph.sizes import symbol
from plugdnn.selection.selector import Selector
from plugdnn.tuning.store import TuningResult, store_tuning_results, tuning_versions
from plugdnn.tuning.stored_choices import TunedSelector

N, W = symbol("n"), symbol("w")


@pytest.fixture
def graph(rng):
    """Two inputs and two outputs, with a skip."""
    x, z = ops.graph_input("x", (N, 16, 8, W), "float32"), ops.graph_input("z", (N, 4), "float32")
    first = ops.elementwise("relu(x0)", conv(rng, x, 32))
    image = ops.elementwise("x0 + x1", conv(rng, conv(rng, first, 64, 1), 32, 1), first)
    pooled = linear(rng, ops.reduce(image, "mean", (2, 3)), 4)
    return graph_of(image, ops.elementwise("x0 * x1", pooled, z))


@pytest.fixture
def model(graph):
    return dnn.Model.from_graph(graph)


def test_inputs_by_position_or_name(graph, model, rng):
    x, z = random_inputs(graph, rng, n=2, w=5)
    expected = interpret(graph, [x, z])
    for results in (
        model(x, z),
        model(x, z=z),
        model(z=z, x=x),
        [*model.run({"z": z, "x": x}).values()],
    ):
        assert_close(results, expected)
    assert model.inputs == {"x": (dnn.float32, ("n", 16, 8, "w")), "z": (dnn.float32, ("n", 4))}
    assert model.outputs["y1"].shape == ("n", 4)
    assert not model.fallbacks and not model.exact


def test_results_are_the_callers_own_and_of_its_kind(graph, model, rng):
    torch = pytest.importorskip("torch")
    arrays = random_inputs(graph, rng, n=1, w=3)
    results = model(*map(torch.from_numpy, arrays))
    model(*random_inputs(graph, rng, n=1, w=3))
    assert results[0].is_contiguous()
    assert_close([result.numpy() for result in results], interpret(graph, arrays))


def test_an_output_that_is_an_input_or_a_constant_is_a_copy():
    x = ops.graph_input("x", (3,), "int64")
    model, given = dnn.Model.from_graph(graph_of(x, ops.arange(3), x)), np.array([5, 6, 7])
    for result in model(given):
        result += 100
    assert [result.tolist() for result in model(given)] == [[5, 6, 7], [0, 1, 2], [5, 6, 7]]


def test_an_output_that_is_given_twice():
    y = ops.elementwise("x0 + 1", ops.graph_input("x", (3,), "float32"))
    results = dnn.Model.from_graph(graph_of(y, y))(np.zeros(3, "f4"))
    assert [result.tolist() for result in results] == [[1, 1, 1]] * 2


def test_odd_arrays(graph, model, rng):
    x, z = random_inputs(graph, rng, n=2, w=5)
    shifted = np.empty(x.size + 1, "f4")[1:].reshape(x.shape)
    shifted[...] = x
    tagged = dnn.Tensor(x.transpose(0, 2, 3, 1).copy(), "NHWC")
    for alike in shifted, tagged, np.repeat(x, 2, 3)[..., ::2]:
        assert_close(model(alike, z), interpret(graph, [x, z]))
    repeated = np.broadcast_to(x[:1], x.shape)
    assert_close(model(repeated, z), interpret(graph, [repeated, z]))
    assert [y.shape for y in model(x[:0], z[:0])] == [(0, 32, 8, 5), (0, 4)]


X, Z = np.zeros((2, 16, 8, 5), "f4"), np.zeros((2, 4), "f4")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(X), dnn.ArgumentError, "takes the inputs x, z; got 1 by position"),
        (lambda m: m.run({"x": X, "y": Z}), dnn.ArgumentError, "got x, y"),
        (
            lambda m: m(X, Z.astype("f8")),
            dnn.DTypeError,
            "z is float64, but the model takes float32",
        ),
        (lambda m: m(X, Z.tolist()), dnn.DTypeError, "z must be a NumPy"),
        (lambda m: m(X[0], Z), dnn.ShapeError, r"x has shape \(16, 8, 5\)"),
        (lambda m: m(X, Z[:1]), dnn.ShapeError, r"z has shape \(1, 4\).*n = 2.* x \(2, 16, 8, 5\)"),
        (lambda m: m.to(dtype="int8"), dnn.DTypeError, "dnn.quantize"),
    ],
)
def test_a_bad_call(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


def test_sizes_that_a_view_or_a_requirement_cannot_take():
    x = ops.graph_input("x", (W,), "float32")
    positions = ops.sliced(ops.constant(np.arange(8, dtype="f4")), 0, 0, W)
    graph = graph_of(ops.reshape(ops.elementwise("x0 + x1", x, positions), (-1, 2)))
    model = dnn.Model.from_graph(
        replace(graph, requirements=(Requirement(W - 4, "it is too short"),))
    )
    assert model(np.zeros(4, "f4")).tolist() == [[0, 1], [2, 3]]
    for length, reason in (2, "too short"), (5, "reshape"), (10, "slice"):
        with pytest.raises(dnn.ShapeError, match=f"w = {length}: .*{reason}"):
            model(np.zeros(length, "f4"))


def test_open_sizes_that_meet_are_checked(rng):
    x, z = (ops.graph_input(name, (2, symbol(name), 16), "float32") for name in "xz")
    model = dnn.Model.from_graph(graph_of(ops.elementwise("x0 * x1", linear(rng, x, 16), z)))
    x = np.ones((2, 5, 16), "f4")
    assert_close(model(x, x[:, :1]), [model(x, x)], 0)
    with pytest.raises(dnn.ShapeError, match="x = 5, z = 3"):
        model(x, x[:, :3])


def test_many_threads_and_a_forked_child(graph, model, rng):
    inputs = [random_inputs(graph, rng, n=1, w=1 + i % 3) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: model(*arrays), inputs))
    for arrays, result in zip(inputs, results, strict=True):
        assert_close(result, model(*arrays), 0)
    if not (child := os.fork()):
        os._exit(not np.array_equal(model(*inputs[0])[0], results[0][0]))
    assert os.waitpid(child, 0)[1] == 0


def test_explain_and_profile(graph, model, rng):
    arrays = random_inputs(graph, rng, n=2, w=16)
    explained = model.explain(*arrays)
    assert [step.operator for step in explained.steps].count("conv") == 3
    assert 0 < explained.live_bytes <= explained.arena_bytes <= 1.3 * explained.live_bytes
    assert explained.seconds is None and "float32 -> float32" in str(explained)
    assert all(step.seconds > 0 for step in model.profile(*arrays).steps)


def test_options_come_from_the_call_or_else_from_where_it_was_made(graph, rng):
    def algorithms(model):
        return {
            name.split(".")[0] for step in model.explain(*arrays).steps for name in step.algorithms
        }

    arrays = random_inputs(graph, rng, n=1, w=2)
    with dnn.options(algo="reference.*"):
        model = dnn.Model.from_graph(graph)
    assert algorithms(model) == {"reference"}
    with dnn.options(threads=1):
        assert algorithms(model) != {"reference"}


def positives(arrays, sizes):
    return [arrays[0][arrays[0] > arrays[1]]]


@pytest.fixture
def with_a_fallback():
    """The foreign node's result has a size that depends on the data."""
    x = ops.elementwise("x0 - 1", ops.graph_input("x", (W,), "float32"))
    zero, count = ops.constant(np.float32(0)), symbol("count")
    (kept,) = ops.foreign("Compress", positives, [x, zero], [((count,), dnn.float32)], "keep")
    graph = graph_of(ops.elementwise("x0 * x1", kept, ops.arange(count)), ops.arange(count + W), x)
    return dnn.Model.from_graph(replace(graph, size_sources=(kept,)))


def test_a_fallback_runs_between_segments(with_a_fallback, tmp_path):
    assert with_a_fallback.fallbacks == ["keep (Compress)"]
    for model in with_a_fallback, pickle.loads(pickle.dumps(with_a_fallback)):
        for given, expected in ([3, 0, 5], [0, 4]), ([3, 4, 5], [0, 3, 8]), ([0, 0, 0], []):
            product, indices, shifted = model(np.array(given, "f4"))
            assert product.tolist() == expected and len(indices) == len(expected) + 3
            assert (shifted + 1).tolist() == given
    assert "(fallback)" in str(with_a_fallback.explain(np.ones(2, "f4")))
    with pytest.raises(dnn.ArgumentError, match=r"cannot be saved.*keep \(Compress\)"):
        with_a_fallback.save(tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def bytes_kept_by(action):
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_weights_are_held_once_for_all_sizes(rng):
    x = ops.graph_input("x", (1, 512, 2, W), "float32")
    model = dnn.Model.from_graph(graph_of(conv(rng, x, 512, 1)))
    model(np.zeros((1, 512, 2, 20), "f4"))
    inputs = [np.zeros((1, 512, 2, width), "f4") for width in range(21, 31)]
    assert bytes_kept_by(lambda: [*map(model, inputs)].clear()) < 512 * 512 * 4


def test_memory_levels_off_over_sizes():
    """In a process of its own, since earlier tests leave their objects in the shared caches."""
    script = f"""
        import gc, sys
        sys.path.insert(0, {str(Path(__file__).parents[1])!r})
        import numpy as np, plugdnn as dnn
        from graph_support.building import graph_of, linear
        from plugdnn.graph import ops, sizes
        from plugdnn.graph.execution import executor

        executor._MOST_BOUND_NODES = 300
        x = ops.graph_input("x", (sizes.symbol("n"), 4), "float32")
        x = linear(np.random.default_rng(0), x, 4)
        model = dnn.Model.from_graph(graph_of(ops.make("softmax", x=x, axis=1)))
        for counts in (range(1, 2), range(2, 300), range(300, 700)):
            for count in counts:
                model(np.zeros((count, 4), "f4"))
            gc.collect()
            print(len(gc.get_objects()))
    """
    objects = [int(count) for count in python(script).split()]
    assert objects[2] - objects[1] < (objects[1] - objects[0]) / 4, objects


def stack_of_layers(rng, quantised):
    """Three blocks of one form. Their weights differ, and so do their scales."""
    x = ops.graph_input("x", (N, W, 64), "float32")
    for scale in (0.03, 0.04, 0.05):
        w, source = weights(rng, 64, 64), x
        if quantised:
            w, source = quantised_weights(w), fake_quantised(x, dnn.quint8(scale, int(2e3 * scale)))
        total = ops.elementwise("x0 + x1", ops.matmul(source, ops.transpose(w)), x)
        x = ops.make("normalize", x=total, weight=weights(rng, 64), kind="layer")
    return graph_of(x)


@pytest.mark.parametrize("quantised", [False, True])
def test_results_do_not_depend_on_the_sizes_that_came_before(rng, quantised):
    graph = stack_of_layers(rng, quantised)
    sizes = [(1, 1), (1, 3), (1, 4), (3, 1), (1, 5), (1, 9), (2, 7), (3, 33), (3, 40), (0, 2)]
    inputs = [random_inputs(graph, rng, n=n, w=w) for n, w in sizes]
    rising, falling = dnn.Model.from_graph(graph), dnn.Model.from_graph(graph)
    results = [falling(*arrays) for arrays in reversed(inputs)]
    for arrays, result in zip(inputs, reversed(results), strict=True):
        np.testing.assert_array_equal(rising(*arrays), result)
        if result.size:
            # A value that lies between two levels may round either way.
            assert_close(result, interpret(graph, arrays), 0.02 if quantised else 1e-4)


def encoder(rng):
    """Every kind of step that is resized, with a second open size and a mask that broadcasts."""
    ids = ops.graph_input("ids", (N, W), "int64")
    x = ops.make("gather", indices=ids, table=weights(rng, 9, 48))
    mask = ops.reshape(ops.elementwise("where(x0 == 0, -9.0, 0.0)", ids), (N, 1, 1, W))
    q, k, v = (ops.transpose(ops.reshape(linear(rng, x, 48), (N, W, 4, 12)), 1, 2) for _ in "qkv")
    y = ops.transpose(ops.make("attention", q=q, k=k, v=v, mask=mask, scale=0.3), 1, 2)
    y = ops.make("normalize", x=linear(rng, ops.reshape(y, x.shape), 48), z=x, kind="layer")
    y = ops.elementwise("x0 / x1", y, ops.reduce(y, "max", [1, 2], keepdims=True))
    return graph_of(ops.make("softmax", x=y, axis=1))


def test_resized_steps_give_the_bits_of_posed_ones(rng, monkeypatch):
    graph = encoder(rng)
    sizes = [(1, 1), (1, 2), (1, 3), (3, 1), (3, 4), (4, 3), (2, 17), (1, 33), (5, 48), (3, 40)]
    sizes += [(1, 5), (1, 7), (1, 64), (1, 50), (1, 73), (1, 150), (6, 1), (8, 1)]
    inputs = [rng.integers(0, 9, size) for size in sizes]
    results = list(map(dnn.Model.from_graph(graph), inputs))
    monkeypatch.setattr(Planning, "select_typical", lambda *_: None)
    posing = dnn.Model.from_graph(graph)
    for ids, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, posing(ids))
        assert_close(result, interpret(graph, [ids]))


def test_a_nearby_size_poses_no_problem(rng, monkeypatch):
    graph = encoder(rng)
    model, ids = dnn.Model.from_graph(graph), rng.integers(0, 9, (2, 30))
    model(ids[:, :20].copy())
    with monkeypatch.context() as patch:
        patch.delattr(PlanFamily, "pose")
        result = model(ids)
    assert_close(result, interpret(graph, [ids]))


def test_a_shorter_sentence_only_rewrites_launches(rng, monkeypatch):
    ids = ops.graph_input("ids", (1, W), "int64")
    x = ops.make("gather", indices=ids, table=weights(rng, 9, 48))
    q = ops.transpose(ops.reshape(linear(rng, x, 48), (1, W, 4, 12)), 1, 2)
    y = ops.transpose(ops.make("attention", q=q, k=q, v=q, scale=0.3, causal=True), 1, 2)
    y = ops.make("normalize", x=ops.reshape(y, x.shape), z=x, kind="layer")
    y = ops.elementwise("x0 / x1", y, ops.reduce(y, "max", [1, 2], keepdims=True))
    graph = graph_of(ops.make("softmax", x=y, axis=2))
    model, ids = dnn.Model.from_graph(graph), rng.integers(0, 9, (1, 128))
    model(ids[:, :100])
    with monkeypatch.context() as patch:
        patch.delattr(PlanFamily, "bind")
        results = [model(ids[:, :length].copy()) for length in (65, 128)]
    for result in results:
        assert_close(result, interpret(graph, [ids[:, : result.shape[1]]]))


OVER_THE_LENGTH = {
    "mean": lambda x: ops.reduce(x, "mean", [0], keepdims=True),
    "mean of each": lambda x: ops.reduce(x, "mean", [1], keepdims=True),
    "sum": lambda x: ops.reduce(x, "sum", [0, 1], keepdims=True),
    "softmax": lambda x: ops.make("softmax", x=x, axis=0),
    "norm": lambda x: ops.make("normalize", x=ops.transpose(x), kind="layer"),
    "outer product": lambda x: ops.elementwise("x0 * x1", *_column_and_row(x)),
    "table": lambda x: ops.make("gather", indices=ops.constant(np.array([-1, 1])), table=x),
    "own positions": lambda x: ops.make("gather", indices=ops.arange(W), table=x),
    "transposing": lambda x: ops.elementwise("x0 + 1", ops.reshape(ops.transpose(x), (-1,))),
}


def _column_and_row(x):
    column = ops.sliced(x, 1, 0, 1)
    return column, ops.transpose(column)


@pytest.mark.parametrize("name", OVER_THE_LENGTH)
def test_steps_whose_other_fields_follow_the_length(rng, name):
    graph = graph_of(OVER_THE_LENGTH[name](ops.graph_input("x", (W, 24), "float32")))
    model = dnn.Model.from_graph(graph)
    for arrays in (random_inputs(graph, rng, w=w) for w in (20, 17, 32, 3, 300)):
        assert_close(model(*arrays), interpret(graph, arrays))


def test_sizes_that_differ_are_refused_though_they_round_alike():
    x, z = (ops.graph_input(name, (symbol(name), 16), "float32") for name in "xz")
    model, ones = dnn.Model.from_graph(graph_of(ops.elementwise("x0 * x1", x, z))), np.ones((8, 16))
    ones = ones.astype("f4")
    model(ones[:7], ones[:7])
    with pytest.raises(dnn.ShapeError, match="do not broadcast"):
        model(ones[:7], ones[:5])


def test_a_long_chain_of_steps_is_joined(rng):
    x = ops.graph_input("x", (N, 8), "float32")
    for _ in range(150):
        x = ops.make("normalize", x=x, bias=weights(rng, 8), kind="rms")
    graph = graph_of(x)
    model = dnn.Model.from_graph(graph)
    for arrays in (random_inputs(graph, rng, n=n) for n in (3, 3, 50, 3)):
        assert_close(model(*arrays), interpret(graph, arrays))
    assert len(model.explain(*arrays).steps) == 150


def test_a_tuning_file_that_cannot_be_read_is_tried_once(monkeypatch, cache_dir):
    """Each try may wait out a stuck writer."""
    cache_dir.mkdir()
    tuning_file().touch()
    reads = []
    monkeypatch.setattr("plugdnn.tuning.store._read", lambda *query: reads.append(query))
    problem, context = pose("relayout", dnn.Spec((2, 3), "float32"), "CN")
    selector = TunedSelector(context)
    assert not selector.has_stored("relayout") and selector.stored(selector.query(problem)) is None
    assert len(reads) == 1


def test_nearby_sizes_share_their_choices_unless_one_was_tuned(rng, monkeypatch, cache_dir):
    graph = stack_of_layers(rng, quantised=False)
    model = dnn.Model.from_graph(graph)
    arrays = random_inputs(graph, rng, n=1, w=20)
    model(*random_inputs(graph, rng, n=1, w=17))
    with monkeypatch.context() as patch:
        patch.delattr(Selector, "ranking")
        result = model(*arrays)
    assert_close(result, interpret(graph, arrays))

    def pretend_to_tune(operator):
        key = get_device("cpu").description, tuning_versions(), "", f"{operator}()"
        assert store_tuning_results([TuningResult(*key, "any", 1.0)])

    pretend_to_tune("conv")
    with monkeypatch.context() as patch:  # Results for other operators cost no lookup.
        patch.delattr(TunedSelector, "_key")
        model(*random_inputs(graph, rng, n=1, w=21))

    def prefer_the_reference(selector, query):
        is_tuned = query.problem.out.shape == (20, 64) and query.algo is None
        return selector.decide_by_rank(query._replace(algo="reference.*")) if is_tuned else None

    monkeypatch.setattr(TunedSelector, "stored", prefer_the_reference)
    pretend_to_tune("inner_product")
    steps = dnn.Model.from_graph(graph).explain(*arrays).steps
    assert steps[0].algorithms[0].startswith("reference.inner_product")
