"""Each pass finds what it should, however that is spelled, and nothing else."""

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import (
    checked,
    conv,
    fake_quantised,
    linear,
    operators,
    quantised_weights,
    random_inputs,
    weights,
)
from plugdnn.backend import as_expression, get_device
from plugdnn.graph import ops
from plugdnn.graph.ops import elementwise as ew
from plugdnn.graph.sizes import symbol

N, L = symbol("n"), symbol("length")
IMAGE = ops.graph_input("x", (N, 16, 6, 5), "float32")
TOKENS = ops.graph_input("x", (N, L, 32), "float32")
SIZES = {"n": 2, "length": 5}


def written_out(text, *inputs):
    """One node for each operation, with its numbers as tensors, as an exporter writes it."""
    nodes = []
    for op, args, parameters in as_expression(text).instructions:
        if op == "input":
            nodes.append(inputs[parameters[0]])
        elif not args:
            nodes.append(ops.constant(np.float32(parameters[0])))
        else:
            arguments = [*(f"x{i}" for i in range(len(args))), *map(repr, parameters)]
            nodes.append(ew(f"{op}({', '.join(arguments)})", *(nodes[arg] for arg in args)))
    return nodes[-1]


def only(model, op):
    (node,) = (node for node in model.graph.nodes if node.op == op)
    return node


@pytest.mark.parametrize(
    ("text", "activation"),
    [
        ("x0 * (1 + erf(x0 / 1.4142135)) * 0.5", dnn.Eltwise("gelu")),
        ("x0 * (0.5 * erf(0.70710678 * x0) + 0.5)", dnn.Eltwise("gelu")),
        ("0.5 * x0 * (1 + tanh(0.79788456 * (x0 + 0.044715 * x0 ** 3)))", dnn.Eltwise("gelu_tanh")),
        ("x0 / (1 + exp(-x0))", dnn.Eltwise("silu")),
        ("sigmoid(1.702 * x0) * x0", dnn.Eltwise("silu", 1.702)),
        ("x0 * clip(x0 + 3, 0, 6) / 6", dnn.Eltwise("hardswish")),
        ("x0 * hardsigmoid(x0)", dnn.Eltwise("hardswish")),
        ("x0 * tanh(softplus(x0))", dnn.Eltwise("mish")),
    ],
)
def test_activations_join_their_layer(rng, text, activation):
    model = checked(rng, written_out(text, conv(rng, IMAGE, 8)), **SIZES)
    assert operators(model) == {"conv": 1}
    assert only(model, "conv")["post_ops"] == (activation,)


@pytest.mark.parametrize("text", ["min(x0 * sigmoid(x0), 1e6)", "x0 * sigmoid(x0 + 0.001)"])
def test_a_function_that_is_only_nearly_an_activation_stays_as_it_is(rng, text):
    model = checked(rng, written_out(text, IMAGE), **SIZES)
    assert only(model, "elementwise")["expression"] != as_expression("silu(x0)")


def test_padding_batch_norm_residual_and_relu_make_one_layer(rng):
    x = conv(rng, ops.make("pad", x=IMAGE, padding=[0, 0, 1, (2, 0)]), 16, padding=0)
    x = written_out(
        "relu((x0 - x1) / x2 * x3 + x4)", x, *(weights(rng, 16, 1, 1) for _ in range(3)), IMAGE
    )
    assert operators(checked(rng, x, **SIZES)) == {"conv": 1}


def test_a_scale_folds_into_a_grouped_transposed_layer(rng):
    x = ops.make("conv_transpose", x=IMAGE, w=weights(rng, 16, 3, 2, 2), groups=4, stride=2)
    model = checked(rng, ew("x0 * x1", x, weights(rng, 12, 1, 1)), **SIZES)
    assert list(only(model, "conv_transpose").inputs) == ["x", "w"]


@pytest.mark.parametrize("x", [TOKENS, IMAGE])
@pytest.mark.parametrize("centres", [True, False])
@pytest.mark.parametrize("text", ["x0 / sqrt(x1 + 1e-3)", "(x1 + 1e-3) ** -0.5 * x0"])
def test_norms(rng, x, centres, text):
    axes, shape = ([2], [32]) if x is TOKENS else ([1], [16, 1, 1])
    if centres:
        x = ew("x0 - x1", x, ops.reduce(x, "mean", axes, True))
    x = written_out(text, x, ops.reduce(written_out("x0 ** 2", x), "mean", axes, True))
    model = checked(
        rng, written_out("x0 * x1 + x2", x, weights(rng, *shape), weights(rng, *shape)), **SIZES
    )
    assert operators(model) == {"normalize": 1}
    assert only(model, "normalize")["kind"] == ("layer" if centres else "rms")


def test_group_norm_with_its_activation(rng):
    x = ops.make(
        "normalize", x=ops.reshape(IMAGE, (N, 4, -1)), weight=weights(rng, 4), kind="instance"
    )
    x = written_out(
        "t = x0 * x1; t * sigmoid(t)", ops.reshape(x, IMAGE.shape), weights(rng, 16, 1, 1)
    )
    model = checked(rng, x, **SIZES)
    assert operators(model) == {"normalize": 1}
    assert only(model, "normalize").shape == IMAGE.shape


@pytest.mark.parametrize("flattened", [False, True])
@pytest.mark.parametrize("masking", ["x0 / 3", "x0 / 3 + x1", "where(x1 > 1, -3e38, x0 * 0.3)"])
def test_attention_with_merged_projections(rng, flattened, masking):
    def heads():
        x = ops.permute(ops.reshape(linear(rng, TOKENS, 32), (N, -1, 4, 8)), (0, 2, 1, 3))
        return ops.reshape(x, (N * 4, L, 8)) if flattened else x

    mask = ops.graph_input("z", (N, 1, 1, L), "float32")
    scores = ops.reshape(ops.matmul(heads(), ops.transpose(heads())), (N, 4, L, L))
    scores = ops.reshape(
        written_out(masking, scores, mask), (N * 4, L, L) if flattened else scores.shape
    )
    x = ops.reshape(ops.matmul(ops.make("softmax", x=scores, axis=-1), heads()), (N, 4, L, 8))
    x = linear(rng, ops.reshape(ops.permute(x, (0, 2, 1, 3)), (N, L, 32)), 32)
    model = checked(rng, ew("x0 + x1", x, TOKENS), **SIZES)
    steps = model.explain(*random_inputs(model.graph, rng, **SIZES)).steps
    work = [step.operator for step in steps if step.shape[-3:] != (1, 1, 5)]
    assert work == ["inner_product", "attention", "inner_product"]


def test_dense_concatenations_copy_nothing(rng):
    features = [conv(rng, IMAGE, 16)]
    for _ in range(4):
        features.append(conv(rng, ew("relu(x0)", ops.concat(features, 1)), 16))
    model = checked(rng, ops.reduce(ops.concat(features, 1), "mean", (2, 3)), **SIZES)
    steps = model.explain(*random_inputs(model.graph, rng, **SIZES)).steps
    assert sorted(step.operator for step in steps) == ["conv"] * 5 + ["elementwise"] * 4 + [
        "reduce"
    ]


def test_a_qdq_graph_runs_in_integers(rng):
    def layer(x, scale):
        x = ops.make("conv", x=x, w=quantised_weights(weights(rng, 16, 16, 3, 3)), padding=1)
        return fake_quantised(written_out("x0 * sigmoid(x0)", x), dnn.quint8(scale, 20))

    x = layer(fake_quantised(IMAGE, dnn.quint8(0.03, 128)), 0.02)
    x = fake_quantised(ops.concat([x, layer(x, 0.01)], 1), dnn.quint8(0.02, 20))
    model = checked(rng, ops.make("pool", x=x, kind="max", size=2), tolerance=0.02, **SIZES)
    assert model.exact
    work = [n for n in model.graph.nodes if n.op in ("conv", "concat", "elementwise")]
    assert all(node.dtype.is_quantised for node in work)
    assert operators(model) == {"conv": 2, "concat": 1, "pool": 1, "elementwise": 2}


@pytest.mark.parametrize(("size", "padding"), [(3, 1), (3, [(0, 2), (1, 0)]), (2, 0), (5, 6)])
def test_nearest_upsampling_joins_the_next_layer(rng, size, padding):
    x = ops.make("resize", x=IMAGE, size=(12, 10), mode="nearest", coordinates="asymmetric")
    assert operators(checked(rng, conv(rng, x, 8, size, padding=padding), **SIZES)) == {
        "conv_transpose": 1
    }


def test_padded_channels_change_no_bit(rng, monkeypatch):
    def layer(x, channels, size, groups=1):
        w = quantised_weights(weights(rng, channels, x.shape[1] // groups, size, size))
        x = ops.make(
            "conv", x=x, w=w, bias=weights(rng, channels), padding=size // 2, groups=groups
        )
        return fake_quantised(ew("silu(x0)", x), dnn.quint8(0.02, 20))

    first = layer(fake_quantised(IMAGE, dnn.quint8(0.03, 128)), 24, 1)
    x = layer(layer(first, 72, 1), 72, 3, groups=72)
    pooled = fake_quantised(ops.reduce(x, "mean", (2, 3), True), dnn.quint8(0.01, 20))
    x = fake_quantised(ew("x0 * x1", x, layer(layer(pooled, 6, 1), 72, 1)), dnn.quint8(0.01, 20))
    plain = checked(rng, ew("x0 + x1", layer(x, 24, 1), first), tolerance=0.02, **SIZES)
    monkeypatch.setattr(get_device("cpu"), "vector_bytes", 16)
    padded, (x,) = dnn.Model(plain.graph), random_inputs(plain.graph, rng, **SIZES)
    assert np.array_equal(padded(x), plain(x))
    assert [step.shape[1] % 16 for step in padded.explain(x).steps[:-1]] == [0] * 10


def test_halves_that_are_concatenated_again_need_no_copy(rng):
    both = conv(rng, IMAGE, 32)
    first, second = (ops.sliced(both, 1, start, 16) for start in (0, 16))
    whole = ops.concat([first, second, conv(rng, second, 16)], 1)
    model = checked(rng, conv(rng, whole, 16), **SIZES)
    steps = model.explain(*random_inputs(model.graph, rng, **SIZES)).steps
    assert [step.operator for step in steps] == ["conv"] * 3
