"""dnn.tune, alone and over executors."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import distributed
import numpy as np
import pytest

import plugdnn as dnn
from core.toys import Toy
from plugdnn import workloads
from plugdnn.backend import tuning_results
from plugdnn.builtin import cpu
from plugdnn.workloads import tuning

LAYERS = ["mb1ic4oc4ih6kh3ph1", "mb1ic4oc8ih6kh1", "mb2ic8oc4ih5kh3", "mb1ic3oc5ih4kh2"]


def is_tuned(layer, **qualifiers):
    (case,) = workloads.instances(workloads.load(layer), **qualifiers)
    return case.explain().ranking[0].tuned


@pytest.fixture
def toy(install, monkeypatch):
    monkeypatch.setattr(cpu, "_TIMING_SECONDS", 0)
    return install(Toy(delays={"a": 0, "b": 0}))


def test_without_an_executor(toy):
    tuned = dnn.tune(LAYERS[:2], dtype="int8")
    assert [record.layer for record in tuned] == LAYERS[:2]
    assert all(record.algo in record.steps and record.seconds > 0 for record in tuned)
    assert is_tuned(LAYERS[0], dtype="int8") and not is_tuned(LAYERS[0])
    toy.launches = 0
    assert dnn.tune(LAYERS[:2], dtype="int8") == tuned and toy.launches == 0


def test_threads_take_turns_and_obey_the_callers_options(toy, monkeypatch):
    timing, company = [], []

    def seconds(self, runs):
        timing.append(runs)
        time.sleep(0.02)
        company.append(len(timing))
        timing.remove(runs)
        return 1.0

    monkeypatch.setattr(cpu.Cpu, "seconds", seconds)
    with ThreadPoolExecutor(4) as pool, dnn.options(algo="toy.*:b"):
        tuned = dnn.tune(LAYERS, executor=pool)
    assert {record.algo for record in tuned} == {"toy.conv.plain:b"} and company == [1] * 4


def test_a_layer_that_fails_loses_no_other(toy):
    toy.objects = lambda conv: conv.out_channels == 8 and "dislikes 8 channels"
    with ThreadPoolExecutor(1) as pool, pytest.raises(dnn.NoAlgorithmError, match=LAYERS[1]):
        dnn.tune(LAYERS, executor=pool, algo="toy.*")
    assert len(tuning_results()) == 3


def test_a_cache_that_cannot_be_written_is_reported(toy, cache_dir):
    cache_dir.touch()
    with pytest.warns(dnn.PerformanceWarning, match="PLUGDNN_CACHE_DIR"):
        assert len(dnn.tune(LAYERS[0])) == 1


def test_workers_take_turns_where_no_folder_can_be_written(toy, monkeypatch, tmp_path):
    (blocked := tmp_path / "not a folder").touch()
    monkeypatch.setattr("plugdnn.tuning.distributed._LOCK_FOLDERS", (blocked, tmp_path))
    assert dnn.tune(LAYERS[0]) and list(tmp_path.glob("*.lock"))
    monkeypatch.setattr("plugdnn.tuning.distributed._LOCK_FOLDERS", (blocked,))
    test_threads_take_turns_and_obey_the_callers_options(toy, monkeypatch)


def test_what_is_not_an_executor():
    with pytest.raises(dnn.ArgumentError, match=r"got int.*get_executor"):
        dnn.tune(LAYERS, executor=4)


def test_on_a_dask_cluster(cache_dir, tmp_path):
    def as_if_on_its_own_machine(folder):
        """With its own cache and default threads. It logs when it times something."""
        os.environ |= {"PLUGDNN_CACHE_DIR": f"{folder}/{os.getpid()}", "PLUGDNN_NUM_THREADS": "7"}

        def seconds(self, runs):
            start = time.monotonic()
            time.sleep(0.03)
            with open(f"{folder}/log", "a") as log:
                print(start, time.monotonic(), os.getpid(), file=log)
            return 1.0

        cpu.Cpu.seconds = seconds

    settings = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(as_if_on_its_own_machine, str(tmp_path))
        tuned = dnn.tune(LAYERS, executor=client.get_executor(), layout="NCHW4c")
    assert [record.layer for record in tuned] == LAYERS
    for layer, record in zip(LAYERS, tuned, strict=True):
        (case,) = workloads.instances(workloads.load(layer), layout="NCHW4c")
        assert case.explain().ranking[0].tuned and tuple(case.plan().steps) == record.steps
    lines = (tmp_path / "log").read_text().splitlines()
    starts, ends, workers = zip(*sorted([*map(float, line.split())] for line in lines), strict=True)
    assert len(set(workers)) == 2
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))


@pytest.mark.parametrize(
    "argument", ["workload", "dtype", "layout", "batch", "direction", "device"]
)
def test_any_value_for_any_argument_raises_only_our_errors(argument, toy):
    for value in (None, -1, 2.5, "2", b"x", [None], object(), int, dnn.qint8, dnn.qint8(0.1)):
        with suppress(dnn.Error):
            dnn.tune(**{"workload": LAYERS[3], "algo": "toy.*", argument: value})


def test_plain_calls_take_up_what_other_processes_tuned(toy, monkeypatch):
    dnn.conv(ones := np.ones((1, 1, 1), np.float32), ones)
    monkeypatch.setattr(tuning, "_tune_one", lambda case, terms: (None, []))
    dnn.tune(LAYERS[0]), dnn.conv(ones, ones)
    assert len(toy.built) == 2
