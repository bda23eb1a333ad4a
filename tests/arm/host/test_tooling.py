"""The plugin and its scripts on a machine that is not aarch64."""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import plugdnn as dnn

PLUGIN = Path(__file__).resolve().parents[3] / "plugins/arm"


def test_every_algorithm_is_listed_as_unavailable():
    assert [p.error for p in dnn.plugins() if p.name == "arm"] == [None]
    ours = {a.name: a.unavailable for a in dnn.algos() if a.plugin == "arm"}
    assert {"arm.conv.igemm", "arm.conv.dot_direct_s2", "arm.matmul.gemm"} <= set(ours)
    assert all("aarch64" in reason and platform.machine() in reason for reason in ours.values())


def test_without_the_tools_it_names_the_command_that_installs_them(tmp_path):
    for program in ("bash", "dirname", "readlink"):
        (tmp_path / program).symlink_to(shutil.which(program))
    result = subprocess.run(
        [PLUGIN / "run-python", "-V"], env={"PATH": tmp_path, "HOME": tmp_path}, capture_output=True
    )
    assert result.returncode == 69
    assert b"apt-get install --no-install-recommends qemu-user" in result.stderr


def test_the_emulated_python_starts_others_and_hands_on_their_status(emulate):
    child = "import os, sys; sys.exit(7 if os.uname().machine == 'aarch64' else 1)"
    parent = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    assert emulate("cortex-a53", "-c", parent, "-c", child).returncode == 7


def test_the_sdist_made_here_holds_all_that_aarch64_compiles(tmp_path):
    """No build on this machine reads the C, so none would miss a file of it."""
    source = shutil.copytree(PLUGIN, tmp_path / "arm", ignore=shutil.ignore_patterns("*.egg-info"))
    build = "import setuptools.build_meta as backend; backend.build_sdist('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        held = {member.name.partition("/")[2] for member in sdist if member.isfile()}
    needed = {str(path.relative_to(source)) for path in source.rglob("*.[ch]")}
    assert {"kernels/igemm/gemm.c", "plugdnn_arm/common/threads/pool.c"} <= needed
    assert needed | {"build_kernels.py", "setup.py"} <= held


@pytest.mark.slow
@pytest.mark.usefixtures("emulate")
def test_the_wheel_is_whole(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([PLUGIN / "cross/build-wheel", tmp_path], env=environment, check=True)
    (wheel,) = tmp_path.glob("plugdnn_arm-*-cp311-abi3-linux_aarch64.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {
        "_plugdnn_arm.abi3.so",
        "plugdnn_arm/igemm.py",
        "plugdnn_arm/common/epilogue.py",
    } <= names
