"""Weights with a scale for each group: the dtype, relayout, and the inner product's meaning."""

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import testing

FAMILIES = [dnn.qint4, dnn.quint4, dnn.qint8, dnn.quint8]


def draw(family, shape, size, seed=0):
    """A dtype, levels in it, and their real values."""
    rng, unit = np.random.default_rng(seed), family(1)
    groups = shape[0], -(-shape[1] // size)
    scales = rng.uniform(0.01, 0.03, groups).astype(np.float32)
    zeros = rng.integers(unit.lowest, unit.highest + 1, groups)
    levels = rng.integers(unit.lowest, unit.highest + 1, shape)
    scale, zero = (each.repeat(size, 1)[:, : shape[1]] for each in (scales, zeros))
    return family(scales, zeros, group_size=size), levels, (levels - zero).astype("f4") * scale


@pytest.mark.parametrize("algo", ["generic.relayout.group_scales", "reference.relayout.numpy"])
@pytest.mark.parametrize("layout", ["NC", "CN", "NC4c"])
@pytest.mark.parametrize(("columns", "size"), [(64, 32), (75, 32), (21, 7), (10, 128)])
@pytest.mark.parametrize("family", FAMILIES)
def test_relayout_to_and_from_groups(family, columns, size, layout, algo):
    dtype, levels, real = draw(family, (5, columns), size)
    w = dnn.relayout(real, layout, dtype=dtype, algo=algo)
    assert w.dtype == dtype
    np.testing.assert_array_equal(w.numpy(), levels)
    np.testing.assert_array_equal(dnn.relayout(w, "CN", algo=algo).numpy(), levels)
    np.testing.assert_array_equal(dnn.relayout(w, dtype="float32", algo=algo).numpy(), real)


def test_relayout_between_kinds_of_scales():
    dtype, _, real = draw(dnn.quint4, (6, 100), 32)
    w = dnn.relayout(real, dtype=dtype)
    for other in (draw(dnn.qint8, (6, 100), 48)[0], dnn.qint8(np.arange(1, 7) / 99), dnn.qint8(1)):
        there = dnn.relayout(w, dtype=other)
        np.testing.assert_array_equal(there.numpy(), dnn.relayout(real, dtype=other).numpy())
        back = dnn.relayout(dnn.relayout(there, dtype="float32"), dtype=dtype)
        np.testing.assert_array_equal(dnn.relayout(there, dtype=dtype).numpy(), back.numpy())


@pytest.mark.parametrize("algo", [None, "generic.inner_product.dequantise", "reference.*"])
@pytest.mark.parametrize(("data", "bound"), [("float32", 2e-5), ("float16", 1e-3)])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_product_is_that_of_the_dequantised_weights(family, data, bound, algo):
    dtype, _, real = draw(family, (19, 150), 64)
    rng = np.random.default_rng(1)
    x, bias = rng.standard_normal((3, 150)).astype(data), rng.standard_normal(19, np.float32)
    w = dnn.relayout(real, dtype=dtype)
    wanted = np.maximum(x.astype(np.float64) @ real.T + bias, 0)
    plan = dnn.inner_product.plan(x, w, bias, activation="relu", algo=algo)
    for y in (plan(x), dnn.inner_product(x, w, bias, activation="relu", algo=algo)):
        assert y.dtype == data
        assert np.linalg.norm(y - wanted) <= bound * np.linalg.norm(wanted)


def test_algorithms_that_do_not_know_groups_are_ruled_out():
    dtype, _, real = draw(dnn.qint8, (8, 64), 32)
    with pytest.raises(dnn.NoAlgorithmError, match="got scales for groups"):
        dnn.inner_product(real, dnn.relayout(real, dtype=dtype), algo="generic.inner_product.conv")


def test_dtypes_differ_by_their_tables_and_group_size():
    scales = np.ones((2, 2))
    dtype = dnn.quint4(scales, 8, group_size=32)
    assert dtype == dnn.quint4(scales.tolist(), np.full((2, 2), 8), group_size=32)
    assert dtype != dnn.quint4(scales, 7, group_size=32)
    assert dtype != dnn.quint4(scales, 8, group_size=33)
    assert dtype != dnn.quint4(scales.reshape(1, 4), 8, group_size=32)
    assert repr(dtype) == "quint4(2x2 scales and zero points, group_size=32)"


ONES = np.ones((4, 64), np.float32)
GROUPS = dnn.qint8(np.ones((4, 2)), group_size=32)
W = dnn.Tensor(np.ones((4, 64), np.int8), dtype=GROUPS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dnn.qint4(np.ones((4, 2))), "give group_size="),
        (lambda: dnn.qint4(np.ones(4), group_size=32), r"Give \(OC, groups\)"),
        (lambda: dnn.qint4(np.ones((4, 2)), np.ones((2, 4)), group_size=32), "zero points of"),
        (lambda: dnn.qint4(np.ones((4, 2)), 8, group_size=32), "from -8 to 7"),
        (lambda: dnn.qint4(np.zeros((4, 2)), group_size=32), "positive"),
        (lambda: dnn.qint4(np.ones((4, 2)), group_size=0), "group_size must be"),
        (lambda: dnn.qint4(np.ones((4, 2)), axis=1, group_size=32), "axis must be 0"),
        (lambda: dnn.qint32(np.ones((4, 2)), group_size=32), "takes no group_size"),
        (lambda: dnn.Spec((4, 96), GROUPS), r"needs \(4, 3\)"),
        (lambda: dnn.Spec((4, 64, 1), GROUPS), "for matrices"),
        (lambda: dnn.inner_product(W.array, W), "float data"),
        (lambda: dnn.inner_product(W, W), "float data"),
        (lambda: dnn.inner_product(ONES, dnn.Tensor(W, dtype=dnn.qint8(1))), "a group_size take"),
        (lambda: dnn.matmul(ONES.T, W), "need inner_product"),
        (lambda: dnn.inner_product_backward_data(ONES[:, :4], W), "one float type"),
        (lambda: dnn.operator("gather")(np.zeros(1, np.int32), W), "scales for groups"),
        (lambda: dnn.operator("softmax")(W), "takes only one"),
        (lambda: dnn.relayout(W, dtype=dnn.qint8(np.ones(64), axis=1)), "for columns"),
    ],
)
def test_misuse_is_refused(call, message):
    with pytest.raises(dnn.DTypeError, match=message):
        call()


@pytest.mark.parametrize(
    "algo", ["generic.relayout.group_scales", "generic.inner_product.dequantise"]
)
def test_conformance(algo):
    testing.check(algo, cases=25, group_sizes=[1, 5, 8, 32], guard_pages=True)


def test_weights_may_be_rounded_to_the_data_s_type_under_a_wider_output():
    x, w = testing.Array((4, 64), "float16"), testing.Array((8, 64), "quint4", group_size=32)
    case = testing.Case("inner_product", x=x, w=w, out=testing.Array((), "float32"))
    testing.check_case("generic.inner_product.dequantise", case, device="cpu")
