"""Compiled kernels on disk outlast killed, concurrent and starved writers. No GPU needed."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from plugdnn_cuda.runtime import compiler

CUBIN = bytes(range(256)) * 400
SOURCE = compiler.Source.of("relayout/strided.cu", "entry", {})
# The limit on a file's size cuts the write short: with the signal's own action, by death.
WRITER = f"""
import resource, signal, sys
from plugdnn_cuda.runtime import compiler
cubin = bytes(range(256)) * 400
compiler.compile_source = lambda *arguments: compiler.Compiled(cubin, "", "")
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[1]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
source = compiler.{SOURCE!r}
compiler.cache_path(source, "sm_80")
resource.setrlimit(resource.RLIMIT_FSIZE, (len(cubin) // 2, -1))
assert compiler.compile_cached(source, "sm_80") == cubin
"""


@pytest.fixture
def compilations(cache_dir, monkeypatch):
    made = []

    def compile_source(*arguments):
        made.append(arguments)
        return compiler.Compiled(CUBIN, "", "")

    monkeypatch.setattr(compiler, "compile_source", compile_source)
    return made


@pytest.mark.parametrize(("action", "status"), [("SIG_IGN", 0), ("SIG_DFL", -signal.SIGXFSZ)])
def test_a_write_that_is_cut_short_leaves_no_entry(action, status, compilations):
    assert subprocess.run([sys.executable, "-c", WRITER, action]).returncode == status
    path = compiler.cache_path(SOURCE, "sm_80")
    assert not path.exists() and (status or not os.listdir(path.parent))
    assert [compiler.compile_cached(SOURCE, "sm_80") for _ in range(2)] == [CUBIN] * 2
    assert len(compilations) == 1


def test_writers_of_one_entry_do_not_disturb_each_other(compilations):
    path = compiler.cache_path(SOURCE, "sm_80")

    def rewrite(_):
        path.unlink(missing_ok=True)
        return compiler.compile_cached(SOURCE, "sm_80")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rewrite, range(40))) == {CUBIN}
    assert os.listdir(path.parent) == [path.name]


def test_a_read_only_cache_is_still_read(compilations, monkeypatch):
    def refuse(*arguments, **options):  # Permissions would not stop root.
        raise PermissionError

    compiler.compile_cached(SOURCE, "sm_80")
    for member in ("mkdir", "write_bytes", "replace", "unlink"):
        monkeypatch.setattr(Path, member, refuse)
    assert {compiler.compile_cached(SOURCE, each) for each in ("sm_80", "sm_89")} == {CUBIN}
    assert len(compilations) == 2
