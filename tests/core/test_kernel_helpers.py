"""What plugdnn.backend gives all kernels: axes, phases, merged loops, packing, caches, timing."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn import backend
from plugdnn.backend import Loop, LruCache, merge_axes, merged_stride
from plugdnn.extension import timing


def by_phases(phases, x, w, size):
    out = np.full(size, np.nan)
    for (axis,) in phases:
        for o in range(axis.outputs):
            reads = [o * axis.stride - axis.before + k * axis.dilation for k in range(axis.taps)]
            met = [(k, i) for k, i in enumerate(reads) if 0 <= i < axis.size]
            terms = (x[i] * w[axis.first_tap + k * axis.tap_step] for k, i in met)
            out[axis.first_out + o * axis.out_step] = sum(terms)
    return out


@pytest.mark.parametrize("operator", ["conv", "conv_transpose"])
def test_phases_add_up_to_the_convolution(operator, rng):
    for _ in range(60):
        taps, stride, dilation = map(int, rng.integers(1, 5, 3))
        x, w = (rng.integers(-9, 9, (1, 1, n)).astype(np.float64) for n in (17, taps))
        padding = [tuple(map(int, rng.integers(-1, 4, 2)))]
        given = {"stride": stride, "dilation": dilation, "padding": padding}
        given["flip"] = bool(rng.integers(2))
        expected = dnn.operator(operator)(x, w, algo="reference.*", **given)[0, 0]
        phases = backend.phases(backend.pose(operator, x, w, **given)[0])
        for each in (phases, [(axis.in_weight_order(),) for (axis,) in phases]):
            assert (by_phases(each, x[0, 0], w[0, 0], expected.size) == expected).all()


def test_an_axis_knows_its_borders():
    axis = backend.Axis(size=9, outputs=5, taps=3, stride=2, dilation=2, before=2)
    assert (axis.reach, axis.span(2), axis.after, axis.inner) == (4, 7, 2, (1, 4))
    assert backend.Axis().is_pointwise and not axis.is_pointwise


def test_axes_merge_only_where_every_tensor_allows():
    dense, broadcast = (12, 99, 4, 1), (0, 0, 0, 1)
    assert merge_axes((2, 1, 3, 4), dense) == [Loop(24, (1,))]
    assert merge_axes((2, 1, 3, 4), dense, broadcast) == [Loop(6, (4, 0)), Loop(4, (1, 1))]
    assert merge_axes((1, 1), (5, 7)) == []
    assert [merged_stride((2, 3), s) for s in ((-6, -2), (7, 2), (0, 0))] == [-2, None, 0]


class Packer(backend.Algorithm[backend.MatrixProduct]):
    """Its packed weights are a plain copy, and it counts how often it makes one."""

    name, packings = "toy.inner_product.packing", 0

    def workspace(self, problem, variant, context):
        return backend.packing_workspace(problem, problem.w.nbytes)

    def build(self, setup):
        algorithm = self

        class Copying(backend.PackingKernel):
            def packers(self, problem):
                def pack(pointers, workspace, stream):
                    algorithm.packings += 1
                    ctypes.memmove(workspace, pointers["w"], problem.w.nbytes)

                return [pack]

            def launches(self, problem, weights):
                def run(pointers, workspace, stream):
                    x, out = (
                        backend.array_at(pointers[n], problem.operands[n]) for n in ("x", "out")
                    )
                    out[...] = x @ backend.array_at(weights or workspace, problem.w).T

                return [run]

        return Copying(setup, setup.problem.w.nbytes)


def test_weights_are_packed_once_by_a_plan_and_each_time_by_a_plain_call(install, normal):
    algorithm, x, w = install(Packer()), normal(2, 3), normal(4, 3)
    plan = dnn.inner_product.plan(x, w)
    for _ in range(3):
        np.testing.assert_array_equal(plan(x), x @ w.T)
    assert (algorithm.packings, plan.workspace_bytes) == (1, 0)
    for _ in range(3):
        w += 1
        np.testing.assert_array_equal(dnn.inner_product(x, w), x @ w.T)
    assert algorithm.packings == 4


def test_a_full_cache_keeps_what_is_in_use():
    cache = LruCache(16)
    cache.put("busy", 1)
    for key in range(100):
        cache.put(key, key)
        assert cache.get("busy") == 1 and len(cache) <= 16
    assert (cache.get(0), cache.get(99)) == (None, 99)
    assert (cache.get_or_make(99, list), cache.get_or_make(0, list)) == (99, [])
    cache.discard_if(lambda value: value != 99)
    assert len(cache) == 1


def test_a_cache_serves_many_threads():
    cache, keys = LruCache(8), [dnn.qint8(1 + n) for n in range(40)]  # These hash in Python.

    def use(seed):
        drawn = (keys[i] for i in np.random.default_rng(seed).integers(40, size=3000))
        return all(cache.get_or_make(key, lambda key=key: key) is key for key in drawn)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(4)))
    assert len(cache) <= 8


def test_timing_gives_medians_and_leaves_out_preparation(toy_clock):
    sleep, delays = timing.time.sleep, iter([9, 9, 1, 1, 2, 2])
    calls = [lambda: sleep(next(delays)), lambda: sleep(5)]
    times = backend.median_seconds(calls, repeats=2, prepare=sleep, wait=lambda: sleep(2))
    assert times == [3, 6]
