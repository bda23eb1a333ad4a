"""Living in someone else's process: beside `fork`, OpenMP, and libraries that have changed."""

import ctypes.util
import os
import threading
import time

import numpy as np
import pytest
import torch

import plugdnn as dnn
from core.toys import Toy, python
from plugdnn import forking
from plugdnn.tensors.arrays import numpy as numpy_arrays
from plugdnn.tensors.tensor import guard

X, W = np.ones((1, 2, 5), np.float32), np.ones((2, 2, 3), np.float32)
FORK_IN_THE_MIDDLE = """
    import os, signal, threading, time, types
    import numpy as np, plugdnn as dnn
    from plugdnn.backend import Reference, hookimpl
    from plugdnn.extension.registry import registry

    lock, inside = threading.Lock(), threading.Event()

    def hold():
        with lock:
            inside.set()
            time.sleep(0.1 * (threading.current_thread().name == "planner"))

    class Locking(Reference):
        def unavailable(self):
            hold()

        def build(self, setup):
            kernel = super().build(setup)
            bind = kernel.bind
            kernel.bind = lambda problem: hold() or bind(problem)
            return kernel

    toy = Locking("conv")
    toy.name, toy.priority = "toy.conv.locking", 1000
    plugin = types.SimpleNamespace(plugdnn_algos=hookimpl(lambda: [toy]))
    registry().load("toy", "1", lambda: plugin)
    x, w = np.ones((1, 2, 5), "f4"), np.ones((2, 2, 3), "f4")
    plan = dnn.conv.plan(x, w)
    for work in [
        lambda: dnn.conv(x, w),
        lambda: dnn.conv.plan(x, w),
        lambda: dnn.conv.explain(x, w, algo="toy.*"),
        lambda: plan(np.ones((2, 2, 5), "f4")),
        lambda: dnn.conv.plan(x, w, strategy="profile", algo="toy.*"),
        dnn.algos,
    ]:
        inside.clear()
        (thread := threading.Thread(target=work, name="planner")).start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(dnn.conv(x, w, padding=1).max()))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        thread.join()
"""


def test_a_child_inherits_no_lock_that_planning_took(cache_dir):
    assert python(FORK_IN_THE_MIDDLE).split() == ["6"] * 6


def test_a_child_inherits_no_lock_from_a_cached_property():
    script = """
        import os, signal, threading
        from plugdnn.backend import cached_property

        inside, done = threading.Event(), threading.Event()

        class Slow:
            @cached_property
            def value(self):
                inside.set()
                return threading.current_thread() is threading.main_thread() or done.wait()

        threading.Thread(target=lambda: Slow().value).start()
        inside.wait()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(not Slow().value)
        done.set()
        print(os.waitpid(child, 0)[1])
    """
    assert python(script) == "0"


def test_a_fork_goes_between_two_candidates_of_a_tuning(install, toy_clock):
    """The hooks are called by hand, so that the test runner itself is not forked."""
    toy, seen = install(Toy(delays=dict.fromkeys("abc", 0))), []
    build = toy.build

    def fork():
        forking._before_fork()
        seen.append(len(toy.built))
        forking._in_parent()

    def build_while_a_fork_waits(setup):
        if not toy.built:
            forker.start()
            while not forking._forking:
                time.sleep(0.001)
        return build(setup)

    forker, toy.build = threading.Thread(target=fork), build_while_a_fork_waits
    dnn.conv.plan(X, W, strategy="profile", algo="toy.*")
    forker.join()
    assert seen == [1]


@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs libgomp")
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}])
@pytest.mark.parametrize("most", [1, 64])
def test_openmp_binding_leaves_the_cpus_that_the_process_was_given(binding, most):
    allowed = sorted(os.sched_getaffinity(0))[:most]
    script = f"""
        import ctypes, os
        os.sched_setaffinity(0, {allowed})
        ctypes.CDLL("libgomp.so.1")
        from plugdnn.backend import usable_cpus
        print(sorted(usable_cpus()), len(os.sched_getaffinity(0)))
    """
    assert python(script, env=os.environ | binding) == f"{allowed} 1"


def test_numpy_is_asked_for_a_pointer_that_is_not_where_it_was(monkeypatch):
    assert numpy_arrays._pointer_at == ctypes.c_size_t.from_address
    monkeypatch.setattr(numpy_arrays, "_DATA_FIELD", numpy_arrays._DATA_FIELD + 8)
    monkeypatch.setattr(numpy_arrays, "_pointer_at", numpy_arrays._pointer_reader())
    assert numpy_arrays.NUMPY.address(X) == guard(X)(X) == X.ctypes.data
    assert (dnn.conv(X, W) == 6).all()


def test_a_pytorch_without_its_private_guards_only_costs_time(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x = torch.ones(2, 3)
    check = guard(x)
    assert (check(x), check(x.T), check(x.double())) == (x.data_ptr(), 0, 0)
