"""Small networks with the patterns of real ones, as PyTorch exports and ONNX Runtime quantises."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn
from torch.nn import functional

import plugdnn as dnn

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.body, self.down = nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1)
        self.merge, self.head = nn.Conv2d(64, 32, 1), nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        x = functional.relu(x + self.body(x))
        small = functional.silu(self.down(functional.max_pool2d(x, 2)))
        x = self.merge(torch.cat([functional.interpolate(small, scale_factor=2.0), x], 1))
        return self.head(functional.adaptive_avg_pool2d(x, 1).flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 32), nn.Parameter(torch.randn(64, 32))
        self.qkv, self.out, self.norm = nn.Linear(32, 96), nn.Linear(32, 32), nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, ids):
        batch, length = ids.shape
        x = self.words(ids) + self.places[:length]
        q, k, v = self.qkv(x).view(batch, length, 3, 2, 16).permute(2, 0, 3, 1, 4)
        seen = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
        x = self.norm(x + self.out(seen.reshape(batch, length, 32)))
        return x + self.mlp(x)


def sample(network, batch, size):
    rng = np.random.default_rng([batch, size])
    if network is Transformer:
        return rng.integers(0, 50, (batch, size))
    return rng.standard_normal((batch, 3, size, size + 2), np.float32)


def exported(network, folder, opset=17):
    torch.manual_seed(0)
    axes = {0: "n", 1: "length"} if network is Transformer else {0: "n", 2: "h", 3: "w"}
    torch.onnx.export(
        network().eval(), torch.from_numpy(sample(network, 2, 8)), path := folder / "float.onnx",
        input_names=["x"], dynamic_axes={"x": axes}, opset_version=opset, dynamo=False,
    )  # fmt: skip
    return path


def steps_once_matched(network, path, tolerance):
    model, session = dnn.load(path), onnxruntime.InferenceSession(path)
    for x in sample(network, 1, 12), sample(network, 3, 6):
        (expected,) = session.run(None, {"x": x})
        assert np.linalg.norm(model(x) - expected) <= tolerance * np.linalg.norm(expected)
    assert not model.fallbacks
    return model.explain(x).steps


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize(
    ("network", "operators"),
    [
        (Convolutional, {"conv": 4, "pool": 2, "resize": 1, "inner_product": 1}),
        (Transformer, {"gather": 1, "elementwise": 1, "inner_product": 4, "attention": 1,
                       "normalize": 1}),
    ],
)  # fmt: skip
def test_an_export_is_fused(network, operators, opset, tmp_path):
    steps = steps_once_matched(network, exported(network, tmp_path, opset), 1e-5)
    assert Counter(step.operator for step in steps) == operators


class Batches(quantization.CalibrationDataReader):
    def __init__(self):
        self._left = [{"x": sample(Convolutional, 4, size)} for size in (6, 12)]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantised_model_runs_as_int8(form, per_channel, tmp_path):
    # With 7-bit weights, ONNX Runtime's sums do not saturate on any CPU.
    quantization.quantize_static(
        exported(Convolutional, tmp_path), path := tmp_path / "int8.onnx", Batches(),
        quantization.QuantFormat[form], per_channel=per_channel, reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )  # fmt: skip
    steps = steps_once_matched(Convolutional, path, 0.01)
    layers = [step.dtypes for step in steps if step.operator in ("conv", "inner_product")]
    assert layers == ["quint8 -> quint8"] * 5


@pytest.mark.parametrize("network", [Convolutional, Transformer])
def test_a_dynamically_quantised_layer_is_one_integer_step(network, tmp_path):
    quantization.quantize_dynamic(
        exported(network, tmp_path), path := tmp_path / "int8.onnx", reduce_range=True,
        weight_type=quantization.QuantType.QUInt8,
    )  # fmt: skip
    steps = steps_once_matched(network, path, 0.005)
    layers = {step.dtypes for step in steps if step.operator in ("conv", "inner_product")}
    assert layers == {"quint8 -> float32"}
