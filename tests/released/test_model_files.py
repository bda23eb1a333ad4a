"""Model files of version 1 open, and give the results that they gave when they were written.

Two are int8 networks with random weights, which give the same bits on every device. The second has
SiLU, concatenations, both kinds of resizing, a gate, and channels that a GPU pads. The others, from
sample_files.py, cover the rest of the format.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn.graph.shapes import RULES

HERE = Path(__file__).parent
FILES = [HERE / "0.2/resnet.safetensors", HERE / "0.2/pyramid.safetensors"]
DIGESTS = ["cdc46ab67bb24cc4", "dcda1075b91830a1"]
# Float steps round differently on other CPUs, and that may move a quantised value by a step.
MOST_ERROR = {"text_int8": 2e-3, "text_int4": 1e-5, "images_float8": 5e-3, "bytes": 0}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_give_the_same_bits(device):
    command = [sys.executable, HERE / "same_bits.py", device, *FILES]
    assert subprocess.check_output(command, text=True).split() == DIGESTS


@pytest.mark.parametrize("name", MOST_ERROR)
def test_they_give_the_stored_results(name):
    model = dnn.load(HERE / f"0.2/{name}.safetensors")
    with np.load(HERE / f"0.2/{name}.calls.npz") as call:
        assert {*model.inputs, *model.outputs} == set(call)
        for output, actual in model.run({each: call[each] for each in model.inputs}).items():
            assert (actual.shape, actual.dtype) == (call[output].shape, call[output].dtype)
            expected = call[output].astype(np.float64)
            assert np.linalg.norm(actual - expected) <= MOST_ERROR[name] * np.linalg.norm(expected)


def test_every_kind_of_node_has_a_sample():
    files = [*FILES, *(HERE / f"0.2/{name}.safetensors" for name in MOST_ERROR)]
    stored = {node.op for file in files for node in dnn.load(file).graph.nodes}
    assert set(RULES) - stored == {"pad"}  # The passes leave none of those.
