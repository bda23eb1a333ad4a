"""The references of the operators between the layers, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import plugdnn as dnn
from plugdnn.backend import as_expression


def run(name, *args, **keywords):
    return dnn.operator(name)(*args, algo=f"reference.{name}.numpy", **keywords)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


A, B = randn(3, 4, 5), randn(4, 1)
M, N = torch.arange(-6, 6).reshape(3, 4), torch.tensor([3, -2, 5, 1 << 40])


@pytest.mark.parametrize(
    ("text", "inputs", "expected"),
    [
        ("relu(x0 * x1 + 0.5)", (A, B), (A * B + 0.5).relu()),
        ("t = x0 - x1\n t * sigmoid(t)", (A, B), functional.silu(A - B)),
        ("where((x0 > 0) & (x1 < 0.5), x0, -inf)", (A, B), A.where((A > 0) & (B < 0.5), -np.inf)),
        ("clip(x0, -1, 0.5) ** 2 + abs(x0) ** -0.5", (A,), A.clamp(-1, 0.5) ** 2 + A.abs().rsqrt()),
        ("erf(x0) + sin(x0) * cos(x1)", (A, B), A.erf() + A.sin() * B.cos()),
        ("x0 * x1 + 1", (M, N), M * N + 1),
        ("x0 // x1 + x0 % x1", (M, N), M // N + M % N),
        ("x0 / 4", (M,), M / 4),
        ("not (x0 == 0)", (M,), M != 0),
        ("int(x0 * 3)", (A,), (A * 3).long()),
        ("float16(x0)", (A,), A.half().float()),
        ("max(x0, x1)", (M > 0, N > 0), (M > 0) | (N > 0)),
    ],
)
def test_elementwise(text, inputs, expected):
    assert_close(run("elementwise", *inputs, expression=text), expected)
    parsed = as_expression(text)
    assert as_expression(str(parsed)) == parsed


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("text", "function"),
    [("x0 // x1", np.floor_divide), ("x0 % x1", np.mod), ("fmod(x0, x1)", np.fmod)],
)
def test_division_of_any_floats_is_exact(text, function, device):
    rng = np.random.default_rng(0)
    special = np.float32([0, -0.0, 1, -1, 0.1, 3, 1e-45, 3.4e38, np.inf, -np.inf, np.nan])
    any_bits = rng.integers(0, 2**32, (2, 5000), np.uint32).view(np.float32)
    near = np.float32(rng.standard_normal((2, 20000)) * 2.0 ** rng.integers(0, 28, (2, 20000)))
    a, b = np.hstack([np.reshape(np.meshgrid(special, special), (2, -1)), any_bits, near])
    with np.errstate(all="ignore"):
        expected = function(a, b)
    inputs = (torch.tensor(each, device=device) for each in (a, b))
    actual = dnn.operator("elementwise")(*inputs, expression=text).cpu().numpy()
    np.testing.assert_array_equal(actual, expected)
    if text != "x0 % x1":  # There a zero has the dividend's sign, as in PyTorch.
        assert (np.signbit(actual) == np.signbit(expected))[actual == 0].all()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "x0 +",
        "y",
        "x0.real",
        "open('f')",
        "x1",
        "relu(x0, x0)",
        "1 < x0 < 2",
        "-" * 9999 + "x0",
    ],
)
def test_a_bad_expression_is_refused(text):
    with pytest.raises(dnn.ArgumentError):
        run("elementwise", A, expression=text)


def test_an_elementwise_plan_takes_its_inputs_by_name_at_any_batch():
    plan = dnn.operator("elementwise").plan(A, B, expression="x0 - x1")
    assert_close(plan(A[:2], x1=2 * B), A[:2] - 2 * B)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, 1), (2, 2, 1), (2, 3, 0), (5, 3, 2)]
)
def test_pool(size, stride, padding, ceil_mode):
    for x in randn(2, 3, 7, 10), randn(1, 2, 5, 6):
        window = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
        assert_close(
            run("pool", x, "max", size, **window), functional.max_pool2d(x, size, **window)
        )
        for counted in False, True:
            assert_close(
                run("pool", x, "average", size, count_padding=counted, **window),
                functional.avg_pool2d(x, size, count_include_pad=counted, **window),
            )


def test_dilated_adaptive_and_global_pools():
    x = randn(2, 3, 7, 10, 5)
    assert_close(
        run("pool", x, "max", 2, stride=1, dilation=2, padding=1),
        functional.max_pool3d(x, 2, 1, 1, 2),
    )
    assert_close(
        run("pool", x, "average", output_size=(3, 4, 7)),
        functional.adaptive_avg_pool3d(x, (3, 4, 7)),
    )
    assert_close(run("pool", x, "max"), x.amax((2, 3, 4), keepdim=True))


def test_quantised_averages_sum_integers():
    levels = np.array([[[10, 11, 200, 255]]], np.uint8)
    x = dnn.Tensor(levels, dtype=dnn.quint8(0.5, 10))
    assert run("pool", x, "average", 2).numpy().tolist() == [[[10, 228]]]  # Both are ties.
    assert run("reduce", x, "sum").numpy() == 218
    assert run("reduce", x, "mean", 2).numpy().tolist() == [[119]]


@pytest.mark.parametrize("keepdims", [False, True])
def test_reduce(keepdims):
    for kind, function in {
        "sum": torch.sum,
        "mean": torch.mean,
        "max": torch.amax,
        "min": torch.amin,
    }.items():
        assert_close(
            run("reduce", A, kind, (0, -1), keepdims=keepdims), function(A, (0, 2), keepdims)
        )
    assert_close(run("reduce", A, "max_abs", 1, keepdims=keepdims), A.abs().amax(1, keepdims))
    assert_close(run("reduce", M > 0, "sum", 1, keepdims=keepdims), (M > 0).sum(1, keepdims))


@pytest.mark.parametrize(
    "target", [{"size": (5, 23)}, {"size": (1, 82)}, {"scale": 2}, {"scale": 1.7}]
)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"coordinates": "half_pixel"}, {"mode": "nearest-exact"}),
        ({"mode": "linear"}, {"mode": "bilinear"}),
    ],
)
def test_resize(target, ours, theirs):
    x = randn(2, 3, 7, 14)
    expected = functional.interpolate(x, target.get("size"), target.get("scale"), **theirs)
    assert_close(run("resize", x, **target, **ours), expected)


def test_resize_with_aligned_corners():
    x = randn(2, 3, 7, 14)
    expected = functional.interpolate(x, (1, 30), mode="bilinear", align_corners=True)
    assert_close(run("resize", x, (1, 30), mode="linear", coordinates="align_corners"), expected)
    expected = functional.interpolate(x, scale_factor=1.37, mode="bilinear", align_corners=True)
    assert_close(run("resize", x, scale=1.37, mode="linear", coordinates="align_corners"), expected)


def test_normalize():
    x, z, w, b = randn(2, 6, 4, 5), randn(2, 6, 4, 5).flip(1), randn(6), randn(6).flip(0)
    assert_close(
        run("normalize", x, w, b, kind="group", groups=3, activation="silu"),
        functional.silu(functional.group_norm(x, 3, w, b)),
    )
    assert_close(run("normalize", x, kind="instance"), functional.instance_norm(x))
    assert_close(
        run("normalize", x, x[0, 0], axis=2, z=z), functional.layer_norm(x + z, (4, 5), x[0, 0])
    )
    assert_close(run("normalize", x, w[:5], kind="rms"), functional.rms_norm(x, (5,), w[:5], 1e-5))


def test_softmax():
    assert_close(run("softmax", 100 * A, 1), (100 * A).softmax(1))
    assert_close(run("softmax", A, log=True), A.log_softmax(-1))


def test_attention():
    q, k, v = randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 3)
    seen = randn(2, 1, 5, 7) > 0
    seen[0, 0, 0] = False
    for mask, causal in (None, True), (seen, False), (randn(5, 7), False):
        expected = functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=True
        )
        assert_close(run("attention", q, k, v, mask, causal=causal), expected)


def test_gather():
    indices = np.array([[0, -1], [2, 2]])
    assert np.array_equal(run("gather", indices, A.numpy(), axis=1), A.numpy().take(indices, 1))
    table = dnn.Tensor(M.numpy().astype(np.int8), dtype=dnn.qint8([1, 2, 4], [0, 0, 1]))
    assert run("gather", indices, table)[0].tolist() == [[-6, -5, -4, -3], [4, 8, 12, 16]]
    with pytest.raises(dnn.ShapeError, match="index 3 is outside"):
        run("gather", indices + 1, table)
