"""A float output depends only on its own window, and axes of size 1 may have any strides."""

import numpy as np
import pytest

import plugdnn as dnn
from cpu_support import isolation, unit_axes
from plugdnn.testing import Array, Case


def test_a_pixel_reaches_only_its_windows():
    for x, w, arguments in isolation.layers():
        x = isolation.channels_last(x)
        for candidate in dnn.conv.explain(x, w, algo="arm.*", **arguments).ranking:
            isolation.assert_isolated(dnn.conv, x, w, candidate.variants[0], **arguments)


@pytest.mark.parametrize("values", ["zeros", "huge", "infinite", "nan"])
@pytest.mark.parametrize(("technique", "groups"), [("igemm", 1), ("depthwise", 16)])
def test_transposed_layers_and_gradients_keep_a_pixel_to_its_windows(
    holds, technique, groups, values
):
    """At stride 3, some outputs meet no tap of this filter."""
    small, large = Array((1, 16, 4, 4)), Array((1, 16, 7, 9))
    w, window = Array((16, 16 // groups, 3, 2)), {"stride": (2, 3), "padding": 1, "groups": groups}
    for operator, arguments in {
        "conv_transpose": {"x": small, "w": w, "bias": Array((16,))},
        "conv_backward_data": {"dy": small, "w": w, "x_shape": large.shape},
        "conv_backward_weights": {"x": large, "dy": small, "w_shape": w.shape},
    }.items():
        holds(f"arm.{operator}.{technique}", Case(operator, **arguments, **window, values=values))


def test_a_product_keeps_a_value_to_its_row():
    for a, b in isolation.products():
        isolation.assert_isolated(dnn.matmul, a, b, "arm.matmul.gemm")


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("shape", unit_axes.SHAPES)
def test_batched_products_with_axes_of_size_one(shape, dtype):
    # It is the only kernel here, but other orders reach it through a relayout.
    unit_axes.check_products(None, shape, dtype)
