"""Large weights are read straight from a model's file, and all else is as protobuf parses it."""

import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

import plugdnn as dnn
from plugdnn.onnx import skimming
from plugdnn.onnx.tensors import TensorReader


@pytest.fixture
def model():
    values = np.random.default_rng(0).standard_normal((64, 140), np.float32)
    arrays = {"w": values, "small": values[0], "halves": values.astype("f2")}
    arrays |= {"shorts": (100 * values).astype("i2"), "flags": np.tile(values > 0, 2)}
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    tensors.append(helper.make_tensor("listed", TensorProto.FLOAT, values.shape, values))
    ends = (
        [helper.make_tensor_value_info(name, 1, ["n", n])] for name, n in (("x", 64), ("y", 140))
    )
    graph = helper.make_graph([helper.make_node("MatMul", "xw", "y")], "g", *ends, tensors)
    return helper.make_model(graph)


def skimmed(path):
    """With the weights put back, and their names."""
    model, names = skimming.parse(path), []
    for tensor in model.graph.initializer:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.raw_data = TensorReader(path).dense(tensor).tobytes()
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            names.append(tensor.name)
    return model, names


@pytest.mark.parametrize(("most", "names"), [(1000, ["w", "halves", "flags"]), (12, ["w"])])
def test_only_large_plain_weights_stay_in_the_file(model, tmp_path, monkeypatch, most, names):
    monkeypatch.setattr(skimming, "_MOST_FIELDS", most)
    onnx.save(model, path := tmp_path / "model.onnx")
    assert skimmed(path) == (model, names)


def test_a_damaged_file_is_to_us_what_it_is_to_protobuf(model, tmp_path):
    whole, rng, path = model.SerializeToString(), random.Random(0), tmp_path / "model.onnx"
    starts = [whole.index(each.SerializeToString()) for each in model.graph.initializer]
    for _ in range(300):
        damaged = bytearray(whole[: rng.choice([None] * 9 + [rng.randrange(len(whole))])])
        place = (rng.choice([5, *starts]) + rng.randrange(-5, 24)) % len(damaged)
        damaged[place] = rng.choice((0, 1, 10, 74, 255, rng.randrange(256)))
        path.write_bytes(damaged)
        try:
            expected = onnx.load(path)
        except DecodeError:
            with pytest.raises(DecodeError):
                skimming.parse(path)
        else:
            assert skimmed(path)[0] == expected


def test_a_loaded_model_no_longer_needs_its_file(model, tmp_path):
    onnx.save(model, path := tmp_path / "model.onnx")
    loaded, w = dnn.load(path), numpy_helper.to_array(model.graph.initializer[0])
    path.write_bytes(b"")
    np.testing.assert_array_equal(loaded(np.eye(64, dtype=np.float32)), w)
