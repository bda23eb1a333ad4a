"""quantize(dtype="float8"), and FP8 in the graph layer and the model file."""

import warnings

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import checked, conv, fake_quantised, random_inputs, weights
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


def residual_block(rng):
    x = apply("relu(x0)", conv(rng, batched(8, 12, 12), 16))
    inner = conv(rng, apply("silu(x0)", conv(rng, x, 16, groups=16)), 16, 1)
    return conv(rng, apply("relu(x0 + x1)", inner, x), 8)


def test_layers_multiply_fp8_and_hand_fp8_on(rng):
    model = quantized(rng, residual_block(rng), dtype="float8", error=0.08)
    layers = nodes(model, "conv")
    assert all(n.x.dtype.is_float8 and n.inputs["w"].dtype.is_float8 for n in layers)
    assert [n.dtype.is_float8 for n in layers] == [True, True, True, False]
    assert {layer.precision for layer in model.report.layers} == {"float8"}
    assert (model.report.float8_share, model.report.int8_share, model.exact) == (1, 0, False)
    assert "100.0% of their multiply-adds are float8" in str(model.report)
    steps = model.explain(*random_inputs(model.graph, rng, n=1)).steps
    assert not any("reference" in name for step in steps for name in step.algorithms)


@pytest.mark.gpu
@pytest.mark.parametrize("quantised_on", ["cpu", "cuda"])
def test_a_gpu_gives_what_the_cpu_gives(rng, quantised_on):
    model = model_of(residual_block(rng))
    calibration, x = (random_inputs(model.graph, rng, n=32)[0] for _ in range(2))
    float8 = dnn.quantize(model.to(quantised_on), [calibration], dtype="float8", tolerance=0.2)
    assert float8.report.float8_share == 1
    there, here = (float8.to(device)(x) for device in ("cuda", "cpu"))
    print(f"{relative_error(there, here):.4f} apart, {relative_error(there, model(x)):.4f} off")
    assert relative_error(there, here) < 0.015  # A few values round to the next step.
    assert relative_error(there, model(x)) < 0.08


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_and_outputs_may_be_fp8(rng, device):
    dtype = dnn.qfloat8_e5m2(1)
    x = ops.convert(ops.graph_input("x", (2, 16, 4, 4), dtype), dnn.float32)
    model = model_of(ops.convert(ops.permute(apply("2 * x0", x), (0, 2, 3, 1)), dtype)).to(device)
    given = rng.integers(-4, 5, (2, 16, 4, 4)).astype(dtype.unpacked)
    np.testing.assert_array_equal(model(given), 2 * np.moveaxis(given, 1, -1).astype("f4"))


def test_it_keeps_samples_whose_sizes_are_too_far_apart_for_int8(rng):
    model = model_of(dense(rng, batched(64), 32))
    x = rng.standard_normal((64, 64), np.float32) * np.geomspace(1, 1e-3, 64, dtype="f4")[:, None]
    x = np.stack([x, -x], 1).reshape(-1, 64)  # With a mean of 0, no bias is added to correct it.
    int8, float8 = (dnn.quantize(model, [x], dtype=d, tolerance=None) for d in ("int8", "float8"))
    assert relative_error(float8(x)[-8:], model(x)[-8:]) < 0.1
    assert relative_error(int8(x)[-8:], model(x)[-8:]) > 0.9


def test_a_tolerance_gives_layers_more_precision(rng):
    y = dense(rng, apply("relu(x0)", dense(rng, batched(64), 64, "first")), 32, "second")
    model = quantized(rng, y, dtype="float8", tolerance=0.02, error=0.05)
    assert model.report.error <= 0.02
    assert {*precisions(model).values()} & {"float8 weights", "float"}


def test_the_tolerance_holds_on_new_data_with_more_doubtful_samples(rng):
    w = np.linalg.qr(rng.standard_normal((16, 16)))[0].astype(np.float32)
    model = model_of(ops.make("inner_product", x=batched(16), w=ops.constant(w)))

    def samples(doubtful):
        scores = 100 * np.eye(16, dtype=np.float32)[np.arange(64) % 16]
        scores[:doubtful] += np.roll(scores[:doubtful], 1, 1)
        return (scores + rng.standard_normal((64, 16), np.float32) / 4) @ w

    def error(quantised, x):
        p, q = (np.exp(y - np.logaddexp.reduce(y, 1)[:, None]) for y in (quantised(x), model(x)))
        return np.abs(p - q).sum(1).mean() / 2

    seen, new = samples(6), samples(12)
    plain = dnn.quantize(model, [seen], dtype="float8", tolerance=None)
    tolerance = 1.3 * error(plain, seen)
    with warnings.catch_warnings(action="ignore", category=dnn.QuantizationWarning):
        refined = dnn.quantize(model, [seen], dtype="float8", tolerance=tolerance)
    assert error(refined, new) < tolerance < error(plain, new)


def test_a_saved_model_gives_the_same_bits(rng, tmp_path):
    model = quantized(rng, residual_block(rng), dtype="float8", error=0.08)
    model.save(tmp_path / "model.safetensors")
    loaded, (x,) = dnn.load(tmp_path / "model.safetensors"), random_inputs(model.graph, rng, n=2)
    np.testing.assert_array_equal(loaded(x), model(x))
    assert loaded.report == model.report
    assert relative_error(loaded.to(dtype="bfloat16")(x), model(x)) < 0.05


@pytest.mark.parametrize("w_family", [dnn.qfloat8_e5m2, dnn.qint8])
@pytest.mark.parametrize("x_dtype", [dnn.qfloat8_e4m3(0.01), dnn.qint8(0.03)])
def test_dequantised_factors_multiply_directly_only_if_they_are_alike(rng, x_dtype, w_family):
    levels = dnn.relayout(weights(rng, 8, 8, 3, 3).data, dtype=w_family(0.003))
    w = ops.convert(ops.constant(levels.numpy(), levels.dtype), dnn.float32)
    x = fake_quantised(batched(8, 6, 6), x_dtype)
    model = checked(rng, ops.make("conv", x=x, w=w, padding=1), n=2)
    (layer,) = nodes(model, "conv")
    assert layer.x.dtype.is_quantised == (x_dtype.is_float8 == levels.dtype.is_float8)


def test_what_it_cannot_do_is_refused(rng):
    model, x = model_of(dense(rng, batched(8), 8)), np.ones((1, 8), np.float32)
    with pytest.raises(dnn.ArgumentError, match="exact=True needs integer sums"):
        dnn.quantize(model, [x], dtype="float8", exact=True)
    with pytest.raises(dnn.ArgumentError, match="dtype must be one of 'int8', "):
        dnn.quantize(model, [x], dtype="float4")


def test_a_pytorch_module_and_its_state_dict():
    torch = pytest.importorskip("torch")
    pt = pytest.importorskip("plugdnn.torch")
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Conv2d(8, 4, 1))
    x = torch.randn(4, 3, 8, 8)
    first, second = (
        pt.quantize(net, [each], dtype="float8", tolerance=None) for each in (x, 9 * x)
    )
    assert pt.report(first).float8_share == 1
    assert relative_error(first(x).numpy(), net(x).detach().numpy()) < 0.08
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x), first(x))
