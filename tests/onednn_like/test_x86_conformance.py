"""Every algorithm, in every instruction set, against the reference and between guard pages."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import plugdnn as dnn
from onednn_like import builds, domains
from operators import activation_bits
from plugdnn_onednn_like.x86 import depthwise, machine


@pytest.mark.parametrize("name", domains.DOMAINS)
def test_conforms(isa, name):
    # Seeds differ, so that no plain call finds another instruction set's kernel already bound.
    index = machine.INSTRUCTION_SETS.index(isa)
    domains.check(name, seed=index, threads=1 + 2 * (index % 2))


@pytest.mark.parametrize("name", [name for name in domains.DOMAINS if name.endswith("float")])
def test_conforms_with_and_without_the_choices_for_xeons(isa, name, monkeypatch):
    monkeypatch.setattr(machine.current(), "is_xeon", not machine.current().is_xeon)
    monkeypatch.setattr(depthwise, "_IMAGE_IN_L2_BYTES", 4096)
    domains.check(name, seed=4 + machine.INSTRUCTION_SETS.index(isa), threads=2)


@pytest.mark.parametrize(("dtype", "channels"), [("int8", 8), ("float16", 2), ("float32", 300)])
@pytest.mark.parametrize("taps", [1, 64, 127])
def test_the_leanest_variant_needs_no_workspace(isa, dtype, channels, taps):
    x, w = (dnn.Spec(s, dtype, "NWC") for s in [(1, channels, 400), (64, channels, taps)])
    assert not dnn.conv.plan(x, w, algo="onednn_like.conv.igemm:24x128").workspace_bytes


@pytest.mark.parametrize("rows", [1, 16, 500])
@pytest.mark.parametrize("family", [dnn.quint4, dnn.qint8])
def test_weights_in_groups_need_no_workspace(isa, family, rows):
    dtype = family(np.ones((512, 32)), group_size=32)
    x, w = dnn.Spec((rows, 1024), "float16", "NC"), dnn.Spec((512, 1024), dtype, "OI")
    plan = dnn.inner_product.plan(x, w, workspace_limit=0)
    assert plan.algo.startswith("onednn_like.inner_product.grouped")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 15))
@pytest.mark.parametrize("name", domains.DOMAINS)
def test_conforms_on_more_cases(isa, name, seed):
    domains.check(name, seed=10 * seed + machine.INSTRUCTION_SETS.index(isa), threads=1 + seed % 3)


def test_every_kernel_has_a_domain():
    kernels = {a.name for a in dnn.algos() if a.name.startswith("onednn_like.")}
    covered = {f"onednn_like.{name.split()[0]}" for name in domains.DOMAINS}
    assert covered == {name for name in kernels if not re.search("inner_product.*gemm", name)}


@pytest.mark.slow
@pytest.mark.parametrize("name", machine.INSTRUCTION_SETS)
def test_under_address_sanitizer(name, tmp_path):
    # Without the last two, the unrolled kernels take several times as long to compile.
    flags = ["-O1", "-g1", "-fsanitize=address", "-fno-sanitize-address-use-after-scope"]
    flags += ["--param=asan-instrumentation-with-call-threshold=0"]
    library = builds.compile_template(name, tmp_path, flags)
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, domains.__file__, name, library], env=environment, check=True)


def test_activations_have_their_defined_bits(isa):
    # Sizes differ, for the same reason as the seeds above.
    where = "cpu", "onednn_like.*", 2048 + 64 * machine.INSTRUCTION_SETS.index(isa)
    for activation in activation_bits.ACTIVATIONS:
        activation_bits.check_defined(activation, *where)
        activation_bits.check_float(activation, "float32", *where)
    for case in activation_bits.COARSE_CASES:
        activation_bits.check_coarse(*case, *where)
