"""The command line on whole models."""

import numpy as np
import onnx
import onnx.parser
import pytest

import plugdnn as dnn

X, IDS = np.float32([[1, 2], [3, -4]]), np.int64([1, 0])
Y, PICKED = np.maximum(X @ [[1, 2], [3, 4]], 0), X[IDS]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        g (float[n, 2] x, int64[n] ids) => (y, file) <float[2, 2] w = {1, 2, 3, 4}> {
            t = MatMul(x, w)  y = Relu(t)  file = Gather(x, ids)
        }""")
    onnx.save(model, "m.onnx")
    dnn.load("m.onnx").save("m.safetensors")
    np.save("x.npy", X)
    np.save("ids.npy", IDS)
    np.save("odd.npy", np.asfortranarray(X, ">f8"))
    np.save("objects.npy", np.array([{}]))
    np.savez("named.npz", ids=IDS.astype(np.int32), x=X)
    np.savez_compressed("ordered.npz", X, IDS)
    (tmp_path / "cut.npz").write_bytes((tmp_path / "named.npz").read_bytes()[:200])


@pytest.mark.parametrize(
    "arguments",
    ["m.onnx x.npy ids.npy", "m.safetensors ids=ids.npy odd.npy", "m.onnx named.npz",
     "m.onnx ordered.npz --dtype fp16"],
)  # fmt: skip
def test_run_writes_the_outputs(plugdnn, arguments):
    assert "Wrote outputs.npz" in plugdnn("run", *arguments.split()).out
    with np.load("outputs.npz") as results:
        assert np.array_equal(results["y"], Y) and np.array_equal(results["file"], PICKED)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("x.npy", "takes the inputs x, ids; got x"),
        ("z=x.npy ids=ids.npy", "got z, ids"),
        ("ids.npy x.npy", "the input x is int64"),
        ("objects.npy ids.npy", "objects.npy cannot be read"),
        ("cut.npz", "cut.npz cannot be read"),
        ("absent.npy", "absent.npy"),
        ("named.npz -o named.npz", "is the model or an input"),
        ("named.npz -o y.npy", "has 2 outputs"),
    ],
)
def test_run_names_bad_input_and_writes_nothing(plugdnn, tmp_path, arguments, cause):
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    outcome = plugdnn("run", "m.onnx", *arguments.split())
    assert outcome.status == 2 and cause in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_run_replaces_only_an_output_that_was_named(plugdnn):
    command = "run", "m.onnx", "named.npz"
    statuses = [plugdnn(*command, *more).status for more in ((), (), ("-o", "outputs.npz"))]
    assert statuses == [0, 2, 0]


@pytest.mark.parametrize("file", ["m.onnx", "m.safetensors"])
def test_bench_times_the_whole_model_and_adds_nothing_up(plugdnn, file):
    document = plugdnn("bench", file, "--batch", 3, "--json").json
    (whole,) = document["models"]
    assert whole["inputs"] == {"x": [3, 2], "ids": [3]} and whole["seconds"] > 0
    assert [step["operator"] for step in whole["steps"]] == ["inner_product", "gather"]
    assert document["totals"] == [] and document["results"][0]["problem"] == "mb3ic2oc2"
    assert "2 steps; weights" in plugdnn("explain", file).out


def test_layers_are_timed_in_a_dtype_that_the_whole_model_lacks(plugdnn):
    outcome = plugdnn("bench", "m.onnx", "--dtype", "int8")
    assert outcome.status == 0 and "quantise it first" in outcome.err
