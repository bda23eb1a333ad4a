"""`plugdnn quantize`."""

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.quantizing import apply, batched, dense, model_of, relative_error
from plugdnn.graph import ops


def saved(x):
    rng = np.random.default_rng(0)
    model = model_of(dense(rng, apply("relu(x0)", dense(rng, x, 16, "body")), 8, "head"))
    model.save("float.safetensors")
    np.save("x.npy", data := rng.standard_normal((42, 16)))
    return model, data.astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_it_writes_the_model_and_prints_the_report(plugdnn):
    model, x = saved(batched(16))
    done = plugdnn("quantize", "float.safetensors", "x.npy", "-o", "int8.safetensors")
    assert done.status == 0 and "2 int8" in done.out and "on 42 calibration samples" in done.out
    assert relative_error(dnn.load("int8.safetensors")(x), model(x)) < 0.03
    assert done.out.splitlines()[-1].startswith("Wrote int8.safetensors")


def test_a_folder_of_single_samples_and_the_options(plugdnn, folder):
    _, x = saved(batched(16))
    (folder / "data").mkdir()
    for number in range(5):
        np.savez(f"data/{number}.npz", x=x[number])
    options = "--keep-float", "he*", "--tolerance", "None", "--json"
    report = plugdnn("quantize", "float.safetensors", "data", "-o", "out", *options).json
    assert [layer["precision"] for layer in report["layers"]] == ["int8", "float"]
    assert (report["samples"], report["tolerance"]) == (5, None)


def test_weights_of_four_bits(plugdnn):
    model, x = saved(batched(16))
    options = "--dtype", "int4", "--tolerance", "0.1"
    done = plugdnn("quantize", "float.safetensors", "x.npy", "-o", "out", *options)
    assert done.status == 0 and "2 int4 weights" in done.out
    assert relative_error(dnn.load("out")(x), model(x)) < 0.15


def test_data_is_cut_to_a_fixed_batch(plugdnn):
    saved(ops.graph_input("x", (4, 16), "float32"))
    done = plugdnn("quantize", "float.safetensors", "x.npy", "-o", "out")
    assert "on 40 calibration samples" in done.out and "the last 2 samples" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x.npy", "-o", "float.safetensors"], "is the model or an input"),
        (["x.npy", "-o", "int8.onnx"], "Name it int8.safetensors"),
        (["x.npy", "-o", "out", "--tolerance", "5%"], "takes a number"),
        (["x.npy", "-o", "out", "--keep-float", "tail"], "matches nothing"),
        (["empty", "-o", "out"], "has no .npy or .npz file"),
    ],
)
def test_bad_arguments_write_nothing(plugdnn, folder, arguments, message):
    saved(batched(16))
    (folder / "empty").mkdir()
    before = {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}
    done = plugdnn("quantize", "float.safetensors", *arguments)
    assert done.status == 2 and message in done.err
    assert before == {file: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def test_an_fp8_model_is_made_and_its_layers_are_checked(plugdnn):
    model, x = saved(batched(16))
    done = plugdnn(
        "quantize", "float.safetensors", "x.npy", "-o", "a.safetensors", "--dtype=float8"
    )
    assert done.status == 0 and "are float8" in done.out
    assert relative_error(dnn.load("a.safetensors")(x), model(x)) < 0.08
    assert plugdnn("check", "a.safetensors").status == 0
    assert plugdnn("check", "ic16oc16ih9kh3", "--dtype", "float8").status == 0
