"""Cases that random draws seldom reach: the bounds of exactness, and the seams of each kernel."""

import math
import mmap

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn.testing import Array, Case

# An algorithm, its layout, and the stride and groups of a 3x3 convolution that it takes.
CONVOLUTIONS = [
    ("igemm", "NHWC", 1, 1),
    ("depthwise", "NHWC", 1, 32),
    ("depthwise_3x3", "NHWC", 1, 32),
    *((f"{kind}_s{s}", "NCHW", s, 1) for kind in ("direct", "dot_direct") for s in (1, 2)),
    *((f"chanwise_s{s}_nchw44", "NCHW44", s, 32) for s in (1, 2)),
    ("winograd_f23", "NCHW", 1, 1),
    ("winograd_f23_nchw44", "NCHW44", 1, 1),
    ("winograd_f23_f32_nchw44", "NCHW44", 1, 1),
]
WINOGRADS = [each[:2] for each in CONVOLUTIONS if "winograd" in each[0]]
MAP_NORESERVE = 0x4000


def full(shape, level, dtype, layout=None):
    tensor = dnn.Tensor(np.full(shape, level, dtype.unpacked), dtype=dtype)
    return dnn.relayout(tensor, layout) if layout else tensor


@pytest.mark.parametrize(("technique", "layout", "stride", "groups"), CONVOLUTIONS)
def test_the_greatest_products(labels_of, technique, layout, stride, groups):
    """Two products of -128 overflow int16, and zero points stretch each factor to 255."""
    for (x_level, x_type), (w_level, w_type), product in [
        ((-128, dnn.qint8(1)), (-128, dnn.qint8(1)), 128 * 128),
        ((255, dnn.quint8(1)), (127, dnn.qint8(1, -128)), 255 * 255),
        ((-128, dnn.qint8(1, 127)), (0, dnn.quint8(1, 255)), 255 * 255),
    ]:
        x = full((1, 32, 5, 5), x_level, x_type, layout)
        w = full((32, 32 // groups, 3, 3), w_level, w_type)
        arguments = {"stride": stride, "groups": groups, "out_dtype": "int32"}
        if technique == "depthwise_3x3" and product != 128 * 128:
            continue  # It objects to these weights.
        for label in labels_of(f"arm.conv.{technique}", x, w, **arguments):
            sums = dnn.conv(x, w, **arguments, algo=label).numpy()
            assert np.unique(sums).tolist() == [product * 9 * 32 // groups], label


@pytest.mark.parametrize(("technique", "layout", "stride", "groups"), CONVOLUTIONS)
def test_offsets_beyond_32_bits(labels_of, technique, layout, stride, groups):
    """Negative padding crops x to its last corner, so that few of its 4.6 GB are ever touched."""
    side, rng = 12_000, np.random.default_rng(0)
    corner = rng.integers(-128, 128, (1, 32, 6, 6), np.int8)
    w = rng.integers(-128, 128, (32, 32 // groups, 3, 3), np.int8)
    stored = dnn.relayout(corner, layout).array
    first = 1 if layout == "NHWC" else 2
    shape = (*stored.shape[:first], side, side, *stored.shape[first + 2 :])
    pages = mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE | MAP_NORESERVE)
    x = dnn.Tensor(np.ndarray(shape, np.int8, pages), layout)
    x.array[(slice(None),) * first + (slice(-6, None),) * 2] = stored

    arguments = {"stride": stride, "groups": groups}
    expected = dnn.conv(corner, w, **arguments, padding=[(0, 1)] * 2, algo="reference.*")
    arguments["padding"] = [(6 - side, 1)] * 2
    label = labels_of(f"arm.conv.{technique}", x, w, **arguments)[0]
    np.testing.assert_array_equal(dnn.conv(x, w, **arguments, algo=label).numpy(), expected)


def test_smlal_widens_the_panels_that_could_overflow():
    rng = np.random.default_rng(0)
    a, b = np.full((7, 536), -128, np.int8), rng.integers(-127, 128, (536, 80), np.int8)
    for depth, column in [(0, 0), (261, 23), (532, 40), (533, 63)]:
        b[[depth, depth + 2], column] = -128
    sums = dnn.matmul(a, b, algo="arm.matmul.gemm:smlal")
    np.testing.assert_array_equal(sums, a.astype(np.int64) @ b)


@pytest.mark.parametrize(("technique", "layout"), WINOGRADS)
def test_winograd_is_exact_up_to_its_limit_and_objects_beyond(technique, layout):
    def run(channels, x_level):
        x = full((1, channels, 4, 4), x_level, dnn.qint8(1), layout)
        w = full((4, channels, 3, 3), -128, dnn.qint8(1))
        return dnn.conv(x, w, out_dtype="int32", algo=f"arm.conv.{technique}").numpy()

    for level in (-128, 127):
        assert np.unique(run(3640, level)).tolist() == [-128 * level * 9 * 3640]
    with pytest.raises(dnn.NoAlgorithmError, match="at most 3640 input channels"):
        run(3644, -128)


def test_float_winograd_keeps_odd_sums_beyond_24_bits():
    x = full((1, 512, 4, 4), -127, dnn.qint8(1), "NCHW44")
    w = np.random.default_rng(0).integers(100, 128, (8, 512, 3, 3), np.int8)
    sums = dnn.conv(
        x, dnn.Tensor(w, dtype=dnn.qint8(1)), out_dtype="int32",
        algo="arm.conv.winograd_f23_f32_nchw44",
    )  # fmt: skip
    np.testing.assert_array_equal(sums.numpy()[0, :, 1, 1], -127 * w.sum((1, 2, 3), dtype=np.int64))


@pytest.mark.parametrize("groups", [1, 16])
def test_a_float_bias_that_is_not_finite(groups):
    x, w = (
        full((1, 16, 4, 5), 3, dnn.quint8(1), "NHWC"),
        full((16, 16 // groups, 3, 3), 1, dnn.qint8(1)),
    )
    arguments = {"groups": groups, "activation": "relu", "out_dtype": dnn.qint8(4.7)}
    for odd in (np.inf, -np.inf, np.nan):
        bias = np.float32([*range(15), odd])
        ours, expected = (
            dnn.conv(x, w, bias, **arguments, algo=algo).numpy()
            for algo in ("arm.*", "reference.*")
        )
        np.testing.assert_array_equal(ours, expected)


def convolution(x_shape, w_shape, layout, dtypes="quint8/qint8", w_layout="OHWI", **arguments):
    x_type, w_type = dtypes.split("/")
    is_float = x_type == "float32"
    x = Array(x_shape, x_type, layout, zero_point=not is_float)
    w = Array(w_shape, w_type, w_layout, zero_point=w_type == "quint8")
    out = Array(dtype=x_type, layout=layout, zero_point=not is_float)
    bias = Array(w_shape[:1], "float32" if is_float else "int32")
    return Case("conv", x=x, w=w, bias=bias, out=out, **arguments)


FLOATS = "float32/float32"
SEAMS = {
    # Segments that end halfway through a vector, and weights packed along either side.
    "igemm-odd_segments": convolution((1, 24, 5, 9), (24, 24, 3, 3), "NHWC", padding=1),
    "igemm-across": convolution((1, 40, 3, 4), (40, 40, 2, 1), "NHWC", "qint8/quint8", "HWIO"),
    "igemm-along_floats": convolution((1, 21, 3, 5), (36, 21, 1, 1), "NHWC", FLOATS, z="out"),
    "igemm-stem": convolution((1, 3, 20, 21), (16, 3, 7, 7), "NHWC", stride=2, padding=3),
    # Matrices of whole tiles: half a panel and an odd step, then two blocks of depth.
    "igemm-shallow": convolution((1, 24, 9, 22), (24, 24, 1, 1), "NHWC"),
    "igemm-deep": convolution((1, 528, 2, 3), (32, 528, 1, 1), "NHWC", activation="relu6"),
    # Two chunks and an overlapping unit, and rows longer than the buffer of padding.
    "depthwise_3x3-chunks": convolution(
        (1, 290, 2, 19), (290, 1, 3, 3), "NHWC", groups=290, padding=1
    ),
    "depthwise_3x3-spans": convolution(
        (1, 17, 25, 47), (17, 1, 3, 3), "NHWC", groups=17, padding=9, dilation=9, z="out"
    ),
    # More than one patch each way, more channels than a task, and a last unit that is partial.
    "depthwise-patches": convolution((1, 17, 37, 70), (17, 1, 3, 3), "NHWC", groups=17, padding=1),
    "depthwise-units": convolution((2, 150, 7, 7), (150, 1, 7, 7), "NHWC", groups=150, padding=3),
    "depthwise-dilated": convolution(
        (1, 17, 41, 30), (17, 1, 3, 3), "NHWC", groups=17, padding=13, dilation=13
    ),
    "depthwise-floats": convolution(
        (1, 32, 9, 9), (32, 1, 7, 7), "NHWC", FLOATS, groups=32, padding=3, activation="relu6"
    ),
    "dot_direct_s1-zero_points": convolution((1, 2, 7, 70), (5, 2, 5, 5), "NCHW", "quint8/quint8"),
    "winograd_f23-batches": convolution((2, 8, 13, 11), (20, 8, 3, 3), "NHWC", padding=1),
}


@pytest.mark.parametrize("name", SEAMS)
def test_seams(holds, name):
    holds(f"arm.conv.{name.partition('-')[0]}", SEAMS[name])


@pytest.mark.parametrize(
    ("technique", "x_shape", "w_shape"),
    [("igemm", (3, 16, 7, 7), (50, 16, 3, 3)), ("depthwise", (1, 17, 7, 8), (17, 1, 7, 5))],
)
def test_a_weight_gradient_in_several_blocks(holds, technique, x_shape, w_shape):
    x, dy = Array(x_shape), Array((x_shape[0], w_shape[0], *x_shape[2:]))
    window = {"padding": "same", "groups": x_shape[1] // w_shape[1], "flip": True}
    case = Case("conv_backward_weights", x=x, dy=dy, w_shape=w_shape, with_bias=True, **window)
    holds(f"arm.conv_backward_weights.{technique}", case)


def test_a_blocked_bias_of_the_outputs_shape_serves_other_batches(holds):
    x, w, bias = Array((1, 3, 4, 4)), Array((5, 3, 1, 1)), Array((1, 5, 4, 4), layout="HWCN2c")
    holds("generic.conv.relayout:arm.conv.igemm", Case("conv", x=x, w=w, bias=bias))


@pytest.mark.parametrize("shape", [(2, 16, 4, 4), (1, 17, 3, 47), (3, 150, 1, 21)])
@pytest.mark.parametrize("layouts", [("NCHW", "NHWC"), ("NHWC", "NCHW")], ids="-".join)
def test_transposing_bytes(holds, shape, layouts):
    x, out = Array(shape, "int8", layouts[0]), Array(dtype="int8", layout=layouts[1])
    holds("arm.relayout.tiles", Case("relayout", x=x, out=out, seed=shape[0]))
