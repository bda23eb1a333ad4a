"""Products of bytes stay exact, whichever groups of x pass the screening for 16-bit sums."""

import numpy as np
import pytest

import plugdnn as dnn

CHANNELS, OUTPUTS = 88, 40


def weights(kind, random, shape):
    if kind == "extreme":
        return random.choice(np.array([-128, 127], np.int8), shape)
    if kind == "lowest":
        return np.full(shape, -128, np.int8)
    return random.normal(0, 35, shape).clip(-128, 127).astype(np.int8)


def sparse_levels(random, shape, usual, share):
    """Values near `usual`, and a share of groups of 16 whose sizes cover every limit."""
    groups = (*shape[:-1], -(-shape[-1] // 16))
    sizes = np.where(random.random(groups) < share, random.integers(16, 256, groups), 3)
    signs = random.choice([-1, 1], groups)
    values = (sizes * signs).repeat(16, -1)[..., : shape[-1]]
    # Either equal values, which meet the bound beside equal weights, or a few spikes.
    kept = random.random(shape) < random.choice([0.15, 0.5, 1, 1], (*shape[:-1], 1))
    return (usual + values * kept).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("kind", ["normal", "extreme", "lowest"])
@pytest.mark.parametrize(
    ("zero_point", "usual"), [(0, 0), (30, 30), (0, 140), (48, 48), (128, 128), (255, 255)]
)
@pytest.mark.parametrize("share", [0, 0.25, 1])
def test_products_are_exact(isa, kind, zero_point, usual, share):
    random = np.random.default_rng(zero_point)
    for rows, depth in [(97, CHANNELS), (7, 1100)]:
        a = sparse_levels(random, (rows, depth), usual, share)
        b = weights(kind, random, (depth, OUTPUTS))
        x, w = dnn.Tensor(a, dtype=dnn.quint8(1, zero_point)), dnn.Tensor(b, dtype=dnn.qint8(1))
        plan = dnn.matmul.plan(x, w, out_dtype="int32", algo="onednn_like.matmul.gemm")
        np.testing.assert_array_equal(plan(x).numpy(), (a.astype(int) - zero_point) @ b)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", [dnn.quint8(0.5, 7), dnn.qint8(0.5, -128), dnn.qint8(0.5, 5)])
def test_padded_convolutions_are_exact(isa, layout, dtype):
    random = np.random.default_rng(0)
    offset = 128 * dtype.is_signed
    levels = sparse_levels(random, (1, 9, 11, CHANNELS), dtype.zero_point + offset, 0.1)
    values = (levels.astype(int) - offset).astype(dtype.unpacked).transpose(0, 3, 1, 2)
    x = dnn.Tensor(values if layout == "NHWC" else values.copy(), dtype=dtype)
    w = dnn.Tensor(weights("normal", random, (OUTPUTS, CHANNELS, 3, 3)), dtype=dnn.qint8(0.01))
    options = {"padding": 1, "out_dtype": dnn.quint8(4, 100)}
    found = dnn.conv.plan(x, w, algo="onednn_like.conv.igemm", **options)(x)
    np.testing.assert_array_equal(
        found.numpy(), dnn.conv(x, w, algo="*reference*", **options).numpy()
    )


@pytest.mark.parametrize("zero_point", [0, 128, 255])
def test_winograd_f4_is_exact_at_its_largest_sums(isa, zero_point):
    random, channels = np.random.default_rng(zero_point), 1827
    # All channels alike, so that nothing cancels: the transforms meet their bounds too.
    image = random.choice(np.array([0, 255], np.uint8), (4, 1, 9, 9))
    image[0], image[1] = 0, 255
    taps = weights("extreme", random, (16, 1, 3, 3))
    taps[0], taps[1] = -128, 127
    x, w = (
        dnn.Tensor(values.repeat(channels, 1), dtype=dtype)
        for values, dtype in [(image, dnn.quint8(1, zero_point)), (taps, dnn.qint8(1))]
    )
    options = {"padding": 1, "out_dtype": "int32"}
    found = dnn.conv.plan(x, w, algo="onednn_like.conv.winograd:f4", **options)(x)
    one = dnn.conv(image.astype(np.float64) - zero_point, taps.astype(np.float64), padding=1)
    np.testing.assert_array_equal(found.numpy(), channels * one)


@pytest.mark.parametrize(
    ("technique", "groups"), [("igemm", 1), ("winograd", 1), ("depthwise", 32)]
)
def test_a_nan_bias_gives_the_lowest_level(isa, technique, groups):
    random = np.random.default_rng(0)
    levels = random.integers(0, 256, (1, 6, 6, 32), np.uint8)
    x = dnn.Tensor(levels, "NHWC", dnn.quint8(0.01, 3))
    w = dnn.Tensor(weights("normal", random, (32, 32 // groups, 3, 3)), dtype=dnn.qint8(0.01))
    bias = np.zeros(32, np.float32)
    bias[[1, 2, 31]] = np.inf, -np.inf, np.nan
    options = {"groups": groups, "activation": "relu", "out_dtype": dnn.quint8(1, 100)}
    found = dnn.conv.plan(x, w, bias=bias, algo=f"onednn_like.conv.{technique}", **options)(x)
    expected = dnn.conv(x, w, bias=bias, algo="*reference*", **options)
    np.testing.assert_array_equal(found.numpy(), expected.numpy())


@pytest.mark.parametrize("out_dtype", [dnn.qint8(0.5), dnn.float32], ids=str)
@pytest.mark.parametrize("x_dtype", [dnn.qint8(0.1), dnn.quint8(0.1, 7)], ids=str)
@pytest.mark.parametrize(("taps", "dilation"), [(1, 1), (3, 2)])
def test_outputs_that_no_tap_reaches_are_the_bias(isa, taps, dilation, x_dtype, out_dtype):
    rng = np.random.default_rng(0)
    x = dnn.Tensor(rng.integers(0, 30, (1, 4, 5, 32)).astype(x_dtype.storage), "NHWC", x_dtype)
    w = dnn.Tensor(rng.integers(-40, 40, (32, 41, taps, taps), np.int8), dtype=dnn.qint8(0.1))
    operands = x, w, rng.integers(-3000, 3000, 41, np.int32)
    arguments = {"stride": 2, "dilation": dilation, "out_dtype": out_dtype}
    plan = dnn.conv_transpose.plan(*operands, **arguments, algo="onednn_like.conv_transpose.igemm")
    expected = dnn.conv_transpose(*operands, **arguments, algo="reference.*")
    np.testing.assert_array_equal(plan(x).numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("members", "side", "dtype", "layout", "suits_gemm"),
    [
        (8, 14, "uint8", "NHWC", True),
        (4, 14, "uint8", "NHWC", False),
        (8, 7, "uint8", "NHWC", False),
        (8, 14, "int8", "NHWC", False),
        (8, 14, "uint8", "NCHW", False),
    ],
)
def test_groups_of_8_go_to_vnni_where_it_is_faster(members, side, dtype, layout, suits_gemm, isa):
    x, w = dnn.Spec((1, 64, side, side), dtype, layout), np.ones((64, members, 3, 3), np.int8)
    plan = dnn.conv.plan(x, w, groups=64 // members, padding=1)
    # The portable kernels' vectors are too short for a group of 8.
    is_gemm = (suits_gemm and isa.endswith("vnni")) or (isa == "portable" and members == 8)
    assert (plan.algo.partition(":")[0] == "onednn_like.conv.igemm") == is_gemm
