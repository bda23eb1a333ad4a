"""What a user of dnn.quantize sees: its arguments, its errors and its report."""

import pickle
import weakref

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import conv, fake_quantised, quantised_weights, weights
from graph_support.quantizing import (
    apply,
    batched,
    dense,
    model_of,
    precisions,
    quantized,
    relative_error,
)
from plugdnn.graph import ops
from plugdnn.graph.sizes import symbol

NAMES = ("body.1.fc", "body.10.fc", "/head/fc/Gemm")


@pytest.fixture
def mlp(rng):
    x = batched(16)
    for name in NAMES:
        x = apply("relu(x0)", dense(rng, x, 16, name))
    return model_of(x)


@pytest.fixture
def data(rng):
    return rng.standard_normal((64, 16), np.float32)


def test_every_form_of_batch_gives_the_same_model(mlp, data):
    parts, labels = np.split(data, 4), np.arange(16)

    def refilled():
        buffer = np.empty_like(parts[0])
        for part in parts:
            buffer[:] = part
            yield buffer

    expected = dnn.quantize(mlp, parts)(data)
    assert relative_error(expected, mlp(data)) < 0.04
    for batches in (
        refilled(),
        [(part,) for part in parts],
        [[part, labels] for part in parts],
        [{"label": labels, "x": part} for part in parts],
        [data[:0], *map(dnn.Tensor, parts)],
    ):
        np.testing.assert_array_equal(dnn.quantize(mlp, batches)(data), expected)


def test_batches_are_let_go_and_the_last_one_counts(mlp, data):
    alive = []

    def batches():
        for number in range(60):
            assert sum(each() is not None for each in alive) <= 2
            batch = data[:32] * (1 if number < 55 else 5)
            alive.append(weakref.ref(batch))
            yield batch

    int8 = dnn.quantize(mlp, batches(), tolerance=None)
    assert int8.report.samples <= 128
    assert relative_error(int8(5 * data[:32]), mlp(5 * data[:32])) < 0.05


def test_inputs_with_their_own_names_for_the_batch_are_cut_alike(rng, data):
    a, b = batched(16), ops.graph_input("y", (symbol("m"), 16), "float32")
    model = model_of(dense(rng, apply("x0 + x1", a, b), 8))
    assert 0 < dnn.quantize(model, [(data, data)]).report.error < 0.02


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda x: [], "no calibration data"),
        (lambda x: x, r"write \[batch\]"),
        (lambda x: [x, {"image": x}], "batch 1: the model takes the inputs x; got the keys image"),
        (lambda x: [x.astype("f8")], "is float64, but the model takes float32"),
        (lambda x: [x[:, :3]], r"has shape \(64, 3\)"),
        (lambda x: [x, x * np.nan], "NaN or infinity"),
    ],
)
def test_bad_batches_are_named(mlp, data, batches, message):
    with pytest.raises(dnn.Error, match=message):
        dnn.quantize(mlp, batches(data))


@pytest.mark.parametrize("tolerance", [-1, np.nan, "0.1", True])
def test_a_bad_tolerance_is_refused(mlp, data, tolerance):
    with pytest.raises(dnn.ArgumentError, match="tolerance must be"):
        dnn.quantize(mlp, [data], tolerance=tolerance)


@pytest.mark.parametrize(
    ("keep_float", "kept"),
    [("body.1", [0]), (["body"], [0, 1]), (["*.10"], [1]), (["head"], [2]), ([NAMES[2]], [2])],
)
def test_keep_float_takes_modules_and_globs(mlp, data, keep_float, kept):
    found = precisions(dnn.quantize(mlp, [data], keep_float=keep_float))
    assert found == {name: "float" if i in kept else "int8" for i, name in enumerate(NAMES)}


def test_a_name_that_matches_nothing_is_an_error(mlp, data):
    with pytest.raises(dnn.ArgumentError, match=r"'body\.2'.*such as 'body\.1\.fc'"):
        dnn.quantize(mlp, [data], keep_float=["body.2"])


@pytest.mark.parametrize("keep_float", [[], ["k"]])
def test_merged_layers_keep_their_own_names(rng, keep_float):
    x = batched(16)
    y = apply("x0 * x1 + x2", *(dense(rng, x, 16, name) for name in "qkv"))
    found = precisions(quantized(rng, y, keep_float=keep_float))
    assert found == {name: "float" if name in keep_float else "int8" for name in "qkv"}


def test_it_warns_if_nothing_becomes_int8(mlp, data):
    with pytest.warns(dnn.QuantizationWarning, match="named in keep_float"):
        np.testing.assert_array_equal(dnn.quantize(mlp, [data], keep_float="*")(data), mlp(data))
    with pytest.warns(dnn.QuantizationWarning, match="within the tolerance of 1e-05"):
        assert relative_error(dnn.quantize(mlp, [data], tolerance=1e-5)(data), mlp(data)) < 1e-4
    with pytest.warns(dnn.QuantizationWarning, match="no layer with constant weights"):
        dnn.quantize(model_of(apply("x0 + 1", batched(16))), [data])


def test_it_warns_if_the_tolerance_cannot_be_met(mlp, data):
    with pytest.warns(dnn.QuantizationWarning, match="cannot be met: the output 'y0'"):
        assert dnn.quantize(mlp, [data], tolerance=1e-5, exact=True).exact


def test_exact_quantises_gates_and_names_what_it_cannot_mend(rng, data):
    y = apply("silu(x0)", conv(rng, batched(4, 6, 6), 8))
    gate = apply("sigmoid(x0)", conv(rng, ops.reduce(y, "mean", (2, 3), keepdims=True), 8, 1))
    y = conv(rng, apply("x0 * x1", y, gate), 8)
    assert quantized(rng, y, exact=True).exact
    assert quantized(rng, apply("tanh(x0)", y), exact=True).exact
    soft = ops.make("softmax", None, "scores", x=dense(rng, batched(16), 8), axis=1)
    with pytest.raises(dnn.ArgumentError, match=r"scores \(softmax\)"):
        dnn.quantize(model_of(soft), [data], exact=True)


def test_the_report_is_printed_and_saved(mlp, data, tmp_path):
    int8 = dnn.quantize(mlp, [data], keep_float="head")
    assert int8.report.int8_share == pytest.approx(2 / 3)
    assert [layer.multiply_adds for layer in int8.report.layers] == [256] * 3
    assert "2 int8, 1 float. 66.7%" in (text := str(int8.report))
    assert text.splitlines()[-1].split() == f"{NAMES[2]} float 33.3% named in keep_float".split()
    int8.save(tmp_path / "int8.safetensors")
    for copy in dnn.load(tmp_path / "int8.safetensors"), pickle.loads(pickle.dumps(int8)):
        assert copy.report == int8.report
        np.testing.assert_array_equal(copy(data), int8(data))


def test_other_models_have_a_report_too(rng, mlp):
    assert (mlp.report.error, mlp.report.int8_share) == (None, 0)
    x, w = fake_quantised(batched(16), dnn.qint8(0.03)), quantised_weights(weights(rng, 8, 16))
    y = dense(rng, ops.make("inner_product", None, "given", x=x, w=w), 16, "new")
    assert precisions(model_of(y)) == {"given": "int8", "new": "float"}
    assert quantized(rng, y).report.int8_share == 1


def test_foreign_nodes_see_only_floats(rng):
    def call(arrays, sizes):
        assert arrays[0].dtype == np.float32
        return [np.flip(arrays[0], 1).copy()]

    y = conv(rng, batched(4, 6, 6), 8)
    (flipped,) = ops.foreign("Flip", call, [y], [(y.shape, y.dtype)], "flip")
    y = apply("x0 + x1", conv(rng, flipped, 8), conv(rng, y, 8))
    assert quantized(rng, y).report.int8_share == 1
    assert quantized(rng, y, tolerance=0.005).report.error <= 0.005


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_precision_model_on_its_own_device(rng, device, dtype):
    y = apply("silu(x0)", conv(rng, batched(16, 6, 6), 16))
    model = model_of(conv(rng, apply("x0 + x1", y, conv(rng, y, 16)), 16)).to(device, dtype)
    x = rng.standard_normal((16, 16, 6, 6), np.float32)
    for tolerance in None, 0.006:
        int8 = dnn.quantize(model, [x], tolerance=tolerance)
        assert int8.device == model.device and int8.outputs == model.outputs
        assert relative_error(int8(x), model(x)) < (0.014 if tolerance else 0.03)
