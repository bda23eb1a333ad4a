"""cuDNN and cuBLASLt, which are extras."""

import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import testing
from plugdnn.backend import get_algorithm, pose
from plugdnn.cli import main
from plugdnn.testing import Array, Case, check_case
from plugdnn_cuda import vendor
from plugdnn_cuda.vendor import library
from plugdnn_cuda.vendor.cublaslt import CublasLt
from plugdnn_cuda.vendor.cublaslt_product import Matrices

needs_cudnn = pytest.mark.skipif(not find_spec("cudnn"), reason="needs the cudnn extra")
needs_cublaslt = pytest.mark.skipif(not find_spec("nvmath"), reason="needs the cublaslt extra")

LAYERS = {
    "zero_points": (),
    "in_channels": [16, 32, 64],
    "out_channels": [16, 32],
    "groups": [1, 1, 1, 2],
    "dims": [1, 2, 2, 2, 3],
    "kernels": [1, 3, 3],
    "views": ["dense"],
}
FLOATS = ["float32", "float16", "bfloat16"]
# Some of cuDNN's gradient engines spread a NaN further than the definition does.
GRADIENTS = LAYERS | {"dtypes": FLOATS, "values": ["random"]}


def test_a_missing_library_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(library, "_is_installed", lambda module: False)
    for algorithm in vendor.algorithms():
        extra = "cublaslt" if algorithm.operator == "matmul" else "cudnn"
        assert f'pip install "./plugins/cuda[{extra}]"' in algorithm.unavailable()


def test_a_library_that_cannot_start_is_an_objection(monkeypatch):
    def start(gpu):
        raise RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")

    algorithm, a = CublasLt(), dnn.Spec((8, 8), "float16")
    monkeypatch.setattr(algorithm, "start", start)
    monkeypatch.setattr(library, "gpu_of", lambda context: None)
    problem, context = pose("matmul", a, a)
    assert not list(algorithm.variants(problem, context))
    (objection,) = algorithm.variant_objections(problem, "", context)
    assert "could not start its library: RuntimeError: CUBLAS_STATUS_ALLOC_FAILED" in objection


def test_a_library_s_shortage_is_a_memory_error():
    shortage = library.failure("cuDNN", RuntimeError("CUDNN_STATUS_ALLOC_FAILED"))
    assert isinstance(shortage, dnn.DeviceError)
    assert isinstance(shortage, MemoryError)
    assert not isinstance(library.failure("cuDNN", RuntimeError("BAD_PARAM")), MemoryError)


@pytest.mark.parametrize(
    ("batch", "channels", "size", "more", "is_first"),
    [
        (64, 256, 14, {}, True),
        (64, 128, 28, {}, True),
        (64, 256, 14, {"allow_tf32": True}, False),
        (8, 256, 14, {}, False),  # too few images to repay transforming the filters
        (64, 512, 7, {}, False),  # mostly padding
    ],
)
def test_where_fft_outranks_the_generator(batch, channels, size, more, is_first):
    x, w = (batch, channels, size, size), (channels, channels, 3, 3)
    posed = pose("conv", dnn.Spec(x, "float32"), dnn.Spec(w, "float32"), padding=1, **more)
    rank = get_algorithm("cuda.conv.cudnn_fft").rank(*posed)
    assert (rank > get_algorithm("cuda.conv.jit").priority) == is_first


@pytest.mark.parametrize(("channels", "size", "cause"), [(64, 56, "a side"), (512, 28, "spectra")])
def test_fft_declines_what_would_take_gigabytes(channels, size, cause):
    x, w = (64, channels, size, size), (channels, channels, 3, 3)
    specs = dnn.Spec(x, "float32"), dnn.Spec(w, "float32")
    posed = pose("conv", *specs, padding=1, accumulation="relaxed")
    (objection,) = get_algorithm("cuda.conv.cudnn_fft").objections(*posed)
    assert cause in objection


@pytest.mark.gpu
@needs_cudnn
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("has_binary", [False, True])
def test_16_bit_layers_are_not_widened_for_fft(dtype, layout, has_binary):
    x = dnn.Spec((64, 128, 28, 28), dtype, layout, "cuda")
    w = dnn.Spec((128, 128, 3, 3), dtype, "OIHW", "cuda")
    epilogue = [dnn.Binary("mul", x)] * has_binary
    steps = (
        dnn.conv.explain(x, w, padding=1, post_ops=epilogue, accumulation="relaxed")
        .ranking[0]
        .steps
    )
    # The generator fuses a Binary, where FFT would need a second pass.
    assert any("cudnn_fft" in step for step in steps) == (dtype == "float32" and not has_binary)


def test_a_batch_stacks_only_where_its_rows_line_up():
    assert Matrices(4, 5, 6, 40, 8, 1).stacked() == Matrices(1, 20, 6, 0, 8, 1)
    assert Matrices(4, 5, 6, 48, 8, 1).stacked() is None


def test_cublaslt_has_misaligned_bytes_copied():
    problem, context = pose("matmul", dnn.Spec((4, 32), "int8"), dnn.Spec((32,), "int8"))
    assert not CublasLt().native(problem, context).layouts
    misaligned = problem.with_operands(b=replace(problem.w, alignment=1))
    assert list(CublasLt().native(misaligned, context).layouts) == ["b"]


@pytest.mark.parametrize(
    ("epilogue", "passes"),
    [
        ({}, 1),
        ({"bias": dnn.Spec((8,), "float16")}, 1),
        ({"activation": "relu"}, 2),
        ({"out_dtype": "bfloat16"}, 2),
    ],
)
def test_what_cublaslt_fuses(epilogue, passes):
    problem, _ = pose(
        "matmul", dnn.Spec((3, 16, 32), "float16"), dnn.Spec((32, 8), "float16"), **epilogue
    )
    first, second = CublasLt().split(problem)
    assert 1 + (second is not None) == passes
    assert first.out.dtype.name == ("float32" if second else "float16")


@pytest.mark.gpu
@needs_cudnn
@pytest.mark.parametrize(
    ("algo", "domain"),
    [
        ("conv.cudnn", LAYERS | {"dtypes": FLOATS}),
        ("conv.cudnn", LAYERS | {"dtypes": ["qint8"], "out_dtypes": ["qint8", "quint8"]}),
        ("conv.cudnn_fft", LAYERS | {"dtypes": ["float32"], "dims": [2], "strides": [1]}),
        ("conv.cudnn_fused", LAYERS | {"dtypes": FLOATS, "out_dtypes": FLOATS}),
        ("conv.cudnn_fused", LAYERS | {"dtypes": ["qint8"], "out_dtypes": ["qint8"]}),
        ("conv_backward_data.cudnn", GRADIENTS),
        ("conv_backward_weights.cudnn", GRADIENTS),
    ],
)
def test_cudnn_matches_the_reference(algo, domain, monkeypatch):
    monkeypatch.setattr(vendor.cudnn, "MOST_ENGINES", 3)  # Each may take seconds to compile.
    testing.check(f"cuda.{algo}", cases=3, variants=None, **domain)


@pytest.mark.gpu
@needs_cudnn
@pytest.mark.parametrize(
    "problem",
    ["g64mb2ic64oc64ih112kh3sh2ph1", "mb2ic16oc16iw7ow16kw5pw9dw4"],
    ids=["half", "uneven"],
)
def test_cudnn_s_faulty_gradient_engines_are_left_out(problem):
    arguments = f"check {problem} --device cuda --dtype float16 --direction backward_weights"
    with pytest.raises(SystemExit, match="0"):
        main([*arguments.split(), "--algo", "cuda.conv_backward_weights.cudnn", "--variants"])


@pytest.mark.gpu
@needs_cudnn
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((2, 16, 4, 4), (8, 16, 4, 4)),
        ((2, 16, 6, 4), (8, 16, 4, 4)),
        ((2, 16, 1, 1), (8, 16, 1, 1)),
        ((2, 16, 4, 4), (1, 16, 3, 3)),
        ((2, 1, 4, 4), (8, 1, 4, 4)),
    ],
)
def test_cudnn_writes_every_output_where_an_axis_has_size_1(x_shape, w_shape, layout):
    rng = np.random.default_rng(0)
    x, w = (dnn.Tensor(rng.integers(-2, 3, shape).astype("f2")) for shape in (x_shape, w_shape))
    expected = dnn.conv(x, w, activation="relu", algo="reference.*").numpy()
    x, w = (dnn.relayout(each, layout).to("cuda") for each in (x, w))
    for candidate in dnn.conv.explain(x, w, activation="relu", algo="cuda.conv.cudnn*").ranking:
        out = dnn.relayout(dnn.Tensor(np.full_like(expected, np.nan)), layout).to("cuda")
        dnn.conv(x, w, activation="relu", out=out, algo=candidate.algo)
        np.testing.assert_array_equal(out.numpy(), expected, candidate.algo)


def test_cudnn_s_fused_engines_get_no_nchw_output_of_one_pixel():
    def objections(layout):
        x = dnn.Spec((2, 16, 4, 4), "float16", layout)
        return list(get_algorithm("cuda.conv.cudnn_fused").objections(*pose("conv", x, x)))

    assert "(2, 2, 1, 1)" in objections("NCHW")[0] and not objections("NHWC")


def test_cudnn_declines_a_filter_whose_sum_would_drift():
    x = dnn.Spec((1, 8, 80, 80), "float16")
    (objection,) = get_algorithm("cuda.conv.cudnn").objections(*pose("conv", x, x))
    assert "6400" in objection


@pytest.mark.gpu
@needs_cudnn
@pytest.mark.parametrize(
    ("dtype", "layout", "w_layout"), [("float32", "NCHW", "OIHW"), ("float16", "NHWC", "OHWI")]
)
def test_nan_survives_cudnn_s_relu(dtype, layout, w_layout):
    x, w = Array((2, 256, 8, 8), dtype, layout), Array((64, 256, 1, 1), dtype, w_layout)
    epilogue = {"bias": Array((64,), dtype), "activation": "relu"}
    case = Case("conv", x=x, w=w, **epilogue, out=Array((), dtype, layout), values="nan")
    check_case("cuda.conv.cudnn_fused", case, variants=3)


@pytest.mark.gpu
@needs_cublaslt
@pytest.mark.parametrize("dtype", [*FLOATS, "qint8"])
def test_cublaslt_matches_the_reference(dtype):
    testing.check("cuda.matmul.cublaslt", cases=6, dtypes=[dtype], zero_points=("z", "out"))


@pytest.mark.gpu
@needs_cudnn
@needs_cublaslt
@pytest.mark.parametrize("order", ["ours(); theirs()", "theirs(); ours()"])
def test_lives_beside_pytorchs_copies(order):
    script = f"""
def ours():
    import cupy, plugdnn as dnn
    x = cupy.ones((2, 16, 8, 8), "float32")
    assert (dnn.conv(x, x, algo="cuda.conv.cudnn") == 1024).all()
    assert (dnn.matmul(x, x, algo="cuda.matmul.cublaslt") == 8).all()

def theirs():
    import torch
    x = torch.ones(2, 16, 8, 8, device="cuda")
    assert (torch.conv2d(x, x) == 1024).all()
    assert (torch.addmm(x[0, 0, 0], x[0, 0], x[0, 0]) == 9).all()

{order}
"""
    subprocess.run([sys.executable, "-c", script], check=True)
