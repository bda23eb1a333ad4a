"""A float output depends only on its own window, and axes of size 1 may have any strides."""

import numpy as np
import pytest

import plugdnn as dnn
from cpu_support import isolation, unit_axes
from cpu_support.isolation import assert_isolated, channels_last

FORMS = [("f4", 1), ("f2", 1), ("f2", 2)]
ORDERS = [np.ascontiguousarray, channels_last]


def layer(ins=72, outs=40, size=(13, 18)):
    rng = np.random.default_rng(0)
    shapes = (2, ins, *size), (outs, ins, 3, 3), (outs,)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("channels", [5, 80])
@pytest.mark.parametrize(("variant", "stride"), FORMS)
def test_winograd_keeps_a_pixel_to_its_windows(variant, stride, channels, order):
    x, w, _ = layer(channels)
    assert_isolated(dnn.conv, order(x), w, f"*.winograd:{variant}", stride=stride, padding=1)


@pytest.mark.parametrize("variant", ["f4", "f2"])
def test_winograd_keeps_a_pixel_to_its_windows_when_transposed(variant):
    x, w, _ = layer(32, 32)
    assert_isolated(dnn.conv_transpose, channels_last(x), w, f"*.winograd:{variant}")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("variant", "stride"), FORMS)
def test_a_window_of_zeros_gives_exactly_the_bias(variant, stride, planned, order, dtype):
    x, w, bias = (each.astype(dtype) for each in layer())
    x[..., 2:9, 5:14] = 0
    x, given = order(x), {"stride": stride, "padding": 4}
    options = {"algo": f"*.winograd:{variant}", **given}
    y = dnn.conv.plan(x, w, bias, **options)(x) if planned else dnn.conv(x, w, bias, **options)
    expected = dnn.conv(x, w, bias, algo="ref*", **given)
    is_empty = dnn.conv(abs(x), np.ones_like(w), algo="ref*", **given) == 0
    np.testing.assert_array_equal(y[is_empty], expected[is_empty])
    np.testing.assert_allclose(y, expected, atol=1e-3, rtol=np.finfo(dtype).eps)


@pytest.mark.parametrize(("variant", "stride"), FORMS)
def test_each_output_is_accurate_at_the_scale_of_its_own_window(variant, stride):
    x, w, _ = layer(256, 16, (24, 24))
    x[0] *= np.geomspace(1, 1e7, 24, dtype=np.float32)  # a factor of 2 from pixel to pixel
    x[1, :, 9:] *= 1e-12
    y = dnn.conv(channels_last(x), w, stride=stride, algo=f"*.winograd:{variant}")
    expected = dnn.conv(x.astype(float), w.astype(float), stride=stride)
    errors = np.linalg.norm(y - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 2e-5


@pytest.mark.parametrize(("variant", "stride"), FORMS)
def test_infinities_come_out_as_the_direct_sum_has_them(variant, stride):
    x, w, _ = layer()
    x[0, 3, 6, 6] = np.inf
    y = dnn.conv(x, w, stride=stride, algo=f"*.winograd:{variant}")
    np.testing.assert_allclose(y, dnn.conv(x, w, stride=stride, algo="ref*"), atol=1e-3)


@pytest.mark.parametrize("planned", [False, True])
@pytest.mark.parametrize(("variant", "stride"), FORMS)
def test_direct_tiles_add_a_residual_once_whatever_the_threads(variant, stride, planned):
    x, w, bias = layer(size=(30, 30))
    x[..., 4:20, 7:16] = 0
    x, given = channels_last(x), {"stride": stride, "padding": 1, "activation": "relu"}
    z = channels_last(dnn.conv(x, w[::-1], **given))
    results = []
    for threads in (1, 2, 7):
        out = z.copy(order="K")
        options = {"z": out, "algo": f"*.winograd:{variant}", "threads": threads, **given}
        if planned:
            dnn.conv.plan(x, w, bias, **options)(x, z=out, out=out)
        else:
            dnn.conv(x, w, bias, out=out, **options)
        results.append(out)
    np.testing.assert_allclose(out, dnn.conv(x, w, bias, z=z, algo="ref*", **given), atol=1e-3)
    np.testing.assert_array_equal(results, [out] * 3)


def test_the_data_gradient_is_zero_where_no_slope_reaches():
    dy, w, _ = layer(64, 64, (16, 16))
    dy[..., 3:12, 3:12] = 0
    dx = dnn.conv_backward_data(dy, w, dy.shape, padding=1, algo="*.winograd")
    assert not dx[..., 4:11, 4:11].any()


@pytest.mark.parametrize("order", ORDERS)
def test_every_other_kernel_keeps_a_pixel_to_its_windows(order):
    for x, w, arguments in isolation.layers():
        dy = order(dnn.conv(x, w, **arguments))
        for operator, data in (dnn.conv, order(x)), (dnn.conv_transpose, dy):
            for candidate in operator.explain(data, w, algo="onednn_like.*", **arguments).ranking:
                assert_isolated(operator, data, w, candidate.variants[0], **arguments)


@pytest.mark.parametrize("technique", ["gemm", "dots"])
def test_a_product_keeps_a_value_to_its_row(technique):
    for a, b in isolation.products():
        assert_isolated(dnn.matmul, a, np.asfortranarray(b), f"onednn_like.matmul.{technique}")


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("shape", unit_axes.SHAPES)
def test_batched_products_with_axes_of_size_one(shape, dtype):
    unit_axes.check_products("onednn_like.matmul.gemm", shape, dtype)
