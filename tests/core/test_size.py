"""Large tensors and long runs. They take minutes and gigabytes: run them with -m slow."""

import gc
import math
import sys
import zlib
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import plugdnn as dnn
from core.catalogue import ALGORITHMS, WEIGHTS, job_for
from core.toys import PLAIN_CALL_TABLES, assert_close, assert_same, channels_last
from plugdnn.backend import cache_directory, get_device
from plugdnn.runtime import plan as plan_module
from plugdnn.tuning.store import exclusively

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LONG, PERIOD = 70_001, 3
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


def periods(tensor):
    """The stored words as (what lies outside the batch, period, what lies in a period)."""
    array, axis = tensor.array, tensor.layout.order.index(0)
    outer, count = math.prod(array.shape[:axis]), array.shape[axis] // PERIOD
    return array.reshape(-1).view(np.uint32).reshape(outer, count, -1)


def filled(like, batch, byte):
    """A Tensor like this one, with another batch size, made where it lies."""
    array, axis = like.array, like.layout.order.index(0)
    module = import_module(get_device(like.device).array_module)
    made = module.empty((*array.shape[:axis], batch, *array.shape[axis + 1 :]), array.dtype)
    made.reshape(-1).view(np.uint32).fill(byte * 0x01010101)
    return dnn.Tensor(made, like.layout, like.dtype, (batch, *like.shape[1:]))


@contextmanager
def a_turn_with_the_memory(algo, device):
    """More than three test processes at once would run out of it."""
    (turnstile := cache_directory() / f"turn-{zlib.crc32(algo.encode()) % 3}").touch()
    with exclusively(turnstile):
        try:
            yield
        finally:
            if device == "cuda":
                import_module("cupy").get_default_memory_pool().free_all_blocks()


def run_periodic(job, plan, batch):
    """Inputs repeat every 3 items, which divides no power of two: an offset that wraps shows."""
    is_sum, small = job.operator.endswith("backward_weights"), job.inputs(plan, PERIOD)
    inputs = {name: filled(tensor, batch, 0) for name, tensor in small.items()}
    for name, tensor in inputs.items():
        # Of a sum over the batch, only the first and last periods count, so that it stays exact.
        step = batch // PERIOD - 1 if is_sum and name == "dy" else 1
        periods(tensor)[:, ::step] = periods(small[name])
    if is_sum:
        return plan(**inputs), 2
    first = plan(**small)
    every = periods(plan(**inputs, out=filled(first, batch, 0x7B)))
    assert not (every != every[:, :1]).any()
    periods(first)[...] = every[:, :1]
    return first, 1


@pytest.mark.parametrize(("algo", "device"), ALGORITHMS)
def test_more_than_2_to_the_31_elements(algo, device):
    job = job_for(algo, device)
    if algo.endswith(".direct"):  # They take any layer, slowly.
        job = replace(job, layer=(8, 8, 64, 1, 1, 1))
    item = max(math.prod(shape) for name, shape in job.shapes(1).items() if name not in WEIGHTS)
    if job.operator == "gather":  # Each index gives a row of the table.
        item *= job.shapes(1)["table"][1]
    batch = (2**31 // item // PERIOD + 2) * PERIOD
    # One that declines this size must still take it a part at a time, unless it sums over it.
    sizes = [batch] if job.operator.endswith("backward_weights") else [batch, batch // 8, 768]
    fits = (n for n in sizes for best in job.ranking(n) if best.workspace_bytes <= 4 << 30)
    if (planned := next(fits, None)) is None:
        pytest.skip("it declines this size")
    plan = job.plan(planned, workspace_limit=4 << 30)
    run_periodic(job, plan, 2 * PERIOD)  # This compiles, while no other test has to wait.
    with a_turn_with_the_memory(algo, device):
        result, times = run_periodic(job, plan, batch)
    job.check(result, PERIOD, times=times)


def host_objects_and_device_bytes(device):
    gc.collect()
    if device == "cpu":
        return sys.getallocatedblocks(), 0
    pools = get_device(device)._pool, import_module("cupy").get_default_memory_pool()
    return sys.getallocatedblocks(), sum(pool.used_bytes() for pool in pools)


@pytest.mark.parametrize("device", DEVICES)
def test_memory_levels_off_over_thousands_of_shapes_and_scales(device, monkeypatch):
    most = 256  # The longest table that this leaves as it is has four times as many entries.
    for table in PLAIN_CALL_TABLES:
        monkeypatch.setattr(table, "capacity", most)
    monkeypatch.setattr(plan_module, "MOST_BINDINGS", most)
    levels = dnn.Tensor(np.ones((4096, 16), np.int8)).to(device).array
    w = dnn.Tensor(levels[:16], dtype=dnn.qint8(np.linspace(1, 2, 16)))
    plan = dnn.inner_product.plan(dnn.Tensor(levels[:1], dtype=dnn.qint8(1)), w)

    def most_held(sizes):
        held = []
        for size in sizes:
            x = dnn.Tensor(levels[:size], dtype=dnn.qint8(size))
            dnn.inner_product(x, w), plan(x)
            held += [host_objects_and_device_bytes(device)] if size % (most // 4) == 0 else []
        return np.max(held, axis=0)

    start = host_objects_and_device_bytes(device)
    early, late = most_held(range(1, 4 * most)), most_held(range(4 * most, 10 * most))
    assert (late - start <= 1.3 * (early - start)).all()
