"""Models that a release stored open in every later one, and give the results that it gave."""

import copy
import pickle
import pickletools
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.utils._pytree import tree_leaves, tree_structure

from released.sample_models import EXAMPLE, MODELS, quantised

SAMPLES = Path(__file__).with_name("0.1")
# Float steps, such as a layer norm, round differently on other CPUs, and that may move a level.
MOST_ERROR = {"convolutional": 0, "tokens": 2e-3, "streaming": 1e-5}
RELEASES = [SAMPLES, SAMPLES.with_name("0.2")]
of_each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def unpickled(folder, name):
    return torch.load(folder / f"{name}.pickle.pt", weights_only=False)


def assert_same_results(model, folder, name):
    for batch, expected in torch.load(folder / f"{name}.calls.pt"):
        actual = model(**batch)
        assert tree_structure(actual) == tree_structure(expected)
        for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert (ours - theirs).norm() <= MOST_ERROR[name] * theirs.norm()


@pytest.fixture(scope="module", params=MODELS)
def other_copy(request):
    return request.param, quantised(request.param, seed=1)


@of_each_release
@pytest.mark.parametrize("name", MODELS)
def test_a_pickle_gives_the_same_results_and_can_be_stored_again(folder, name):
    model = pickle.loads(pickle.dumps(unpickled(folder, name)))
    assert_same_results(model, folder, name)
    batch = MODELS[name].batch(2, 6)
    again = pickle.loads(pickle.dumps(model))
    torch.testing.assert_close(again(**batch), model(**batch), rtol=0, atol=0)


@of_each_release
def test_a_state_dict_loads_into_another_copy_of_the_architecture(folder, other_copy):
    name, original = other_copy
    model, again = pickle.loads(pickle.dumps(original)), copy.deepcopy(original)
    model.load_state_dict(safetensors.torch.load_file(folder / f"{name}.state.safetensors"))
    again.load_state_dict(model.state_dict())
    assert_same_results(model, folder, name)
    assert_same_results(again, folder, name)


def test_a_pickle_of_the_first_release_takes_a_state_dict_and_half_before_its_first_call():
    model = unpickled(SAMPLES, name := "convolutional")
    state = safetensors.torch.load_file(SAMPLES / f"{name}.state.safetensors")
    model.load_state_dict(
        {key: value * (value.dtype != torch.int8) for key, value in state.items()}
    )
    model.load_state_dict(state)
    (batch, expected), *_ = torch.load(SAMPLES / f"{name}.calls.pt")
    actual = model.half()(batch["x"].half())
    assert actual.dtype == torch.float16 and (actual - expected).norm() < 0.02 * expected.norm()
    assert_same_results(model.float(), SAMPLES, name)


def test_the_pickles_name_every_class_that_the_release_could_store():
    named = set()
    for name in MODELS:
        with zipfile.ZipFile(SAMPLES / f"{name}.pickle.pt") as archive:
            steps = pickletools.genops(archive.read(f"{name}.pickle/data.pkl"))
        named |= {text for step, text, _ in steps if step.name == "GLOBAL" and "plugdnn" in text}
    assert named == {
        "plugdnn.torch.capture CapturedModel", "plugdnn.torch.signature Signature",
        *(f"plugdnn.torch.int8 {name}" for name in ("Int8Layer", "MaxPool", "Quantize")),
        "plugdnn.torch.stored StoredGraph", "plugdnn.torch.stored Reference",
    }  # fmt: skip


def test_an_accelerated_models_pickle_gives_the_same_results():
    model, x, expected = torch.load(SAMPLES / "accelerated.pt", weights_only=False)
    torch.testing.assert_close(model(x), expected)


def test_the_examples_saved_model_gives_the_same_logits():
    example, calls = runpy.run_path(str(EXAMPLE)), np.load(SAMPLES / "resnet.calls.npz")
    network = example["ResNet"](example["load_int8"](SAMPLES / "resnet.npz"))
    logits = network(example["normalise"](calls["photos"], "cpu")).numpy()
    np.testing.assert_array_equal(logits, calls["logits"])
