"""Very large problems get an objection, or a grid and arguments that fit. Nothing runs."""

import math

import pytest

import plugdnn as dnn
from cuda_support.families import convolution
from plugdnn.backend import get_algorithm, pose
from plugdnn_cuda.common.image_convolution import common_objections
from plugdnn_cuda.depthwise import gradient
from plugdnn_cuda.epilogue import vector
from plugdnn_cuda.relayout.tiling import Tiling
from plugdnn_cuda.runtime.device import H100

FAMILIES = [
    ("chanwise", "float16", "NHWC"),
    ("chanwise", "float32", "NCHW"),
    ("chanwise_int8", "int8", "NHWC"),
    ("chanwise_large", "float16", "NCHW"),
    ("chanwise_diagonal", "float16", "NHWC"),
    ("dp4a_nchw4", "int8", "NCHW4"),
    ("imma_chwn4_unroll_width", "int8", "CHWN4"),
    ("imma_nchw32", "int8", "NCHW32"),
    ("wmma_uint4", dnn.quint4(1), "NCHW8"),
    ("inplace_matmul", "float32", "NCHW"),
]
# Each axis in turn is past 65,535, and the last two come near 2^31 elements.
LONG = [
    (70_000, 8, 3, 3),
    (1, 8, 70_000, 3),
    (1, 8, 3, 70_000),
    (1, 8, 1, 1 << 24),
    (4095, 32, 128, 128),
    ((1 << 27) - 1, 8, 1, 1),
]


def layer(name, shape, dtype, layout, **more):
    groups = shape[1] if "chanwise" in name else 1
    w = shape[1], shape[1] // groups, 3, 3
    return convolution(shape, w, dtype, layout, padding=1, groups=groups, **more)


def assert_fits(program):
    program.record()  # NumPy refuses an integer that its field cannot hold.
    assert 0 < program.grid.blocks < 1 << 31
    assert program.grid.shared_bytes <= 227 << 10


@pytest.mark.parametrize(("name", "dtype", "layout"), FAMILIES)
def test_long_axes_are_taken(name, dtype, layout):
    algorithm, wide = get_algorithm(f"cuda.conv.{name}"), [(1, 70_000, 3, 3)] * ("chanwise" in name)
    for shape in LONG + wide:
        problem = layer(name, shape, dtype, layout, out_dtype="float16")
        assert not [*common_objections(problem), *algorithm.limits(problem, H100)]
        assert_fits(algorithm.program(problem, algorithm.tilings(problem, H100)[0], H100))


@pytest.mark.parametrize("shape", LONG)
def test_gradients_epilogues_and_transposes_take_them_too(shape):
    x, w = dnn.Spec(shape, "float32", "NHWC"), (shape[1], 1, 3, 3)
    problem, _ = pose("conv_backward_weights", x, x, w, padding=1, groups=shape[1])
    division = gradient.division_for(problem, gradient.tilings(problem, H100)[0], H100)
    for program in division.programs():
        assert_fits(program)
    assert_fits(vector.program_for(pose("epilogue", x, dnn.Spec(shape[1:2], "float32"))[0]))
    assert_fits(Tiling(pose("relayout", x, "NCHW")[0], 8 << 10).program())


def test_a_transpose_goes_past_2_31_elements():
    shape = 1 << 13, 64, 128, 128
    tiling = Tiling(pose("relayout", dnn.Spec(shape, "int8", "NCHW"), "NHWC")[0], 8 << 10)
    assert tiling.blocks * math.prod(tiling.tile) == math.prod(shape)
    assert_fits(tiling.program())


@pytest.mark.parametrize(
    ("shape", "layout", "reason"),
    [
        ((4096, 32, 128, 128), "NHWC", "below 2^31 elements"),
        ((1, 1, (1 << 31) - 8, 1), "NCHW", "within 2^30 pixels"),
        ((1 << 14, 4, 2, 1 << 13), "CHWN4", "rows below 2 GiB"),  # Here a row spans the batch.
    ],
)
def test_what_32_bits_cannot_count_is_refused(shape, layout, reason):
    problem = layer("chanwise", shape, "float32", layout)
    assert reason in "\n".join(common_objections(problem))
