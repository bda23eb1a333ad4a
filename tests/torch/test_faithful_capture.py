"""A quantised model does what the float one does, or is refused with the cause."""

import copy
import pickle
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import plugdnn as dnn
import plugdnn.torch as pt

GLOBAL = {}


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.fc, self.function = nn.Linear(8, 8), function
        self.buffer, self.plain = nn.Buffer(torch.ones(8)), torch.ones(8)
        self.steps, self.kept, self.history = 0, None, []
        self.helper = SimpleNamespace(level=torch.ones(8))

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def x():
    torch.manual_seed(0)
    GLOBAL.clear()
    return torch.randn(6, 8)


def assert_near(actual, expected):
    assert (actual - expected).norm() < 0.03 * expected.norm()


def swap(owner, name, value):
    """Assigns the attribute, and gives what it was."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    return before


def remembered(model, make):
    model.kept = make() if model.kept is None else model.kept
    return model.kept


FROZEN = {
    "buffer": ("buffer", lambda m, x: swap(m, "buffer", x[0])),
    "attribute": ("plain", lambda m, x: swap(m, "plain", x[0])),
    "helper": ("level", lambda m, x: swap(m.helper, "level", m.helper.level * 2)),
    "first input": ("kept", lambda m, x: remembered(m, lambda: x[0])),
    "list": ("history", lambda m, x: m.history.append(x[0]) or sum(m.history)),
    "position": ("steps", lambda m, x: swap(m, "steps", m.steps + 1)),
    "warm-up": ("steps", lambda m, x: 1 if swap(m, "steps", m.steps + 1) < 500 else 2),
    "in place": ("no buffer", lambda m, x: m.plain.add_(1)),
    "through a view": ("no buffer", lambda m, x: (m.plain[:4].mul_(2), m.plain)[1]),
    "global": ("global", lambda m, x: GLOBAL.setdefault("first", x[0])),
}


@pytest.mark.parametrize("kind", FROZEN)
@pytest.mark.parametrize("has_run", [False, True])
def test_state_that_a_graph_would_freeze_is_refused(x, kind, has_run):
    cause, state = FROZEN[kind]
    model = Model(lambda m, x: m.fc(x + state(m, x)))
    if has_run and kind not in ("first input", "global"):  # By then, these two are constants.
        model(x)
    steps, plain = model.steps, model.plain.clone()
    with pytest.raises(dnn.ArgumentError, match=rf"from call to call \(.*{cause}"):
        pt.quantize(model, x)
    assert model.steps == steps and torch.equal(model.plain, plain)


@pytest.mark.parametrize(
    "change", [lambda m: m.buffer.data.mul_(0.5), lambda m: setattr(m.buffer, "data", m.buffer / 2)]
)
def test_writes_through_data_are_kept_or_refused(x, change):
    model = Model(lambda m, x: (change(m), m.fc(x) * m.buffer)[1])
    try:
        quantised = pt.quantize(model, x)
    except dnn.ArgumentError as error:
        assert "forward changes buffer" in str(error) or "cannot capture" in str(error)
    else:
        for _ in range(3):
            assert_near(quantised(x), model(x))


@pytest.mark.parametrize(
    "harmless",
    [
        lambda m, x: remembered(m, lambda: torch.arange(8).type_as(x) + x.new_ones(8)),
        lambda m, x: (swap(m, "plain", 0.9 * m.plain + x.mean(0)), 1)[1],
        lambda m, x: (swap(m, "steps", m.steps + 1), m.history.append(x), 1)[2],
        lambda m, x: (swap(m, "kept", x.cos()), m.kept)[1],
        lambda m, x: torch.from_numpy(np.arange(8, dtype=np.float32)),
        lambda m, x: m.buffer.copy_(m.buffer / 2 + x[0]),
    ],
    ids=["cache", "statistics", "log", "written first", "numpy", "buffer in place"],
)
def test_other_state_is_taken(x, harmless):
    model = Model(lambda m, x: m.fc(x) + harmless(m, x))
    quantised = pt.quantize(model, x)
    for batch in x, x.flip(0), x[:1]:
        assert_near(quantised(batch), model(batch))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.fc(x) - (m.fc(x).mean(0) if x.shape[0] > 1 else 0) - 12).sigmoid(),
        lambda m, x: m.fc(x) + x * (3 if x.shape[0] > 1 else 2),
        lambda m, x: m.fc(x) + x * (m.buffer if x.shape[0] != 1 else m.fc.bias),
    ],
)
def test_a_lucky_sample_does_not_hide_a_branch_on_the_batch_size(x, function):
    x[0] = 0
    quantised = pt.quantize(Model(function), x)
    with pytest.raises(dnn.ShapeError, match="batches like these"):
        quantised(x[1:2])


def test_a_guard_that_one_sample_may_break_holds_for_other_sizes(x):
    model = Model(lambda m, x: m.fc(x) * (1 if x.shape[0] % 2 == 0 or x.shape[0] == 1 else 5))
    quantised = copy.deepcopy(pt.quantize(model, x))
    assert_near(quantised(x[:1]), model(x[:1]))
    with pytest.raises(dnn.ShapeError, match="another branch"):
        quantised(x[:3])


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.fc(x[:, :, None, None].squeeze()),
        lambda m, x: m.fc(x)[:, :1].squeeze().sigmoid(),
        lambda m, x: m.fc(x).squeeze(0).view(-1, 8),
    ],
)
def test_squeeze_drops_the_axis_of_one_sample(x, function):
    model = Model(function)
    quantised = pt.quantize(model, x)
    for batch in x, x[:1]:
        torch.testing.assert_close(quantised(batch), model(batch), rtol=0, atol=0.05)


def test_a_squeeze_that_changes_the_values_is_a_branch(x):
    model, rows = Model(lambda m, x: m.fc(x).squeeze().softmax(0)), torch.randn(4, 3, 8)
    quantised = pt.quantize(model, rows, any_size=True)
    assert_near(quantised(rows[:2, :2]), model(rows[:2, :2]))
    for batch in rows[:1], rows[:, :1]:
        with pytest.raises(dnn.ShapeError, match="another branch"):
            quantised(batch)


@pytest.mark.filterwarnings("ignore::plugdnn.PerformanceWarning")
def test_a_squeeze_of_a_size_from_data_is_checked(x):
    model, x = Model(lambda m, x: m.fc(x)[(x[:, 0] > 0).nonzero().squeeze()]), x.abs()
    quantised = pt.quantize(model, x)
    assert_near(quantised(x), model(x))
    with pytest.raises(RuntimeError, match="squeeze would drop axis 0"):
        quantised(torch.cat([x[:1], -x]))


@pytest.mark.parametrize(
    "count, same",
    [
        (lambda n: int(n / 2), 9),
        (lambda n: int(n * 0.7), 8),
        (lambda n: int(n**0.5 * 2), 8),
        (lambda n: 2 if n * 0.7 > 4.5 else 1, 7),
    ],
)
def test_a_size_that_goes_through_a_float_is_guarded(count, same):
    model, x = Model(lambda m, x: m.fc(x)[: count(x.shape[0])]), torch.randn(9, 8)
    quantised = pt.quantize(model, x[:8])
    assert_near(quantised(x[:same]), model(x[:same]))
    with pytest.raises(dnn.ShapeError, match="another branch"):
        quantised(x[:6])


def test_dtypes_are_those_of_calibration_or_of_the_converted_model(x):
    model = Model(lambda m, x: m.fc(x / 255 if x.dtype == torch.uint8 else x))
    pixels = torch.randint(256, x.shape, dtype=torch.uint8)
    with pytest.raises(dnn.DTypeError, match=r"for x of torch.uint8; got torch.float32"):
        pt.quantize(model, pixels)(pixels / 255)
    with pytest.raises(dnn.DTypeError, match=r"got torch.uint8"):
        pt.quantize(model, [x, pixels])
    quantised = pt.quantize(model, x)
    for other in pixels, x.half():
        with pytest.raises(dnn.DTypeError, match=r"for x of torch.float32"):
            quantised(other)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(quantised(x.bfloat16()), model(x).float())
    assert_near(copy.deepcopy(quantised.half())(x.half()), model(x))


def test_cloned_results_are_the_callers_own(x):
    def forward(m, x):
        y, anchors = m.fc(x), nn.functional.dropout(m.buffer.clone(), training=False)
        y = y.atan()
        return y, y.clone(), x.clone()[:, :4], m.buffer.clone().view(2, 4).detach(), anchors

    quantised, given = pt.quantize(Model(forward), x), x.clone()
    expected, results = copy.deepcopy(quantised(x)), quantised(given)
    for result in results[1:]:
        result.mul_(100)
    assert torch.equal(results[0], expected[0]) and torch.equal(given, x)
    torch.testing.assert_close(quantised(x), expected)


@pytest.mark.gpu
def test_weights_that_a_cuda_graph_holds_cannot_be_replaced(x, replayed):
    x = x.cuda()
    first, second = (pt.quantize(nn.Linear(8, 8).cuda(), x) for _ in range(2))
    expected = first(x)
    result, replay = replayed(lambda: first(x))
    with pytest.raises(dnn.ArgumentError, match="CUDA graph has captured"):
        nn.Sequential(first).load_state_dict(nn.Sequential(second).state_dict())
    replay()
    assert torch.equal(result, expected) and torch.equal(first(x), expected)
    (again := copy.deepcopy(first)).load_state_dict(second.state_dict())
    assert torch.equal(again(x), second(x))


class Keywords(Model):
    def forward(self, **x):
        return self.function(self, x)


ORDER_MATTERS = {
    "joined": lambda self, x: self.fc(torch.cat(list(x.values()))),
    "middle": lambda self, x: self.fc(list(x.values())[1]),
}


@pytest.mark.parametrize("function", ORDER_MATTERS.values(), ids=ORDER_MATTERS)
@pytest.mark.parametrize("form", ["dict", "nested", "keywords"])
def test_dicts_that_are_read_by_position_must_keep_their_order(x, function, form):
    model, arguments = {
        "dict": (Model(function), lambda parts: {"x": parts}),
        "nested": (Model(lambda self, x: function(self, x[0])), lambda parts: {"x": [parts]}),
        "keywords": (Keywords(function), lambda parts: parts),
    }[form]
    parts = {"a": x, "b": -x, "c": x / 2}
    int8 = pickle.loads(pickle.dumps(pt.quantize(model, [arguments(parts)])))
    given = arguments(parts)
    torch.testing.assert_close(int8(**given), model(**given), atol=0.1, rtol=0)
    with pytest.raises(dnn.ArgumentError, match="quantised for a, b, c; got b, a, c"):
        int8(**arguments({key: parts[key] for key in "bac"}))


@pytest.mark.parametrize("kind", [Model, Keywords])
def test_dicts_that_are_read_by_key_may_have_any_order(x, kind):
    model = kind(lambda self, x: self.fc(x["a"] - x["b"]))
    first, second = {"a": x, "b": x / 2}, {"b": x / 2, "a": x}
    if kind is Model:
        first, second = {"x": first}, {"x": second}
    int8 = pt.quantize(model, [first])
    torch.testing.assert_close(int8(**second), model(**second), atol=0.1, rtol=0)


def test_changing_a_frozen_setting_warns(x):
    int8 = pt.quantize(Model(lambda self, x: self.fc(x) + self.steps), [x])
    with warnings.catch_warnings(action="error"):
        int8.steps, int8.label = 0, "a new attribute"
    for owner, name in (int8, "steps"), (int8.fc, "in_features"):
        with pytest.warns(dnn.QuantizationWarning, match=f"setting {name} does not change"):
            setattr(owner, name, 3)
