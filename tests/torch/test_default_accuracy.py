"""With default settings, the int8 model is close to the float one, even where that is hard."""

import pytest
import torch
from torch import nn

import plugdnn as dnn
import plugdnn.torch as pt


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Net(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def assert_close(actual, expected):
    assert (actual - expected).norm() < 0.05 * expected.norm()


def right_or_refused(call, expected):
    try:
        actual = call()
    except dnn.Error:
        return
    assert_close(actual, expected)


def test_channels_of_unequal_range_before_a_depthwise_layer():
    gain, x = torch.logspace(0, 2.3, 16), torch.randn(20, 8, 12, 12)
    model = nn.Sequential(
        nn.Conv2d(8, 16, 1),
        nn.BatchNorm2d(16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, groups=16, bias=False),
        nn.SiLU(),
        nn.Conv2d(16, 8, 1, bias=False),
    ).eval()
    model[1].weight.copy_(gain)
    model[3].weight /= gain.view(-1, 1, 1, 1)
    assert_close(pt.quantize(model, x[4:].split(4))(x[:4]), model(x[:4]))


def test_one_token_with_an_outlier_feature():
    model, x = (
        nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32, bias=False)),
        torch.randn(20, 10, 32),
    )
    model[0].weight[:, 0], x[..., 0] = 0, 0
    model[0].weight[0, 0], x[:, 0, 0] = 300, 1
    assert_close(pt.quantize(model, x[4:].split(4))(x[:4])[:, 1:], model(x[:4])[:, 1:])


def test_one_odd_pixel_in_calibration():
    model, x = (
        nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3, bias=False)),
        torch.randn(136, 3, 12, 12),
    )
    x[80, 0, 5, 5] = 255
    assert_close(pt.quantize(model, x[8:].split(8))(x[:8]), model(x[:8]))


def test_an_input_that_is_zero_in_all_calibration():
    model = Net(
        lambda m, x: (m.a(x[0]) + m.b(x[1])).tanh(), a=nn.Linear(16, 16), b=nn.Linear(16, 16)
    )
    x = torch.randn(8, 16), torch.randn(8, 16).tanh()
    right_or_refused(
        lambda: pt.quantize(model, [{"x": (torch.randn(64, 16), torch.zeros(64, 16))}])(x), model(x)
    )


def test_each_channel_of_a_grouped_transposed_layer_has_its_own_scale():
    model, x = nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8, bias=False), torch.randn(4, 8, 12, 12)
    model.weight *= torch.logspace(0, -2.5, 8).view(8, 1, 1, 1)
    assert_close(pt.quantize(model, [x])(x)[:, -1], model(x)[:, -1])


@pytest.mark.parametrize(
    "product",
    [lambda m, x: torch.addmm(m.b, x, m.w), lambda m, x: x @ m.w + m.b],
    ids=["addmm", "matmul"],
)
def test_products_written_without_linear(product):
    model = Net(product, w=nn.Parameter(torch.randn(64, 256) / 8), b=nn.Parameter(torch.zeros(256)))
    state = pt.quantize(model, [torch.randn(32, 64)]).state_dict()
    assert sum(t.numel() for t in state.values() if t.dtype == torch.int8) >= 64 * 256


def test_a_recurrent_layer_takes_any_length():
    model, x = (
        Net(
            lambda m, x: m.head(m.rnn(x)[0]),
            rnn=nn.GRU(8, 8, batch_first=True),
            head=nn.Linear(8, 5),
        ),
        torch.randn(4, 5, 8),
    )
    assert_close(pt.quantize(model, [torch.randn(64, 3, 8)], any_size=True)(x), model(x))


def test_state_that_forward_assigns():
    def forward(m, x):
        x = torch.cat([m.past, x], -1)
        m.past = x[..., -2:]
        return m.conv(x)

    def streamed(each):
        return torch.cat([each(chunk) for chunk in chunks])

    model, chunks = Net(forward, conv=nn.Conv1d(4, 8, 3)), torch.randn(4, 2, 4, 2)
    model.register_buffer("past", torch.zeros(2, 4, 2))
    expected, model.past = streamed(model), torch.zeros(2, 4, 2)
    right_or_refused(lambda: streamed(pt.quantize(model, list(torch.randn(50, 2, 4, 2)))), expected)


def test_a_branch_on_the_batch_size_with_small_outputs():
    model = Net(
        lambda m, x: (m.fc(x) - (m.fc(x).mean(0) if x.shape[0] > 1 else 0) - 8).sigmoid(),
        fc=nn.Linear(8, 8),
    )
    int8, x = pt.quantize(model, [torch.randn(256, 8)]), torch.randn(1, 8)
    right_or_refused(lambda: int8(x), model(x))


def test_a_branch_on_the_dtype():
    model = Net(lambda m, x: m.fc(x / 255 if x.dtype == torch.uint8 else x), fc=nn.Linear(8, 8))
    int8 = pt.quantize(model, [pixels := torch.randint(256, (64, 8), dtype=torch.uint8)])
    right_or_refused(lambda: int8(pixels / 255), model(pixels / 255))


def test_a_cloned_result_is_the_callers_own():
    model, x = Net(lambda m, x: (m.fc(x), m.anchors.clone()), fc=nn.Linear(8, 8)), torch.randn(4, 8)
    model.register_buffer("anchors", torch.arange(3.0))
    int8 = pt.quantize(model, [x])
    int8(x)[1].mul_(100)
    assert int8(x)[1].tolist() == [0, 1, 2]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch is built without CUDA")
def test_a_captured_graph_does_not_keep_old_weights():
    model, x = nn.Conv2d(16, 16, 3).cuda(), torch.randn(4, 16, 8, 8).cuda()
    int8 = pt.quantize(model, [x])
    int8(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = int8(x)
    model.weight.neg_()
    right_or_refused(
        lambda: (int8.load_state_dict(pt.quantize(model, [x]).state_dict()), graph.replay(), y)[-1],
        model(x),
    )
