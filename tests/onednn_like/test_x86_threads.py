"""The pool of workers, by itself and beside another library's OpenMP threads."""

import os
import subprocess
from pathlib import Path

import pytest

from onednn_like import builds
from onednn_like.test_x86_runtime import LAYERS, python

COMMON = builds.PLUGIN / "plugdnn_onednn_like/common"
# As PyTorch loads it. Its threads then spin for long after each region.
LOAD_OPENMP = 'import ctypes; openmp = ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)'
SPINNING = {"OMP_WAIT_POLICY": "active", "OMP_NUM_THREADS": "2"}


@pytest.fixture(scope="module")
def pool_checks(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "checks"
    sources = [Path(__file__).with_name("pool_checks.c"), *COMMON.glob("threads/*.c")]
    flags = ["-O1", f"-I{COMMON}", "-pthread", "-Wl,--wrap=pthread_create", "-ldl"]
    subprocess.run(["cc", *sources, *flags, "-o", program], check=True)
    return program


@pytest.mark.parametrize("check", ["never scheduled", "refused", "stalled", "many callers", "fork"])
def test_the_pool(pool_checks, check):
    subprocess.run([pool_checks, check], check=True, timeout=60)


@pytest.mark.parametrize("first", ["plugdnn", "another library"])
def test_threads_work_after_fork(first):
    """Workers do not survive fork, whoever started them."""
    result = python(
        f"""
        import ctypes, os, signal
        import numpy as np

        def work():
            import plugdnn as dnn
            ones = np.ones((256, 256), np.float32)
            assert (dnn.matmul(ones, ones, threads=2, algo="onednn_like.*") == 256).all()

        if {first == "plugdnn"}:
            work()
        else:
            libc = ctypes.CDLL(None)
            {LOAD_OPENMP}
            openmp.GOMP_parallel(libc.getpid, None, 2, 0)
        for generation in range(2):
            if child := os.fork():
                status = os.waitpid(child, 0)[1]
                work()
                os._exit(status != 0)
            signal.alarm(60)
            work()
    """,
        **SPINNING,
    )
    assert result.returncode == 0, result.stderr


TEAMS = {
    "usual": {},
    "larger": {"OMP_NUM_THREADS": "9"},
    "limited": {"OMP_NUM_THREADS": "4", "OMP_THREAD_LIMIT": "2", "OMP_DYNAMIC": "true"},
    "small stacks": {"OMP_STACKSIZE": "32K"},
}


@pytest.mark.parametrize("team", TEAMS)
def test_any_openmp_team_gives_the_bits_of_one_thread(team):
    source = f"""
        {LOAD_OPENMP}
        from plugdnn import workloads

        for case in workloads.instances(workloads.load({list(LAYERS.values())}), "float32"):
            for limit in (None, 0):
                shared = case.plan(threads=3, workspace_limit=limit)
                alone, inputs = case.plan(threads=1, algo=shared.algo), case.inputs(shared)
                expected = alone(**inputs).numpy()
                openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
                assert (shared(**inputs).numpy() == expected).all()
    """
    result = python(source, **SPINNING | TEAMS[team])
    assert result.returncode == 0, result.stderr


def test_it_runs_inside_an_openmp_region():
    source = f"""
        {LOAD_OPENMP}
        import numpy as np, plugdnn as dnn

        ones, inside = np.ones((256, 256), np.float32), []
        plan = dnn.matmul.plan(ones, ones, threads=3)
        member = ctypes.CFUNCTYPE(None)(lambda: inside.append(bool((plan(ones) == 256).all())))
        openmp.GOMP_parallel(member, None, 2, 0)
        assert inside == [True, True]
    """
    result = python(source, **SPINNING)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_workers_do_not_inherit_the_cpu_to_which_openmp_pins_the_main_thread():
    source = f"""
        import os, pathlib
        allowed = os.sched_getaffinity(0)
        {LOAD_OPENMP}
        import numpy as np, plugdnn as dnn

        assert len(os.sched_getaffinity(0)) == 1
        ones = np.ones((256, 256), np.float32)
        dnn.matmul(ones, ones, threads=2)
        names = pathlib.Path("/proc/self/task").glob("*/comm")
        (worker,) = (int(name.parent.name) for name in names if name.read_text() == "plugdnn\\n")
        assert os.sched_getaffinity(worker) == allowed
    """
    result = python(source, OMP_PROC_BIND="close", OMP_PLACES="threads", OMP_NUM_THREADS="1")
    assert result.returncode == 0, result.stderr
