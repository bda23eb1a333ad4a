"""The copy and the tiled transpose, and how the three relayouts are chosen."""

import math
from itertools import permutations

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.families import ptx_of
from plugdnn import testing
from plugdnn.backend import Loop, pose
from plugdnn_cuda.relayout import strided
from plugdnn_cuda.relayout.tiling import Tiling, common_digits
from plugdnn_cuda.runtime.compiler import compile_source

LAYOUTS = ("NCHW", "NHWC", "NCHW4", "NCHW32", "CHWN4")


def conversion(shape, dtype, source, target, out_dtype=None):
    return pose("relayout", dnn.Spec(shape, dtype, source), target, dtype=out_dtype)[0]


def test_layouts_collapse():
    digits = common_digits(conversion((8, 64, 7, 7), "float16", "NCHW", "NHWC"))
    assert digits == [Loop(64, (98, 2)), Loop(49, (2, 128)), Loop(8, (6272, 6272))]
    assert common_digits(conversion((8, 64, 1, 1), "int8", "NCHW4", "NHWC")) == [Loop(512, (1, 1))]
    assert common_digits(conversion((8, 3, 7, 7), "int8", "NCHW", "NCHW4")) is None


@pytest.mark.parametrize(("source", "target"), list(permutations(LAYOUTS, 2)))
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_both_sides_move_in_whole_vectors(source, target, dtype):
    tiling = Tiling(conversion((64, 256, 56, 56), dtype, source, target), 16 << 10)
    assert [run * size for run, size in zip(tiling.runs, tiling.sizes, strict=True)] == [16, 16]
    assert 8 << 10 <= math.prod(tiling.tile) * tiling.sizes[0] <= 24 << 10


@pytest.mark.parametrize(
    "problem",
    [
        ((64, 256, 56, 56), "int8", "NCHW", "CHWN4"),
        ((64, 512, 7, 7), "float16", "NHWC", "NCHW"),
        ((64, 64, 56, 56), "float32", "NCHW", "NHWC", dnn.quint8(0.1, 3)),
    ],
)
def test_compiles_to_vector_accesses(problem):
    ptx = ptx_of(Tiling(conversion(*problem), 16 << 10).program())
    assert any(f"ld.global.{form}" in ptx for form in ("v4", "v2.b64", "v2.u64"))
    assert any(f"st.global.{form}" in ptx for form in ("v4", "v2.b64", "v2.u64"))


def test_the_strided_kernel_compiles_with_a_real_division():
    problem = conversion((8, 3, 9, 9), "float32", "NCHW", "NCHW8", dnn.quint4(0.1, 3))
    assert "div.rn.f32" in compile_source(strided.program_for(problem)[0], "sm_90a").ptx


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("technique", ["copy", "tiled", "strided"])
def test_matches_the_reference(technique, seed):
    testing.check(f"cuda.relayout.{technique}", cases=5, seed=seed)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_many_tiles(dtype):
    sizes = {"in_channels": [32, 96, 160], "batches": [3, 16], "sizes": [7, 14, 20], "dims": [2]}
    types = {"dtypes": [dtype], "out_dtypes": [dtype], "groups": [1], "views": ["dense"]}
    testing.check(
        "cuda.relayout.tiled", cases=5, layouts={"x": LAYOUTS, "out": LAYOUTS}, **sizes, **types
    )


@pytest.mark.gpu
def test_the_copy_requantises_when_scales_differ():
    x = dnn.Tensor(np.arange(-60, 60, 2, np.int8).reshape(3, 20), dtype=dnn.qint8(1.0)).to("cuda")
    y = dnn.relayout(x, dtype=dnn.qint8(2.0), algo="cuda.relayout.copy")
    np.testing.assert_array_equal(y.numpy(), x.numpy() // 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("channels", "target", "expected"),
    [(64, "NCHW", "copy"), (64, "NHWC", "tiled"), (3, "NCHW4", "strided")],
)
def test_default_choice(channels, target, expected):
    plan = dnn.relayout.plan(dnn.Spec((8, channels, 56, 56), "float16", "NCHW", "cuda"), target)
    assert plan.algo.partition(":")[0] == f"cuda.relayout.{expected}"


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("NCHW1c", "NHWC"), ("NHWC", "NCHW1n1c")])
def test_a_block_may_hold_one_element(source, target):
    testing.check(
        "cuda.relayout.strided", cases=3, dims=[2], layouts={"x": [source], "out": [target]}
    )
