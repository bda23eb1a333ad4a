"""Layers that a device fuses. Here the CPU gets a kernel for them, which is the reference."""

from unittest.mock import patch

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import graph_of
from graph_support.fusable import PAIRED, layer, stem_graph, two_stages
from plugdnn.backend import Reference, get_operator
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol

INT8 = dnn.qint8(0.03)


def fused_kernel(operator="conv_pool"):
    algorithm = Reference(operator)
    algorithm.name, algorithm.last_resort, algorithm.priority = f"toy.{operator}.fused", False, 50
    return algorithm


def operators(model, x):
    return [step.operator for step in model.explain(x).steps]


@pytest.mark.parametrize("dtype", [INT8, dnn.quint8(0.017, 120)], ids=repr)
def test_a_stem_becomes_one_step_with_the_same_bits(dtype, rng, install, tmp_path):
    graph, x = stem_graph(rng, dtype), 2 * rng.standard_normal((2, 3, 21, 30), np.float32)
    apart = dnn.Model(graph)
    assert operators(apart, x)[1:3] == ["conv", "pool"]
    expected = apart(x)

    install(fused_kernel())
    model = dnn.Model(graph)
    assert operators(model, x)[0] == "conv_pool" and len(operators(model, x)) == 2
    assert np.array_equal(model(x), expected) and expected.std() > 0.5
    model.save(tmp_path / "stem.safetensors")
    assert b"conv_pool" not in (tmp_path / "stem.safetensors").read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"activation": dnn.Eltwise("silu")}, {"largest_bias": 2**31 - 1}, {"keeps_sums": True}],
    ids=["falls", "wraps", "read twice"],
)
def test_it_stays_apart_where_pooling_cannot_come_first(change, install):
    install(fused_kernel())
    model = dnn.Model(stem_graph(np.random.default_rng(5), INT8, **change))
    assert "conv_pool" not in operators(model, np.zeros((1, 3, 9, 9), np.float32))


@pytest.mark.parametrize(("network", "shape"), PAIRED)
@pytest.mark.parametrize("algo", [None, "generic.conv_pair.in_turn"])
def test_pointwise_layers_pair_up_with_the_same_bits(network, shape, algo, rng, install):
    graph, x = network(rng), rng.standard_normal(shape, np.float32)
    apart = dnn.Model(graph)
    expected, count = apart(x), len(operators(apart, x))

    kernel = install(fused_kernel("conv_pair"), fused_kernel("conv"))
    kernel.rank = lambda problem, context: 30 if algo else 50
    model = dnn.Model(graph)
    steps = model.explain(x).steps
    pairs = [step.algorithms[0] for step in steps if step.operator == "conv_pair"]
    assert pairs == [algo or kernel.name] * 2 and len(steps) == count - 2
    assert np.array_equal(model(x), expected) and expected.std() > 0.5


@pytest.mark.parametrize("rereads", [False, True])
@pytest.mark.parametrize("algo", [None, "generic.conv_pair.in_turn"])
def test_pairs_store_only_what_is_read(rereads, algo, rng, install):
    """The kernel spoils every pixel that it need not write."""
    graph, x = two_stages(rng, rereads), rng.standard_normal((2, 64, 7, 6), np.float32)
    expected = dnn.Model(graph).run({"x": x})

    kernel = install(fused_kernel("conv_pair"), fused_kernel("conv"))
    kernel.rank = lambda problem, context: 30 if algo else 50
    seen, reference = [], get_operator("conv_pair").reference

    def sparing(problem, values):
        results = reference(problem, values)
        seen.append((problem.shortcut is not None, problem.out_stride))
        out = np.full_like(results["out"], 201)
        problem.wanted("out", out)[...] = problem.wanted("out", results["out"])
        return {**results, "out": out}

    with patch.object(get_operator("conv_pair"), "reference", sparing):
        results = dnn.Model(graph).run({"x": x})
    assert all(np.array_equal(results[k], y) and y.std() > 0.5 for k, y in expected.items())
    fused = [(False, (1, 1))] * 2 if rereads else [(True, (1, 1)), (False, (2, 2))]
    assert seen == ([] if algo else fused)


def test_shortcuts_whose_scales_print_alike_keep_their_own(rng, install):
    x = ops.convert(ops.graph_input("x", (2, 8, 5, 5), "float32"), INT8)

    def tower(scale):
        y = layer(rng, "conv", x, 8, INT8, z=layer(rng, "conv", x, 8, dnn.qint8(scale)))
        return ops.convert(layer(rng, "conv", y, 8, INT8), dnn.float32)

    graph, given = graph_of(tower(0.016), tower(0.024)), rng.standard_normal(x.shape, np.float32)
    expected = dnn.Model(graph).run({"x": given})
    install(fused_kernel("conv_pair"), fused_kernel("conv"))
    with np.printoptions(precision=2):
        results = (model := dnn.Model(graph)).run({"x": given})
    pairs = [step for step in model.explain(given).steps if step.operator.startswith("conv")]
    assert [step.algorithms[0] for step in pairs] == ["toy.conv_pair.fused"] * 2
    assert all(np.array_equal(results[name], y) for name, y in expected.items())


def perceptron(rng, x, **second):
    first = layer(rng, "inner_product", ops.convert(x, INT8), 8, INT8)
    y = layer(rng, "inner_product", first, 5, dnn.float16).with_inputs(**second)
    return graph_of(ops.convert(y, dnn.float32))


def test_a_bias_with_two_axes_stays_on_the_channels(rng, install):
    bias = ops.constant(rng.standard_normal((1, 5), np.float32))
    graph = perceptron(rng, ops.graph_input("x", (2, 5, 8), "float32"), bias=bias)
    x = rng.standard_normal((2, 5, 8), np.float32)
    expected = dnn.Model(graph)(x)
    install(fused_kernel("conv_pair"))
    assert np.array_equal(dnn.Model(graph)(x), expected)


def test_layers_pair_up_in_a_model_that_needs_long_inputs(rng, install):
    length = symbol("length")
    frames = ops.sliced(ops.graph_input("x", (2, length, 8), "float32"), 1, 400, length - 400)
    graph, x = perceptron(rng, frames), rng.standard_normal((2, 403, 8), np.float32)
    expected = dnn.Model(graph)(x)
    install(fused_kernel("conv_pair"))
    model = dnn.Model(graph)
    assert "conv_pair" in operators(model, x) and np.array_equal(model(x), expected)


@pytest.mark.parametrize(("channels", "dtype"), [(3, np.int8), (4, np.float32)])
def test_an_error_says_that_it_is_the_second_layer(channels, dtype):
    x, w = np.ones((1, 8, 2, 2), np.int8), np.ones((4, 8, 1, 1), np.int8)
    with pytest.raises(dnn.Error, match="in the second layer"):
        dnn.operator("conv_pair")(x, w, w2=np.ones((5, channels, 1, 1), dtype))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w0": None}, "needs x0, w0 and z_dtype"),
        ({"z": np.ones((1, 4, 2, 2), np.int8)}, "takes z's place"),
        ({"z_dtype": "float16"}, "an integer type as wide"),
        ({"x0": np.ones((1, 8, 4, 4), np.int8)}, r"the shortcut gives shape \(1, 4, 4, 4\)"),
        ({"x0": np.ones((1, 7, 2, 2), np.int8)}, "in the shortcut"),
        ({"w0": np.ones((4, 8, 2, 2), np.int8)}, "w0 has shape"),
        ({"out_stride": 0}, "out_stride must be from 1"),
    ],
)
def test_a_bad_shortcut_or_stride_is_named(change, message):
    x, w = np.ones((1, 8, 2, 2), np.int8), np.ones((4, 8, 1, 1), np.int8)
    arguments = {"w2": w[:, :4], "x0": x, "w0": w, "z_dtype": "int8"}
    out, out2 = dnn.operator("conv_pair")(x, w, **arguments)
    assert (out == 16).all() and (out2 == 64).all()
    with pytest.raises(dnn.Error, match=message):
        dnn.operator("conv_pair")(x, w, **arguments | change)
