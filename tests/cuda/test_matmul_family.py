"""Convolution through matmul, and the im2col operator under it."""

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.families import BYTES, convolution, ptx_of
from plugdnn import testing
from plugdnn.backend import tuning_results
from plugdnn_cuda.lowering.im2col import program_for
from plugdnn_cuda.lowering.matmul import BatchedMatmul, Im2colMatmul, Im2colMatmulInt8


def test_im2col_times_the_filter_is_the_convolution():
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((2, 3, 7, 6), np.float32),
        rng.standard_normal((4, 3, 3, 2), np.float32),
    )
    window = {"stride": (2, 1), "padding": ((1, 0), (2, 1)), "dilation": (1, 2), "flip": True}
    columns = dnn.operator("im2col")(x, (3, 2), **window)
    expected = dnn.conv(x, w, **window, algo="reference.*")
    np.testing.assert_allclose(np.einsum("ncijyx,ocij->noyx", columns, w), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "dtype", "layouts"),
    [
        (Im2colMatmul, "float16", ("NCHW", "OIHW")),
        (Im2colMatmulInt8, dnn.qint8(0.1), ("NHWC", "OHWI")),
    ],
)
def test_unfolds_then_multiplies_with_the_epilogue(algorithm, dtype, layouts):
    shapes = (2, 32, 8, 8), (24, 32, 3, 3)
    problem = convolution(
        *shapes, dtype, layouts[0], w_layout=layouts[1], padding=1, activation="relu"
    )
    unfolding, product = (stage.problem for stage in algorithm().stages(problem, "", None))
    assert (product.x.shape, product.w.shape) == ((2, 64, 288), (288, 24))
    assert product.post_ops == problem.post_ops
    assert "st.global.v" in ptx_of(program_for(unfolding))


def test_a_pointwise_filter_needs_no_copy():
    problem = convolution((2, 32, 8, 8), (24, 32, 1, 1), "float32", "NCHW")
    (stage,) = BatchedMatmul().stages(problem, "", None)
    assert stage.wire("a").source == "x"
    assert stage.problem.x.logical_strides == (8192, 4, 256)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "domain"),
    [
        ("im2col_matmul", {}),
        ("im2col_matmul_int8", {"dtypes": BYTES}),
        ("batched_matmul", {"kernels": [1], "strides": [1], "paddings": [0]}),
    ],
)
def test_matches_the_reference(name, domain, seed):
    testing.check(f"cuda.conv.{name}", cases=3, seed=seed, groups=[1], **domain)


@pytest.mark.gpu
def test_the_tuner_searches_the_matmul(cache_dir):
    x = dnn.Spec((4, 32, 8, 8), "float32", "NCHW", "cuda")
    w = dnn.Spec((16, 32, 1, 1), "float32", "OIHW", "cuda")
    plan = dnn.conv.plan(x, w, algo="cuda.conv.batched_matmul", strategy="profile")
    assert ".matmul." in plan.steps[1]
    assert any(result.problem.startswith("matmul(") for result in tuning_results())
