"""dtype="int4": weights in groups, with float data."""

import pickle

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import conv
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
from plugdnn.graph import ops
from plugdnn.graph.quantization import group_rounding


def mlp(rng, inputs=96):
    hidden = apply("gelu(x0)", dense(rng, batched(inputs), 256, "up"))
    return dense(rng, hidden, 64, "down")


def correlated(rng, inputs=96, offset=0):
    """Draws batches that vary mostly in a few directions."""
    mixing = rng.standard_normal((8, inputs)) / 8**0.5
    return lambda n: np.float32(
        rng.standard_normal((n, 8)) @ mixing + 0.05 * rng.standard_normal((n, inputs)) + offset
    )


def test_weights_take_half_a_byte_in_memory_and_in_the_file(rng, tmp_path):
    int4 = quantized(rng, dense(rng, batched(512), 256, "fc"), dtype="int4", error=0.1)
    assert precisions(int4) == {"fc": "int4 weights"} and int4.report.int4_share == 1
    assert "100.0% of their multiply-adds have int4 weights" in str(int4.report)
    int4.save(path := tmp_path / "int4.safetensors")
    assert path.stat().st_size < 512 * 256 * 4.75 / 8 + 4096
    x = rng.standard_normal((3, 512), np.float32)
    for copy in (dnn.load(path), pickle.loads(pickle.dumps(int4))):
        (layer,) = nodes(copy, "inner_product")
        assert layer.inputs["w"].array.nbytes == 512 * 256 // 2
        assert copy.report == int4.report
        np.testing.assert_array_equal(copy(x), int4(x))
    assert "dequantise" not in str(int4.explain(x))
    assert relative_error(int4.to(dtype="float16")(x), int4(x)) < 2e-3


@pytest.mark.parametrize("most_correlated", [4096, 40])
def test_correlated_inputs_make_up_for_each_other(rng, most_correlated, monkeypatch):
    monkeypatch.setattr(group_rounding, "_MOST_CORRELATED", most_correlated)
    model, draw = model_of(dense(rng, batched(90), 64)), correlated(rng, 90)
    fitted, plain = (
        dnn.quantize(model, batches, dtype="int4", tolerance=None)
        for batches in ([draw(64) for _ in range(16)], [draw(8)])
    )
    x = draw(200)
    assert relative_error(fitted(x), model(x)) < 0.6 * relative_error(plain(x), model(x))


def test_a_large_mean_adds_no_error(rng):
    model, draw = model_of(dense(rng, batched(96), 64)), correlated(rng, offset=100)
    int4, x = dnn.quantize(model, [draw(512)], dtype="int4", tolerance=None), draw(50)
    assert np.abs(int4(x) - model(x)).max() < 0.25


@pytest.mark.parametrize("samples", [1, 8, 24, 64])
def test_the_reported_error_holds_on_new_data(rng, samples):
    """So few samples could be fitted almost exactly."""
    model = model_of(mlp(rng))
    seen, x = (rng.standard_normal((n, 96), np.float32) for n in (samples, 200))
    int4 = dnn.quantize(model, [seen], dtype="int4", tolerance=None)
    assert int4.report.error > 0.8 * relative_error(int4(x), model(x)) / 2


def test_harmful_layers_get_eight_bits(rng):
    x = batched(64)
    quiet, loud = dense(rng, x, 40, "quiet"), dense(rng, apply("tanh(x0)", x), 40, "loud")
    int4 = quantized(rng, apply("x0 / 20 + x1", quiet, loud), dtype="int4", tolerance=0.01)
    assert precisions(int4) == {"quiet": "int4 weights", "loud": "int8 weights"}
    assert int4.report.error <= 0.01 and "caused" in str(int4.report)
    assert all(layer.inputs["w"].dtype.per_group for layer in nodes(int4, "inner_product"))


def test_other_layers_and_keep_float(rng):
    features = ops.reshape(conv(rng, batched(3, 4, 4), 4, name="stem"), (-1, 64))
    y = dense(rng, dense(rng, features, 48, "body"), 8, "head")
    int4 = quantized(rng, y, dtype="int4", keep_float="head", error=0.1)
    assert precisions(int4) == {"stem": "int8 weights", "body": "int4 weights", "head": "float"}


@pytest.mark.parametrize("size", [0, 1e-30, 1e-7, 1e30])
def test_weights_of_any_size(rng, size):
    w = rng.standard_normal((16, 70)) * size
    w[3], w[4, :32], w[5] = 0, 0, np.abs(w[5])
    model, x = model_of(dense(rng, batched(70), 16, w=w)), rng.standard_normal((64, 70), np.float32)
    y = dnn.quantize(model, [x], dtype="int4", tolerance=None)(x)
    assert np.linalg.norm(np.float64(y) - model(x)) <= 0.12 * np.linalg.norm(np.float64(model(x)))


def test_calibration_data_with_zeros_and_nan(rng):
    model, x = model_of(mlp(rng)), rng.standard_normal((64, 96), np.float32)
    spoilt = x.copy()
    spoilt[0, 0], spoilt[1, 1] = np.nan, np.inf
    for seen in (np.zeros_like(x), spoilt):
        int4 = dnn.quantize(model, [seen], dtype="int4", tolerance=None)
        assert relative_error(int4(x), model(x)) < 0.15


def test_quantising_again_leaves_the_groups(rng):
    int4 = quantized(rng, mlp(rng), dtype="int4", keep_float="down", error=0.1)
    x = rng.standard_normal((32, 96), np.float32)
    mixed = dnn.quantize(int4, [x], tolerance=None)
    assert precisions(mixed) == {"up": "int4 weights", "down": "int8"}
    assert relative_error(mixed(x), int4(x)) < 0.03


def test_what_cannot_be_done_is_said(rng):
    model, x = model_of(mlp(rng)), rng.standard_normal((32, 96), np.float32)
    with pytest.raises(dnn.ArgumentError, match="exact=True needs"):
        dnn.quantize(model, [x], dtype="int4", exact=True)
    with pytest.warns(dnn.QuantizationWarning, match=r"only 0% .* the error is 0\.0[4-9]"):
        dnn.quantize(model, [x], dtype="int4", tolerance=0.01)
    with pytest.warns(dnn.QuantizationWarning, match="no layer runs in int4"):
        dnn.quantize(model, [x], dtype="int4", keep_float="*")
    broken = model_of(dense(rng, batched(96), 4, "fc", w=np.full((4, 96), np.inf)))
    with pytest.raises(dnn.ArgumentError, match="'fc' hold NaN or infinity"):
        dnn.quantize(broken, [x], dtype="int4")
