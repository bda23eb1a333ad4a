"""A family's plan, called later with another batch size, scale and zero point."""

from importlib.util import find_spec

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.descriptors import descriptor
from plugdnn.backend import get_device

pytestmark = pytest.mark.gpu
CHANNELS = 64
# Batch, scale and zero point. The plan is made for the first.
CALLS = ((4, 0.02, 0), (1, 0.02, 0), (4, 0.03, 5), (19, 0.01, -8), (4, 0.02, 0))
INTEGERS = {
    **dict.fromkeys(("dp4a_nchw4", "imma_nchw4"), "NCHW4"),
    **dict.fromkeys(("dp4a_chwn4", "imma_chwn4"), "CHWN4"),
    **dict.fromkeys(("imma_chwn4_reorder_filter", "imma_chwn4_unroll_width"), "CHWN4"),
    **dict.fromkeys(("chanwise_int8", "im2col_matmul_int8", "cudnn", "cudnn_fused"), "NHWC"),
    "imma_nchw32": "NCHW32",
    # A narrow halo tile waits on another barrier once there is a zero point to pad with.
    "jit:" + descriptor("fwd", "s8", "fma=wgmma iter=ic64oc64ow64 teams=2 2d=halo"): "NHWC",
    "jit": "NHWC",
    "wmma_uint4": "NCHW8",
}
FLOATS = {
    **dict.fromkeys(("chanwise", "chanwise_diagonal", "cudnn", "cudnn_fused"), "NHWC"),
    **dict.fromkeys(("chanwise_small", "chanwise_large", "cudnn_fft"), "NCHW"),
    **dict.fromkeys(("inplace_matmul", "im2col_matmul", "batched_matmul"), "NCHW"),
}


def on_gpu(tensor, layout):
    return dnn.relayout(tensor, layout).to("cuda")


def results(name, layout, dtype_of, w_dtype, bias, out_dtype):
    """What one plan gives for each of the calls, and what the reference does."""
    if "cudnn" in name and not find_spec("cudnn"):
        pytest.skip("needs the cudnn extra")
    if "wgmma" in name and get_device("cuda").hardware.capability != (9, 0):
        pytest.skip("needs a Hopper GPU")
    rng, groups = np.random.default_rng(0), CHANNELS if "chanwise" in name else 1
    taps = 1 if name == "batched_matmul" else 3

    def random(shape, dtype):
        return dnn.relayout(dnn.Tensor(rng.normal(0, 0.1, shape).astype("f4")), dtype=dtype)

    w = random((CHANNELS, CHANNELS // groups, taps, taps), w_dtype)
    xs = [random((batch, CHANNELS, 9, 10), dtype_of(*rest)) for batch, *rest in CALLS]
    given = {"padding": taps // 2, "groups": groups, "activation": "relu", "out_dtype": out_dtype}
    weights = on_gpu(w, "OHWI" if layout == "NHWC" else "OIHW"), dnn.Tensor(bias).to("cuda")
    plan = dnn.conv.plan(on_gpu(xs[0], layout), *weights, **given, algo=f"cuda.conv.{name}")
    for x in xs:
        expected = dnn.conv(x, w, bias, **given, algo="reference.*").numpy()
        assert expected.std() > 0
        yield plan(on_gpu(x, layout)).numpy().astype("f4"), expected.astype("f4")


@pytest.mark.parametrize(("name", "layout"), INTEGERS.items())
def test_integers(name, layout):
    kind, bias = dnn.qint4 if "uint4" in name else dnn.qint8, np.arange(CHANNELS, dtype="i4")
    w_dtype = kind(np.linspace(0.02, 0.04, CHANNELS))
    for got, expected in results(name, layout, kind, w_dtype, bias, dnn.qint8(0.01)):
        assert np.abs(got - expected).max() <= ("cudnn" in name)


@pytest.mark.parametrize(("name", "layout"), FLOATS.items())
def test_floats(name, layout):
    is_wide = name in ("inplace_matmul", "cudnn_fft")
    dtype, bound = ("float32", 2e-5) if is_wide else ("float16", 1e-3)
    bias = np.linspace(0, 0.1, CHANNELS, dtype=dtype)
    for got, expected in results(name, layout, lambda *_: dtype, dtype, bias, dtype):
        assert np.linalg.norm(got - expected) <= bound * np.linalg.norm(expected)


def test_a_plan_for_ragged_channels_takes_any_alignment():
    import cupy

    rng, dtype = np.random.default_rng(0), dnn.quint8(0.02, 100)
    w = dnn.Tensor(rng.integers(-99, 99, (72, 24, 3, 3), np.int8), dtype=dnn.qint8(0.002))
    given = {"padding": 1, "groups": 3, "out_dtype": dnn.quint8(0.1, 128)}
    plan = None
    for pitch, start in ((72, 0), (80, 0), (76, 4), (75, 1)):
        wide = rng.integers(0, 256, (8, 20, 20, pitch), np.uint8)
        on_host, x = (
            dnn.Tensor(array[..., start : start + 72], "NHWC", dtype=dtype)
            for array in (wide, cupy.asarray(wide))
        )
        plan = plan or dnn.conv.plan(x, w.to("cuda"), **given, algo="cuda.conv.jit")
        expected = dnn.conv(on_host, w, **given, algo="reference.*")
        np.testing.assert_array_equal(plan(x).numpy(), expected.numpy())


@pytest.mark.skipif(not find_spec("nvmath"), reason="needs the cublaslt extra")
def test_cublaslt():
    rng = np.random.default_rng(0)
    b = dnn.Tensor(rng.integers(-128, 128, (32, 64), np.int8).T, dtype=dnn.qint8(0.01))
    lefts = [
        dnn.Tensor(rng.integers(-128, 128, (8 * batch, 64), np.int8), dtype=dnn.qint8(*rest))
        for batch, *rest in CALLS
    ]
    given = {"out_dtype": dnn.qint8(0.1)}
    plan = dnn.matmul.plan(lefts[0].to("cuda"), b.to("cuda"), **given, algo="cuda.matmul.cublaslt")
    for a in lefts:
        expected = dnn.matmul(a, b, **given, algo="reference.*")
        np.testing.assert_array_equal(plan(a.to("cuda")).numpy(), expected.numpy())
