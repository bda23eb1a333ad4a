"""What every test shares. This imports nothing heavy, since it also runs under emulation."""

import ctypes
import os
import re
import shutil
import tempfile
from functools import cache

import pytest

# A missing extra, a second GPU or JAX's CUDA build is still a reason to skip.
NO_USABLE_GPU = "needs a GPU|could not import 'cupy'|PyTorch is built without CUDA"


def pytest_configure(config):
    # Set before any test module is imported, and inherited by the processes that tests start.
    # xdist's workers inherit it too, and so compile each kernel once between them.
    if not hasattr(config, "workerinput"):
        folder = tempfile.mkdtemp(prefix="plugdnn-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
        os.environ["PLUGDNN_CACHE_DIR"] = folder
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["DO_NOT_TRACK"] = "1"


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty cache for one test, so that its tuning results steer no other."""
    monkeypatch.setenv("PLUGDNN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@cache
def why_no_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver"
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return "the NVIDIA driver finds no GPU"
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {reason}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """With PLUGDNN_REQUIRE_GPU=1, a GPU test fails where it would skip for want of a usable GPU."""
    report = yield
    is_required = os.environ.get("PLUGDNN_REQUIRE_GPU", "") not in ("", "0")
    if is_required and item.get_closest_marker("gpu") and call.excinfo and report.skipped:
        reason = str(call.excinfo.value)
        if re.search(NO_USABLE_GPU, reason):
            report.outcome, report.longrepr = "failed", f"PLUGDNN_REQUIRE_GPU is set: {reason}"
    return report
