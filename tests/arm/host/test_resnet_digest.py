import re
import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).resolve().parents[3] / "examples/resnet.py"


def digest(output):
    return re.findall(r"logits digest: (\w+)", output)[-1]


def test_resnet18_gives_the_same_logits_as_on_this_machine(emulate, tmp_path):
    from skimage import data

    model, photo = tmp_path / "resnet18.npz", tmp_path / "photo.npy"
    np.save(photo, data.chelsea()[30:254, 110:334])
    here = subprocess.check_output([sys.executable, EXAMPLE, "--save", model, photo], text=True)
    # The first runs Winograd and plain NEON, and the second SMMLA.
    for cpu, algo in [("cortex-a53", "arm.conv.winograd_f23"), ("max", "arm.conv.igemm")]:
        there = emulate(cpu, EXAMPLE, "--load", model, photo)
        assert there.returncode == 0, there.stdout
        assert algo in there.stdout
        assert "reference" not in there.stdout
        assert digest(there.stdout) == digest(here)
