"""Every member of each family of compiled kernels. A few random draws would leave most unrun."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import plugdnn as dnn
from plugdnn_arm import machine

NEEDS_DOTPROD = pytest.mark.skipif(not machine.has_dotprod(), reason="needs SDOT")
STRIDES = pytest.mark.parametrize("stride", [1, 2])


def assert_sums(algo, layout, groups, ins, outs, kernel, stride, dtype=np.int8):
    """Rows span several tiles and end in a partial one. Float sums this small are exact."""
    rng = np.random.default_rng(0)
    x = rng.integers(-128, 128, (1, groups * ins, 11, 43))
    w = rng.integers(-128, 128, (groups * outs, ins, *kernel))
    windows = sliding_window_view(x[0], kernel, (1, 2))[:, ::stride, ::stride]
    expected = np.einsum(
        "giyxhw,goihw->goyx",
        windows.reshape(groups, ins, *windows.shape[1:]),
        w.reshape(groups, outs, *w.shape[1:]),
    )
    sums = dnn.conv(
        dnn.relayout(x.astype(dtype), layout), w.astype(dtype),
        stride=stride, groups=groups, algo=f"arm.conv.{algo}",
    ).numpy()  # fmt: skip
    np.testing.assert_array_equal(sums.reshape(expected.shape), expected, f"filter {kernel}")


@STRIDES
@pytest.mark.parametrize("technique", ["direct", pytest.param("dot_direct", marks=NEEDS_DOTPROD)])
def test_direct(technique, stride):
    for size in (2, 3, 5, 7):  # 5 output channels run the kernel for 4 and then that for 1.
        assert_sums(f"{technique}_s{stride}", "NCHW", 1, 2, 5, (size, size), stride)


@STRIDES
def test_chanwise(stride):
    for size in (2, 3, 5):
        assert_sums(f"chanwise_s{stride}_nchw44", "NCHW44", 8, 1, 1, (size, size), stride)


@pytest.mark.parametrize("variant", ["smlal", pytest.param("sdot", marks=NEEDS_DOTPROD)])
def test_depthwise_3x3(variant):
    assert_sums(f"depthwise_3x3:{variant}", "NHWC", 20, 1, 1, (3, 3), 2)


@STRIDES
@pytest.mark.parametrize("variant", ["smlal", pytest.param("sdot", marks=NEEDS_DOTPROD), "fmla"])
def test_depthwise(variant, stride):
    dtype = np.float32 if variant == "fmla" else np.int8
    for kernel in [(3, 3), (6, 3), (5, 5), (2, 7), (4, 4)]:
        assert_sums(f"depthwise:{variant}", "NHWC", 16, 1, 1, kernel, stride, dtype)


@pytest.mark.parametrize("groups", [1, 24])
@pytest.mark.parametrize(
    ("out_dtype", "activation"),
    [
        (dnn.qint8(9, -3), None),
        (dnn.quint8(9, 100), None),
        (dnn.quint8(5), "relu"),
        (dnn.qint8(5, 1), "relu"),
    ],
    ids=["int8", "uint8", "plain_uint8", "within_bounds"],
)
def test_requantising_in_registers(labels_of, out_dtype, activation, groups):
    """A whole unit and half a unit, on two whole tiles and part of one. Some outputs saturate."""
    rng = np.random.default_rng(0)
    x = dnn.Tensor(rng.integers(0, 256, (1, 5, 7, 24), np.uint8), "NHWC", dnn.quint8(0.5, 120))
    w_dtype = dnn.qint8(rng.uniform(0.01, 0.1, 24))
    w = dnn.Tensor(rng.integers(-127, 128, (24, 24 // groups, 3, 3), np.int8), dtype=w_dtype)
    arguments = {"groups": groups, "activation": activation, "out_dtype": out_dtype}
    algo = "arm.conv.igemm" if groups == 1 else "arm.conv.depthwise_3x3"
    for bias in rng.integers(-9000, 9000, 24, np.int32), 90 * rng.standard_normal(24, np.float32):
        expected = dnn.conv(x, w, bias, **arguments, algo="reference.*").numpy()
        for label in labels_of(algo, x, w, bias, **arguments):
            levels = dnn.conv(x, w, bias, **arguments, algo=label).numpy()
            np.testing.assert_array_equal(levels, expected, label)
