"""The generator's kernels compile with NVRTC, and are what their descriptors say. No GPU needed."""

import re
import subprocess
import sys
from dataclasses import fields
from functools import cache

import pytest

import plugdnn as dnn
from cuda_support.descriptors import FORWARD, GRADIENTS, PIXELS_ON_N, descriptor
from plugdnn.backend import pose
from plugdnn_cuda import KernelDesc
from plugdnn_cuda.__main__ import main
from plugdnn_cuda.direct.algorithm import source_for
from plugdnn_cuda.direct.contraction import contractions
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.generator import pack_source, reduce_source, source_of
from plugdnn_cuda.runtime.compiler import Source, cache_path, compile_cached, compile_source

INSTRUCTIONS = {
    "wgmma": "wgmma.mma_async",
    "mma": "mma.sync.aligned.m16n8",
    "wmma": "wmma.mma.sync",
    "dp4a": "dp4a.",
    "ffma": "fma.rn.f32",
}
INT8 = "hw=sm_90a prop=fwd src=axb:s8 wei=any:s8 dst=axb:s8"
TMA = f"{INT8} fma=wgmma iter=ic64oc32ow64 2d=tma"
MMA = f"{INT8} fma=mma iter=ic32oc32ow16"
# For each field, a descriptor and a change to it. `ext` says only what it may be fitted to.
CHANGES = {
    "hw": (MMA, "hw=sm_80"),
    "prop": (TMA, "prop=bwd_d"),
    "phases": (f"{TMA} prop=bwd_d", "phases=4"),
    "dw": (f"{MMA} iter=ic128oc128ow16", "dw=1"),
    "dims": (MMA, "dims=1"),
    "src": (MMA, "src=axb:u8"),
    "wei": (MMA, "wei=any:u8"),
    "dst": (MMA, "dst=any:s8"),
    "bias": (MMA, "bias=f32"),
    "z": (MMA, "z=s8"),
    "fma": (MMA, "fma=dp4a"),
    "regs": (MMA, "regs=64"),
    "iter": (MMA, "iter=ic32oc32ow32"),
    "tg": (MMA, "tg=oc2"),
    "teams": (TMA, "teams=2"),
    "blocks": (TMA, "blocks=2"),
    "cluster": (TMA, "cluster=ic2"),
    "loop_desc": (MMA, "loop_desc=ic,kw,kh,kd"),
    "grid": (MMA, "grid=ow,oc"),
    "stream_k": (TMA, "stream_k=1"),
    "access": (TMA, "2d=halo"),
    "prefetch": (MMA, "prefetch=x2"),
    "unroll": (f"{TMA} 2d=halo", "unroll=kw3"),
    "resident": (TMA, "resident=1"),
    "spec": (MMA, "spec=kw3ic@32"),
    "scales": (MMA, "scales=wei_zp"),
    "post_ops": (MMA, "post_ops=hardswish"),
}


@cache
def compiled(text):
    """Later words replace earlier ones."""
    words = dict(word.split("=") for word in text.split())
    desc = KernelDesc.parse(" ".join(map("=".join, words.items())))
    return compile_source(source_of(desc), desc.hw, "--ptxas-options=-v")


def assert_sound(desc):
    result = compiled(str(desc))
    assert INSTRUCTIONS[desc.fma] in result.ptx
    assert ("cp.async.bulk.tensor" in result.ptx) == (desc.access in ("tma", "halo", "box"))
    assert not re.search("warning|serialized", result.log), result.log


@pytest.mark.parametrize(
    "text",
    [descriptor("fwd", *each[:2]) for each in FORWARD + PIXELS_ON_N]
    + [descriptor("bwd_w", *each[:2]) for each in GRADIENTS],
)
def test_each_feature_compiles_to_its_instructions(text):
    assert_sound(KernelDesc.parse(text))


@pytest.mark.parametrize("name", [each.name for each in fields(KernelDesc) if each.name != "ext"])
def test_every_field_changes_the_code(name):
    base, change = CHANGES[name]
    assert compiled(base).ptx != compiled(f"{base} {change}").ptx


@pytest.mark.parametrize(
    "text",
    [
        f"{TMA} post_ops=silu,mul:per_oc:f32,add:axb:u8,mul:per_pixel:f16,sub:any:s8",
        f"{MMA} src=axb2:s8 dst=axb1:s8",
        f"{TMA} src=axb8:s8 iter=ic64oc64ow64 dst=axb4:s8",
        f"{TMA} src=axb1:s8 dims=0 scales=dst_zp post_ops=coarse_silu",
        f"{MMA} src=rgb:s8 2d=patch",
        f"{MMA} src=grey:s8 2d=patch spec=ic1dw0",
    ],
)
def test_operands_in_every_form_stay_in_registers(text):
    assert " 0 bytes stack frame" in compiled(text).log


@pytest.mark.parametrize("hw", ["sm_80", "sm_89", "sm_100", "sm_120"])
def test_the_portable_kernels_compile_for_other_gpus(hw):
    gradient = descriptor("bwd_w", "f16", "fma=mma iter=ic64oc64ow32 bias=f16")
    for text in (MMA, f"{MMA} 2d=patch", gradient):
        assert f".target {hw}" in compiled(f"{text} hw={hw}").ptx
    for source in (pack_source(KernelDesc.parse(MMA)), reduce_source(KernelDesc.parse(gradient))):
        assert compile_source(source, hw).cubin


@pytest.mark.parametrize(
    "desc",
    [
        pytest.param(desc, marks=[pytest.mark.slow] * (number % 16 > 0), id=str(number))
        for number, desc in enumerate(catalogue.descriptors())
    ],
)
def test_the_catalogue_compiles_as_it_stands(desc):
    assert_sound(desc)


def test_the_general_kernel_compiles():
    x, w = dnn.Spec((2, 3, 9), dnn.quint8(0.1, 3)), dnn.Spec((4, 3, 2), dnn.qint4(0.1))
    problem, _ = pose("conv", x, w, activation="gelu")
    source = source_for(problem, contractions(problem)[0])
    assert ".entry direct" in compile_source(source, "sm_80").ptx


def test_the_command_line(capsys):
    command = [sys.executable, "-m", "plugdnn_cuda", "descriptors"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert list(map(KernelDesc.parse, lines)) == catalogue.descriptors()
    for emit, wanted in (("cuda", "__global__"), ("ptx", ".entry convolve")):
        main(["compile", MMA, "--emit", emit])
        assert wanted in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no key 'colour'"):
        main(["compile", f"{MMA} colour=red"])
    with pytest.raises(SystemExit):
        main(["--help"])
    manual = capsys.readouterr().out
    assert all(f"\n  {key} " in manual for key in KernelDesc.manual())


def test_a_damaged_or_unusable_cache_costs_only_time(cache_dir, monkeypatch):
    source = pack_source(KernelDesc.parse(MMA))
    cubin, path = compile_cached(source, "sm_80"), cache_path(source, "sm_80")
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert compile_cached(source, "sm_80") == cubin and path.read_bytes() == whole
    assert cache_path(source, "sm_89") != path
    with monkeypatch.context() as patch:
        patch.setattr("plugdnn_cuda.runtime.compiler.compile_source", None)
        assert compile_cached(source, "sm_80") == cubin
    monkeypatch.setenv("PLUGDNN_CACHE_DIR", str(path))  # a file, so nothing can be made in it
    assert compile_cached(source, "sm_80") == cubin


def test_a_compile_error_carries_the_log():
    with pytest.raises(dnn.DeviceError, match='identifier "WEI" is undefined'):
        compile_source(Source.of("igemm/forward/pack.cu", "pack", {}), "sm_80")


def test_an_unknown_include_is_an_error():
    source = Source.of("igemm/forward/ampere.cu", "convolve", {}, instructions="")
    with pytest.raises(dnn.DeviceError, match=r'no kernel source "specialisation\.cuh"'):
        source.text()


@pytest.mark.parametrize("text", [f"{TMA} iter=ic128oc128ow64", f"{MMA} iter=ic64oc64ow32"])
def test_regs_is_a_cap(text):
    assert int(re.search(r"Used (\d+) registers", compiled(f"{text} regs=96").log)[1]) <= 96


def test_an_empty_log_is_not_written_into_python_s_shared_bytes():
    assert compile_source(pack_source(KernelDesc.parse(MMA)), "sm_80").log == ""
    assert bytes([32])[0] == 32
