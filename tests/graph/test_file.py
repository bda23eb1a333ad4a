"""The model file: whole or not at all, and checked in full."""

import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import plugdnn as dnn
from graph_support.building import (
    assert_close,
    conv,
    fake_quantised,
    graph_of,
    quantised_weights,
    random_inputs,
    weights,
)
from graph_support.random_graphs import random_graph
from plugdnn.graph import ops


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    (y, *_) = random_graph(3, 10).outputs.values()
    w = quantised_weights(weights(rng, 8, y.shape[1], 1, 1))
    y = ops.make("conv", name="a\x1b[2Jb", x=fake_quantised(y, dnn.quint8(0.05, 128)), w=w)
    return dnn.Model.from_graph(graph_of(conv(rng, ops.elementwise("relu(x0)", y), 4)))


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [None, "float16", "bfloat16"])
def test_it_gives_the_same_results(model, path, rng, dtype):
    model = model.to(dtype=dtype)
    model.save(path)
    loaded, (x,) = dnn.load(str(path)), random_inputs(model.graph, rng, n=2, w=1)
    assert_close(loaded(x), [model(x)], 0)
    assert (loaded.inputs, loaded.outputs) == (model.inputs, model.outputs)
    assert "\x1b" not in str(loaded.explain(x))


def test_damage_is_named(path):
    whole = path.read_bytes()
    flipped = whole[:-5] + bytes([whole[-5] ^ 1]) + whole[-4:]
    later = whole.replace(b'{\\"version\\":1', b'{\\"version\\":7')
    plain = safetensors.numpy.save({"w": np.zeros(3)})
    cases = [
        (whole[:-1], "truncated"),
        (whole[:100], "truncated"),
        (flipped, "checksum"),
        (later, "version 7.*Upgrade"),
        (plain, "no graph"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(dnn.ArgumentError, match=f"{path.name}.*{message}"):
            dnn.load(path)
    with pytest.raises(dnn.ArgumentError, match="missing"):
        dnn.load(path.with_name("missing.safetensors"))


def test_a_save_that_meets_a_full_disk_leaves_the_earlier_file(path):
    before = path.read_bytes()
    script = f"import plugdnn as dnn; dnn.load({str(path)!r}, dtype='float16').save({str(path)!r})"

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))

    done = subprocess.run(
        [sys.executable, "-c", script], preexec_fn=limit, capture_output=True, text=True
    )
    assert "File too large" in done.stderr
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_a_save_that_is_killed_leaves_the_earlier_file(path):
    before = path.read_bytes()
    script = (
        "import os, signal, plugdnn as dnn\n"
        f"model = dnn.load({str(path)!r}, dtype='float16')\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        f"model.save({str(path)!r})"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert path.read_bytes() == before
