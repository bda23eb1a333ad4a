"""A quantised module can go wherever the float one went."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import plugdnn as dnn
import plugdnn.torch as pt


class Encoder(nn.Module):
    main_input_name = "x"

    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(width=8)
        self.layers = nn.Sequential(nn.Conv1d(4, 8, 3, 2), nn.GELU(), nn.Conv1d(8, 8, 1))
        self.total = nn.Buffer(torch.zeros(()))

    @property
    def width(self):
        return self.config.width

    def length_of(self, length):
        return (length - 3) // self.layers[0].stride[0] + 1

    def features(self, x):
        return self.layers[0](x)

    def forward(self, x, mask=None, axes=(0, 1, 2)):
        return self.layers(x).permute(axes) + self.total.add_(1)


@pytest.fixture(scope="module")
def encoder():
    torch.manual_seed(0)
    model, x = Encoder(), torch.randn(4, 4, 9)
    return model, pt.quantize(model, x), x


def assert_near(actual, expected):
    assert (actual - expected).norm() < 0.04 * expected.norm()


def test_settings_can_be_read_but_parts_cannot_be_run(encoder):
    model, int8, x = encoder
    for each in int8, copy.deepcopy(int8), pickle.loads(pickle.dumps(int8)):
        assert each.config == model.config and each.config is not model.config
        assert (each.width, each.main_input_name, each.length_of(9)) == (8, "x", 4)
        assert len(each.layers) == 3 and each.layers[-1].out_channels == 8
        assert (each.device, each.dtype) == (x.device, next(each.parameters()).dtype)
        with pytest.raises(AttributeError, match="but not its weights"):
            each.layers[0].weight  # noqa: B018
        with pytest.raises(dnn.ArgumentError, match="runs only as a whole"):
            each.features(x)
    assert str(pt.report(int8)).splitlines()[0] in str(int8)
    with pytest.raises(dnn.ArgumentError, match="that quantize returned"):
        pt.report(model)


@pytest.mark.filterwarnings("error")
def test_an_assignment_either_counts_or_says_that_it_does_not(encoder):
    model, int8, x = copy.deepcopy(encoder)
    for value in (5,), [5], None, torch.ones(1), abs:
        with pytest.warns(dnn.QuantizationWarning, match="setting stride does not change"):
            int8.layers[0].stride = value
    for owner, name in (int8, "layers"), (int8.layers, "2"):
        with pytest.raises(dnn.ArgumentError, match="cannot be replaced"):
            setattr(owner, name, torch.nn.Identity())
    int8.total = torch.full_like(int8.total, 5)
    with torch.no_grad():
        assert_near(int8(x.requires_grad_()), model.layers(x) + 6)


@pytest.mark.parametrize(("name", "cure"), [("save", "export"), ("report", "report")])
def test_asking_for_a_models_member_names_the_function(encoder, name, cure):
    with pytest.raises(AttributeError, match=f"Use plugdnn.torch.{cure}"):
        getattr(encoder[1], name)


def test_a_pickle_opens_without_the_float_class_and_keeps_its_state(encoder, monkeypatch):
    model, int8, x = copy.deepcopy(encoder)
    int8(x), model(x)
    monkeypatch.delattr(sys.modules[__name__], "Encoder")
    again = pickle.loads(pickle.dumps(int8))
    assert_near(again(x, torch.ones(4), axes=(0, 1, 2)), model(x))
    assert again.total == 2 and again.config.width == 8 and not hasattr(again, "width")
    again.total.zero_()
    assert_near(again(x), model.layers(x) + 1)


def test_half_and_back_loses_nothing(encoder, device):
    int8, x = copy.deepcopy(encoder[1]).to(device), encoder[2].to(device)
    expected = copy.deepcopy(int8)(x)
    for dtype in torch.float16, torch.bfloat16, torch.float64:
        y = copy.deepcopy(int8).to(dtype)(x.to(dtype))
        assert y.dtype == dtype
        assert_near(y, expected)
    assert pt.export(int8.half()).inputs["x"].dtype == dnn.float16
    with pytest.warns(dnn.QuantizationWarning, match="none flows back"):
        assert torch.equal(int8.float()(x.clone().requires_grad_()), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_may_start_in_16_bits(dtype, device):
    model, x = Encoder().layers.to(device, dtype), torch.randn(4, 4, 9).to(device, dtype)
    int8 = pt.quantize(model, x)
    assert_near(int8(x), model(x))
    assert_near(int8.float()(x.float()), model(x))


@pytest.mark.filterwarnings("ignore:.*contiguous chunk")
def test_recurrent_layers_take_any_length_and_their_states(device):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.rnn = nn.Linear(4, 8), nn.LSTM(8, 6, 2, bidirectional=True, proj_size=3)

        def forward(self, x):
            y, (h, c) = self.rnn(self.fc(x))
            return torch.cat([y, h.repeat(1, 1, 2), c])

    model, x = Recurrent().to(device), torch.randn(9, 5, 4, device=device)
    int8 = pickle.loads(pickle.dumps(pt.quantize(model, x[:4], any_size=True)))
    for batch in x, x[:1, :2]:
        assert_near(int8(batch), model(batch))


def test_a_returned_cache_names_the_cure():
    class DynamicCache:
        pass

    model = nn.Linear(4, 4)
    model.register_forward_hook(lambda module, given, y: (y, DynamicCache()))
    with pytest.raises(dnn.ArgumentError, match="use_cache=False"):
        pt.quantize(model, torch.ones(2, 4))


def test_transformers_generate_with_a_quantised_encoder():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.WhisperConfig(
        d_model=24, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32,
        max_source_positions=10, vocab_size=50, pad_token_id=0, bos_token_id=1, eos_token_id=2,
        decoder_start_token_id=1, begin_suppress_tokens=None,
    )  # fmt: skip
    model, x = transformers.WhisperForConditionalGeneration(config).eval(), torch.randn(2, 80, 20)
    settings = {"attention_mask": torch.ones(2, 20), "max_new_tokens": 4}
    expected = model.generate(x, **settings)
    model.model.encoder = pt.quantize(model.model.encoder, x)
    assert torch.equal(model.generate(x, **settings), expected)
    with pytest.raises(dnn.ArgumentError, match="got input_features, output_hidden_states"):
        model.model.encoder(x, output_hidden_states=True)


def test_transformers_pipeline():
    transformers, image = pytest.importorskip("transformers"), pytest.importorskip("PIL.Image")
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 32, "image_size": 32}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    int8, photo = pt.quantize(model, torch.randn(8, 3, 32, 32)), image.new("RGB", (40, 40), "red")
    ours, theirs = (
        transformers.pipeline(
            "image-classification", each, image_processor=processor, device="cpu"
        )(photo)
        for each in (int8, model)
    )
    assert ours[0]["label"] == theirs[0]["label"]
    assert ours[0]["score"] == pytest.approx(theirs[0]["score"], abs=0.01)
