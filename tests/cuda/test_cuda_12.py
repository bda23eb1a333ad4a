"""The plugin on CUDA 12: its project, the driver that it needs, and NVRTC 12."""

import os
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

import plugdnn as dnn
from cuda_support.sources import sources
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.device import H100

PLUGIN = Path(__file__).parents[2] / "plugins/cuda"


def test_the_two_projects_differ_only_in_their_cuda():
    new, old = (tomllib.loads((PLUGIN / f / "pyproject.toml").read_text()) for f in (".", "cu12"))
    for project, own, other in ((new, "13", "12"), (old, "12", "13")):
        fields = project["project"]
        extras = fields.pop("optional-dependencies")
        assert set(extras) == {"cudnn", "cublaslt"}
        for requirement in (*fields.pop("dependencies"), *extras["cudnn"], *extras["cublaslt"]):
            if not requirement.startswith(("plugdnn", "nvidia-cudnn-frontend", "nvmath")):
                assert own in requirement and other not in requirement.partition("<")[0]
        del fields["name"], fields["description"]
    assert new == old


def test_a_driver_for_cuda_12_4_is_enough(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "12.9.4")
    monkeypatch.setattr(driver, "installed", driver.installed.__wrapped__)
    monkeypatch.setattr(driver, "missing_gpu", lambda: None)
    monkeypatch.setattr(driver, "driver_version", lambda: 12040)
    driver.require_driver()
    monkeypatch.setattr(driver, "driver_version", lambda: 12020)
    with pytest.raises(dnn.DeviceError, match=r"serves CUDA 12\.2.* 12\.4.*driver 550.*CPU\.$"):
        driver.require_driver()


def test_the_sample_has_every_template():
    package = PLUGIN / "plugdnn_cuda"
    templates = {str(path.relative_to(package)) for path in package.rglob("*.cu")}
    assert {source.template for source in sources(H100)} == templates


def test_nvrtc_12_compiles_every_family():
    """cuda-bindings uses whichever NVRTC its process has already loaded."""
    files = metadata.files("nvidia-cuda-nvrtc-cu12")
    (library,) = (file.locate() for file in files if file.name == "libnvrtc.so.12")
    script = f"""
import ctypes
ctypes.CDLL({str(library)!r})
from cuda.bindings import nvrtc
from cuda_support.sources import sources
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100
assert nvrtc.nvrtcVersion()[1] == 12
for source in sources(H100):
    log = compile_source(source, H100.architecture).log
    assert "serialized" not in log, (source.template, log)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
