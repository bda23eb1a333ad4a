"""Inner product as one GEMM: layouts, dtypes, the tail, and the gradients."""

import math

import ml_dtypes
import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import testing
from plugdnn.testing import Array, Case

FORWARD, DATA, WEIGHTS = (
    f"onednn_like.inner_product{suffix}.gemm"
    for suffix in ("", "_backward_data", "_backward_weights")
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def copies(plan):
    return [step for step in plan.steps if "relayout" in step]


@pytest.mark.parametrize("algo", [FORWARD, DATA, WEIGHTS])
def test_conforms(algo):
    testing.check(algo, cases=25, guard_pages=True)


AGREEING = [
    ("NC", "OI"), ("NC", "IO"), ("NCW", "OIW"), ("NWC", "WIO"), ("NCHW", "OIHW"), ("NCHW", "IHWO"),
    ("NHWC", "OHWI"), ("NHWC", "HWIO"), ("NCDHW", "IDHWO"), ("NDHWC", "ODHWI"), ("CN", "IO"),
    ("NCHW4c", "OIHW4i"), ("CHWN", "OIHW"),
]  # fmt: skip
DISAGREEING = [
    ("NCHW", "OHWI"), ("NCHW", "HWIO"), ("NHWC", "OIHW"), ("NHWC", "IHWO"), ("NCHW4c", "OIHW"),
    ("NCHW", "OIHW4i4o"), ("NDHWC", "OIDHW"), ("HWCN", "IHWO"),
]  # fmt: skip


def pair(x_layout, w_layout):
    features = (8, 3, 2, 5)[: sum(map(str.isupper, x_layout)) - 1]
    x, w = normal(4, *features), normal(6, *features)
    return (
        dnn.relayout(x, x_layout),
        dnn.relayout(w, w_layout),
        x.reshape(4, -1) @ w.reshape(6, -1).T,
    )


@pytest.mark.parametrize("layouts", AGREEING, ids="-".join)
def test_agreeing_layouts_need_no_copy(layouts):
    x, w, expected = pair(*layouts)
    plan = dnn.inner_product.plan(x, dnn.Spec(w.shape, w.dtype, w.layout))
    assert plan.algo == FORWARD
    assert not copies(plan)
    assert "one GEMM with no copy" in str(dnn.inner_product.explain(x, w))
    np.testing.assert_allclose(plan(x, w=w).numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("layouts", DISAGREEING, ids="-".join)
def test_other_weights_are_reordered_once(layouts):
    x, w, expected = pair(*layouts)
    plan = dnn.inner_product.plan(x, w)
    assert plan.workspace_bytes == 0
    assert "reorders w between" in str(dnn.inner_product.explain(x, w))
    w.array[...] = np.nan
    np.testing.assert_allclose(plan(x).numpy(), expected, atol=1e-4)


def test_axes_of_size_one_have_no_order():
    x, w = dnn.relayout(normal(4, 8, 1, 1), "NHWC"), dnn.relayout(normal(6, 8, 1, 1), "OIHW")
    assert "one GEMM with no copy" in str(dnn.inner_product.explain(x, w))


def test_padded_int8_blocks_need_no_copy_whatever_the_padding_holds():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-128, 128, (rows, 6, 3, 3), np.int8) for rows in (5, 7))
    blocked, weights = dnn.relayout(x, "NCHW4c"), dnn.relayout(w, "OIHW4i")
    blocked.array[:, 1, :, :, 2:] = 77
    weights.array[:, 1, :, :, 2:] = 55
    plan = dnn.inner_product.plan(blocked, weights)
    assert plan.workspace_bytes == 0
    assert not copies(plan)
    expected = x.reshape(5, -1).astype(int) @ w.reshape(7, -1).T
    np.testing.assert_array_equal(plan(blocked).numpy(), expected)


@pytest.mark.parametrize(
    ("x_layout", "w_layout", "resolved"),
    [
        ("any", "any", "NCHW"), ("any", "OIHW", "NCHW"), ("any", "IHWO", "NCHW"),
        ("any", "OHWI", "NHWC"), ("any", "HWIO", "NHWC"), ("any", "OIHW4i", "NCHW4c"),
        ("NHWC", "any", "NHWC"), ("NCHW4c", "any", "NCHW4c"),
    ],
)  # fmt: skip
def test_any_resolves_to_a_pair_that_needs_no_copy(x_layout, w_layout, resolved):
    x = dnn.Spec((4, 8, 3, 2), "float32", x_layout)
    plan = dnn.inner_product.plan(x, dnn.Spec((6, 8, 3, 2), "float32", w_layout))
    assert (str(plan.inputs["x"].layout), str(plan.output.layout)) == (resolved, "NC")
    assert not copies(plan)


INT8_RESULTS = ("qint8", "quint8", "int32", "bfloat16", "float32")
INT8_BIASES = ("int8", "uint8", "int32", "bfloat16", "float32")
DTYPES = [
    ("float32", "float32", ["float32"], ["float32"]),
    ("float16", "float16", ["float16", "float32", "qint8", "quint8"], ["float16", "float32"]),
    ("bfloat16", "bfloat16", ["bfloat16", "float32"], ["bfloat16", "float32"]),
    ("qint8", "qint8", INT8_RESULTS, INT8_BIASES),
    ("quint8", "qint8", INT8_RESULTS, INT8_BIASES),
]


@pytest.mark.parametrize(
    ("x", "w", "out", "bias"),
    [
        (x, w, out, bias)
        for x, w, outs, biases in DTYPES
        for out in outs
        for bias in biases
        if out != "int32" or "int" in bias  # Raw sums have no scale for a float one.
    ],
)
def test_forward_dtypes(x, w, out, bias):
    weights = Array((19, 5, 3, 3), w, axis=0 if w == "qint8" else None)
    arrays = {"x": Array((7, 5, 3, 3), x), "w": weights, "bias": Array((19,), bias)}
    testing.check_case(FORWARD, Case("inner_product", **arrays, out=Array(dtype=out)))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("widened", [False, True])
def test_gradient_dtypes(half, widened):
    dy, out = Array((7, 19), half), Array(dtype="float32" if widened else half)
    w, x = Array((19, 5, 3), half), Array((7, 5, 3), half)
    testing.check_case(DATA, Case("inner_product_backward_data", dy=dy, w=w, out=out))
    case = Case("inner_product_backward_weights", x=x, dy=dy, with_bias=True, out=out)
    testing.check_case(WEIGHTS, case)


def logistic(x):
    return 1 / (1 + np.exp(-x))


# oneDNN's names and formulas, written apart from the reference's.
ELTWISE = {
    ("relu", 0.25): lambda x: np.where(x > 0, x, 0.25 * x),
    ("elu", 0.5): lambda x: np.where(x > 0, x, 0.5 * np.expm1(x)),
    ("logistic",): logistic,
    ("swish", 1.5): lambda x: x * logistic(1.5 * x),
    ("gelu_erf",): lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)),
    ("gelu_tanh",): lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    ("soft_relu", 2.0): lambda x: np.log1p(np.exp(2 * x)) / 2,
    ("mish",): lambda x: x * np.tanh(np.log1p(np.exp(x))),
    ("hardsigmoid", 0.25, 0.5): lambda x: np.clip(x / 4 + 0.5, 0, 1),
    ("hardswish", 0.25, 0.5): lambda x: x * np.clip(x / 4 + 0.5, 0, 1),
    ("clip", -1.0, 2.0): lambda x: np.clip(x, -1, 2),
    ("clip_v2", -1.0, 2.0): lambda x: np.clip(x, -1, 2),
    ("linear", 3.0, -1.0): lambda x: 3 * x - 1,
    ("pow", 2.0, 3.0): lambda x: 2 * x**3,
    ("round",): np.rint,
    ("tanh",): np.tanh,
    ("abs",): np.abs,
    ("sqrt",): np.sqrt,
    ("square",): np.square,
    ("exp",): np.exp,
    ("log",): np.log,
}
BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "min": np.minimum,
    "max": np.maximum, "ge": np.greater_equal, "gt": np.greater, "le": np.less_equal,
    "lt": np.less, "eq": np.equal, "ne": np.not_equal,
    "prelu": lambda x, slope: np.where(x > 0, x, slope * x),
}  # fmt: skip
STEPS = np.arange(-340, 340, dtype=np.float32).reshape(-1, 17) / 16


def through_tail(**tail):
    """STEPS, which the identity leaves exactly as they are."""
    return dnn.inner_product(STEPS, np.eye(17, dtype=np.float32), algo=FORWARD, **tail)


@pytest.mark.parametrize("step", ELTWISE, ids=lambda step: step[0])
def test_eltwise(step):
    with np.errstate(all="ignore"):
        expected = ELTWISE[step](STEPS.astype(np.float64))
    actual = through_tail(activation=dnn.Eltwise(*step))
    np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=2e-7)


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("shape", [(1, 1), (1, 17), (40, 1), (40, 17)], ids=str)
def test_binary_broadcasts(name, shape):
    other = np.resize(np.float32([0.5, -2, 3, 0.25]), shape)
    actual = through_tail(post_ops=[dnn.Binary(name, other)])
    np.testing.assert_array_equal(actual, BINARY[name](STEPS, other))


def test_post_ops_run_in_order():
    steps = [dnn.Eltwise("linear", -0.5, 1), dnn.Binary("max", np.float32([[-1]]))] * 16
    expected = STEPS
    for _ in range(16):
        expected = np.maximum(np.float32(-0.5) * expected + 1, -1)
    np.testing.assert_array_equal(through_tail(post_ops=steps), expected)


@pytest.mark.parametrize("accumulation", ["strict", "relaxed"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_the_sum_is_in_place(dtype, accumulation):
    x, w, out = (np.rint(normal(*shape)).astype(dtype) for shape in [(5, 9), (33, 9), (5, 33)])
    expected = np.maximum(x.astype(float) @ w.astype(float).T + out.astype(float), 0)
    dnn.inner_product(x, w, z=out, out=out, activation="relu", accumulation=accumulation)
    np.testing.assert_array_equal(out.astype(float), expected)


def test_a_strict_sum_rounds_once():
    x, w, out = np.float16([[2048, 1]]), np.float16([[1, 1]]), np.float16([[-2048]])
    assert dnn.inner_product(x, w, z=out, out=out, algo=FORWARD).tolist() == [[1]]


def test_int8_sums_are_exact_beyond_float32():
    x, w = np.full((20, 2049), 127, np.int8), np.full((3, 2049), 127, np.int8)
    np.testing.assert_array_equal(dnn.inner_product(x, w, algo=FORWARD), 2049 * 127 * 127)


def test_the_bias_gradient_sums_each_column_by_itself():
    x, dy = normal(9, 4), normal(9, 5)
    dy[3, 0] = np.nan
    _, dbias = dnn.inner_product_backward_weights(x, dy, with_bias=True, algo=WEIGHTS)
    np.testing.assert_allclose(dbias, dy.sum(0), atol=1e-5)


def test_an_empty_batch_gives_zero_gradients():
    x, w, dy = normal(0, 4, 3), normal(5, 4, 3), normal(0, 5)
    assert dnn.inner_product(x, w, algo=FORWARD).shape == (0, 5)
    assert dnn.inner_product_backward_data(dy, w, algo=DATA).shape == (0, 4, 3)
    dw, dbias = dnn.inner_product_backward_weights(x, dy, with_bias=True, out=w, algo=WEIGHTS)
    np.testing.assert_array_equal(dw, np.zeros((5, 4, 3)))
    np.testing.assert_array_equal(dbias, np.zeros(5))


def test_an_empty_batch_is_still_checked():
    with pytest.raises(dnn.DTypeError):
        dnn.inner_product_backward_weights(normal(0, 4), np.zeros((0, 5), np.int8))


@pytest.mark.parametrize("shape", [(0, 4), (5, 0)])
def test_empty_weights_are_refused(shape):
    with pytest.raises(dnn.ShapeError):
        dnn.inner_product(normal(3, shape[1]), normal(*shape))
