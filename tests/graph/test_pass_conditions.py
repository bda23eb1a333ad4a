"""Graphs that only look like a pattern, or whose values are extreme, keep their meaning."""

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import checked, conv, graph_of, interpret, weights
from plugdnn.backend import get_device
from plugdnn.graph import ops
from plugdnn.graph.ops import elementwise as ew
from plugdnn.graph.sizes import symbol

LOWEST = float(np.finfo(np.float32).min)


def given(name, *shape, dtype="float32"):
    return ops.graph_input(name, shape, dtype)


def both(output, *arrays):
    """What the optimised model gives, and what the graph means."""
    graph = graph_of(output)
    return dnn.Model.from_graph(graph)(*arrays), interpret(graph, arrays)[0]


@pytest.mark.parametrize(
    "text",
    [
        "clip(sigmoid(x0), 1e-7, 0.9999999)",
        "max(sigmoid(x0), 1e-12)",
        "min(sigmoid(x0), 0.9999999)",
        "min(max(x0, 1e-9), 6)",
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_clip_that_guards_a_logarithm_is_kept(text, dtype):
    text = text.replace("1e-7", "1e-4") if dtype == "float16" else text
    x = np.array([-200, 200], dtype)
    np.testing.assert_array_equal(*both(ew(text, given("x", 2, dtype=dtype)), x))


@pytest.mark.parametrize("use", ["compare", "sum", "cancel", "round", "mixed"])
def test_float64_and_float32_steps_keep_their_own_precision(use):
    x = given("x", 4)
    wide = ops.convert(x, dnn.float64)
    output = {
        "compare": ew("x0 > 0.1", wide),
        "sum": ops.reduce(wide, "sum", [0]),
        "cancel": ops.convert(ew("(x0 + 1e12) - 1e12", wide), dnn.float32),
        "round": ops.convert(ew("x0 * 16777217.0", wide), dnn.int64),
        "mixed": ew("x0 + x1", ew("x0 * 10", x, dtype=dnn.int64), wide),
    }[use]
    np.testing.assert_array_equal(*both(output, np.float32([0.1, 0.7, 1e9, -1e9])))


def test_the_sign_of_a_zero_is_kept():
    x = given("x", 2)
    parts = [ew("x0 / x1", x, ops.constant(np.float32(zero))) for zero in (0.0, -0.0)]
    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(*both(ops.concat(parts, 0), np.float32([1, -1])))


@pytest.mark.parametrize("text", ["max(x0, 0.5)", "min(x0, 0.5)", "x0 * 2", "x0 + inf"])
def test_nan_and_infinity_pass_through_an_epilogue(text):
    x, w = given("x", 4, 1), ops.constant(np.ones((1, 1), "f4"))
    output = ew(text, ops.matmul(x, w))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(*both(output, np.float32([[np.nan, np.inf, -np.inf, 1]]).T))


@pytest.mark.parametrize("first", ["where(x1, x0, x2)", "x0 + where(x1, 0.0, x2)"])
@pytest.mark.parametrize("scale", [0.5, -0.5, 0.0])
def test_a_query_that_two_masks_leave_nothing_to_see(rng, first, scale):
    q, k, v = (given(name, 1, 2, 4, 8) for name in "qkv")
    padding, causal = ops.constant(np.arange(4) > 1), ops.constant(np.tri(4, dtype=bool))
    scores = ew("x0 * x1", ops.matmul(q, ops.transpose(k)), scale)
    if first.startswith("where"):
        scores = ew(first, scores, padding, LOWEST)
    else:
        scores = ew("x0 + x1", scores, ew("where(x0, 0.0, x1)", padding, LOWEST))
    scores = ew("where(x0, x1, x2)", causal, scores, LOWEST)
    checked(rng, ops.matmul(ops.make("softmax", x=scores, axis=-1), v))


def test_scales_follow_their_axis_through_a_broadcast(rng):
    levels = ops.constant(np.int8([[1], [2], [3]]), dnn.qint8(np.float32([1, 10, 100])))
    column = ops.broadcast(ops.convert(levels, dnn.float32), (3, 3))
    checked(rng, ops.concat([given("x", 3, 3), column], 0))


def test_dropping_an_empty_part_keeps_the_sizes_checked():
    n, m = symbol("n"), symbol("m")
    whole = ops.concat([given("a", n, 0), given("b", m, 4)], 1)
    model = dnn.Model.from_graph(graph_of(ops.reshape(ops.sliced(whole, 1, 3, 4, -1), (n, 2, 2))))
    with pytest.raises(dnn.ShapeError):
        model(np.zeros((1000, 0), "f4"), np.zeros((2, 4), "f4"))


def test_a_residual_of_one_channel_where_channels_are_padded(rng, monkeypatch):
    monkeypatch.setattr(get_device("cpu"), "vector_bytes", 64)
    x = given("x", 1, 1, 5, 5)
    checked(rng, conv(rng, ew("x0 + x1", conv(rng, conv(rng, x, 8), 1), x), 8))


@pytest.mark.parametrize("source", ["input", "constant"])
def test_a_step_that_reads_an_input_waits_for_its_other_operands(rng, monkeypatch, source):
    monkeypatch.setattr(get_device("cpu"), "replays", True)
    n = symbol("n")
    a, b = given("a", 3 * n), given("b", 3, n)
    other = b if source == "input" else ops.broadcast(weights(rng, 3, 1), (3, n))
    total = ew("x0 + x1", a, ops.reshape(ops.transpose(other), a.shape))
    checked(rng, total, ew("x0 * x1", b, ops.reduce(b, "sum", [0])), n=4)


@pytest.mark.parametrize("padding", [0, 3, ((0, 4), (2, 1))])
def test_upsampling_with_unusual_padding(rng, padding):
    x = ops.make(
        "resize", x=given("x", 1, 4, 3, 3), size=6, mode="nearest", coordinates="asymmetric"
    )
    checked(rng, conv(rng, x, 4, padding=padding))
