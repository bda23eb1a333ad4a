"""Chains of clamps, which ptxas likes to fold into the conversion to bytes."""

import subprocess
from itertools import product

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

import plugdnn as dnn
from plugdnn_cuda import KernelDesc
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.runtime.compiler import compile_source

RELU, RELU6 = dnn.Eltwise("relu"), dnn.Eltwise("relu6")
CHAINS = [[RELU] * 2, [RELU] * 3, [RELU6, RELU, RELU], [RELU6] * 2, [RELU, RELU6]]
OUTPUTS = [dnn.quint8(0.03), dnn.quint8(0.03, 9), dnn.qint8(0.03), dnn.quint4(0.3), dnn.qint4(0.3)]


@pytest.mark.parametrize(
    ("hw", "epilogue"),
    [
        *product(["sm_89", "sm_90a", "sm_120"], ["dst=axb:u8 post_ops=relu,relu"]),
        ("sm_90a", "dst=axb:u8 bias=f32 post_ops=clip,relu,relu"),
        ("sm_90a", "dst=axb:u8 bias=f32 scales=dst_zp post_ops=relu,relu"),
        ("sm_90a", "dst=axb:u4 post_ops=relu,relu"),
        ("sm_90a", "dst=axb:s4 post_ops=relu,relu"),
    ],
)
def test_no_relu_is_folded_into_an_unsigned_conversion(hw, epilogue, tmp_path):
    """ptxas emits F2IP.U8.RELU, but a GPU traps on it."""
    text = f"hw={hw} prop=fwd src=axb:u8 wei=any:s8 fma=mma iter=ic32oc32ow16 {epilogue}"
    cubin = tmp_path / "kernel.cubin"
    cubin.write_bytes(compile_source(source_of(KernelDesc.parse(text)), hw).cubin)
    sass = subprocess.check_output([find_nvidia_binary_utility("nvdisasm"), cubin], text=True)
    conversions = {word for word in sass.split() if word.startswith("F2IP.U8")}
    assert conversions and not any("RELU" in word for word in conversions)


@pytest.mark.gpu
@pytest.mark.parametrize("out_dtype", OUTPUTS, ids=str)
@pytest.mark.parametrize(("groups", "layout"), [(1, "NHWC"), (64, "NHWC"), (1, "NCHW32")])
def test_repeated_clamps_give_the_defined_bits(groups, layout, out_dtype):
    rng = np.random.default_rng(0)
    x = dnn.Tensor(rng.integers(0, 256, (2, 64, 9, 9), np.uint8), dtype=dnn.quint8(0.02))
    w = rng.integers(-9, 10, (64, 64 // groups, 3, 3), np.int8)
    x, w = dnn.relayout(x, layout), dnn.Tensor(w, dtype=dnn.qint8(0.03))
    for chain in CHAINS if out_dtype == OUTPUTS[0] else CHAINS[:1]:
        given = {"groups": groups, "out_dtype": out_dtype, "post_ops": chain}
        expected = dnn.conv(x, w, **given, algo="reference.*").numpy()
        np.testing.assert_array_equal(
            dnn.conv(x.to("cuda"), w.to("cuda"), **given).numpy(), expected
        )
