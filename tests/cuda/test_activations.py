"""The transcendental activations: their bits in every family, and what they cost."""

import numpy as np
import pytest

import plugdnn as dnn
from operators import activation_bits as bits
from plugdnn_cuda import KernelDesc
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.runtime.compiler import compile_source

WHERE = "cuda", "cuda.epilogue.vector", 1 << 16


@pytest.mark.parametrize(("dst", "step"), [("u8", "coarse_gelu"), ("s8", "coarse_silu")])
def test_a_coarse_activation_adds_no_branch_and_no_special_function(dst, step):
    def counts(post_op):
        text = "hw=sm_90a prop=fwd src=axb:u8 wei=any:s8 fma=mma iter=ic32oc32ow16"
        desc = KernelDesc.parse(f"{text} dst=axb:{dst} post_ops={post_op}")
        ptx = compile_source(source_of(desc), "sm_90a").ptx
        return [ptx.count(word) for word in ("bra", "ex2.", "rcp.", "div.", ".local")]

    assert counts(step) == counts("clip")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", bits.ACTIVATIONS, ids=bits.label)
def test_accurate_and_float(activation):
    bits.check_defined(activation, *WHERE)
    bits.check_float(activation, "float32", *WHERE)
    bits.check_float(activation, "float16", *WHERE)


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "dtype"), bits.COARSE_CASES, ids=bits.label)
def test_coarse(activation, dtype):
    bits.check_coarse(activation, dtype, *WHERE)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "silu"])
@pytest.mark.parametrize("family", [dnn.qint8, dnn.quint8])
@pytest.mark.parametrize(
    ("groups", "taps", "layout", "algo"),
    [
        (1, 3, "NHWC", None),
        (1, 1, "NHWC", None),
        (64, 3, "NHWC", None),
        (1, 3, "NCHW32", None),
        (1, 3, "NCHW", "*.direct"),
    ],
)
def test_one_kernel_is_bound_for_fine_and_coarse_scales(
    groups, taps, layout, algo, family, activation
):
    rng = np.random.default_rng(0)
    x = dnn.Tensor(rng.integers(0, 256, (2, 64, 9, 9), np.uint8), dtype=dnn.quint8(0.002, 128))
    w = rng.integers(-9, 10, (64, 64 // groups, taps, taps), np.int8)
    x, w = dnn.relayout(x, layout), dnn.Tensor(w, dtype=dnn.qint8(0.05 * groups**0.5))
    bias = rng.standard_normal(64, np.float32)
    bias[:3] = np.nan, np.inf, -np.inf
    on_gpu = [dnn.Tensor(each).to("cuda") for each in (x, w, bias)]
    for scale in (0.02, 0.001, 0.0003):
        given = {"groups": groups, "activation": activation, "out_dtype": family(scale, 21)}
        expected = dnn.conv(x, w, bias, **given, algo="reference.*").numpy()
        np.testing.assert_array_equal(dnn.conv(*on_gpu, **given, algo=algo).numpy(), expected)
