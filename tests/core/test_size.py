"""Large tensors and long runs. They take minutes and gigabytes: run them with -m slow."""

import gc
import tracemalloc

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import assert_close, assert_same, channels_last
from plugdnn.planning import function

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LONG = 70_001
LONG_CONVOLUTIONS = {
    "batch": ((LONG, 16, 3, 3), (16, 16, 3, 3), 1),
    "input channels": ((1, LONG, 3, 3), (2, LONG, 1, 1), 1),
    "output channels": ((1, 16, 3, 3), (LONG, 16, 1, 1), 1),
    "height": ((1, 16, LONG, 3), (16, 16, 3, 3), 1),
    "width": ((1, 16, 3, LONG), (16, 16, 3, 3), 1),
    "filter": ((1, 1, LONG + 2), (2, 1, LONG), 1),
    "groups": ((1, LONG, 4, 4), (LONG, 1, 3, 3), LONG),
}


def direct_algorithms(operator, *operands, **arguments):
    """The one that ranks first, and every other that is neither a wrapper nor the reference."""
    first, *rest = (record.name for record in operator.algos(*operands, **arguments))
    return [first, *(name for name in rest if not name.startswith(("generic.", "reference.")))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
@pytest.mark.parametrize("axis", LONG_CONVOLUTIONS)
def test_an_axis_past_65535(axis, dtype, device, rng):
    *shapes, groups = LONG_CONVOLUTIONS[axis]
    x, w = (channels_last(rng.integers(-9, 10, shape).astype(dtype)) for shape in shapes)
    y = dnn.conv(x, w, groups=groups, algo="reference.*")
    calls = [(dnn.conv, (x, w), ())]
    if dtype is np.float32:
        calls += [(dnn.conv_backward_data, (y, w), (x.shape,))]
        calls += [(dnn.conv_backward_weights, (x, y), (w.shape,))]
    for operator, operands, shape in calls:
        expected = operator(*operands, *shape, groups=groups, algo="reference.*")
        placed = [dnn.Tensor(operand).to(device) for operand in operands]
        for algo in direct_algorithms(operator, *placed, *shape, groups=groups):
            plan = operator.plan(*placed, *shape, groups=groups, algo=algo)
            actual = plan(**dict(zip(plan.inputs, placed, strict=False)))
            (assert_close if dtype is np.float32 else assert_same)(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_more_than_2_to_the_31_elements(device, rng):
    image = (64, 64, 16)
    x = np.zeros((2**31 // np.prod(image) + 2, *image), np.int8)
    x[[0, -1]] = rng.integers(-128, 128, (2, *image))
    w = dnn.Tensor(rng.integers(-128, 128, (16, 16, 1, 1), np.int8), dtype=dnn.qint8(0.002))
    ends, whole = (dnn.Tensor(each, "NHWC", dnn.qint8(1)) for each in (x[[0, -1]], x))
    expected = dnn.conv(ends, w, out_dtype=dnn.qint8(1), algo="reference.*").numpy()
    whole, w = whole.to(device), w.to(device)
    for algo in direct_algorithms(dnn.conv, whole, w, out_dtype=dnn.qint8(1)):
        y = dnn.conv.plan(whole, w, out_dtype=dnn.qint8(1), algo=algo)(whole)
        y = dnn.relayout(y, "NCHW").numpy()
        assert_same(y[[0, -1]], expected)
        assert not y[1:-1].any()


def test_memory_levels_off_over_thousands_of_shapes(monkeypatch):
    monkeypatch.setattr(function, "_calls", {})
    monkeypatch.setattr(function, "MOST_CALLS", 256)
    w = np.ones((2, 2, 1), np.float32)
    plan = dnn.conv.plan(np.ones((1, 2, 1), np.float32), w)

    def held_after(sizes):
        for size in sizes:
            dnn.conv(np.ones((1, 2, size), np.float32), w)
            plan(np.ones((size, 2, 1), np.float32))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(1, 1025)), held_after(range(1025, 3073))
    finally:
        tracemalloc.stop()
    assert late < 1.2 * early


@pytest.mark.parametrize("layout", ["NCHW", "NHWC", "NCHW4c"])
def test_scratch_grows_no_faster_than_the_data(layout):
    def scratch(batch, height):
        x = dnn.Spec((batch, 64, height, 56), "float32", layout)
        return dnn.conv.plan(x, np.ones((64, 64, 3, 3), np.float32), padding=1).workspace_bytes

    assert max(scratch(80, 56), scratch(8, 560)) <= 10.5 * scratch(8, 56)
