import copy
import io
import json
import pickle
import pickletools
from collections import Counter

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

import plugdnn as dnn
import plugdnn.torch as pt
from plugdnn.torch.quantized import formats


def normed(ins, outs, kernel, stride=1, groups=1):
    conv = nn.Conv2d(ins, outs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outs))


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normed(3, 16, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.first = nn.Sequential(normed(16, 16, 3, 2), nn.ReLU(True), normed(16, 32, 1))
        self.shortcut, self.second = normed(16, 32, 1, 2), normed(32, 32, 3)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, x):
        x = self.stem(x)
        y = self.first(x)
        y += self.shortcut(x)
        y = y.relu_()
        return self.head(F.relu(y + self.second(y)))


class MobileNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = normed(3, 8, 3, 2)
        self.block = nn.Sequential(
            normed(8, 24, 1), nn.ReLU6(True), normed(24, 24, 3, groups=24), nn.Hardswish(),
            normed(24, 8, 1),
        )  # fmt: skip
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(8 * 12 * 12, 10), nn.BatchNorm1d(10))

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x)
        return self.head(x.view(x.size(0), -1))


class ConvNeXt(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.spatial = nn.Conv2d(3, 16, 4, 4), nn.Conv2d(16, 16, 7, 1, 3, groups=16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        self.gamma = nn.Parameter(torch.rand(16))

    def forward(self, x):
        x = self.stem(x)
        return x + (self.mlp(self.spatial(x).permute(0, 2, 3, 1)) * self.gamma).permute(0, 3, 1, 2)


class Decoder(nn.Module):
    """Two arguments and two results, other ranks, and a tensor that is needed in float too."""

    def __init__(self):
        super().__init__()
        self.up = nn.Sequential(nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm1d(6))
        self.mix = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 4, padding="same"))
        self.volume = nn.Conv3d(1, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x, gate):
        y = F.leaky_relu(self.up(x), 0.2)
        return {"wave": self.mix(y) + gate, "more": [y, self.volume(y.unflatten(1, (1, 2, 3)))]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def trained(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.2), module.running_var.uniform_(0.2, 1)
            module.weight.data.uniform_(0.5, 1.5), module.bias.data.normal_(0, 0.2)
    return model.eval()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def precisions(module):
    return {layer.name: layer.precision for layer in pt.report(module).layers}


@pytest.mark.parametrize(
    ("architecture", "between_layers"),
    [
        (ResNet, {"relayout": 1, "pool": 2}),
        (MobileNet, {"relayout": 2}),
        (ConvNeXt, {"relayout": 2, "elementwise": 1, "normalize": 1}),
    ],
)
def test_networks_stay_close_and_stay_in_int8(architecture, between_layers, device):
    model, x = trained(architecture()).to(device), torch.randn(8, 3, 24, 24, device=device)
    quantised = pt.quantize(model, x.chunk(2), tolerance=None)
    assert set(precisions(quantised).values()) == {"int8"}
    assert set(precisions(quantised)) < set(dict(model.named_modules()))
    counts = Counter(step.operator for step in pt.export(quantised).explain(x).steps)
    layers = sum(counts.pop(operator, 0) for operator in ("conv", "conv_pool", "inner_product"))
    assert layers + 2 * counts.pop("conv_pair", 0) == len(precisions(quantised))
    assert counts <= Counter(between_layers) + Counter(relayout=2 * (device == "cuda"))
    with torch.no_grad():
        for batch in x, x[:1], x[:3].contiguous(memory_format=torch.channels_last):
            assert 0 < error(quantised(batch), model(batch.contiguous())) < 0.04
            assert quantised(batch).is_contiguous()
        assert quantised(x[:0]).shape == model(x)[:0].shape


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_arguments_results_and_open_axes(device):
    def batch(size, length):
        return torch.randn(size, 4, length).to(device), torch.randn(size, 6, 1).to(device)

    model = trained(Decoder()).to(device)
    x, gate = batch(3, 20)
    quantised = pt.quantize(model, [batch(1, 8), {"x": x, "gate": gate}])
    x = x[..., :11]
    with torch.no_grad():
        actual, expected = quantised(x, gate=gate), model(x, gate)
    assert error(actual["wave"], expected["wave"]) < 0.02
    assert max(map(error, actual["more"], expected["more"])) < 0.02
    assert set(precisions(quantised)) == {"up.0", "mix", "volume"}
    assert pt.export(quantised).fallbacks == []


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    model, x = pt.accelerate(trained(ResNet())).train(), torch.randn(4, 3, 24, 24)
    state = copy.deepcopy(model.state_dict())
    loader = torch.utils.data.DataLoader(list(zip(x, range(4), strict=True)), batch_size=1)
    quantised = pt.quantize(model, loader)
    assert model.training
    torch.testing.assert_close(model.state_dict(), state)
    return quantised, x


def test_it_saves_and_loads(resnet):
    quantised, x = resnet
    expected = quantised(x)
    torch.save(quantised, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), expected)

    other = pt.quantize(trained(ResNet()), [2 * x])
    assert not torch.equal(other(x), expected)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(quantised.state_dict())))
    assert torch.equal(other(x), expected)


def test_the_stored_formats(resnet):
    state = resnet[0].state_dict()
    assert state.pop("_extra_state") == 2
    header = json.loads(state.pop("graph.header").numpy().tobytes())
    assert set(header) == {"graph", "programs", "float_dtype", "tensors", "arguments"}
    assert list(state) == [f"graph.tensors.{name}" for name in header["tensors"]]
    assert state["graph.tensors.second.0.weight"].dtype == torch.int8
    steps = pickletools.genops(pickle.dumps(resnet[0], 2))
    named = {name for step, name, _ in steps if step.name == "GLOBAL" and "torch" not in name[:5]}
    assert named <= {
        "plugdnn.torch QuantizedModule", "collections OrderedDict", "__builtin__ set",
        "_codecs encode",
    }  # fmt: skip


def test_other_formats_models_and_missing_tensors_are_refused(resnet, monkeypatch):
    (quantised, x), state = copy.deepcopy(resnet), resnet[0].state_dict()
    with pytest.raises(dnn.ArgumentError, match="has format 3"):
        quantised.load_state_dict(state | {"_extra_state": torch.tensor(3)})
    with pytest.raises(dnn.ArgumentError, match="is damaged"):
        quantised.load_state_dict(state | {"graph.header": state["graph.header"][:-9]})
    with pytest.raises(dnn.ArgumentError, match="that of another model"):
        quantised.load_state_dict(pt.quantize(nn.Conv2d(3, 4, 1), x).state_dict())
    del state["graph.tensors.second.0.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*second\.0\.weight"):
        quantised.load_state_dict(state)
    assert torch.equal(quantised(x), resnet[0](x))
    with monkeypatch.context() as patch:
        patch.setattr(formats, "VERSION", 3)
        later = pickle.dumps(quantised)
    with pytest.raises(dnn.ArgumentError, match="has format 3"):
        pickle.loads(later)


def test_a_state_dict_cannot_add_calls_of_pytorch():
    x = torch.randn(8, 4)
    plain, other = nn.Linear(4, 4), nn.Linear(4, 4)
    other.register_forward_hook(lambda module, given, y: y.atan())
    with pytest.raises(dnn.ArgumentError, match=r"calls 'aten\.atan"):
        pt.quantize(plain, x).load_state_dict(pt.quantize(other, x).state_dict())


def test_a_pruned_model():
    model, x = nn.Conv1d(4, 4, 3), torch.randn(2, 4, 8)
    prune.l1_unstructured(model, "weight", 0.5)
    quantised = pt.quantize(model, x)
    assert pt.report(quantised).int8_share == 1
    assert error(quantised(x), model(x)) < 0.02


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.head = (nn.Parameter(torch.randn(s) / 4) for s in [(4, 4, 2), (3, 12)])

    def forward(self, x):
        y = pt.conv(x, self.w, padding="same", z=x, activation="gelu").relu()
        y = pt.conv_transpose(y, self.w, stride=2, padding=[(1, 0)], output_padding=1)
        return pt.linear(y + 1, self.head).tanh()


def test_plugdnns_own_operators_are_quantised_too():
    model, x = Fused(), torch.randn(4, 4, 6)
    quantised = pt.quantize(model, x)
    assert len(pt.report(quantised).layers) == 3
    assert error(quantised(x), model(x)) < 0.04


def test_half_changes_only_the_float_parts(resnet):
    quantised, x = resnet
    y = copy.deepcopy(quantised).half()(x.half())
    assert y.dtype == torch.float16
    assert error(y.float(), quantised(x)) < 0.02


def test_dead_channels_keep_their_bias():
    model, x = nn.Conv2d(2, 2, 1), torch.randn(2, 2, 4, 4)
    model.weight.data[0], model.weight.data[1] = 0, 1e-12
    assert error(pt.quantize(model, x)(x), model(x).detach()) < 1e-5


def test_named_modules_stay_in_float():
    model, x = trained(ResNet()), torch.randn(2, 3, 24, 24)
    quantised = pt.quantize(model, x, keep_float=["head", "stem.*.0", "first.1"])
    in_float = {name for name, precision in precisions(quantised).items() if precision == "float"}
    assert in_float == {"head.2", "stem.0.0"}
    assert error(quantised(x), model(x)) < 0.04
    with pytest.raises(dnn.ArgumentError, match="'tail' matches no module"):
        pt.quantize(model, x, keep_float="tail")


def test_other_image_sizes_run_if_asked_for():
    model, x = trained(ResNet()), torch.randn(1, 3, 40, 4)
    quantised = pt.quantize(model, torch.randn(4, 3, 24, 24), any_size=True)
    assert error(quantised(x), model(x)) < 0.04


def test_a_single_sample_runs_though_attention_guards_against_it():
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    quantised = pt.quantize(model, x)
    assert set(precisions(quantised)) == {"self_attn", "self_attn.out_proj", "linear1", "linear2"}
    assert error(quantised(x[:1]), model(x[:1])) < 0.02


def test_it_runs_under_torch_compile(resnet):
    quantised, x = resnet
    assert torch.equal(torch.compile(quantised, backend="eager")(x), quantised(x))


class Branching(nn.Linear):
    def __init__(self, condition):
        super().__init__(3, 3)
        self.condition = condition

    def forward(self, x, gain=None):
        y = super().forward(x) * (1 if self.condition(*x.shape[:2]) else 100)
        return y if gain is None else y * gain


@pytest.mark.parametrize(
    ("condition", "same", "other"),
    [
        (lambda n, length: n > 4, (5, 2), (4, 6)),
        (lambda n, length: n > 1, (2, 1), (1, 6)),
        (lambda n, length: length < 9, (1, 8), (6, 9)),
        (lambda n, length: length % 2 == 0, (3, 4), (6, 5)),
        (lambda n, length: length == n, (4, 4), (6, 4)),
    ],
)
def test_sizes_that_would_take_another_branch_are_refused(condition, same, other):
    model, x = Branching(condition), torch.randn(9, 9, 3).clamp(-1, 1)
    quantised = pt.quantize(model, x[:6, :6], any_size=True)
    assert error(quantised(x[: same[0], : same[1]]), model(x[: same[0], : same[1]])) < 0.02
    with pytest.raises(dnn.ShapeError, match="Quantise it with batches like these"):
        quantised(x[: other[0], : other[1]])


def test_labels_stay_out_of_optional_parameters():
    model, x = Branching(lambda *_: True), torch.randn(2, 3)
    assert error(pt.quantize(model, [[x, torch.zeros(2)]])(x), model(x)) < 0.02
    assert error(pt.quantize(model, [(x, 2.0)])(x, 2.0), model(x, 2.0)) < 0.02
    with pytest.raises(dnn.ShapeError, match=r"gain = 2\.0"):
        pt.quantize(model, [(x, 2.0)])(x, 3.0)


def test_bad_input_names_its_cause():
    fixed = pt.quantize(nn.Conv1d(2, 2, 1), torch.ones(1, 2, 5))
    with pytest.raises(dnn.ShapeError, match=r"\(4, 2, 6\), .* takes \(batch, 2, 5\).*any_size"):
        fixed(torch.ones(4, 2, 6))
    with pytest.raises(dnn.ArgumentError, match="no value for gate"):
        pt.quantize(Decoder(), (torch.ones(1, 4, 8), torch.ones(1, 6, 1)))
    with pytest.raises(dnn.ArgumentError, match="no PyTorch tensor; got ndarray"):
        pt.quantize(nn.Linear(2, 2), [torch.ones(2, 2).numpy()])
    with pytest.raises(dnn.ArgumentError, match="branches on a tensor's values"):
        pt.quantize(Branching(lambda *_: torch.rand(()) > 0.5), torch.ones(2, 3))
    with pytest.raises(dnn.ArgumentError, match="is empty"):
        pt.quantize(nn.Linear(2, 2), [])
    with pytest.raises(dnn.ArgumentError, match="NaN or infinity"):
        pt.quantize(nn.Linear(2, 2), [torch.full((2, 2), torch.nan)])


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_bits_in_a_cuda_graph(replayed):
    model = trained(nn.Sequential(ResNet().stem, normed(16, 32, 3), nn.ReLU6(), normed(32, 8, 1)))
    x = torch.randn(4, 3, 32, 32)
    quantised = pt.quantize(model, [x], exact=True)
    expected, static = quantised(x), torch.zeros_like(x, device="cuda")
    quantised.cuda()
    result, replay = replayed(lambda: quantised(static))
    static.copy_(x)
    replay()
    assert torch.equal(result.cpu(), expected)


def test_progress_is_told_from_the_capture_to_the_check():
    lines = []
    pt.quantize(nn.Linear(8, 8), [torch.eye(8)], progress=lines.append)
    assert lines[:2] == ["capturing the module", "calibrating on batch 1"]
    assert lines[-1].startswith("error")
