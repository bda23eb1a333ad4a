"""The reference against PyTorch, in float64 so that only a wrong definition can differ."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import plugdnn as dnn

same = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)


@pytest.fixture(autouse=True)
def by_the_reference():
    torch.manual_seed(0)
    with dnn.options(algo="reference.*"):
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def geometry(seed):
    pick, dims = random.Random(seed).randint, 1 + seed % 3
    kernel, stride, dilation = ([pick(1, most) for _ in range(dims)] for most in (4, 3, 2))
    padding = [(pick(-1, 3), pick(-1, 3)) for _ in range(dims)]
    if seed % 5 == 0:  # More taps than outputs, which the reference sums in another order.
        kernel = [k + 12 // dims for k in kernel]
    space = [(k - 1) * d + pick(3, 7) for k, d in zip(kernel, dilation, strict=True)]
    groups, ins, outs = pick(1, 3), pick(1, 3), pick(1, 3)
    x, w = randn(pick(1, 3), groups * ins, *space), randn(groups * outs, ins, *kernel)
    return x, w, {"stride": stride, "dilation": dilation, "groups": groups}, padding


@pytest.mark.parametrize("seed", range(60))
def test_conv_and_its_gradients(seed):
    x, w, window, padding = geometry(seed)
    bias, flip = randn(len(w)), seed % 4 == 0
    leaves = [each.clone().requires_grad_() for each in (x, w, bias)]
    padded = F.pad(leaves[0], [n for pair in reversed(padding) for n in pair])
    filters = leaves[1].flip(list(range(2, w.ndim))) if flip else leaves[1]
    y = getattr(F, f"conv{x.ndim - 2}d")(padded, filters, leaves[2], **window)
    dy = torch.randn_like(y)
    dx, dw, dbias = torch.autograd.grad(y, leaves, dy)

    window |= {"padding": padding, "flip": flip}
    same(dnn.conv(x, w, bias, **window), y)
    same(dnn.conv_backward_data(dy, w, x.shape, **window), dx)
    same(dnn.conv_backward_weights(x, dy, w.shape, **window), dw)
    same(dnn.conv_backward_weights(x, dy, w.shape, with_bias=True, **window), (dw, dbias))


@pytest.mark.parametrize("seed", range(30))
def test_conv_transpose(seed):
    x, w, window, _ = geometry(seed)
    x, bias = randn(len(x), len(w), *x.shape[2:]), randn(w.shape[1] * window["groups"])
    window |= {"padding": seed % 2, "output_padding": [seed % s for s in window["stride"]]}
    expected = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, bias, **window)
    same(dnn.conv_transpose(x, w, bias, **window), expected)


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "dilation", "pair"),
    [(7, 3, 1, 1, (1, 1)), (7, 4, 1, 1, (1, 2)), (8, 3, 2, 1, (0, 1)), (7, 3, 2, 1, (1, 1)),
     (9, 2, 1, 3, (1, 2)), (8, 1, 3, 1, (0, 0))],
)  # fmt: skip
def test_same_padding_puts_the_odd_pixel_after(size, kernel, stride, dilation, pair):
    x, w = randn(1, 2, size), randn(3, 2, kernel)
    y = dnn.conv(x, w, stride=stride, dilation=dilation, padding="same")
    assert y.shape[-1] == -(-size // stride)
    same(y, F.conv1d(F.pad(x, pair), w, stride=stride, dilation=dilation))


@pytest.mark.parametrize(
    "padding", [(1, 1), [1], ((1, 1), (1, 1)), [1, (1, 1)], np.int64(1), np.array([1, 1]), " Same "]
)
def test_spellings_of_padding(padding):
    x, w = randn(1, 2, 5, 5), randn(3, 2, 3, 3)
    same(dnn.conv(x, w, padding=padding), F.conv2d(x, w, padding=1))


@pytest.mark.parametrize("features", [(5,), (5, 3), (2, 3, 4), (2, 3, 2, 2)])
def test_inner_product_and_its_gradients(features):
    x, w, bias, dy = randn(3, *features), randn(4, *features), randn(4), randn(3, 4)
    leaves = [each.clone().requires_grad_() for each in (x, w, bias)]
    y = F.linear(leaves[0].flatten(1), leaves[1].flatten(1), leaves[2])
    dx, dw, dbias = torch.autograd.grad(y, leaves, dy)
    same(dnn.inner_product(x, w, bias), y)
    same(dnn.inner_product_backward_data(dy, w), dx)
    same(dnn.inner_product_backward_weights(x, dy, with_bias=True), (dw, dbias))


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 4), (4, 5)), ((4,), (4, 5)), ((3, 4), (4,)), ((4,), (4,)), ((2, 3, 4), (4, 5)),
     ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((4,), (2, 4, 5)), ((0, 4), (4, 5)),
     ((2, 0, 4), (4, 5))],
)  # fmt: skip
def test_matmul_batches_as_numpy_does(a, b):
    a, b = randn(*a), randn(*b)
    same(dnn.matmul(a, b), a @ b)
    if b.ndim > 1:
        bias = randn(b.shape[-1])
        same(dnn.matmul(a, b, bias, activation="relu"), (a @ b + bias).relu())


ACTIVATIONS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "hardswish", "hardsigmoid", "elu")},
    **{name: getattr(F, name) for name in ("leaky_relu", "gelu", "silu", "softplus", "mish")},
    **{name: getattr(torch, name) for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "abs")},
    "square": torch.square,
    "round": torch.round,
    "identity": torch.clone,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    " Swish ": F.silu,
    dnn.Eltwise("relu", 0.25): partial(F.leaky_relu, negative_slope=0.25),
    dnn.Eltwise("clip", -1, 2): lambda x: x.clamp(-1, 2),
    dnn.Eltwise("linear", 2, -3): lambda x: 2 * x - 3,
    dnn.Eltwise("pow", 2, 3): lambda x: 2 * x**3,
    dnn.Eltwise("elu", 0.5): partial(F.elu, alpha=0.5),
    dnn.Eltwise("softplus", 2): partial(F.softplus, beta=2),
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_keep_nan(activation):
    x = torch.cat([torch.arange(-64, 64) / 8, torch.tensor([torch.nan])]).double()[:, None]
    y = dnn.inner_product(x, torch.ones(1, 1).double(), activation=activation)
    same(y, ACTIVATIONS[activation](x), equal_nan=True, rtol=2e-7, atol=1e-7)  # float32 constants
    assert y[-1].isnan()


def test_the_tail_goes_bias_z_activation_post_ops():
    x, w, bias, z = randn(2, 3, 4, 4), randn(5, 3, 1, 1), randn(2, 5, 4, 4), randn(2, 5, 4, 4)
    row, slopes, one = randn(4), randn(5, 1, 1), randn()
    steps = [("sub", row), ("prelu", slopes), ("div", one), ("max", z), ("mul", row), ("min", one)]
    post_ops = [*(dnn.Binary(*step) for step in steps), "tanh", dnn.Binary("add", slopes)]
    t = F.prelu((F.conv2d(x, w) + bias + z).relu() - row, slopes.flatten()) / one
    expected = (t.maximum(z) * row).minimum(one).tanh() + slopes
    same(dnn.conv(x, w, bias, z=z, activation="relu", post_ops=post_ops), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_floats_are_rounded_once(dtype):
    x, w = randn(4, 2000).to(dtype), randn(8, 2000).to(dtype)
    expected = F.linear(x.double(), w.double()).float().to(dtype)
    assert torch.equal(dnn.inner_product(x, w), expected)
