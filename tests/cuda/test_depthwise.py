"""The depthwise kernels."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.families import BYTES, convolution, ptx_of
from plugdnn import testing
from plugdnn.backend import pose
from plugdnn_cuda.depthwise import gradient
from plugdnn_cuda.depthwise.diagonal import ChanwiseDiagonal
from plugdnn_cuda.depthwise.large import ChanwiseLarge
from plugdnn_cuda.depthwise.layer import TiledAxis
from plugdnn_cuda.depthwise.registers import Chanwise, ChanwiseInt8
from plugdnn_cuda.depthwise.small import ChanwiseSmall
from plugdnn_cuda.runtime.device import H100

DEPTHWISE = {"groups": ["depthwise"], "dims": [1, 2, 2, 2], "sizes": [3, 7, 8, 14, 16, 24]}
DENSE_PLANES = DEPTHWISE | {
    "dims": [2],
    "views": ["dense"],
    "layouts": {name: ["NCHW"] for name in ("x", "z", "out")},
}
LARGE = DEPTHWISE | {
    "kernels": [7, 9, 13, 27, 31],
    "paddings": ["same", "same", 15],
    "strides": [1, 1, 1, 1, 2],
    "dilations": [1],
    "sizes": [7, 14, 24, 56, 70],
    "in_channels": [3, 8, 20, 32],
    "dtypes": ["float16", "bfloat16", "float32"],
    "views": ["dense", "dense", "dense", "misaligned", "strided"],
}
SHORT_ROWS = DEPTHWISE | {"dtypes": BYTES, "kernels": [2, 3, 3], "strides": [1], "dilations": [1]}
SHORT_ROWS |= {"in_channels": [6, 24], "multipliers": [1], "zero_points": ["x", "out"], "dims": [2]}
SHORT_ROWS |= {"layouts": {"x": ["NHWC"], "z": ["NHWC"], "out": ["NHWC"]}, "views": ["dense"]}
DIAGONAL = LARGE | {
    "kernels": [1, 2, 3, 4, 5, 7, 7, 13, 27],
    "paddings": ["same", "same", 0, 3, -1],
    "strides": [1],
    "in_channels": [8, 24, 40, 96],
    "dtypes": ["float16", "bfloat16"],
    "multipliers": [1],
}


def depthwise(size, taps, dtype, layout, channels=96, **parameters):
    shapes = (64, channels, size, size), (channels, 1, taps, taps)
    return convolution(*shapes, dtype, layout, groups=channels, padding=taps // 2, **parameters)


@pytest.mark.parametrize(
    ("algorithm", "problem", "instruction"),
    [
        (Chanwise, (56, 3, "float16", "NHWC"), "fma.rn.f32"),
        (ChanwiseInt8, (56, 3, dnn.quint8(0.1, 3), "NHWC"), "dp4a.u32.u32"),
        (ChanwiseInt8, (56, 5, dnn.qint8(0.1), "NCHW"), "dp4a.s32.s32"),
        (ChanwiseSmall, (14, 5, "float32", "NCHW"), "cp.async.cg.shared"),
        (ChanwiseLarge, (56, 31, "float16", "NCHW"), "m16n8k16.row.col.f32.f16"),
        (ChanwiseLarge, (14, 27, "bfloat16", "NHWC"), "m16n8k16.row.col.f32.bf16"),
        (ChanwiseLarge, (56, 31, "float32", "NHWC"), "fma.rn.f32"),
        (ChanwiseDiagonal, (56, 7, "bfloat16", "NHWC"), "m16n8k16.row.col.f32.bf16"),
    ],
)
def test_compiles_to_its_instruction(algorithm, problem, instruction):
    algorithm, problem = algorithm("conv"), depthwise(*problem, activation="relu")
    assert not list(algorithm.limits(problem, H100))
    variant = algorithm.tilings(problem, H100)[0]
    assert instruction in ptx_of(algorithm.program(problem, variant, H100), "sm_80")
    assert ptx_of(algorithm.packer(problem).program)


@pytest.mark.parametrize(
    ("algorithm", "dtype", "tile"),
    [(ChanwiseInt8, dnn.qint8(0.1), "7x8x1"), (Chanwise, "float32", "7x4x1")],
)
def test_a_tall_tile_is_unrolled_whole(algorithm, dtype, tile):
    """If it is not, rows meet through branches, and the kernel may take three times as long."""
    ptx = ptx_of(algorithm("conv").program(depthwise(56, 7, dtype, "NCHW"), tile, H100))
    labels = {found[1]: found.start() for found in re.finditer(r"(\$\w+):", ptx)}
    jumps = list(re.finditer(r"bra(?:\.uni)?\s+(\$\w+)", ptx))
    assert jumps
    assert all(labels[jump[1]] > jump.start() for jump in jumps)


def test_gradient_compiles_without_atomics():
    x = dnn.Spec((8, 32, 14, 14), "float16", "NHWC")
    problem, _ = pose(
        "conv_backward_weights", x, x, (32, 1, 3, 3), padding=1, groups=32, with_bias=True
    )
    division = gradient.division_for(problem, gradient.tilings(problem, H100)[0], H100)
    for program in division.programs():
        assert not any(word in ptx_of(program) for word in ("atom.", "red.global"))


@pytest.mark.parametrize(("stride", "up"), [(1, 1), (2, 1), (1, 2), (1, 3)])
@pytest.mark.parametrize("before", [-2, 0, 1, 3, 15])
@pytest.mark.parametrize("run", [1, 4])
def test_a_tile_starts_on_a_whole_vector(stride, up, before, run):
    axis = TiledAxis(outputs=50, taps=5, stride=stride, up=up, before=before)
    origin = axis.tiling(4 * up, run)["origin"]
    assert origin % run == 0
    assert origin * up + axis.shift(run) == -before


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_the_largest_filter_that_is_taken_has_a_tile(dtype, layout):
    problem, algorithm = depthwise(256, 63, dtype, layout, stride=4), ChanwiseLarge("conv")
    assert not list(algorithm.limits(problem, H100))
    program = algorithm.program(problem, algorithm.tilings(problem, H100)[0], H100)
    assert program.grid.shared_bytes <= 99 << 10


def test_objections_give_the_value():
    dense = convolution((1, 8, 40, 40), (8, 8, 3, 3), "float32", "NCHW")
    reasons = "\n".join(ChanwiseSmall("conv").limits(dense, H100))
    assert "got shape (8, 8, 3, 3)" in reasons
    assert "got 40x40 to 38x38" in reasons


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("algo", "domain"),
    [
        ("conv.chanwise", DEPTHWISE),
        ("conv_transpose.chanwise", DEPTHWISE),
        ("conv_backward_weights.chanwise", DEPTHWISE),
        ("conv_backward_weights.chanwise", LARGE),
        ("conv.chanwise_int8", DEPTHWISE | {"dtypes": BYTES}),
        ("conv.chanwise_int8", DEPTHWISE | {"dtypes": BYTES, "kernels": [4, 5, 7, 9]}),
        ("conv.chanwise_int8", SHORT_ROWS),
        ("conv.chanwise_small", DEPTHWISE),
        ("conv.chanwise_small", DENSE_PLANES),
        ("conv_transpose.chanwise_small", DENSE_PLANES),
        ("conv.chanwise_large", LARGE),
        ("conv_transpose.chanwise_large", LARGE),
        ("conv.chanwise_diagonal", DIAGONAL),
        ("conv.chanwise_diagonal", DIAGONAL | {"values": ["nan"]}),
        ("conv_transpose.chanwise_diagonal", DIAGONAL),
    ],
)
def test_matches_the_reference(algo, domain, seed):
    testing.check(f"cuda.{algo}", cases=3, seed=seed, **domain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("technique", "layout"), [("large", "NCHW"), ("large", "NHWC"), ("diagonal", "NHWC")]
)
def test_tensor_cores_keep_an_infinity_to_its_window(technique, layout):
    x = np.ones((1, 8, 40, 40), np.float16)
    x[0, 3, 20, 20] = np.inf
    w = np.full((8, 1, 9, 9), 0.125, np.float16)
    on_gpu = dnn.relayout(dnn.Tensor(x).to("cuda"), layout), dnn.Tensor(w).to("cuda")
    y = dnn.conv(*on_gpu, padding=4, groups=8, algo=f"cuda.conv.chanwise_{technique}").numpy()
    assert np.isinf(y).sum() == 81
    np.testing.assert_array_equal(y, dnn.conv(x, w, padding=4, groups=8, algo="reference.*"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("taps", "dtype", "layout", "size", "expected"),
    [
        (3, "float16", "NHWC", 56, "chanwise"),
        (3, "float32", "NCHW", 56, "chanwise"),
        (3, dnn.qint8(0.1), "NHWC", 56, "chanwise_int8"),
        (7, "float16", "NCHW", 56, "chanwise_large"),
        (7, "float16", "NCHW", 7, "chanwise_small"),
        (7, "float16", "NHWC", 56, "chanwise_diagonal"),
        (31, "bfloat16", "NCHW", 56, "chanwise_large"),
    ],
)
def test_default_choice(taps, dtype, layout, size, expected):
    x = dnn.Spec((8, 96, size, size), dtype, layout, "cuda")
    w = dnn.Spec((96, 1, taps, taps), dtype, "OIHW", "cuda")
    plan = dnn.conv.plan(x, w, padding="same", groups=96)
    assert plan.algo.partition(":")[0] == f"cuda.conv.{expected}"
