"""An epilogue by itself, and Binary post-ops fused into a layer."""

import pytest

import plugdnn as dnn
from cuda_support import fusions
from cuda_support.families import ptx_of
from plugdnn import testing
from plugdnn.backend import pose
from plugdnn_cuda.epilogue.vector import program_for


@pytest.mark.parametrize(("layout", "extents"), [("NHWC", [8, 512]), ("NCHW", [8, 64, 8])])
def test_merges_axes_and_moves_vectors(layout, extents):
    sums, bias = dnn.Spec((8, 64, 8, 8), "float32", layout), dnn.Spec((64,), "float16")
    program = program_for(pose("epilogue", sums, bias, activation="relu", out_dtype="float16")[0])
    assert [extent["size"] for extent in program.values["extents"]] == extents
    ptx = ptx_of(program)
    assert "ld.global.v4" in ptx
    assert "st.global.v4" in ptx


@pytest.mark.gpu
@pytest.mark.parametrize("views", [["dense"], testing.Domain.views])
def test_matches_the_reference(views, seed):
    testing.check("cuda.epilogue.vector", cases=10, seed=seed, views=views)


@pytest.mark.gpu
@pytest.mark.parametrize("name", fusions.FUSIONS)
def test_one_kernel_takes_binary_steps_slices_and_ragged_channels(name):
    fusions.check(name)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "algo",
    ["conv.jit", "conv_transpose.jit", "matmul.jit", "conv.chanwise", "conv.chanwise_small"],
)
def test_fused_binary_steps_match_the_reference(algo, seed):
    domain = {"binaries": ["add", "mul", "prelu", "min"], "in_channels": [16, 32, 48]}
    domain |= {"groups": ["depthwise"]} if "chanwise" in algo else {}
    testing.check(f"cuda.{algo}", cases=3, variants=1, seed=seed, **domain)
