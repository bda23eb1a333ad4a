"""FP8. test_conformance.py also draws cases for the generator's FP8 descriptors."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.descriptors import DENSE, FLOAT8, KINDS, descriptor
from cuda_support.older_gpus import A100, RTX_4090, T4, run_as
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda import KernelDesc
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100
from plugdnn_cuda.tools.cover import tiling_of
from plugdnn_cuda.tools.shapes import Shape

FAMILIES = dnn.qfloat8_e4m3, dnn.qfloat8_e5m2
NAMES = [family.name for family in FAMILIES]


def assert_fast(compiled):
    assert "serialized" not in compiled.log
    assert int(re.search(r"(\d+) bytes spill stores", compiled.log)[1]) <= 8


@pytest.mark.parametrize(
    ("hardware", "instruction"),
    [
        (H100, r"wgmma\S+k32\.f32\.e4m3\.e4m3"),
        (RTX_4090, r"m16n8k32\.row\.col\.f32\.e4m3\.e4m3"),
        (A100, r"m16n8k16\.row\.col\.f32\.f16"),
        (T4, r"m16n8k8\.row\.col\.f32\.f16"),
    ],
)
def test_each_gpu_gets_its_own_tensor_cores(hardware, instruction):
    best = catalogue.ranked(Shape("fwd", "e4m3", 64, 14, 256, 256, 3, 1).task(hardware))[0]
    compiled = compile_source(source_of(best), hardware.architecture, "--ptxas-options=-v")
    assert re.search(instruction, compiled.ptx)
    assert_fast(compiled)


@pytest.mark.parametrize("tiling", [tiling for _, tiling, _ in FLOAT8[1:3]])
def test_promotion_leaves_the_products_asynchronous(tiling):
    source = source_of(KernelDesc.parse(descriptor("fwd", "e4m3", tiling)))
    assert_fast(compile_source(source, "sm_90a", "--ptxas-options=-v"))


def test_a_tile_needs_registers_for_its_partial_sums():
    tiling = "fma=wgmma iter=ic128oc256ow64 teams=2 2d=tma"
    KernelDesc.parse(descriptor("fwd", "s8", tiling))
    with pytest.raises(dnn.ArgumentError, match="256 accumulators do not fit"):
        KernelDesc.parse(descriptor("fwd", "e4m3", tiling))


def test_long_sums_get_warpgroups_that_multiply_while_another_promotes():
    best = catalogue.ranked(Shape("fwd", "e4m3", 8, 64, 512, 512, 3, 1).task())[0]
    assert best.tg.ow * best.tg.oc * best.blocks > 1


def test_its_own_tilings_are_offered_to_it_alone():
    def tilings(kind, hardware=H100):
        found = catalogue.ranked(Shape("fwd", kind, 4, 256, 128, 128, 3, 1).task(hardware))
        return {tiling_of(desc) for desc in found}

    own = {tiling_of(desc) for desc in catalogue.float8_descriptors("fwd")}
    shared = {tiling_of(desc) for desc in catalogue.descriptors("fwd", 1)}
    assert len(own & tilings("e4m3")) >= 4
    assert tilings("s8") <= shared and tilings("e4m3", RTX_4090) <= shared


@pytest.mark.gpu
@pytest.mark.parametrize("capability", ["8.9", "8.0"])
def test_a_newer_gpu_passes_these_tests_as_an_older_one(capability):
    run_as(capability, __file__)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=NAMES)
def test_every_value_and_every_tie_converts_as_on_the_cpu(family):
    def same(x, dtype):
        there, here = (dnn.relayout(each, dtype=dtype).numpy() for each in (x.to("cuda"), x))
        np.testing.assert_array_equal(there.astype("f4"), here.astype("f4"))

    codes = np.arange(256, dtype="u1").view(family(1).unpacked)
    same(dnn.Tensor(codes, dtype=family(1)), "float32")
    # The upper 16 bits take every value, and the lower ones lie on each side of a tie.
    bits = np.arange(1 << 16, dtype="u4")[:, None] << 16 | np.array([0, 1, 0xFFFF], "u4")
    same(dnn.Tensor(bits.view("f4")), family(1))


def long_sums(x, w, family):
    """The GPU's, and the exact ones."""
    x, w = (dnn.relayout(each.astype("f4"), dtype=family(1 / 64)) for each in (x, w))
    real_x, real_w = (dnn.relayout(each, dtype="float64").numpy() for each in (x, w))
    got = dnn.inner_product(x.to("cuda"), w.to("cuda"), out_dtype="float32").numpy()
    return got, real_x @ real_w.T


@pytest.mark.gpu
@pytest.mark.parametrize("signs", [np.positive, np.abs], ids=["both signs", "positive"])
@pytest.mark.parametrize("family", FAMILIES, ids=NAMES)
def test_a_long_sum_stays_within_the_bound(family, signs):
    """Tensor cores cut FP8 sums towards zero, so among positive terms no error cancels."""
    rng = np.random.default_rng(0)
    got, exact = long_sums(*(signs(rng.standard_normal((n, 100_000))) for n in (64, 32)), family)
    error = np.linalg.norm(got - exact) / np.linalg.norm(exact)
    print(f"{family.name}: a relative error of {error:.2e}")
    assert error <= 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES, ids=NAMES)
def test_a_long_sum_of_equal_terms_loses_a_bit_of_at_most_a_quarter_of_them(family):
    """With every pair of mantissas. The least product that can lose one is 195 of its last bits."""
    constants = np.repeat(1 + np.arange(8)[:, None] / 8, 1 << 16, 1)
    got, exact = long_sums(constants, constants, family)
    np.testing.assert_allclose(got, exact, 1.001 / 4 / 195)
    assert np.linalg.norm(got - exact) <= 1e-3 * np.linalg.norm(exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv.jit", "conv_transpose.jit", "matmul.jit", "conv.direct"])
def test_products(name, seed):
    testing.check(f"cuda.{name}", cases=3, seed=seed, variants=2, dtypes=KINDS["e4m3"], **DENSE)


@pytest.mark.gpu
@pytest.mark.parametrize(("operator", "prop"), [("conv", "fwd"), ("conv_transpose", "bwd_d")])
def test_its_own_tilings_with_many_tiles_for_each_block(operator, prop):
    """Sums of a few small integers are exact, even on these tensor cores."""
    if not get_device("cuda").hardware.is_hopper:
        pytest.skip("needs Hopper")
    rng, function = np.random.default_rng(0), dnn.operator(operator)
    shapes = (48, 128, 50, 51), (128, 128, 3, 3)
    x, w = (dnn.Tensor(rng.integers(-2, 3, each).astype("f4")).to("cuda") for each in shapes)
    expected = function(x, w, padding=1).numpy()
    x, w = (dnn.relayout(each, "NHWC", dtype=dnn.qfloat8_e4m3(1)) for each in (x, w))
    for desc in catalogue.float8_descriptors(prop):
        got = function(x, w, padding=1, algo=f"cuda.{operator}.jit:{desc}").numpy()
        assert np.array_equal(got, expected), desc


@pytest.mark.gpu
@pytest.mark.parametrize("operator", ["conv", "conv_transpose"])
def test_depthwise(operator, seed):
    domain = {"dtypes": KINDS["e4m3"], "groups": ["depthwise"], "dims": [2], "sizes": [7, 14]}
    testing.check(f"cuda.{operator}.chanwise", cases=3, seed=seed, variants=1, **domain)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtypes"),
    [
        ("conv.jit", ["float16", "qint8"]),
        ("epilogue.vector", ["float32", "qint32"]),
        ("relayout.strided", [*NAMES, "float16"]),
        ("relayout.tiled", [*NAMES, "float16"]),
        ("elementwise.generated", [*NAMES, "float16"]),
        ("normalize.rows", [*NAMES, "float16"]),
        ("softmax.rows", [*NAMES, "float16"]),
        ("pool.vector", [*NAMES, "float16"]),
        ("reduce.blocks", NAMES),
        ("resize.vector", NAMES),
        ("gather.vector", [*NAMES, "float16"]),
        ("attention.flash", ["float16"]),
        ("attention.general", NAMES),
    ],
)
def test_outputs(name, dtypes, seed):
    testing.check(f"cuda.{name}", cases=3, seed=seed, variants=1, dtypes=dtypes, out_dtypes=NAMES)
