"""ONNX's own node tests, for every operator that plugdnn imports."""

import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases
from onnx.backend.test.case.utils import import_recursive

import plugdnn as dnn
from plugdnn.onnx import Backend
from plugdnn.onnx.operators import IMPORTERS
from plugdnn.onnx.tensors import DTYPES

# These are imported through the functions that define them.
EXPANDED = (
    "Attention", "MeanVarianceNormalization", "NegativeLogLikelihoodLoss", "RotaryEmbedding",
    "SoftmaxCrossEntropyLoss",
)  # fmt: skip
OPERATORS = sorted({name for domain, name in IMPORTERS if not domain} | {"If", *EXPANDED})
FALLING_BACK = (
    "batchnorm_.*_training_mode",
    "training_dropout(_default)?(_mask)?",
    "cast(like)?_no_saturate_.*",
    "maxpool_with_argmax_.*",
    "pow_types_int(32|64)_.*",
    "resize_.*(cubic|antialias|tf_crop_and_resize).*",
    "scatter_elements_(with_duplicate_indices|with_reduction_.*|mean.*)",
    "scatternd_(batched_token_add_int32_indices|add|multiply|max|min|mean.*)",
)
# Cases that ask for more than docs/onnx.md promises, with the absolute error that they keep to.
ABSOLUTE = {"(logsoftmax|sce)_small_.*": 1e-6, "attention_.*_fp16": 2**-10}
# It counts what ceil mode adds as padding. ONNX Runtime and PyTorch do not, and neither do we.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@pytest.fixture(scope="module")
def cases():
    """By operator, those whose inputs and outputs are of types that a model can have."""
    with warnings.catch_warnings(action="ignore"):
        import_recursive(node_cases)
    found = {}
    for case in node_cases._NodeTestCases:
        graph = case.model.graph
        ends = (*graph.input, *graph.output)
        is_held = all(each.type.tensor_type.elem_type in DTYPES for each in ends)
        if is_held and "_expanded" not in case.name and case.name != DISPUTED:
            found.setdefault(graph.node[-1].op_type, []).append(case)
    return found


def as_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def matches(pattern, case):
    return bool(re.fullmatch(f"test_{pattern}", case.name))


@pytest.mark.parametrize("operator", [n for n in OPERATORS if not re.search("Sequence|Simpl", n)])
def test_onnx_node_cases(cases, operator):
    assert cases[operator]
    for case in cases[operator]:
        prepared = Backend.prepare(case.model)
        atol = next((a for pattern, a in ABSOLUTE.items() if matches(pattern, case)), case.atol)
        for given, expected in case.data_sets:
            inputs = list(map(as_array, given))
            falls_back = any(matches(pattern, case) for pattern in FALLING_BACK)
            assert bool(prepared.model_for(inputs).fallbacks) == falls_back, case.name
            for actual, wanted in zip(prepared.run(inputs), map(as_array, expected), strict=True):
                assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape), case.name
                rtol = 2**-6 if wanted.dtype.name == "bfloat16" else case.rtol  # as ONNX's runner
                pair = (
                    a.astype(np.float64) if a.dtype.kind == "V" else a for a in (actual, wanted)
                )
                np.testing.assert_allclose(*pair, rtol, atol, err_msg=case.name)


def test_the_manual_lists_the_operators():
    lister = runpy.run_path(str(Path(__file__).parents[2] / "docs/list_onnx_operators.py"))
    assert lister["PAGE"].read_text() == lister["page"](), "Run docs/list_onnx_operators.py."


def test_a_node_runs_by_itself_and_follows_its_parameters():
    x, node = np.arange(6, dtype=np.float32), helper.make_node("Reshape", ["x", "shape"], ["y"])
    assert Backend.run_node(node, [x, np.array([2, 3])])["y"].shape == (2, 3)
    prepared = Backend.prepare(
        onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
            g (float[6] x, int64[2] shape) => (y) { y = Reshape(x, shape) }""")
    )
    for shape in (2, 3), (3, 2), (2, 3):
        assert prepared.run({"x": x, "shape": np.array(shape)}).y.shape == shape
    with pytest.raises(dnn.ArgumentError, match="takes the inputs x, shape; got 1"):
        prepared.run(x)
    assert Backend.supports_device("CPU") and not Backend.supports_device("TPU")
