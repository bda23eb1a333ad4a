"""The kernels as Clang compiles them."""

import shutil

import pytest

from onednn_like import builds, domains
from plugdnn_onednn_like.x86 import machine

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")


def conform(isa, folder, monkeypatch, flags=(), most_cases=None):
    built = builds.load(isa, builds.compile_template(isa, folder, flags, compiler="clang"))
    monkeypatch.setattr(machine, "current", lambda: built)
    # A seed of its own, so that no plain call finds another build's kernel already bound.
    seed = 1000 + 10 * len(flags) + machine.INSTRUCTION_SETS.index(isa)
    for name in domains.DOMAINS:
        domains.check(name, seed=seed, threads=2, most_cases=most_cases)


def test_every_path_builds_and_conforms(tmp_path, monkeypatch):
    """AVX2 has the most assembly, and -O1 is quicker to compile."""
    conform("avx2", tmp_path, monkeypatch, ["-O1"], most_cases=2)


@pytest.mark.slow
@pytest.mark.parametrize("isa", machine.INSTRUCTION_SETS)
def test_conforms_as_it_is_installed(isa, tmp_path, monkeypatch):
    conform(isa, tmp_path, monkeypatch)
