"""A model beside threads, `fork`, signals and the garbage collector."""

import gc
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import pytest

import plugdnn as dnn
from graph_support.building import every_operator, random_inputs
from plugdnn.graph.execution import executor


@pytest.fixture
def graph(rng):
    return every_operator(rng)


@pytest.fixture
def calls(graph, rng):
    """Inputs of many sizes, each with the result that a model gives alone."""
    model = dnn.Model.from_graph(graph)
    inputs = [random_inputs(graph, rng, n=n, w=w)[0] for n in (1, 2) for w in range(1, 23, 2)]
    return [(x, model(x)) for x in inputs]


@pytest.fixture
def hasty_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def is_right(model, calls):
    return all(np.array_equal(model(x), y) for x, y in calls)


@contextmanager
def in_use(model, calls):
    """Another thread calls it all the while."""
    done = threading.Event()

    def keep_calling():
        for call in cycle(calls):
            assert is_right(model, [call])
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        calling = pool.submit(keep_calling)
        try:
            yield
        finally:
            done.set()
        calling.result()


@pytest.mark.parametrize("threads", [1, 2])
def test_threads_bind_evict_and_grow_arenas_at_once(
    graph, calls, threads, hasty_threads, monkeypatch
):
    monkeypatch.setattr(executor, "_MOST_BOUND_NODES", 1)  # so that it keeps only 16 sizes
    with dnn.options(threads=threads):
        model = dnn.Model.from_graph(graph)
    turns = [calls[start:] + calls[:start] for start in (0, 0, 1, 7, 7, 15)]
    with ThreadPoolExecutor(len(turns)) as pool:
        assert all(pool.map(is_right, [model] * len(turns), turns))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_while_another_thread_binds_and_calls(graph, calls):
    with dnn.options(threads=2):
        model = dnn.Model.from_graph(graph)
    with in_use(model, calls):
        for start in range(0, len(calls), 6):
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(120)
                    status = int(not is_right(model, calls[start : start + 3]))
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0


def test_a_model_that_is_dropped_during_a_call(graph, calls, hasty_threads):
    """Its twin, which holds the same packed weights, is not disturbed either."""
    with in_use(dnn.Model.from_graph(graph), calls[:2]), ThreadPoolExecutor(1) as pool:
        model = dnn.Model.from_graph(graph)
        alive, pending = weakref.ref(model), [pool.submit(model, x) for x, _ in calls[:6]]
        del model
        pending[0].result()
        gc.collect()
        results = [each.result() for each in pending]
    gc.collect()
    assert alive() is None
    assert all(np.array_equal(got, y) for got, (_, y) in zip(results, calls, strict=False))


def test_a_call_that_is_interrupted_anywhere_harms_no_later_one(graph, calls):
    """As Ctrl-C does, at each of the package's function calls in turn."""
    model, count, is_whole = dnn.Model.from_graph(graph), 1, False

    def interrupt(frame, event, _):
        nonlocal left
        left -= event == "call" and frame.f_globals["__name__"].startswith("plugdnn")
        if left == 0:
            raise KeyboardInterrupt  # This also removes the hook.

    for call in cycle(calls):
        left = count
        try:
            sys.setprofile(interrupt)
            model(call[0])
            is_whole = True
        except KeyboardInterrupt:
            count += 1 + count // 2
        finally:
            sys.setprofile(None)
        assert is_right(model, [call])
        if is_whole:
            break
    assert count > 100
