"""The tuning cache: its formats, and all that can go wrong with its file."""

import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import CHANNELS_LAST, Toy, assert_same, python, quantised
from plugdnn.backend import TuningResult, store_tuning_results, tuning_file, tuning_results
from plugdnn.builtin import cpu
from plugdnn.cli import main
from plugdnn.tuning import store

X, W = np.ones((2, 4, 5, 5), np.float32), np.ones((6, 4, 3, 3), np.float32)
SLOW = 0.02
RESULT = TuningResult("device", "versions", "options", "problem", "algo", 1.0)
SAMPLES = Path(__file__).with_name("samples")
pytestmark = pytest.mark.usefixtures("toy_clock")


@pytest.fixture
def toy(install):
    return install(Toy(delays={"guess": SLOW, "best": 0}))


def chosen(**options):
    return dnn.conv.plan(X, W, **options).algo.rpartition(":")[2]


@pytest.fixture
def sample_plans(install, rng, monkeypatch):
    """Plans each of the problems whose results the samples hold, and gives the toys' variants."""
    monkeypatch.setattr(cpu.Cpu, "description", property(lambda self: "a sample CPU"))
    operators = ("conv", "conv_transpose", "conv_backward_weights", "matmul", "relayout")
    delays = {"guess": SLOW, "best": 0}
    install(*(Toy(f"toy.{name}.plain", delays=delays) for name in operators))
    xq = quantised(rng, X.shape, dnn.quint8(0.1, 3), "NHWC")
    wq = quantised(rng, W.shape, dnn.qint8([1, 2, 3, 4, 5, 6]))
    y, tail = np.ones((2, 6, 3, 3), np.float32), [dnn.Binary("mul", X[0, 0, 0, :1]), "gelu"]
    calls = [
        (dnn.conv, (xq, wq), {"padding": 1, "activation": "relu6", "algo": "toy.*"}),
        (dnn.conv, (X[..., ::2], W), {"post_ops": tail, "flip": True, "workspace_limit": 99}),
        (dnn.conv, (dnn.relayout(X, "NCHW4"), W), {"out_dtype": dnn.qint4(1), "exact": False}),
        (dnn.conv_transpose, (y, W), {"stride": 2, "groups": 2, "allow_tf32": True}),
        (dnn.conv_backward_weights, (X, y, W.shape), {"with_bias": True}),
        (dnn.matmul, (X, dnn.Spec((5, 3), "float32", "NC")), {"accumulation": "relaxed"}),
        (dnn.relayout, (X, "NHWC"), {"dtype": dnn.bfloat16, "reproducible": False}),
    ]

    def plan_all(**options):
        plans = (op.plan(*args, **kwargs, threads=2, **options) for op, args, kwargs in calls)
        return {step.rpartition(":")[2] for plan in plans for step in plan.steps if "toy" in step}

    return plan_all


def command(*arguments):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["cache", *map(str, arguments)])


# Never regenerate a sample. A new format gets a new version, and a sample beside the old ones.
@pytest.mark.parametrize("sample", ["tuning-v1.sqlite", "tuning-v1.json"])
def test_what_the_first_release_stored_still_steers_plans(sample, sample_plans, cache_dir):
    assert sample_plans() == {"guess"}
    if sample.endswith("json"):
        command("import", SAMPLES / sample)
    else:
        cache_dir.mkdir()
        shutil.copy(SAMPLES / sample, cache_dir)
    assert sample_plans() == {"best"}


def test_what_is_stored_today_is_what_the_samples_hold(sample_plans, tmp_path):
    def contents(path):
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            queries = "PRAGMA user_version", "PRAGMA table_info(results)", "SELECT * FROM results"
            return [sorted(database.execute(query)) for query in queries]

    sample_plans(strategy="profile")
    command("export", tmp_path / "export")
    assert contents(tuning_file()) == contents(SAMPLES / tuning_file().name)
    exports = (path.read_text() for path in (tmp_path / "export", SAMPLES / "tuning-v1.json"))
    assert json.loads(next(exports)) == json.loads(next(exports))


def test_results_outlive_the_process(cache_dir):
    script = """
        import sys, numpy as np, plugdnn as dnn
        x, w = np.ones((2, 8), "f"), np.ones((4, 8), "f")
        dnn.inner_product.plan(x, w, strategy=sys.argv[1])
        print(dnn.inner_product.explain(x, w).ranking[0].tuned)
    """
    python(script, "profile")
    assert python(script, "heuristic") == "True"


def scribble(path, seed):
    rng, content = random.Random(seed), bytearray(path.read_bytes())
    for start in range(0, len(content), 4096):  # Each page's header, and its last rows.
        for place in (rng.randrange(120), 4095 - rng.randrange(300)):
            content[start + place] = (
                rng.randrange(256) if rng.random() < 0.5 else content[start + place]
            )
    path.write_bytes(content)


def another_table(path):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("DROP TABLE results; CREATE TABLE results (other)")


DAMAGE = {
    "garbage": lambda path: path.write_bytes(b"not a database" * 100),
    "cut short": lambda path: os.truncate(path, 5000),
    "empty": lambda path: os.truncate(path, 0),
    "another table": another_table,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_replaced(damage, toy):
    chosen(strategy="profile")
    DAMAGE[damage](tuning_file())
    assert (chosen(), chosen(strategy="profile"), chosen()) == ("guess", "best", "best")


def test_no_damage_costs_a_result(toy):
    chosen(strategy="profile")
    sound = tuning_file().read_bytes()
    for seed in range(40):
        tuning_file().write_bytes(sound)
        scribble(tuning_file(), seed)
        assert (dnn.conv.plan(X, W)(X) == 36).all()
        assert chosen(strategy="profile") == "best"


def test_a_value_of_another_type_is_passed_over(toy):
    chosen(strategy="profile")
    with closing(sqlite3.connect(tuning_file(), isolation_level=None)) as database:
        database.execute("UPDATE results SET seconds = x'ff'")
    assert not tuning_results() and (chosen(), chosen(strategy="profile")) == ("guess", "best")


def test_a_stuck_writer_is_waited_for_once(install, monkeypatch):
    install(Toy(form=CHANNELS_LAST))
    assert store_tuning_results([RESULT])
    waits, connect = [], sqlite3.connect
    with closing(connect(tuning_file(), isolation_level=None)) as stuck:
        stuck.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(store, "_LOCK_WAIT_SECONDS", 0)
        monkeypatch.setattr(sqlite3, "connect", lambda *a, **k: waits.append(a) or connect(*a, **k))
        assert len(dnn.conv.plan(X, W).steps) > 2 and len(waits) == 1


def test_a_user_with_no_home_folder(toy, monkeypatch, tmp_path):
    def unknown(uid):
        raise KeyError(uid)

    for variable in ("PLUGDNN_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    monkeypatch.chdir(tmp_path)
    assert chosen() == "guess" and chosen(strategy="profile") == "best"


def test_a_write_that_runs_out_of_space_loses_nothing(cache_dir):
    script = """
        import resource
        from plugdnn.backend import *
        assert store_tuning_results([first := TuningResult("d", "v", "o", "p", "a", 1.0)])
        resource.setrlimit(resource.RLIMIT_FSIZE, (tuning_file().stat().st_size + 5000, -1))
        print(store_tuning_results([first._replace(problem=str(n) * 999) for n in range(99)]))
    """
    assert python(script) == "False"
    assert [result.problem for result in tuning_results()] == ["p"]


def test_a_bad_result_does_not_spoil_the_cache(cache_dir):
    assert store_tuning_results([RESULT])
    assert not store_tuning_results([RESULT._replace(algo="new"), RESULT._replace(seconds=np.nan)])
    assert tuning_results() == [RESULT]


@pytest.mark.parametrize("obstacle", ["folder is a file", "file is a folder", "read-only", "full"])
def test_a_cache_that_cannot_be_written_costs_only_time(
    obstacle, toy, cache_dir, monkeypatch, caplog
):
    connect = sqlite3.connect

    def full(path, **options):
        database = connect(path, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    def read_only(path, **options):  # Permissions would not stop root.
        return connect(f"{path.as_uri()}?mode=ro", uri=True, **options)

    if obstacle == "folder is a file":
        cache_dir.touch()
    elif obstacle == "file is a folder":
        tuning_file().mkdir(parents=True)
    elif obstacle == "read-only":
        chosen(strategy="profile", padding=1)
        monkeypatch.setattr(sqlite3, "connect", read_only)
        assert chosen(padding=1) == "best"
    else:
        monkeypatch.setattr(sqlite3, "connect", full)
    plan = dnn.conv.plan(X, W, strategy="profile")
    assert plan.algo.endswith("best") and chosen() == "guess" and "cannot be written" in caplog.text
    assert_same(plan(X), dnn.conv(X, W))


WRITER = """
import itertools, sys, time
from plugdnn.backend import Buffer, TuningResult, store_tuning_results
for turn in itertools.count():
    rows = [TuningResult(sys.argv[1], str(turn), str(n), "p" * 2000, "a", 1.0) for n in range(20)]
    assert store_tuning_results(rows)
    print(turn, flush=True)
    time.sleep(0.002)  # SQLite has no queue, so a writer that never rests starves the others.
"""


def test_concurrent_and_killed_writers_lose_nothing(cache_dir):
    cache_dir.mkdir()
    DAMAGE["garbage"](tuning_file())  # They all set out to mend it, too.
    command = [sys.executable, "-c", WRITER]
    writers = {n: subprocess.Popen([*command, n], stdout=subprocess.PIPE, text=True) for n in "abc"}
    confirmed = set()
    try:
        for name, writer in writers.items():
            turns = [writer.stdout.readline().strip() for _ in range(3)]
            writer.kill()
            confirmed |= {(name, turn) for turn in turns + writer.communicate()[0].split()}
            assert writer.returncode == -signal.SIGKILL
    finally:
        for writer in writers.values():
            writer.kill()
    stored = [result[:2] for result in tuning_results()]
    assert confirmed <= set(stored) and len(stored) == 20 * len(set(stored))
    assert store_tuning_results([RESULT])
