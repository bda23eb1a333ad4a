import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

import plugdnn as dnn
from core.toys import Toy
from plugdnn import workloads
from plugdnn.backend import Native

SMALL = 'g2mb3ic8oc12ih7kh3ph1n"small*2"'
FAULTY_PLUGIN = """
from plugdnn.backend import Reference, hookimpl

class Faulty(Reference):
    priority = 1000

    def __init__(self, name, launch):
        self.name, self.launch = name, launch

    def build(self, setup):
        kernel = super().build(setup)
        kernel.bind = lambda problem: self.launch
        return kernel

@hookimpl
def plugdnn_algos():
    yield Faulty("faulty.conv.idle", lambda *_: None)
    yield Faulty("faulty.conv.raises", lambda *_: 1 / 0)
"""


def test_algos_lists_and_filters(plugdnn):
    assert [a["name"] for a in plugdnn("algos", "--json").json] == [a.name for a in dnn.algos()]
    assert [a["name"] for a in plugdnn("algos", "REFERENCE.conv.*", "--json").json] == [
        "reference.conv.numpy"
    ]
    assert "generic.conv.group " in plugdnn("algos", "group").out


def test_plugins_reports_versions_and_devices(plugdnn):
    report = plugdnn("plugins", "--json").json
    assert {"name": "builtin", "version": dnn.__version__, "error": None} in report["plugins"]
    assert report["devices"][0]["name"] == "cpu"
    assert report["devices"][0]["hardware"] in plugdnn("plugins").out


def test_explain_ranks_and_objects(plugdnn):
    (result,) = plugdnn("explain", "ic4oc4ih5kh3", "--layout", "nhwc", "--json").json["results"]
    assert "reference.conv.numpy" in [candidate["algo"] for candidate in result["ranking"]]
    assert "groups; got 1" in result["objections"]["generic.conv.group"][0]
    assert "2x4x5x5 float32 NHWC" in result["text"]


@pytest.mark.parametrize(
    "qualifiers",
    [
        "--dtype float32 --dtype float16",
        "--dtype uint8 --layout NCHW --activation hardswish",
        "--dtype int4 --layout nChw8c --batch 1",
        "--direction backward_data",
        "--direction BWD_W --dtype bf16",
    ],
)
def test_check_passes(plugdnn, qualifiers):
    outcome = plugdnn("check", SMALL, "ic9oc5nfc", *qualifiers.split(), "--json")
    assert outcome.status == 0
    assert {r["layer"] for r in outcome.json["results"]} == {"small", "fc"}
    assert {r["status"] for r in outcome.json["results"]} == {"ok"}


@pytest.mark.parametrize("verb", ["check", "bench --all"])
def test_each_algorithm_runs_in_its_own_layouts_if_those_are_open(plugdnn, install, verb):
    install(
        Toy("toy.conv.last", Native({"x": "NHWC", "out": "NHWC"}), priority=70),
        Toy("toy.conv.first", Native({"x": "NCHW", "out": "NCHW"})),
        Toy("toy.conv.blocked", Native({"x": "NCHW4c", "out": "NCHW"})),
        Toy("toy.conv.inexact", Native({"x": "NCHW8c", "out": "NCHW"}), exact=False),
    )
    results = plugdnn(*verb.split(), SMALL, "--dtype", "int8", "--json").json["results"]
    ran = [result["algo"] for result in results if result["algo"].startswith("toy.")]
    assert {result["status"] for result in results} == {"ok"}
    expected = ["last", "blocked", "first", *["inexact"] * (verb == "check")]
    assert ran == [f"toy.conv.{name}" for name in expected]


@pytest.mark.parametrize("verb", ["check", "bench"])
def test_a_wrong_kernel_exits_1(tmp_path, verb):
    (tmp_path / "faulty.py").write_text(FAULTY_PLUGIN)
    (info := tmp_path / "faulty-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[plugdnn]\nfaulty = faulty\n")
    algos = ["--algo=faulty.conv.idle", "--algo=faulty.conv.raises", "--algo=reference.*"]
    done = subprocess.run(
        [sys.executable, "-m", "plugdnn", verb, SMALL, "--dtype=int8", *algos, "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True,
    )  # fmt: skip
    assert done.returncode == 1
    idle, raises, reference = json.loads(done.stdout)["results"]
    assert "values differ" in idle["reason"]
    assert "ZeroDivisionError" in raises["reason"]
    assert reference["status"] == "ok"


def test_bench_counts_repeats_and_draws(plugdnn, tmp_path):
    algos = ["--algo", "generic.conv.group", "--algo", "reference.*"]
    named = 'ic4oc4ih5kh1n"$\\cost$ [red]"'
    outcome = plugdnn("bench", SMALL, named, *algos, "--plot", tmp_path / "a.svg", "--json")
    grouped, first, skipped, second = outcome.json["results"]
    assert outcome.status == 0
    assert skipped["status"] == "skipped"
    assert first["operations"] == 2 * 3 * 12 * 7 * 7 * 4 * 9
    assert [total["seconds"] for total in outcome.json["totals"]] == pytest.approx(
        [2 * grouped["seconds"], 2 * first["seconds"] + second["seconds"]]
    )
    picture = (tmp_path / "a.svg").read_text()
    assert "$\\cost$ [red]" in picture
    assert "float32 generic.conv.group" in picture


def test_layers_have_one_sum_though_they_differ_in_dtype(plugdnn, monkeypatch):
    (layer,) = workloads.load(SMALL)
    layers = [layer, replace(layer, dtypes=(dnn.float16,) * 3)]
    monkeypatch.setattr(workloads, "load", lambda *_: layers)
    (total,) = plugdnn("bench", "layers", "--json").json["totals"]
    assert (total["dtype"], total["count"]) == ("mixed", 4)
    compared = plugdnn("bench", "layers", "--dtype=int8", "--dtype=float32", "--json")
    assert [total["dtype"] for total in compared.json["totals"]] == ["int8", "float32"]


def test_bench_prints_a_table_with_repeated_steps_counted(plugdnn):
    *_, header, row, total = plugdnn(
        "bench", SMALL, "--algo", "generic.conv.group"
    ).out.splitlines()
    assert header.split()[:3] == ["layer", "problem", "count"]
    assert row.split()[:4] == ["small", "g2mb3ic8oc12ih7kh3ph1", "2", "float32"]
    assert " x2" in row and total.startswith("sum of these layers")


def test_tuning_steers_later_plans_and_moves_between_caches(plugdnn, tmp_path):
    def best():
        return plugdnn("explain", SMALL, "--json").json["results"][0]["ranking"][0]

    assert not best()["tuned"]
    (tuned,) = plugdnn("tune", SMALL, "--json").json["results"]
    assert (best()["algo"], best()["tuned"]) == (tuned["algo"], True)

    stored = plugdnn("cache", "--json").json["results"]
    assert plugdnn("cache", "export", tmp_path / "a.json", "--json").json["exported"] == len(stored)
    assert plugdnn("cache", "clear", "--json").json["results"] == len(stored)
    assert not best()["tuned"]
    assert plugdnn("cache", "import", tmp_path / "a.json", "--json").json["added"] == len(stored)
    assert plugdnn("cache", "--json").json["results"] == stored
    assert best()["tuned"]


def test_ctrl_c_ends_tuning_quietly_and_keeps_the_finished_layers(plugdnn):
    script = """if True:
        import os, signal, sys
        from plugdnn import backend, cli
        cpu, seconds = backend.get_device("cpu"), backend.get_device("cpu").seconds

        def interrupted(runs):
            if any("inside" not in result.options for result in backend.tuning_results()):
                os.kill(os.getpid(), signal.SIGINT)
            return seconds(runs)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        cpu.seconds = interrupted
        cli.main(["tune", "mb1ic4oc4", "mb1ic4oc8", "--algo", "reference.*"])
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    (kept,) = plugdnn("cache", "--json").json["results"]
    assert "out: 1x4 " in kept["problem"]


def export(path, *results, version=1):
    key = {"device": "d", "versions": "v", "options": "o"}
    entries = [key | {"problem": p, "algo": a, "seconds": s} for p, a, s in results]
    path.write_text(
        json.dumps({"format": "plugdnn-tuning", "version": version, "results": entries})
    )
    return path


def test_import_keeps_the_faster_result(plugdnn, tmp_path):
    plugdnn("cache", "import", export(tmp_path / "a", ("p", "a", 2), ("q'; --", "a", 2)))
    other = export(tmp_path / "b", ("p", "b", 1), ("q'; --", "b", 3), ("r", "b", 1))
    counts = plugdnn("cache", "--json", "import", other).json
    assert counts == {"added": 1, "replaced": 1, "passed_over": 1}
    stored = {r["problem"]: r["algo"] for r in plugdnn("cache", "--json").json["results"]}
    assert stored == {"p": "b", "q'; --": "a", "r": "b"}


def test_a_bad_import_changes_nothing(plugdnn, tmp_path):
    good = export(tmp_path / "good", ("p", "a", 1))
    (tmp_path / "text").write_text("hello")
    for bad, cause in [
        (export(tmp_path / "newer", version=2), "format version 2"),
        (export(tmp_path / "damaged", ("p", "a", 1), ("q", None, 1)), "result 2 is damaged"),
        (tmp_path / "text", "not JSON"),
        (tmp_path / "missing", "No such file"),
    ]:
        outcome = plugdnn("cache", "import", good, bad)
        assert outcome.status == 2
        assert cause in outcome.err
    assert plugdnn("cache", "--json").json["results"] == []


def test_an_export_loses_nothing(plugdnn, tmp_path):
    (tmp_path / "notes").write_text("# plugdnn-tuning notes")
    carried = export(tmp_path / "carried", ("p", "a", 1))
    before = {path: path.read_text() for path in (carried, tmp_path / "notes")}
    plugdnn("cache", "import", export(tmp_path / "other", ("q", "a", 1)))
    assert "would lose 1 results" in plugdnn("cache", "export", carried).err
    assert "not an export" in plugdnn("cache", "export", tmp_path / "notes").err
    assert {path: path.read_text() for path in before} == before

    plugdnn("cache", "import", carried)
    assert plugdnn("cache", "export", carried).status == 0
    assert len(json.loads(carried.read_text())["results"]) == 2
    assert plugdnn("cache", "export", "-").json == json.loads(carried.read_text())


def test_the_cache_verbs_spare_other_files(plugdnn, cache_dir):
    for name in ("builtin-v1/kernel", "thesis-v2/draft", "tuning-v1.notes"):
        (cache_dir / name).parent.mkdir(parents=True, exist_ok=True)
        (cache_dir / name).write_text("precious")
    assert plugdnn("cache", "clear", "--json").json == {"results": 0, "kernels": 1}
    assert plugdnn("cache", "export", cache_dir / "tuning-v1.notes").status == 2
    assert [path.read_text() for path in cache_dir.rglob("*") if path.is_file()] == ["precious"] * 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["bench", "resnet5"], "built-in networks"),
        (["bench", SMALL, "--dtype", "int7"], "'int7' is not a dtype"),
        (["bench", SMALL, "--plot", "a.txt"], ".png, .svg, .pdf"),
        (["check", SMALL, "--direction", "up"], "no direction 'up'"),
        (["check", SMALL, "--direction", "bwd_d", "--dtype", "int8"], "gradients take floats"),
        (["check", SMALL, "--algo", "nope"], "no conv algorithm matches"),
        (["explain", SMALL, "--algo", "nope"], "no conv algorithm matches"),
        (["explain", SMALL, "--device", "tpu"], "device 'tpu'"),
        (["explain", SMALL, "--layout", "NCHWQ"], "NCHWQ"),
        (["tune", "ic8oc8ih999999kh3"], "Check the sizes"),
    ],
)
def test_bad_input_exits_2_with_its_cause(plugdnn, arguments, cause):
    outcome = plugdnn(*arguments)
    assert outcome.status == 2
    assert cause in outcome.err


@pytest.mark.gpu
def test_check_and_bench_on_a_gpu(plugdnn):
    arguments = ["mb4ic64oc64ih14kh3ph1", "--device", "cuda", "--dtype", "int8", "--json"]
    assert plugdnn("check", *arguments).json["counts"]["failed"] == 0
    (result,) = plugdnn("bench", *arguments).json["results"]
    assert result["status"] == "ok"
    assert result["seconds"] > 0
