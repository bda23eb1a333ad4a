"""The kernels as Clang compiles them."""

import re
import shutil
import subprocess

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


@pytest.mark.parametrize(
    ("header", "function"),
    [("gemm/microkernel.h", "bytes_to_sums"), ("operators/attention.h", "multiply_panel")],
)
def test_a_tile_of_sums_stays_in_registers(header, function):
    """The loops that have a whole tile's 24 products move no vector to or from the stack."""
    source = f'#include "isa.h"\n#include "{header}"\nvoid *kept = {function};'
    command = ["clang", "-S", "-o-", "-xc", "-", *builds.template_flags("avx512_vnni")]
    code = re.sub("#.*", "", subprocess.check_output(command, input=source, text=True))
    loops = [found[2] for found in re.finditer(r"(?=(\.LBB\w+):([^:]*?)j\w+\s+\1\n)", code)]
    whole = [loop for loop in loops if len(re.findall("vpdpbusd|vfmadd", loop)) >= 24]
    assert whole
    assert not [loop for loop in whole if re.search(r"%zmm.*%r[sb]p\)|%r[sb]p\).*%zmm", loop)]


@pytest.mark.slow
@pytest.mark.parametrize("isa", machine.INSTRUCTION_SETS)
def test_conforms_as_it_is_installed(isa, tmp_path, monkeypatch):
    conform(isa, tmp_path, monkeypatch)
