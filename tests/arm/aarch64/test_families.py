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


@STRIDES
@pytest.mark.parametrize("variant", ["smlal", pytest.param("sdot", marks=NEEDS_DOTPROD), "fmla"])
def test_depthwise(variant, stride):
    dtype = np.float32 if variant == "fmla" else np.int8
    for kernel in [(3, 3), (6, 3), (5, 5), (2, 7), (4, 4)]:
        assert_sums(f"depthwise:{variant}", "NHWC", 16, 1, 1, kernel, stride, dtype)
