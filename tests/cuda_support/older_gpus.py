"""GPUs before Hopper, and running their tests on a newer one."""

import os
import subprocess
import sys

import pytest

from plugdnn.backend import get_device
from plugdnn_cuda.runtime.device import Hardware

T4 = Hardware((7, 5), 40, 64 << 10, 1.59e9, 320e9)
A100 = Hardware((8, 0), 108, 164 << 10, 1.41e9, 1555e9)
RTX_4090 = Hardware((8, 9), 128, 100 << 10, 2.52e9, 1008e9)


def run_as(capability, file):
    """Run a file's GPU tests in a process of their own, in which the GPU imitates an older one."""
    hardware = get_device("cuda").hardware
    if hardware.is_imitated or hardware.capability <= tuple(map(int, capability.split("."))):
        pytest.skip(f"needs compute capability above {capability}")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu and not slow", file]
    environment = os.environ | {"PLUGDNN_MAX_CAPABILITY": capability}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]
