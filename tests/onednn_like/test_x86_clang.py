"""The kernels as Clang compiles them."""

import shutil

import pytest

from onednn_like import builds, domains
from plugdnn_onednn_like.x86 import machine

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
# AVX2 has the most assembly.
SETS = [
    isa if isa == "avx2" else pytest.param(isa, marks=pytest.mark.slow)
    for isa in machine.INSTRUCTION_SETS
]


@pytest.mark.parametrize("isa", SETS)
def test_conforms(isa, tmp_path, monkeypatch):
    built = builds.load(isa, builds.compile_template(isa, tmp_path, compiler="clang"))
    monkeypatch.setattr(machine, "current", lambda: built)
    for name in domains.DOMAINS:
        # A seed of its own, so that no plain call finds another build's kernel already bound.
        domains.check(name, seed=1000 + machine.INSTRUCTION_SETS.index(isa), threads=2)
