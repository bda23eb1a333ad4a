"""The implicit GEMMs over blocked layouts: dp4a, IMMA, 4-bit MMA and inplace_matmul."""

import pytest

import plugdnn as dnn
from cuda_support.families import BYTES, NIBBLES, convolution, ptx_of
from plugdnn import testing
from plugdnn.testing import Array, Case
from plugdnn_cuda.blocked.algorithm import Blocked
from plugdnn_cuda.blocked.gemm import Gemm
from plugdnn_cuda.blocked.techniques import TECHNIQUES, WMMA_SHAPES
from plugdnn_cuda.runtime.device import H100, Hardware

BY_NAME = {technique.name: technique for technique in TECHNIQUES}
DTYPES = {4: dnn.quint4(0.1, 3), 8: dnn.qint8(0.1), 32: "float32"}
DRAWN = {4: NIBBLES, 8: BYTES, 32: ["float32"]}


def layer(technique, taps=3, **parameters):
    shapes = (32, 64, 14, 14), (128, 64, taps, taps)
    return convolution(
        *shapes, DTYPES[technique.bits], technique.layout(4), padding=taps // 2, **parameters
    )


def variants_of(technique):
    return list(WMMA_SHAPES) if technique.engine == "by_wmma" else list(map(str, technique.tiles))


@pytest.mark.parametrize(
    ("name", "variant", "instruction"),
    [
        ("dp4a_nchw4", "32x32x64_8x32", "dp4a.s32.s32"),
        ("dp4a_chwn4", "32x64x64_16x32", "dp4a.s32.s32"),
        ("imma_nchw4", "16x16x16", "wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8"),
        ("imma_chwn4", "32x8x16", "wmma.mma.sync.aligned.row.col.m32n8k16.s32.s8.s8"),
        (
            "imma_chwn4_reorder_filter",
            "8x32x16",
            "wmma.mma.sync.aligned.row.col.m8n32k16.s32.s8.s8",
        ),
        (
            "imma_chwn4_unroll_width",
            "16x16x16",
            "wmma.mma.sync.aligned.row.col.m16n16k16.s32.s8.s8",
        ),
        ("imma_nchw32", "64x64x64_32x32", "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8"),
        ("wmma_uint4", "32x32x32_16x32", "mma.sync.aligned.m16n8k64.row.col.s32.u4.u4"),
        ("inplace_matmul", "32x32x64_8x32", "fma.rn.f32"),
    ],
)
def test_compiles_to_its_instruction(name, variant, instruction):
    algorithm, problem = Blocked(BY_NAME[name]), layer(BY_NAME[name], activation="relu")
    assert not list(algorithm.limits(problem, H100))
    assert variant in algorithm.tilings(problem, H100)
    assert instruction in ptx_of(algorithm.program(problem, variant, H100))
    if packer := algorithm.packer(problem):
        assert ptx_of(packer.program)


@pytest.mark.parametrize("technique", TECHNIQUES, ids=BY_NAME)
@pytest.mark.parametrize("taps", [1, 7])
def test_every_variant_fits_the_smallest_shared_memory(technique, taps):
    hardware, algorithm = Hardware((8, 6), 28, 100 << 10), Blocked(technique)
    problem = layer(technique, taps)
    for variant in algorithm.tilings(problem, hardware):
        assert algorithm.program(problem, variant, hardware).grid.shared_bytes <= 99 << 10


@pytest.mark.parametrize(
    ("name", "w_layout", "in_place"),
    [
        ("imma_chwn4", "IHWO4i", True),
        ("dp4a_chwn4", "OIHW4i", True),
        ("dp4a_chwn4", "OIHW", False),
        ("imma_chwn4_reorder_filter", "IHWO4i", False),
        ("inplace_matmul", "HWIO", True),
    ],
)
def test_which_filters_are_read_in_place(name, w_layout, in_place):
    gemm = Gemm(BY_NAME[name], layer(BY_NAME[name], w_layout=w_layout))
    assert (gemm.packer() is None) == in_place


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "variant"), [(t.name, variant) for t in TECHNIQUES for variant in variants_of(t)]
)
def test_matches_the_reference(name, variant):
    technique = BY_NAME[name]
    seed = 20 * TECHNIQUES.index(technique) + variants_of(technique).index(variant)
    domain = {"groups": [1], "dims": [1, 2, 2, 2], "dtypes": DRAWN[technique.bits]}
    domain |= {"in_channels": [3, 8, 20, 32, 67, 144], "out_channels": [5, 16, 32, 67, 160]}
    testing.check(f"cuda.conv.{name}", cases=1, seed=seed, variants=[variant], **domain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "x_layout", "out"),
    [
        ("dp4a_nchw4", "NCHW4", Array(dtype="float32", layout="NCHW")),
        ("dp4a_nchw4", "NCHW4", Array(dtype="qint8", layout="NCHW32")),
        ("imma_nchw32", "NCHW32", Array(dtype="qint8", layout="NCHW4")),
    ],
)
def test_writes_another_layout(name, x_layout, out):
    x, w = Array((3, 32, 9, 9), "qint8", x_layout), Array((40, 32, 3, 3), "qint8", "OIHW")
    case = Case("conv", x=x, w=w, bias=Array((40,), "int32"), activation="relu", out=out)
    testing.check_case(f"cuda.conv.{name}", case, variants=1)


@pytest.mark.gpu
def test_images_of_one_pixel_are_channels_last_too():
    case = Case("conv", x=Array((5, 16, 1), layout="NWC"), w=Array((16, 16, 1), layout="OIW"))
    testing.check_case("cuda.conv.inplace_matmul", case, variants=1)


@pytest.mark.gpu
def test_a_batch_stride_costs_no_copy():
    cupy = pytest.importorskip("cupy")
    stored = cupy.random.randint(-128, 128, (4, 6, 8, 8, 4), "int8")
    x = dnn.Tensor(stored[::2, 2:], "NCHW4", dnn.qint8(0.1))
    w = dnn.Tensor(cupy.random.randint(-128, 128, (8, 16, 3, 3), "int8"), dtype=dnn.qint8(0.1))
    plan = dnn.conv.plan(x, w, out_dtype="int32", algo="cuda.conv.dp4a_nchw4")
    assert (len(plan.steps), plan.workspace_bytes) == (1, 0)
    expected = dnn.conv(x.to("cpu"), w.to("cpu"), out_dtype="int32", algo="reference.*")
    assert (plan(x).numpy() == expected.numpy()).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("algo", "dtype", "layout", "groups", "inner"),
    [
        ("generic.conv.relayout:cuda.conv.dp4a_nchw4", "qint8", "NCHW", 1, "dp4a_nchw4"),
        ("generic.conv.group", "qint8", "NCHW32", 2, "imma_nchw32"),
        ("generic.conv.bfloat16", "bfloat16", "NCHW", 1, "inplace_matmul"),
    ],
)
def test_generic_wrappers_run_over_them(algo, dtype, layout, groups, inner):
    x, w = Array((2, 64, 9, 9), dtype, layout), Array((64, 64 // groups, 1, 1), dtype, "OIHW")
    out = Array(dtype=dtype, layout=layout)
    case = Case("conv", x=x, w=w, groups=groups, activation="relu", out=out)
    testing.check_case(algo, case, variants=1, device="cuda")
    specs = (dnn.Spec(a.shape, a.unit_dtype(), a.layout, "cuda") for a in (x, w))
    plan = dnn.conv.plan(*specs, groups=groups, out_dtype=x.unit_dtype(), algo=algo)
    assert any(step.startswith(f"cuda.conv.{inner}") for step in plan.steps)
