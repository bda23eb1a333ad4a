"""Plugins as their authors meet them: built, installed and removed by pip, beside the bare core."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from core.manual import ROOT, blocks

LISTING = (
    "import plugdnn as dnn; print(*(record.name for record in [*dnn.plugins(), *dnn.algos()]))"
)
RUN_TESTS = """
import runpy, sys
tests = [test for name, test in runpy.run_path(sys.argv[1]).items() if name.startswith("test_")]
print(len([test() for test in tests]), "passed")
"""


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    return run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


@pytest.fixture
def python(tmp_path):
    """An interpreter with the core and what it imports, linked in so that nothing is downloaded."""
    venv.create(tmp_path / "clean", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": tmp_path / "clean"}))
    for name in ("plugdnn", "numpy", "ml_dtypes", "pluggy", "platformdirs"):
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    return [tmp_path / "clean" / "bin" / "python", "-I", "-B", "-c"]


def install(source, python):
    offline = ("--no-deps", "--no-index")
    pip("wheel", *offline, "--no-build-isolation", "--wheel-dir", source / "dist", source)
    pip("--python", python[0], "install", *offline, *source.glob("dist/*.whl"))


def test_the_example_is_listed_chosen_and_then_gone(python, tmp_path):
    before = run(*python, LISTING)
    assert {name.split(".")[0] for name in before.split()} == {"builtin", "generic", "reference"}
    source = shutil.copytree(ROOT / "examples" / "plugin", tmp_path / "source")
    install(source, python)
    assert set(run(*python, LISTING).split()) - set(before.split()) == {
        "example",
        "example.conv.pointwise",
        "example.max_pool.running",
        "generic.max_pool.relayout",
        "reference.max_pool.numpy",
    }
    assert run(*python, RUN_TESTS, source / "test_example.py") == "4 passed\n"
    pip("--python", python[0], "uninstall", "--yes", "plugdnn-example")
    assert run(*python, LISTING) == before


def test_the_manual_leads_from_an_empty_folder_to_a_passing_plugin(python, tmp_path):
    (source := tmp_path / "source").mkdir()
    for block in blocks(ROOT / "docs" / "plugins.md"):
        if block.mark.startswith("file: "):
            (source / block.mark.removeprefix("file: ")).write_text(block.code)
    install(source, python)
    printed = run(*python, RUN_TESTS, source / "test_mine.py")
    assert "'mine.inner_product.blas'" in printed and printed.endswith("2 passed\n")
