"""Machines unlike ours: no toolkit, an old driver, an older or newer GPU, and full memory."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import plugdnn as dnn
from plugdnn.backend import get_algorithm, pose
from plugdnn_cuda import Task
from plugdnn_cuda.direct.algorithm import OPERATORS
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.compiler import Source, compile_source
from plugdnn_cuda.runtime.device import Cuda, Hardware

ROOT = Path(__file__).parents[2]
HAS_A_GPU = "from plugdnn_cuda.runtime import driver; driver.missing_gpu = lambda: None\n"


def run(script, **environment):
    command = [sys.executable, "-c", f"import numpy as np, plugdnn as dnn\n{script}"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def test_the_plugin_s_requirements_bring_the_headers_that_cupy_needs():
    from cuda.pathfinder import find_nvidia_header_directory

    project = tomllib.loads((ROOT / "plugins/cuda/pyproject.toml").read_text())["project"]
    assert any(each.startswith("nvidia-cuda-runtime") for each in project["dependencies"])
    headers = Path(find_nvidia_header_directory("cudart"))
    assert "nvidia" in headers.parts  # a wheel's, whether or not there is a toolkit
    includes = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n__global__ void kernel() {}\n"
    source = Source("all.cu", "kernel", (("all.cu", includes),))
    assert compile_source(source, "sm_90", f"-I{headers}").cubin


@pytest.mark.gpu
def test_cupy_and_the_tuner_work_with_the_toolkit_hidden(tmp_path):
    script = """
import cupy
from cupy._core.core import assemble_cupy_compiler_options
x = cupy.ones((2, 16, 8, 8), "float16")
assert (dnn.conv(x, x, strategy="profile", algo="cuda.conv.direct") == 1024).all()
for option in assemble_cupy_compiler_options(()):
    assert not option.startswith("-I") or "-packages/" in option, option
"""
    nowhere = dict.fromkeys(["CUDA_HOME", "CUDA_PATH", "PATH", "LD_LIBRARY_PATH"], str(tmp_path))
    run(script, **nowhere, CUPY_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_old_driver_gets_its_cause_and_cure_and_the_cpu_still_works(tmp_path):
    stub = b"int cuDriverGetVersion(int *version) { *version = 12040; return 0; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=stub, check=True)
    script = """
x = np.ones((1, 2, 3), "f4")
assert dnn.conv(x, x) == 6
for name in ("cuda", "cuda:0"):
    try:
        dnn.Tensor(x).to(name)
    except dnn.DeviceError as error:
        print(error)
"""
    said = run(HAS_A_GPU + script, LD_LIBRARY_PATH=str(tmp_path))
    assert said.count("serves CUDA 12.4") == said.count("driver 580 or later") == 2
    assert "install ./plugins/cuda/cu12 instead" in said


def test_a_driver_that_does_not_start_is_a_device_error(monkeypatch):
    runtime = pytest.importorskip("cupy").cuda.runtime

    def mismatch():
        raise runtime.CUDARuntimeError(803)

    monkeypatch.setattr(driver, "require_driver", lambda: None)
    monkeypatch.setattr(runtime, "getDeviceCount", mismatch)
    for opening in (Cuda.default_index, lambda: Cuda(0)):
        with pytest.raises(dnn.DeviceError, match=r"SystemDriverMismatch.*nvidia-smi"):
            opening()


@pytest.mark.parametrize(
    ("capability", "hw"), [((9, 2), "sm_90"), ((10, 1), "sm_100"), ((19, 0), "sm_121")]
)
def test_an_unknown_gpu_gets_the_newest_mma_kernels(capability, hw):
    x, w = dnn.Spec((8, 64, 14, 14), "float16", "NHWC"), dnn.Spec((64, 64, 1, 1), "float16")
    hardware = Hardware(capability, 100, 100 << 10)
    best = catalogue.ranked(Task(pose("conv", x, w)[0], hardware))[0]
    assert (best.hw, best.fma) == (hw, "mma")
    assert b"mma.sync" in compile_source(source_of(best), hardware.architecture).cubin  # PTX


@pytest.mark.gpu
def test_the_driver_compiles_the_kernels_for_an_unknown_gpu(cache_dir):
    run("""
from plugdnn.backend import get_device
from plugdnn_cuda.runtime import compiler
gpu = get_device("cuda")
major, minor = gpu.hardware.capability
compiler._known_architectures = lambda: [10 * major + minor]
gpu.hardware = gpu.hardware._replace(capability=(major, minor + 2))
x = dnn.Tensor(np.ones((2, 8, 8, 64), "f2"), "NHWC").to("cuda")
plan = dnn.conv.plan(x, dnn.Tensor(np.ones((64, 64, 3, 3), "f2")).to("cuda"))
assert "fma=mma" in plan.algo and (plan(x).numpy() == 576).all()
""")


@pytest.mark.gpu
def test_a_t4_s_kernels_round_bfloat16_as_the_instruction_does(cache_dir):
    run(
        """
low = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "u4")
x = dnn.Tensor((np.arange(1 << 16, dtype="u4")[:, None] << 16 | low).view("f4"))
there, here = (dnn.relayout(each, dtype="bfloat16").numpy() for each in (x.to("cuda"), x))
np.testing.assert_array_equal(there.astype("f4"), here.astype("f4"))
x = dnn.relayout(dnn.Tensor(np.ones((2, 16, 4, 4), "f4")), dtype="bfloat16").to("cuda")
assert (dnn.conv(x, x, activation="relu").numpy() == 256).all()
""",
        PLUGDNN_MAX_CAPABILITY="7.5",
    )


def test_direct_is_a_last_resort():
    assert all(get_algorithm(f"cuda.{operator}.direct").last_resort for operator in OPERATORS)


@pytest.mark.gpu
def test_pytorch_s_idle_cache_is_freed_when_memory_runs_out():
    """A driver that refuses while PyTorch holds the block stands in for a full GPU."""
    run("""
import cupy, torch
from plugdnn.backend import get_device
from plugdnn_cuda.runtime import driver
x, w = torch.ones(1, 64, 7, 7).cuda().half(), torch.ones(64, 64, 3, 3).cuda().half()
refused, idle = set(), 64 << 20

def refusing(name, function, applies=lambda *arguments: True):
    def call(*arguments, **options):
        if applies(*arguments) and name not in refused:
            refused.add(name)
            torch.empty(idle, dtype=torch.uint8, device="cuda")
        if applies(*arguments) and torch.cuda.memory_reserved() >= idle:
            raise MemoryError(name)
        return function(*arguments, **options)
    return call

cupy.empty, cupy.asarray = refusing("pack", cupy.empty), refusing("upload", cupy.asarray)
driver.call = refusing("load", driver.call, lambda name, *_: name == "cuModuleLoadData")
get_device("cuda").upload(np.ones(8))
assert (dnn.conv.plan(x, w)(x) == 576).all()
assert refused == {"pack", "upload", "load"}
""")


@pytest.mark.parametrize(("required", "outcome"), [("1", "1 error"), ("", "1 skipped")])
def test_a_gpu_can_be_required_of_the_tests(required, outcome):
    test = "tests/cuda/test_epilogue.py::test_matches_the_reference[views0]"
    environment = os.environ | {"PLUGDNN_REQUIRE_GPU": required, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert outcome in done.stdout and done.returncode == bool(required)
