from importlib import import_module

import numpy as np
import onnxruntime
import pytest
from onnx.backend.test.case import node as node_cases
from onnx.helper import make_node
from onnx.reference import ReferenceEvaluator

from plugdnn.onnx import OPS

# Importing a module registers its cases. ONNX's own collector imports those of every operator.
for op in OPS:
    import_module(f"{node_cases.__name__}.{op.__name__.lower()}")
CASES = {case.name: case for case in node_cases._NodeTestCases if "_expanded" not in case.name}


def evaluator(model):
    return ReferenceEvaluator(model, new_ops=OPS)


def onnx_runtime(model, fed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, fed)[0]


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def levels(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def test_onnx_has_cases_for_every_operator():
    covered = {case.model.graph.node[0].op_type for case in CASES.values()}
    assert covered == {op.__name__ for op in OPS}


@pytest.mark.parametrize("name", CASES)
def test_onnx_node_case(name):
    case = CASES[name]
    ((inputs, (expected,)),) = case.data_sets
    session = evaluator(case.model)
    (actual,) = session.run(None, dict(zip(session.input_names, inputs, strict=True)))
    np.testing.assert_allclose(actual, expected, case.rtol, case.atol, strict=True)
    assert session.rt_nodes_[0].plans or not all(array.size for array in inputs)


WINDOWS = [
    ((2, 6, 9), (4, 3, 4), {"group": 2, "strides": [2], "auto_pad": "SAME_LOWER"}),
    ((1, 6, 8, 7), (6, 6, 3, 2), {"pads": [1, 0, 2, 1], "dilations": [2, 1]}),
    ((2, 6, 8, 7), (6, 1, 3, 3), {"group": 6, "strides": [2, 3], "auto_pad": "SAME_UPPER"}),
    ((1, 6, 4, 5, 4), (6, 6, 2, 3, 1), {"strides": [1, 2, 1], "auto_pad": "VALID"}),
]


@pytest.mark.parametrize(("x_shape", "w_shape", "attributes"), WINDOWS)
def test_float_convolutions_match_onnx_runtime(model_of, x_shape, w_shape, attributes):
    back = {"w": floats(*w_shape), "b": floats(w_shape[0]), "c": floats(x_shape[1])}
    nodes = [
        make_node("Conv", ["x", "w", "b"], ["t"], **attributes),
        make_node("ConvTranspose", ["t", "w", "c"], ["y"], **attributes),
    ]
    model = model_of(nodes, fed := {"x": floats(*x_shape)}, back)
    (actual,) = evaluator(model).run(None, fed)
    np.testing.assert_allclose(actual, onnx_runtime(model, fed), 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(("x_shape", "w_shape", "attributes"), WINDOWS)
def test_qlinear_conv_gives_onnx_runtimes_bits(model_of, x_shape, w_shape, attributes):
    channels = w_shape[0]
    constants = {
        "sx": np.float32(0.02), "zx": np.uint8(114),
        "w": levels(*w_shape), "sw": np.abs(floats(channels)) / 400 + 1e-3,
        "zw": np.full(channels, 131, np.uint8),
        "sy": np.float32(0.03), "zy": np.uint8(77), "b": (1e3 * floats(channels)).astype(np.int32),
    }  # fmt: skip
    node = make_node("QLinearConv", ["x", *constants], ["y"], **attributes)
    model = model_of([node], fed := {"x": levels(*x_shape)}, constants)
    (actual,) = evaluator(model).run(None, fed)
    np.testing.assert_array_equal(actual, onnx_runtime(model, fed), strict=True)
    assert len(np.unique(actual)) > 20


@pytest.mark.parametrize("b_shape", [(24, 5), (2, 24, 5)])
def test_qlinear_matmul_with_a_scale_for_each_column(model_of, b_shape):
    constants = {
        "sa": np.float32(0.02), "za": np.uint8(3),
        "b": levels(*b_shape), "sb": np.abs(floats(5)) / 900 + 1e-3, "zb": levels(5),
        "sy": np.float32(0.1), "zy": np.uint8(128),
    }  # fmt: skip
    node = make_node("QLinearMatMul", ["a", *constants], ["y"])
    model = model_of([node], fed := {"a": levels(2, 7, 24)}, constants)
    session = evaluator(model)
    expected = ReferenceEvaluator(model).run(None, fed)[0]
    np.testing.assert_array_equal(session.run(None, fed)[0], expected, strict=True)
    assert session.rt_nodes_[0].plans


@pytest.mark.parametrize(
    ("operator", "x_shape", "w_shape"),
    [("ConvInteger", (1, 4, 5, 5), (3, 4, 3, 3)), ("MatMulInteger", (3, 9), (9, 4))],
)
def test_dynamic_quantisation_reuses_one_plan(model_of, operator, x_shape, w_shape):
    padding = {"pads": [1] * 4} if operator == "ConvInteger" else {}
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "zero"]),
        make_node(operator, ["q", "w", "zero", "zw"], ["y"], **padding),
    ]
    x = floats(*x_shape)
    model = model_of(nodes, {"x": x}, {"w": levels(*w_shape), "zw": np.uint8(99)})
    session, plans = evaluator(model), set()
    for fed in {"x": np.abs(x)}, {"x": x}, {"x": x - 1}:
        expected = ReferenceEvaluator(model).run(None, fed)[0]
        np.testing.assert_array_equal(session.run(None, fed)[0], expected, strict=True)
        plans |= set(session.rt_nodes_[1].plans.values())
    assert len(plans) == 1


@pytest.mark.parametrize("source", ["initialiser", "dequantised", "feed"])
def test_weights_that_stay_the_same_are_planned_once(model_of, source):
    fed, constants = {"x": floats(3, 8)}, {"q": levels(5, 8), "s": np.float32(0.5)}
    nodes = [make_node("Gemm", ["x", "w"], ["y"], transB=1)]
    if source == "dequantised":
        nodes.insert(0, make_node("DequantizeLinear", ["q", "s"], ["w"]))
    else:
        (fed if source == "feed" else constants)["w"] = constants["q"] * constants["s"]
    session, plans = evaluator(model_of(nodes, fed, constants)), []
    for _ in range(3):
        (y,) = session.run(None, fed)
        plans += session.rt_nodes_[-1].plans.values()
    np.testing.assert_allclose(y, fed["x"] @ constants["q"].T / 2, 1e-5, 1e-3)
    assert plans == plans[:1] * 3


def test_weights_that_change_are_never_stale(model_of):
    x, w = floats(2, 4), floats(4, 3)
    session = evaluator(model_of([make_node("MatMul", ["x", "w"], ["y"])], {"x": x}, {"w": 5 * w}))
    session.run(None, {"x": x})
    np.testing.assert_allclose(session.run(None, {"x": x, "w": w})[0], x @ w, 1e-5, 1e-5)

    session = evaluator(model_of([make_node("MatMul", ["x", "w"], ["y"])], {"x": x, "w": w}, {}))
    (read_only := w.view()).flags.writeable = False
    for _ in range(3):
        (y,) = session.run(None, {"x": x, "w": read_only})
        np.testing.assert_allclose(y, x @ w, 1e-5, 1e-5)
        w += 1


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
def test_wide_integers_are_left_to_onnx(model_of, operator):
    fed = {"a": levels(2, 3).astype(np.int64) << 20, "b": levels(3, 4).astype(np.int64)}
    model = model_of([make_node(operator, ["a", "b"], ["y"])], fed, {})
    (y,) = evaluator(model).run(None, fed)
    np.testing.assert_array_equal(y, fed["a"] @ fed["b"], strict=True)


def test_a_zero_point_for_each_row(model_of):
    a, b, zeros = levels(3, 3), levels(3, 4), levels(3)
    model = model_of(
        [make_node("MatMulInteger", list("abz"), ["y"])], {"a": a}, {"b": b, "z": zeros}
    )
    (y,) = evaluator(model).run(None, {"a": a})
    np.testing.assert_array_equal(y, (a.astype(np.int32) - zeros[:, None]) @ b, strict=True)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"auto_pad": "SAME_UPPER"}, [0, 1, 0, 0, 2, 0, 0, 3, 0]),
        ({"auto_pad": "SAME_LOWER"}, [0, 1, 0, 0, 2, 0, 0, 3, 0]),
        ({"auto_pad": "SAME_UPPER", "output_shape": [8]}, [0, 1, 0, 0, 2, 0, 0, 3]),
        ({"auto_pad": "SAME_UPPER", "output_padding": [2]}, [1, 0, 0, 2, 0, 0, 3, 0, 0]),
        ({"output_shape": [8]}, [1, 0, 0, 2, 0, 0, 3, 0]),
        ({"output_shape": [1, 1, 10]}, [0, 1, 0, 0, 2, 0, 0, 3, 0, 0]),
        ({"output_shape": [6], "pads": [2, 2]}, [0, 0, 2, 0, 0, 3]),
    ],
)
def test_conv_transpose_splits_its_padding_as_specified(model_of, attributes, expected):
    node = make_node("ConvTranspose", "xwb", "y", strides=[3], **attributes)
    constants = {"w": np.float32([[[1]]]), "b": np.float32([10])}
    model = model_of([node], fed := {"x": np.float32([[[1, 2, 3]]])}, constants)
    assert (evaluator(model).run(None, fed)[0] - 10).tolist() == [[expected]]


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("strides", [(2, 3), (4, 5), (6, 1)])
def test_conv_transpose_with_strides_past_its_filter(model_of, mode, strides):
    node = make_node("ConvTranspose", "xw", "y", strides=strides, auto_pad=mode)
    model = model_of([node], fed := {"x": floats(2, 3, 4, 5)}, {"w": floats(3, 2, 1, 2)})
    expected = ReferenceEvaluator(model).run(None, fed)[0]
    np.testing.assert_allclose(evaluator(model).run(None, fed)[0], expected, 1e-5, 1e-5)


@pytest.mark.parametrize("operator", ["QLinearConv", "QLinearMatMul"])
@pytest.mark.parametrize(("dtype", "zero"), [("int8", 0), ("int8", -128), ("uint8", 131)])
@pytest.mark.parametrize(
    ("sx", "sw", "sy"),
    [(1, [1, 0, -1, -2], 1), (1, -1, 1), (1, 0, 1), (-1, 1, 1), (0, 1, 1), (1, -1, -1)],
)
def test_scales_of_any_sign(model_of, operator, dtype, zero, sx, sw, sy):
    x, w, bias = levels(9, 6), levels(4, 6).view(dtype), np.int32([900, -5000, 7000, 0])
    w[2, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    is_conv = operator == "QLinearConv"
    constants = {
        "sx": np.float32(sx / 64), "zx": np.uint8(114),
        "w": w[..., None] if is_conv else w.T, "sw": np.float32(sw) / np.float32(8),
        "zw": np.full(np.shape(sw), zero, dtype), "sy": np.float32(sy), "zy": np.uint8(128),
    } | ({"b": bias} if is_conv else {})  # fmt: skip
    fed = {"x": x[..., None] if is_conv else x}
    model = model_of([make_node(operator, ["x", *constants], "y")], fed, constants)
    sums = (x.astype(int) - 114) @ (w.astype(int) - zero).T + bias * is_conv
    expected = np.clip(np.rint(sums * (sx * np.array(sw) / sy / 512)) + 128, 0, 255)
    np.testing.assert_array_equal(evaluator(model).run(None, fed)[0].squeeze(), expected)
