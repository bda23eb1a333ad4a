"""Each step of the quantiser, on a small model that would be ruined without it."""

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import conv, random_inputs, weights
from graph_support.quantizing import (
    apply,
    batched,
    dense,
    model_of,
    nodes,
    precisions,
    quantized,
    relative_error,
)
from graph_support.random_graphs import random_graph
from plugdnn.graph import ops
from plugdnn.graph.quantization import equalisation, interpreter, storage
from plugdnn.graph.quantization.calibration import Ranges
from plugdnn.graph.quantization.measure import Measure
from plugdnn.graph.weighted import is_layer

GAIN = np.logspace(0, 2.3, 16, dtype=np.float32)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_unequal_channels_before_a_depthwise_layer(rng, activation):
    y = apply("x0 * x1", conv(rng, batched(8, 12, 12), 16, 1), ops.constant(GAIN[:, None, None]))
    w = ops.constant(weights(rng, 16, 1, 3, 3).data / GAIN[:, None, None, None])
    y = ops.make("conv", x=apply(f"{activation}(x0)", y), w=w, groups=16)
    first, _ = nodes(quantized(rng, y), "conv")
    assert ("attenuate" in first["post_ops"]) == (activation == "silu")


def test_a_quiet_channel_has_room_to_wake_as_far_as_others_did(rng):
    def samples(loud_channels):
        x = rng.standard_normal((len(loud_channels), 64, 48, 48), np.float32)
        x[np.arange(len(x)), loud_channels] *= 20
        return x

    y = apply("x0 * x1", batched(64, 48, 48), ops.constant(np.full((64, 1, 1), 2, np.float32)))
    model = model_of(ops.make("conv", x=y, w=weights(rng, 64, 1, 3, 3), groups=64))
    int8, x = dnn.quantize(model, [samples(range(32))], tolerance=None), samples(range(60, 64))
    assert np.linalg.norm(int8(x) - model(x)) < 0.1 * np.linalg.norm(model(x))


def test_a_coarse_activation_never_widens_the_levels_of_a_small_tensor(rng):
    gain = GAIN[:, None, None] / 20000
    y = apply("x0 * x1", conv(rng, batched(8, 12, 12), 16, 1), ops.constant(gain))
    w = ops.constant(weights(rng, 16, 1, 3, 3).data / gain[..., None])
    quantized(rng, ops.make("conv", x=apply("gelu(x0)", y), w=w, groups=16))


def test_outlier_features_move_into_the_norm_and_through_attention(rng):
    x = ops.make("normalize", x=batched(12, 16), weight=ops.constant(GAIN), kind="layer")
    w = rng.standard_normal((48, 16)) / 4 / GAIN
    w[32:] *= GAIN[:, None]
    heads = ops.permute(ops.reshape(dense(rng, x, 48, w=w), (-1, 12, 3, 2, 8)), (2, 0, 3, 1, 4))
    q, k, v = (ops.reshape(ops.sliced(heads, 0, i, 1), heads.shape[1:]) for i in range(3))
    y = ops.permute(ops.make("attention", q=q, k=k, v=v, scale=0.3), (0, 2, 1, 3))
    y = dense(rng, ops.reshape(y, x.shape), 16, w=rng.standard_normal((16, 16)) / GAIN)
    assert not nodes(quantized(rng, y), "elementwise")


@pytest.mark.parametrize("seed", range(25))
def test_equalising_never_changes_what_a_graph_computes(rng, seed):
    model = dnn.Model.from_graph(random_graph(seed))
    layers = [node for node in model.graph.nodes if is_layer(node) and node.op != "gather"]
    stored = storage.stored_as_int8(model.graph, layers, lambda _: True)
    ranges = {}
    for node, axis in storage.observed_axes(model.graph, layers, stored).items():
        if axis is not None and isinstance(node.shape[axis], int):
            peak = 10 ** rng.uniform(0, 3, node.shape[axis])
            ranges[node] = Ranges(axis, -peak, peak, 0 * peak, (peak / 300) ** 2, 1 << 20)
    graph = equalisation.equalise(model.graph, ranges, layers, stored).graph
    feeds = {"x": random_inputs(graph, rng, n=2, w=3)[0]}
    for name, actual in dnn.Model.from_graph(graph).run(feeds).items():
        assert relative_error(actual, model.run(feeds)[name]) < 1e-4


def test_one_odd_sample_does_not_set_a_range(rng):
    model = model_of(conv(rng, apply("relu(x0)", conv(rng, batched(3, 12, 12), 16)), 8, bias=None))
    x = rng.standard_normal((136, 3, 12, 12), np.float32)
    x[80, 0, 5, 5] = 255
    int8 = dnn.quantize(model, np.split(x[8:], 16))
    assert int8.report.int8_share == 1
    assert relative_error(int8(x[:8]), model(x[:8])) < 0.03


def test_large_tensors_are_reduced_on_the_device_to_the_same_ranges(rng, monkeypatch):
    model = model_of(conv(rng, apply("relu(x0)", conv(rng, batched(8, 20, 20), 16)), 8))
    x = rng.standard_normal((16, 8, 20, 20), np.float32)
    whole = dnn.quantize(model, [x])
    monkeypatch.setattr(interpreter, "_MOST_ON_HOST", 4000)
    assert dnn.quantize(model, [x]).report.error < 1.3 * whole.report.error


@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_biases_take_up_the_mean_error(rng, op):
    w = np.full((8, 8, 3, 3), 0.0039, np.float32)  # All but the centres round to zero.
    w[:, :, 1, 1] = np.roll(np.eye(8), 1, 0) + 1
    model = model_of(ops.make(op, x=batched(8, 7, 7), w=ops.constant(w), stride=2, padding=1))
    x = rng.random((32, 8, 7, 7), np.float32)
    error = dnn.quantize(model, [x[:16]], tolerance=None)(x[16:]) - model(x[16:])
    assert abs(error.mean()) < 0.002


@pytest.mark.parametrize("way", ["direct", "shortcut", "average", "gate"])
def test_biases_take_up_the_rounding_of_steady_channels(rng, way, monkeypatch):
    """Such a channel is always rounded the same way, by up to half a level."""
    monkeypatch.setattr(equalisation, "_LEAST_SAVED", np.inf)
    x, bias = batched(8, 8, 8), rng.uniform(1, 2, 16).astype(np.float32)
    w = np.zeros((16, 8, 1, 1), np.float32)
    w[0, 0], bias[0] = 30, 0  # This channel sets the scale.
    y = ops.make("conv", x=x, w=ops.constant(w), bias=ops.constant(bias))
    others = ops.constant(np.eye(16, dtype=np.float32)[..., None, None] * (bias > 0)[:, None, None])
    if way == "shortcut":
        y = ops.make("conv", x=x, w=ops.constant(-w), z=y)
    elif way == "average":
        y = ops.reduce(y, "mean", (2, 3), keepdims=True)
    elif way == "gate":
        pooled = ops.reduce(x, "mean", (2, 3), keepdims=True)
        y = apply("x0 * x1", y, apply("sigmoid(x0)", conv(rng, pooled, 16, 1)))
    model = model_of(ops.make("conv", x=y, w=others))
    data = rng.uniform(-1, 1, (64, 8, 8, 8)).astype(np.float32)
    int8 = dnn.quantize(model, [data[:32]], tolerance=None)
    errors = (int8(data[32:]) - model(data[32:])).mean((0, 2, 3))
    assert np.abs(errors).max() < 0.03  # A level is 0.24.


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((8, 50, 3, 3), {"padding": 1}),
        ((50, 1, 5, 5), {"groups": 50, "stride": 2}),
        ((8, 25, 7), {"groups": 2, "dilation": 2}),
    ],
)
def test_a_filters_rounding_errors_cancel_on_smooth_data(rng, shape, settings):
    pixels = (16,) * (len(shape) - 2)
    w = rng.standard_normal(shape).astype(np.float32)
    model = model_of(ops.make("conv", x=batched(50, *pixels), w=ops.constant(w), **settings))
    x = rng.uniform(-1, 1, (64, 50, *[1] * len(pixels))) + rng.normal(0, 0.02, (64, 50, *pixels))
    (layer,) = nodes(dnn.quantize(model, [np.float32(x)], tolerance=None), "conv")
    # Over the window of each channel, which sees one value.
    levels, scales = layer.inputs["w"].data, layer.inputs["w"].dtype.scale
    exact = (w.T / scales).T
    errors, nearest = (
        (each - exact).reshape(*shape[:2], -1).sum(2) for each in (levels, np.rint(exact))
    )
    assert errors.std() < 0.6 * nearest.std()


def test_a_token_with_outliers_gets_a_scale_of_its_own(rng):
    y = dense(rng, batched(10, 32), 32, "first")
    y = dense(rng, apply("tanh(x0)", ops.make("normalize", x=y, kind="layer")), 32, "second")
    model, x = model_of(y), rng.standard_normal((32, 10, 32), np.float32)
    x[:, 0] *= 300
    assert dnn.quantize(model, [x], tolerance=None).report.error > 0.3
    int8 = dnn.quantize(model, [x[:24]])
    assert precisions(int8) == {"first": "int8 per row", "second": "int8"}
    assert relative_error(int8(x[24:]), model(x[24:])) < 0.03


def test_once_it_mends_a_model_no_single_layer_is_left_with_a_large_error(rng):
    w, x = rng.uniform(-0.2, 0.2, (64, 32)), rng.standard_normal((20, 10, 32), np.float32)
    w[:, 0], x[..., 0] = 0, 0
    w[0, 0], x[:, 0, 0] = 300, 1
    model = model_of(dense(rng, apply("gelu(x0)", dense(rng, batched(10, 32), 64, w=w)), 32))
    int8 = dnn.quantize(model, [x[4:]])
    assert int8.report.int8_share and relative_error(int8(x[:4])[:, 1:], model(x[:4])[:, 1:]) < 0.05


def test_each_output_is_checked_whatever_its_size(rng):
    x = batched(10, 32)
    small = ops.sliced(dense(rng, apply("x0 * 1e-4", x), 16, "small"), 1, 1, 9)
    model = model_of(dense(rng, apply("tanh(x0) * 1000", x), 16, "large"), small)
    data = rng.standard_normal((16, 10, 32), np.float32)
    data[:, 0] *= 300
    assert precisions(dnn.quantize(model, [data])) == {"large": "int8", "small": "int8 per row"}


def test_layers_that_saw_only_zeros_stay_float(rng):
    a, b = batched(16, name="a"), batched(16, name="b")
    hidden = apply("tanh(x0 + 1)", dense(rng, b, 16, "b1"))
    model = model_of(apply("x0 + x1", dense(rng, a, 16, "a"), dense(rng, hidden, 16, "b2")))
    x = rng.standard_normal((64, 16), np.float32)
    int8 = dnn.quantize(model, [(x, 0 * x)])
    assert precisions(int8) == {"a": "int8", "b1": "float", "b2": "float"}
    assert relative_error(int8(x, x), model(x, x)) < 0.02


def test_each_channel_of_a_grouped_transposed_layer_has_its_own_scale(rng):
    w = weights(rng, 8, 2, 4, 4).data * np.logspace(0, -2.5, 8, dtype="f4")[:, None, None, None]
    bias = ops.constant(np.full(16, 1e-3, np.float32))
    y = ops.make("conv_transpose", x=batched(8, 6, 6), w=ops.constant(w), bias=bias, groups=8)
    assert quantized(rng, ops.sliced(y, 1, 15, 1), error=0.02).report.int8_share == 1


@pytest.mark.parametrize("shape", [(16, 16), (3, 16, 16)])
@pytest.mark.parametrize("order", [1, -1])
def test_constant_factors_on_either_side(rng, shape, order):
    y = ops.matmul(*[batched(3, 16, 16), weights(rng, *shape)][::order])
    assert quantized(rng, apply("relu(x0 + x1)", y, weights(rng, 16))).report.int8_share == 1


def test_embeddings_have_a_scale_for_each_row(rng):
    table = ops.constant(weights(rng, 16, 32).data * GAIN[:, None])
    ids = ops.graph_input("ids", (4, 4), "int64")
    model = model_of(dense(rng, ops.make("gather", indices=ids, table=table), 8))
    int8 = dnn.quantize(model, [np.arange(16).reshape(4, 4)])
    assert nodes(int8, "gather")[0].inputs["table"].dtype.scale.shape == (16,)
    assert int8.report.error < 0.05


def test_scores_are_compared_as_probabilities_and_features_by_distance(rng):
    output = dense(rng, batched(16), 8)
    scores = np.float32([[10, 9.9, *[-50] * 6]])
    swapped = scores + np.float32([-3, 3, *[0] * 6])
    assert Measure(output, [scores, scores[:, ::-1]]).errors(scores + 7, scores) < 1e-6
    assert Measure(output, [scores]).errors(swapped, scores) == pytest.approx(0.52, abs=0.01)
    features = Measure(apply("tanh(x0)", output), [scores])
    assert features.errors(swapped, scores) == pytest.approx(0.029, abs=0.001)
    assert features.errors(scores * np.nan, scores) == features.errors(scores[:0], scores) == 1


def test_a_few_doubtful_samples_count_for_more_than_their_mean(rng):
    """New data may have twice as many of them. Errors that all samples share need no margin."""
    measure = Measure(dense(rng, batched(16), 8), [9 * np.eye(8, dtype=np.float32)])
    rare = np.repeat([0.32, 0], [6, 58])
    bound = measure.overall(np.split(rare, 8), [8] * 8)
    assert bound == pytest.approx(0.06, abs=0.003) and rare.mean() == pytest.approx(0.03)
    assert measure.overall([np.tile(rare, 100)], [6400]) == pytest.approx(0.0325, abs=0.001)
    assert measure.overall([np.full(64, 0.03)], [64]) == pytest.approx(0.03)


def test_large_values_are_not_taken_for_sure_classes(rng):
    """Their softmax is saturated, and would hide any error."""
    boxes = rng.uniform(0, 640, (16, 4)).astype(np.float32)
    features = rng.standard_normal((16, 32)).astype(np.float32) * 10
    features[:, 0] = 100
    for values in boxes, features:
        measure = Measure(dense(rng, batched(16), values.shape[1]), [values])
        assert measure.errors(values * 1.5, values).min() > 0.19  # 0.5 / (1.5 + 1)


def test_gains_stop_at_a_tensor_that_is_integer_already(rng):
    gain = GAIN[:, None, None] / GAIN.max()
    y = apply("x0 * x1", conv(rng, batched(8, 12, 12), 16, 1), ops.constant(gain))
    y = ops.convert(ops.convert(y, dnn.qint8(5 / 127)), dnn.float32)
    w = ops.constant(weights(rng, 16, 1, 3, 3).data / gain[..., None])
    y = ops.make("pool", x=y, kind="average", size=2)
    quantized(rng, ops.make("conv", x=y, w=w, groups=16))
