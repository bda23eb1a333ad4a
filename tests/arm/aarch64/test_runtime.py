"""Threads, fork and the floating-point mode."""

import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plugdnn as dnn

FE_TONEAREST, FE_UPWARD = 0, 0x400000


@pytest.fixture
def inputs():
    levels = np.random.default_rng(0).integers(0, 256, (6, 1, 16, 16, 24), np.uint8)
    return [dnn.Tensor(each, "NHWC", dnn.quint8(0.1, 7)) for each in levels]


@pytest.fixture
def plan(inputs):
    w = np.random.default_rng(1).integers(-128, 128, (24, 1, 3, 3), np.int8)
    w = dnn.Tensor(w, dtype=dnn.qint8(0.013))
    return dnn.conv.plan(inputs[0], w, groups=24, threads=2, algo="arm.conv.depthwise")


def test_one_plan_serves_many_threads(plan, inputs):
    with ThreadPoolExecutor(3) as pool:
        together = [y.array for y in pool.map(plan, inputs)]
    np.testing.assert_array_equal(together, [plan(x).array for x in inputs])


def test_the_callers_rounding_mode_is_ignored_and_kept(plan, inputs):
    libm, expected = ctypes.CDLL("libm.so.6"), plan(inputs[0]).array
    libm.fesetround(FE_UPWARD)
    try:
        result, mode = plan(inputs[0]).array, libm.fegetround()
    finally:
        libm.fesetround(FE_TONEAREST)
    assert mode == FE_UPWARD
    np.testing.assert_array_equal(result, expected)


def test_a_threaded_plan_runs_after_fork(plan, inputs):
    expected = plan(inputs[0]).array
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)  # so that a hang fails
            os._exit(int(not np.array_equal(plan(inputs[0]).array, expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
