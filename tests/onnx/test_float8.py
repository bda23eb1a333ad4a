"""QDQ models in FP8, beside ONNX's own evaluator."""

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import plugdnn as dnn

LAYER = """(float[n, 8, 6, 6] x) => (float[n, 16, 6, 6] y) {{
    xq = QuantizeLinear<saturate = {saturate}>(x, sx, zero)
    xd = DequantizeLinear(xq, sx, zero)
    {weights}
    wd = DequantizeLinear<axis = 0>(wq, sw, zeros)
    c = Conv<pads = [1, 1, 1, 1]>(xd, wd, bias)
    r = Relu(c)
    yq = QuantizeLinear(r, sy, zero)
    y = DequantizeLinear(yq, sy, zero)
}}"""


def loaded(path, storage, stores_floats=False, saturate=1, zero=0):
    """The model, once it is seen to agree with the evaluator on nearly all outputs."""
    rng, highest = np.random.default_rng(0), float(ml_dtypes.finfo(storage).max)
    w = rng.standard_normal((16, 8, 3, 3), np.float32) / 8
    sw = np.abs(w).max((1, 2, 3)) / np.float32(highest)
    constants = {
        "sx": np.float32(5 / highest), "sy": np.float32(2 / highest), "sw": sw,
        "zero": np.array(zero, storage), "zeros": np.zeros(16, storage),
        "bias": rng.standard_normal(16, np.float32),
    }  # fmt: skip
    constants |= {"w": w} if stores_floats else {"wq": (w.T / sw).T.astype(storage)}
    weights = "wq = QuantizeLinear<axis = 0>(w, sw, zeros)" * stores_floats
    text = LAYER.format(saturate=saturate, weights=weights)
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {text}')
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()
    )
    onnx.save(proto, file := path / "model.onnx")
    model, x = dnn.load(file), rng.standard_normal((2, 8, 6, 6), np.float32)
    (wanted,) = ReferenceEvaluator(proto).run(None, {"x": x})
    assert np.mean(model(x) != wanted) < 0.002
    return model


@pytest.mark.parametrize("stores_floats", [False, True])
@pytest.mark.parametrize("storage", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_a_qdq_layer_becomes_one_fp8_layer(tmp_path, storage, stores_floats):
    model = loaded(tmp_path, storage, stores_floats)
    (layer,) = (node for node in model.graph.nodes if node.op == "conv")
    assert {n.dtype.storage for n in (layer.x, layer.inputs["w"], layer)} == {np.dtype(storage)}
    assert (model.fallbacks, model.report.float8_share) == ([], 1)


@pytest.mark.parametrize("oddity", [{"saturate": 0}, {"zero": 0.5}], ids=str)
def test_overflow_to_nan_and_zero_points_are_left_to_onnx(tmp_path, oddity):
    assert "xq (QuantizeLinear)" in loaded(tmp_path, ml_dtypes.float8_e4m3fn, **oddity).fallbacks
