"""Turing's kernels. Any newer GPU runs them too, under PLUGDNN_MAX_CAPABILITY=7.5."""

import re

import pytest

import plugdnn as dnn
from cuda_support import family_cases, fusions
from cuda_support.descriptors import DENSE, FEATURES, KINDS, descriptor
from cuda_support.older_gpus import T4, run_as
from cuda_support.sources import sources
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda import KernelDesc
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.igemm.schedule import resident_blocks
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100
from plugdnn_cuda.tools.shapes import Shape

NEED_HOPPER = ("conv_pair.registers", "conv_pool.stem", "inner_product.wgmma")
PORTABLE = [each for each in FEATURES if "wgmma" not in each[3] and each[2] != "tf32"]


@pytest.fixture
def turing():
    if not get_device("cuda").hardware.is_turing:
        pytest.skip("needs a Turing GPU, or PLUGDNN_MAX_CAPABILITY=7.5")


def on_turing(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("turing")(test))


@pytest.mark.parametrize("source", sources(T4), ids=lambda source: source.entry)
def test_every_family_compiles(source):
    compiled = compile_source(source, "sm_75", "--ptxas-options=-v")
    assert compiled.cubin and "cp.async" not in compiled.ptx
    assert not re.search(r"[1-9]\d* bytes spill", compiled.log)


@pytest.mark.parametrize(("kind", "instruction"), [("s8", "m8n8k16"), ("f16", "m16n8k8")])
def test_a_large_layer_gets_a_large_tile_on_tensor_cores(kind, instruction):
    best = catalogue.ranked(Shape("fwd", kind, 64, 28, 256, 256, 3, 1).task(T4))[0]
    assert best.hw == "sm_75" and best.pixels * best.outputs >= 128 * 64
    assert f"mma.sync.aligned.{instruction}" in compile_source(source_of(best), "sm_75").ptx


def test_dense_tiles_fit_as_often_as_they_have_blocks():
    for desc in catalogue.turing_descriptors("fwd", 2):
        if desc.family == "ampere" and not desc.dw:
            assert resident_blocks(desc, desc.control_bytes + desc.ring_bytes, T4) == desc.blocks


def test_types_that_its_tensor_cores_lack_run_on_the_float_units():
    found = catalogue.ranked(Shape("fwd", "tf32", 8, 14, 64, 64, 3, 1).task(T4))
    assert {(desc.src.type, desc.fma) for desc in found} == {("f32", "ffma")}
    text = descriptor("fwd", "bf16", "fma=mma iter=ic32oc32ow16").replace("sm_80", "sm_75")
    with pytest.raises(dnn.ArgumentError, match="sm_75 do not multiply bf16"):
        KernelDesc.parse(text)


def test_the_cap_only_ever_makes_a_gpu_older(monkeypatch):
    monkeypatch.setenv("PLUGDNN_MAX_CAPABILITY", "7.5")
    capped = H100.capped()
    assert (capped.architecture, capped.shared_bytes) == ("compute_75", 64 << 10)
    monkeypatch.setenv("PLUGDNN_MAX_CAPABILITY", "8.9")
    assert T4.capped() == T4
    monkeypatch.setenv("PLUGDNN_MAX_CAPABILITY", "75")
    with pytest.raises(dnn.DeviceError, match=r"'75'.*7\.5, 8\.0"):
        H100.capped()


@pytest.mark.gpu
def test_a_newer_gpu_passes_these_tests_as_a_t4():
    run_as("7.5", __file__)


@on_turing
@pytest.mark.parametrize(("operator", "prop", "kind", "tiling", "domain"), PORTABLE)
def test_descriptor(operator, prop, kind, tiling, domain, seed):
    two_stages = re.sub(r" prefetch=\w+", "", tiling) + " prefetch=x2"
    algo = f"cuda.{operator}.jit:{descriptor(prop, kind, two_stages).replace('sm_80', 'sm_75')}"
    dtypes = ["float16"] if kind == "f16" else KINDS[kind]
    testing.check(algo, cases=2, seed=seed, **{"dtypes": dtypes} | domain)


@on_turing
@pytest.mark.parametrize("dtype", ["quint8/qint8", "float16", "bfloat16", "float32"])
def test_the_catalogue(dtype, seed):
    testing.check("cuda.conv.jit", cases=1, seed=seed, dtypes=[dtype], **DENSE)


@on_turing
@pytest.mark.parametrize("name", [name for name in family_cases.OURS if name not in NEED_HOPPER])
def test_family(name):
    needs_ampere = name in ("attention.flash", "conv_transpose.chanwise_diagonal")
    for case in family_cases.OURS[name]:
        if not (needs_ampere and "bfloat16" in repr(case)):
            testing.check_case(f"cuda.{name}", case, variants=2 if "flash" in name else 1)


@on_turing
@pytest.mark.parametrize("name", fusions.FUSIONS)
def test_fusion(name):
    fusions.check(name)
