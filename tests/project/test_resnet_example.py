"""examples/resnet.py with timm's real weights, which the first run downloads."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "resnet.py"
# Egyptian cat, espresso and drilling platform
CLASSES = ["285", "967", "540"]


def example(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def found(label, done):
    assert done.returncode == 0, done.stderr
    return re.findall(rf"{label} (\S+)", done.stdout)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    model, photos = folder / "model.npz", folder / "photos.npy"
    return example("--save", model, "--save-photos", photos), model, photos


def test_resnet18_classifies_the_photos_in_float_and_int8(saved):
    done = saved[0]
    assert found("top classes", done) == 2 * CLASSES
    assert re.findall(r"^(\w+) on cpu", done.stdout, re.MULTILINE) == ["float32", "int8"]
    assert len(found("algorithms:", done)) == 2
    assert "reference." not in done.stdout


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_saved_model_gives_the_same_digest(saved, device):
    first, model, photos = saved
    again = example("--load", model, "--device", device, photos)
    assert found("digest:", again) == found("digest:", first) != []
    assert "reference." not in again.stdout


def test_bad_files_get_one_line_that_names_them(saved, tmp_path):
    _, model, photos = saved
    (notes := tmp_path / "notes.jpg").write_text("not a photo")
    (weights := tmp_path / "cut.safetensors").write_text("not weights")
    for arguments, culprit in [
        (["--load", model, notes], notes),
        (["--load", notes, photos], notes),
        (["--model", weights, photos], weights),
        (["--model", "resnet19", photos], "resnet19"),
    ]:
        done = example(*arguments)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 1 and str(culprit) in line
