import numpy as np
import pytest
from onnx import helper, numpy_helper


@pytest.fixture
def model_of():
    """A model of these nodes. `fed` and `constants` are arrays by name; the output is y."""

    def describe(name, array):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )

    def build(nodes, fed, constants):
        graph = helper.make_graph(
            nodes,
            "model",
            [describe(name, array) for name, array in fed.items()],
            [helper.make_empty_tensor_value_info("y")],
            [numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items()],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    return build
