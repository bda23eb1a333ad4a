"""Model files of version 1 open, and their int8 networks give the same bits on every device.

The two have random weights. The second has SiLU, concatenations, both kinds of resizing, a gate,
and channels that a GPU pads.
"""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FILES = [HERE / "0.2/resnet.safetensors", HERE / "0.2/pyramid.safetensors"]
DIGESTS = ["cdc46ab67bb24cc4", "dcda1075b91830a1"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_give_the_same_bits(device):
    command = [sys.executable, HERE / "same_bits.py", device, *FILES]
    assert subprocess.check_output(command, text=True).split() == DIGESTS
