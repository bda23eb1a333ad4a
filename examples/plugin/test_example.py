"""With the plugin installed, run: pytest examples/plugin"""

import numpy as np

import plugdnn as dnn
from plugdnn import testing
from plugdnn.testing import Array, Case


def test_pointwise_conforms():
    geometry = {"kernels": [1], "strides": [1], "paddings": [0], "groups": [1]}
    tail = {"biases": [None], "residuals": [None], "activations": [None], "binaries": [None]}
    testing.check("example.conv.pointwise", dtypes=["float32"], cases=10, **geometry, **tail)


def test_pooling_conforms():
    for dtype, size in [("float32", 2), ("int8", 3), ("float8_e4m3fn", 1)]:
        case = Case("max_pool", x=Array((2, 5, 7, 9), dtype), size=size)
        testing.check_case("example.max_pool.running", case, guard_pages=True)


def test_the_convolution_is_chosen_in_any_layout_and_with_any_tail():
    x, w = np.ones((1, 4, 5, 5), np.float32), np.ones((3, 4, 1, 1), np.float32)
    plan = dnn.conv.plan(x, w, np.float32([0, 1, -9]), activation="relu")
    assert plan(x)[0, :, 0, 0].tolist() == [4, 5, 0]
    only_ours = {plugin.name for plugin in dnn.plugins()} == {"builtin", "example"}
    assert "example.conv.pointwise" in plan.steps or not only_ours


def test_the_operator_layout_and_dtype_work_together():
    x, max_pool = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), dnn.operator("max_pool")
    for dtype in ("float8_e4m3fn", dnn.quint4(1.0)):
        packed = dnn.relayout(x, "NC4HW4", dtype=dtype)
        plan = max_pool.plan(packed, size=2)
        assert "example.max_pool.running" in plan.steps
        assert plan(packed).numpy().ravel().tolist() == [5, 7, 13, 15]
