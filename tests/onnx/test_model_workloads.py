from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx.helper import make_node

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.backend import store_tuning_results, tuning_results
from plugdnn.cli import main


@pytest.fixture
def saved(model_of, tmp_path):
    """A float convolution twice, a quantised one, a transposed one, and three kinds of product."""
    nodes = [
        make_node("Conv", ["x", "w", "b"], ["c1"], "first", pads=[1] * 4),
        make_node("Conv", ["c1", "w", "b"], ["c2"], "second", auto_pad="SAME_UPPER"),
        make_node("QuantizeLinear", ["c2", "s", "z"], ["q"]),
        make_node("QLinearConv", ["q", "s", "z", "wq", "sw", "zw", "s", "z"], ["c3"], "int8"),
        make_node("DequantizeLinear", ["c3", "s", "z"], ["d"]),
        make_node("ConvTranspose", ["d", "w"], ["up"], "up", strides=[2, 2]),
        make_node("MatMul", ["up", "up"], ["square"], "attend"),
        make_node("MatMul", ["square", "m"], ["mixed"], "mix"),
        make_node("Flatten", ["mixed"], ["flat"]),
        make_node("Gemm", ["flat", "fc", "b"], ["y"], "fc", transB=1),
    ]
    shapes = {"w": (4, 4, 3, 3), "b": (4,), "m": (13, 2), "fc": (4, 4 * 13 * 2)}
    constants = {name: np.full(shape, 0.1, np.float32) for name, shape in shapes.items()} | {
        "s": np.float32(0.1), "z": np.uint8(9), "wq": np.ones((4, 4, 1, 1), np.int8),
        "sw": np.arange(1, 5, dtype=np.float32), "zw": np.zeros(4, np.int8),
    }  # fmt: skip
    model = model_of(nodes, {"x": np.zeros((1, 4, 6, 6), np.float32)}, constants)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path := tmp_path / "Model.ONNX", "protobuf")
    return path


def plugdnn(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_layers_are_read_with_their_shapes_counts_and_dtypes(saved):
    layers = workloads.load(saved, batch=3)
    assert [(layer.name, str(layer), layer.count) for layer in layers] == [
        ("first", "mb3ic4oc4ih6kh3ph1", 1),
        ("second", "mb3ic4oc4ih6kh3ph1", 1),  # It quantises its output.
        ("int8", "mb3ic4oc4ih6kh1", 1),
        ("up", "conv_transpose:3x4x6x6:4x4x3x3", 1),
        ("attend", "matmul:3x4x13x13:3x4x13x13", 1),
        ("mix", "mb156ic13oc2", 1),
        ("fc", "mb3ic104oc4", 1),
    ]
    x, w, out = workloads.instances(layers)[2].dtypes
    assert (x.name, w.name, out.name) == ("quint8", "qint8", "quint8")
    assert (x.has_zero_point, w.has_zero_point, w.per_channel) == (True, False, True)


@pytest.mark.parametrize("verb", ["explain", "check", "bench"])
def test_each_verb_takes_a_model(saved, verb, capsys):
    assert plugdnn(verb, saved) == 0
    assert "attend" in capsys.readouterr().out


def test_tuning_a_model_steers_it(saved, cache_dir):
    assert plugdnn("tune", saved) == 0
    # The heuristic never chooses the reference, so a plan that does has followed the cache.
    store_tuning_results(
        [r._replace(algo=f"reference.{r.algo.split('.')[1]}.numpy") for r in tuning_results()]
    )
    steps = dnn.load(saved).explain(np.zeros((1, 4, 6, 6), np.float32)).steps
    steered = {step.name for step in steps if step.algorithms[0].startswith("reference.")}
    assert steered >= {"first", "second", "int8", "up", "mix", "fc"}


def test_shapes_are_followed_through_onnx_runtimes_quantised_nodes(model_of, tmp_path):
    def runtime_node(kind, inputs, output, **attributes):
        return make_node(kind, inputs.split(), [output], domain="com.microsoft", **attributes)

    nodes = [
        runtime_node("QLinearAdd", "x s z x s z s z", "sum"),
        runtime_node("QLinearConcat", "s z sum s z x s z", "both", axis=1),
        make_node("QLinearConv", ["both", "s", "z", "w", "s", "z", "s", "z"], ["conv"]),
        runtime_node("QLinearGlobalAveragePool", "conv s z s z", "mean"),
        make_node("Flatten", ["mean"], ["flat"]),
        runtime_node("QGemm", "flat s z fc s z", "y", transB=1),
    ]
    constants = {"s": np.float32(1), "z": np.uint8(0)}
    constants |= {"w": np.ones((5, 6, 3, 3), np.uint8), "fc": np.ones((2, 5), np.uint8)}
    model = model_of(nodes, {"x": np.ones((1, 3, 8, 8), np.uint8)}, constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "model.onnx")
    layers = workloads.load(tmp_path / "model.onnx")
    assert list(map(str, layers)) == ["mb1ic6oc5ih8kh3", "mb1ic5oc2"]
    assert [dtype.name for dtype in layers[1].dtypes] == ["quint8", "quint8", "float32"]


@pytest.fixture
def exported(tmp_path):
    """As exporters write them: open sizes, reshapes computed from those, a squeeze as an If."""
    model = onnx.parser.parse_model("""
        <ir_version: 7, opset_import: ["" : 11, "custom" : 1]>
        g (float[batch, tokens, 8] x, float[-1, 1, ?] wave, float[8, 2] w, float[3, 1, 2] filter)
          => (scores, y, sound, after_known, after_unknown)
        <int64[1] one = {1}, int64[1] rest = {-1}, int64 first = {0}, float[batch, 5, 8] told> {
            sizes = Shape(x)
            batch = Gather(sizes, first)
            batches = Unsqueeze<axes = [0]>(batch)
            tail = Constant<value = int64[2] {2, 4}>()
            shape = Concat<axis = 0>(batches, rest, tail)
            split = Reshape(x, shape)
            keys = Transpose<perm = [0, 1, 3, 2]>(split)
            scores = MatMul(split, keys)
            is_single = Equal(batches, one)
            y = If(is_single) <
                then_branch = single () => (a) { row = Squeeze<axes = [0]>(x)  a = MatMul(row, w) },
                else_branch = several () => (b) { b = Identity(x) }>
            sound = Conv(wave, filter)
            told = custom.Known(x)
            after_known = MatMul(told, w)
            untold = custom.Unknown(x)
            after_unknown = MatMul(untold, w)
        }
    """)
    onnx.save(model, path := tmp_path / "my model.onnx")
    return path


def test_open_sizes_are_given_by_name_and_followed_through_arithmetic(exported):
    with pytest.warns(UserWarning, match="1 of 5 layers, from 'after_unknown' on"):
        layers = workloads.load(f"{exported}:tokens=6, wave.2 = 9")
    expected = ["matmul:1x6x2x4:1x6x4x2", "matmul:6x8:8x2", "mb1ic1oc3iw9kw2", "matmul:1x5x8:8x2"]
    assert list(map(str, layers)) == expected


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        (":tokens=6", r"leaves wave\.2 open.* '.*my model\.onnx:tokens=6,wave\.2=128'"),
        (":length=6", r"no open size 'length'. It has: batch, tokens, wave\.0, wave\.2"),
        (":6x9", "does not give sizes"),
    ],
)
def test_bad_sizes_name_their_cause(exported, sizes, cause):
    with pytest.raises(dnn.Error, match=cause):
        workloads.load(f"{exported}{sizes}")


@pytest.mark.parametrize(("levels", "name"), [(np.uint8, "quint8"), (np.uint16, "float32")])
def test_a_layer_between_levels_is_quantised_if_plugdnn_has_them(model_of, tmp_path, levels, name):
    nodes = [
        make_node("QuantizeLinear", ["x", "s", "z"], ["levels"]),
        make_node("DequantizeLinear", ["levels", "s"], ["real"]),
        make_node("DequantizeLinear", ["q", "s"], ["w"]),
        make_node("FusedConv", ["real", "w"], ["sum"], domain="com.microsoft", activation="Relu"),
        make_node("QuantizeLinear", ["sum", "s", "z"], ["out"]),
        make_node("DequantizeLinear", ["out", "s"], ["y"]),
    ]
    constants = {"s": np.float32(1), "z": levels(0), "q": np.ones((2, 3, 1), np.int8)}
    model = model_of(nodes, {"x": np.ones((1, 3, 4), np.float32)}, constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "a.onnx")
    (layer,) = workloads.load(tmp_path / "a.onnx")
    assert layer.dtypes[0].name == layer.dtypes[2].name == name


def test_onnxs_own_resnet50_is_read_whole():
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
    assert sum(layer.count for layer in workloads.load(path)) == 54


def test_bad_models_name_their_cause(saved, model_of, tmp_path):
    model = onnx.load(saved, "protobuf")
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    onnx.save(model, tmp_path / "open.onnx")
    relu = model_of([make_node("Relu", ["x"], ["y"])], {"x": np.zeros(2, np.float32)}, {})
    onnx.save(relu, tmp_path / "relu.onnx")
    (tmp_path / "cut.onnx").write_bytes(saved.read_bytes()[:500])
    for name, cause in [
        ("open", r"leaves height open.*open\.onnx:height=128"),
        ("relu", "has no convolution or matrix product"),
        ("cut", "cannot be read as an ONNX model"),
    ]:
        with pytest.raises(dnn.Error, match=cause):
            workloads.load(tmp_path / f"{name}.onnx")


@pytest.mark.parametrize(("verb", "status"), [("explain", 0), ("bench", 0), ("check", 2)])
def test_a_model_with_no_product_still_has_steps(model_of, tmp_path, capsys, verb, status):
    relu = model_of([make_node("Relu", ["x"], ["y"])], {"x": np.zeros(2, np.float32)}, {})
    onnx.save(relu, path := tmp_path / "relu.onnx")
    with pytest.raises(SystemExit) as stop:
        main([verb, str(path)])
    out, err = capsys.readouterr()
    assert (stop.value.code or 0) == status
    assert "has no convolution" in err if status else "elementwise" in out
