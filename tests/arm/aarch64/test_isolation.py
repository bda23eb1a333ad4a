"""A float output depends only on its own window, and axes of size 1 may have any strides."""

import numpy as np
import pytest

import plugdnn as dnn
from cpu_support import isolation, unit_axes


def test_a_pixel_reaches_only_its_windows():
    for x, w, arguments in isolation.layers():
        x = isolation.channels_last(x)
        for candidate in dnn.conv.explain(x, w, algo="arm.*", **arguments).ranking:
            isolation.assert_isolated(dnn.conv, x, w, candidate.variants[0], **arguments)


def test_a_product_keeps_a_value_to_its_row():
    for a, b in isolation.products():
        isolation.assert_isolated(dnn.matmul, a, b, "arm.matmul.gemm")


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("shape", unit_axes.SHAPES)
def test_batched_products_with_axes_of_size_one(shape, dtype):
    # It is the only kernel here, but other orders reach it through a relayout.
    unit_axes.check_products(None, shape, dtype)
