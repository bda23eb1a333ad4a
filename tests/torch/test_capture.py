"""quantize on models and batches as people write them."""

import copy
import threading
from functools import partial
from itertools import chain

import pytest
import torch
from torch import nn

import plugdnn as dnn
import plugdnn.torch as pt


class Model(nn.Module):
    def __init__(self, function=lambda self, x: self.conv(x)):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 1), function
        self.seen = nn.Buffer(torch.zeros(3, 1, 1), persistent=False)

    def forward(self, x, mask=None, gain=1.0):
        return self.function(self, x) * gain


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(4, 3, 6, 6)


def assert_near(actual, expected):
    assert 0 < (actual - expected).norm() < 0.03 * expected.norm()


def test_arguments_are_matched_by_key_and_defaults_may_be_spelt_out(x):
    model, pair = Model(lambda self, x: self.conv(x["a"] - 2 * x["b"])), {"a": x, "b": x.flip(0)}
    swapped = dict(reversed(pair.items()))
    quantised = pt.quantize(model, [pair, {"x": swapped, "gain": 1.0, "label": ["cat"] * 4}])
    assert_near(quantised(swapped, None, gain=1.0), model(pair))
    with pytest.raises(dnn.ArgumentError, match=r"x\['a'\], x\['b'\]; got x\['a'\], x\['c'\]"):
        quantised({"a": x, "c": x})
    with pytest.raises(dnn.ArgumentError, match=r"got x\['a'\], x\['b'\], gain"):
        quantised(pair, gain=2.0)
    with pytest.raises(dnn.DTypeError, match="got ndarray"):
        quantised({"a": x, "b": x.numpy()})


@pytest.mark.parametrize(
    "read",
    [
        lambda y: y[:, 1:].as_strided((y.shape[0], 3, 5), (144, 2, 1), 36),
        lambda y: torch.view_as_complex(y.unflatten(3, (3, 2))).abs(),
        lambda y: y.view(torch.complex64).real,
        lambda y: (y.mT + 1).sin().as_strided((y.shape[0], 7), (144, 1)),
    ],
)
def test_operators_that_read_strides_see_the_float_models(x, read):
    model = Model(lambda self, x: read(self.conv(x)))
    assert_near(pt.quantize(model, x)(x[:3]), model(x[:3]))


def test_a_streaming_model_keeps_its_state_and_calibration_changes_nothing(x):
    def step(self, x):
        before = self.seen.clone()
        self.seen.add_(0.25)
        return self.conv(x.mul_(2) + before) * (1 + before[0])

    model, batches = Model(step), [x.clone() for _ in range(3)]
    quantised = pt.quantize(model, batches)
    assert all(torch.equal(batch, x) for batch in batches)
    for size in 4, 1, 4:
        assert_near(quantised(x[:size].clone()), model(x[:size].clone()))


def test_scores_may_be_masked_with_infinity(x):
    model = Model(lambda self, x: (self.conv(x) + x[:, [0] * 4].sign().relu().log()).exp())
    assert_near(pt.quantize(model, x)(x), model(x))


def test_wrappers_are_looked_through(x):
    model = Model()
    assert_near(pt.quantize(torch.compile(nn.DataParallel(model).cpu()), x)(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_what_cannot_be_captured_says_why(x):
    with pytest.raises(dnn.ArgumentError, match=r"itself fails .* \(4, 3, 6, 6\) torch.float64"):
        pt.quantize(Model(), x.double())
    with pytest.raises(dnn.ArgumentError, match=r"cannot capture the model: .*numpy"):
        pt.quantize(Model(lambda self, x: self.conv(torch.from_numpy(x.numpy()))), x)
    quantised = pt.quantize(Model(), x)
    with pytest.raises(dnn.ArgumentError, match="quantised already"):
        pt.quantize(quantised, x)
    for tracer in torch.jit.trace, torch.export.export:
        with pytest.raises(dnn.ArgumentError, match="cannot be traced, exported"):
            tracer(quantised, (x,))


class Keeper:
    def __init__(self, features):
        self.features = features

    def __call__(self, module, given, y):
        self.features["first"] = self.last = y


class Extractor(nn.Module):
    """Its forward reads what a hook has kept."""

    def __init__(self, hook_of):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1))
        self.features, self.lock = {}, threading.Lock()
        self.body[0].register_forward_hook(hook_of(self))

    def forward(self, x):
        return self.body(x) + self.features["first"]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "hook_of",
    [
        lambda self: lambda module, given, y: self.features.update(first=y),
        lambda self: lambda module, given, y: setattr(self, "features", {"first": y}),
        lambda self: partial(lambda kept, module, given, y: kept.update(first=y), self.features),
        lambda self: lambda module, given, y: globals()["NET"].features.update(first=y),
        lambda self: Keeper(self.features),
    ],
)
def test_hooks_may_reach_the_model_in_any_way(x, hook_of, has_run, monkeypatch):
    monkeypatch.setitem(globals(), "NET", model := Extractor(hook_of))
    if has_run:
        model(x)
    before = dict(model.features)
    quantised = pt.quantize(model, x)
    assert [*map(id, model.features.values())] == [*map(id, before.values())]
    assert_near(quantised(x.flip(0)), model(x.flip(0)))


def test_closures_share_their_variables_and_keep_nothing_from_the_capture(x):
    model, outputs, saved = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), [], None

    def keep(module, given, y):
        nonlocal saved
        outputs.append(saved := y)

    model[0].register_forward_hook(keep)
    model[1].register_forward_hook(lambda module, given, y: y + saved)
    model(x.flip(0))
    quantised = pt.quantize(model, x)
    assert [*map(id, outputs)] == [id(saved)]
    assert_near(quantised(x), model(x))


def test_layers_and_parameters_in_closures_are_captured_for_inference_and_copied(x):
    model = Model(lambda self, x: layers[1](layers[0](x)).tanh().flip(1) * gain)
    model.dropout, model.gain = nn.Dropout(), (gain := nn.Parameter(torch.tensor(2.0)))
    layers = [pt.accelerate(model.conv), model.dropout]
    before = [(type(each), *map(id, each.parameters())) for each in model.modules()]
    quantised = pt.quantize(model, x)
    assert [(type(each), *map(id, each.parameters())) for each in model.modules()] == before
    assert all(each.training for each in model.modules())
    expected = model.eval()(x)
    nn.init.zeros_(gain)
    assert_near(quantised(x), expected)


def test_a_helper_s_cache_is_put_back_and_its_tensors_are_not_shared(x):
    class Waves:
        cache, calls = None, 0

        def __call__(self, y):
            steps, self.calls = torch.arange(y.shape[-1]), self.calls + 1
            self.cache = self.cache or (steps.cos(), steps.sin())
            return y * self.cache[0] + self.cache[1] + self.shifts[0]

    model = Model(lambda self, x: self.seen_sizes.add(1) or self.waves(self.conv(x).flip(1)))
    model.waves, model.seen_sizes = Waves(), set()
    model.waves.shifts = (torch.randn(6),)
    quantised = pt.quantize(model, x)
    assert (model.waves.cache, model.waves.calls, model.seen_sizes) == (None, 0, set())
    expected = model(x)
    model.waves.shifts[0].zero_()
    assert_near(quantised(x), expected)


def test_keywords_that_forward_does_not_name(x):
    class Open(nn.Module):
        def __init__(self):
            super().__init__()
            self.graph = nn.Conv2d(3, 3, 1)

        def forward(self, x, **more):
            return self.graph(x) + more["shift"] * more["gain"]

    model = Open()
    quantised = pt.quantize(model, {"gain": 2, "shift": x.flip(0), "x": x})
    assert_near(quantised(x[:3], shift=x[1:], gain=2), model(x[:3], shift=x[1:], gain=2))
    with pytest.raises(dnn.ShapeError, match="for gain = 2; got 3"):
        quantised(x, shift=x, gain=3)
    with pytest.raises(TypeError, match="multiple values"):
        quantised(x, x=x, shift=x, gain=2)


def test_the_model_s_own_hooks_see_its_input_and_a_patched_forward_changes_nothing(x):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    model.register_forward_pre_hook(lambda module, given: tuple(2 * each for each in given))
    model.register_forward_hook(lambda module, given, y: y + given[0] / 8)
    inner = model.forward
    model.forward = lambda x: -inner(x)
    quantised = pt.quantize(model, x)
    assert model[1].num_batches_tracked == 0
    assert_near(quantised(x), model.eval()(x))


def test_a_generator_may_reuse_its_buffer_and_give_empty_batches(x):
    model, buffer = Model(), torch.empty_like(x)
    batches = chain([x[:0]], (buffer.copy_(x * gain) for gain in (10, 1, 0.1)))
    assert_near(pt.quantize(model, batches, keep_float=None)(10 * x), model(10 * x))


def test_whole_channels_may_be_masked_with_infinity(x):
    mask = torch.tensor([0, 0, -torch.inf, 0]).view(4, 1, 1)
    model = Model(lambda self, x: (self.conv(x) + mask).softmax(1))
    assert_near(pt.quantize(model, x)(x), model(x))


def test_bad_arguments_say_why(x):
    model = Model()
    with pytest.raises(dnn.ArgumentError, match="list of batches or a data loader; got None"):
        pt.quantize(model, None)
    with pytest.raises(dnn.ArgumentError, match=r"keep_float: Conv2d.* such as 'conv'"):
        pt.quantize(model, x, keep_float=[model.conv])
    with pytest.raises(dnn.ArgumentError, match="Run it once first"):
        pt.quantize(nn.LazyConv2d(4, 1), x)


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y + torch.ones(1, y.shape[0], 1, 1, dtype=torch.float16).transpose(0, 1),
        lambda y: y[:, [0, 2], 1:].clone(memory_format=torch.channels_last) / y.shape[0] ** 0.5,
        lambda y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)),
    ],
)
def test_any_graph_is_saved_and_copied_whole(x, after, tmp_path):
    quantised = pt.quantize(Model(lambda self, x: after(self.conv(x + self.seen))), x)
    quantised.head = nn.Linear(2, 2)
    torch.save(quantised, file := tmp_path / "model.pt")
    for again in torch.load(file, weights_only=False), copy.deepcopy(quantised):
        assert again.state_dict().keys() == quantised.state_dict().keys()
        assert torch.equal(again(x[:3]), quantised(x[:3]))
