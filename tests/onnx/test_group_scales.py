"""MatMulNBits and blocked DequantizeLinear keep their weights narrow, and match ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import plugdnn as dnn

OUTPUTS = 48


@pytest.fixture
def compared(model_of, tmp_path):
    """Gives the weights of the model's layers, once it is seen to match before and after saving."""

    def compare(nodes, x, constants):
        proto = model_of(nodes, {"x": x}, constants)
        proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        onnx.save(proto, path := tmp_path / "model.onnx")
        options = onnxruntime.SessionOptions()
        # Its own fusion of DequantizeLinear and MatMul rounds x to int8.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        (wanted,) = onnxruntime.InferenceSession(path, options).run(None, {"x": x})
        model = dnn.load(path)
        model.save(saved := tmp_path / "model.safetensors")
        y, bound = model(x), 2e-5 if x.dtype == np.float32 else 2e-3
        assert (y.dtype, y.shape) == (wanted.dtype, wanted.shape)
        assert np.linalg.norm(np.float64(y) - wanted) <= bound * np.linalg.norm(np.float64(wanted))
        np.testing.assert_array_equal(dnn.load(saved)(x), y)
        return [node.inputs["w"] for node in model.graph.nodes if node.op == "inner_product"]

    return compare


def scales_of_any_sign(rng, shape, dtype):
    """ONNX Runtime's symmetric quantiser gives negative ones, and 0 for a group of zeros."""
    return (rng.uniform(0.01, 0.02, shape) * rng.choice([-1, 0, 1, 1], shape)).astype(dtype)


def n_bits(rng, name, inputs, bits=4, block=32, zero_points=None, dtype="float32"):
    groups = -(-inputs // block)
    constants = {
        f"{name}_b": rng.integers(0, 256, (OUTPUTS, groups, block * bits // 8), np.uint8),
        f"{name}_scales": scales_of_any_sign(rng, OUTPUTS * groups, dtype),
    }
    if zero_points == "packed":
        constants[f"{name}_z"] = rng.integers(0, 256, OUTPUTS * -(-groups * bits // 8), np.uint8)
    elif zero_points:
        whole = rng.integers(0, 15, OUTPUTS * groups)
        constants[f"{name}_z"] = (whole + 0.5 * (zero_points == "fractions")).astype(dtype)
    sizes = {"K": inputs, "N": OUTPUTS, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", ["x", *constants], [name], None, None, "com.microsoft")
    node.attribute.extend(helper.make_attribute(*item) for item in sizes.items())
    return node, constants


@pytest.mark.parametrize(
    ("inputs", "bits", "block", "zero_points", "dtype", "held"),
    [
        (128, 4, 32, None, "float32", "quint4"),
        (75, 4, 16, "packed", "float32", "quint4"),
        (96, 4, 32, "packed", "float16", "quint4"),
        (40, 4, 128, "whole", "float32", "quint4"),
        (96, 4, 32, "fractions", "float32", "float32"),
        (200, 8, 64, "packed", "float32", "quint8"),
        (128, 8, 32, None, "float32", "quint8"),
        (128, 2, 32, None, "float32", "quint4"),
    ],
)
def test_matmul_n_bits(compared, inputs, bits, block, zero_points, dtype, held):
    rng = np.random.default_rng(inputs)
    node, constants = n_bits(rng, "y", inputs, bits, block, zero_points, dtype)
    (w,) = compared([node], rng.standard_normal((2, 3, inputs)).astype(dtype), constants)
    assert (w.dtype.name, w.dtype.group_size) == (held, block if held != "float32" else None)
    assert w.array.nbytes == OUTPUTS * -(-inputs * w.dtype.bits // 8)


def test_products_of_one_input_merge_if_their_groups_agree(compared):
    rng = np.random.default_rng(0)
    blocks = {"q": 32, "k": 32, "v": 64}
    nodes, tables = zip(
        *(n_bits(rng, n, 128, 4, b, "packed") for n, b in blocks.items()), strict=True
    )
    joined = helper.make_node("Concat", ["q", "v", "k"], ["y"], axis=1)
    constants = {name: values for table in tables for name, values in table.items()}
    weights = compared([*nodes, joined], rng.standard_normal((3, 128), np.float32), constants)
    assert {(w.shape[0], w.dtype.group_size) for w in weights} == {(96, 32), (48, 64)}


@pytest.mark.parametrize("kind", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("reader", "axis", "has_zero_points", "stays_narrow"),
    [
        ("MatMul", 0, True, True),
        ("MatMul", -2, False, True),
        ("Gemm", 1, True, True),
        ("MatMul", 1, True, False),  # Its blocks run along the outputs.
    ],
)
def test_blocked_dequantize_linear(compared, kind, reader, axis, has_zero_points, stays_narrow):
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(kind)
    shape = (OUTPUTS, 70) if reader == "Gemm" else (70, OUTPUTS)
    groups = [-(-n // 32) if i == axis % 2 else n for i, n in enumerate(shape)]
    levels, zeros = (
        rng.integers(limits.min, limits.max + 1, s).astype(kind) for s in (shape, groups)
    )
    constants = {"q": levels, "scales": scales_of_any_sign(rng, groups, np.float32)}
    constants |= {"zeros": zeros} if has_zero_points else {}
    nodes = [
        helper.make_node("DequantizeLinear", [*constants], ["w"], axis=axis, block_size=32),
        helper.make_node(reader, ["x", "w"], ["y"], **{"transB": 1} if reader == "Gemm" else {}),
    ]
    (w,) = compared(nodes, rng.standard_normal((5, 70), np.float32), constants)
    assert w.dtype.name == (f"q{np.dtype(kind).name}" if stays_narrow else "float32")


def test_blocked_weights_that_a_table_shares(compared):
    rng = np.random.default_rng(0)
    constants = {
        "q": rng.integers(-128, 128, (OUTPUTS, 64), np.int8),
        "scales": scales_of_any_sign(rng, (OUTPUTS, 2), np.float32),
        "ids": np.int64([3, 0, 47]),
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scales"], ["w"], axis=1, block_size=32),
        helper.make_node("Gather", ["w", "ids"], ["rows"]),
        helper.make_node("Add", ["x", "rows"], ["sum"]),
        helper.make_node("Gemm", ["sum", "w"], ["y"], transB=1),
    ]
    (w,) = compared(nodes, rng.standard_normal((3, 64), np.float32), constants)
    assert w.dtype.group_size == 32
