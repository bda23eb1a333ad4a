"""Which algorithm runs, and the account that is given of it."""

import random
import threading
import warnings
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import CHANNELS_LAST, Toy, assert_same, channels_last, quantised
from plugdnn.backend import Native, last_resort
from plugdnn.extension.cpus import cpu_quota
from plugdnn.extension.registry import registry

X, W = np.ones((2, 4, 5, 5), np.float32), np.ones((6, 4, 3, 3), np.float32)
X8, W8 = X.astype(np.int8), W.astype(np.int8)
REFERENCE = "reference.conv.numpy"


def chosen(x=X, w=W, **options):
    return dnn.conv.plan(x, w, **options).algo


@pytest.mark.parametrize("order", [1, -1])
def test_priority_decides_and_then_the_name(install, order):
    toys = [Toy("toy.conv.b", priority=60), Toy("toy.conv.a", priority=60), Toy("toy.conv.0")]
    for toy in toys[::order]:
        install(toy, name=toy.name)
    assert chosen() == "toy.conv.a"
    names = [record.name for record in dnn.conv.algos(X, W)]
    assert names == ["toy.conv.a", "toy.conv.b", "toy.conv.0", REFERENCE]


def test_explain_gives_the_ranking_and_every_objection(install):
    install(
        Toy("toy.conv.tiles", delays={"small": 0, "large": 0}, scratch=32),
        Toy(
            "toy.conv.picky",
            CHANNELS_LAST,
            lambda conv: f"needs 8 channels; got {conv.in_channels}",
        ),
        Toy("toy.conv.absent", unavailable=lambda: "needs a quantum computer"),
        Toy("toy.conv.elsewhere", device="tpu"),
    )
    explanation = dnn.conv.explain(X, W)
    best = explanation.ranking[0]
    assert (best.algo, best.workspace_bytes) == ("toy.conv.tiles:small", 64)
    assert best.variants == ("toy.conv.tiles:small", "toy.conv.tiles:large")
    listed = {candidate.info.name for candidate in explanation.ranking} | set(
        explanation.objections
    )
    assert listed == {record.name for record in dnn.algos() if record.operator == "conv"}
    for sentence in (
        "1. toy.conv.tiles:small",
        "toy.conv.picky: needs 8 channels; got 4; needs x dense in NHWC; got NCHW",
        "toy.conv.absent: needs a quantum computer",
        "toy.conv.elsewhere: runs on tpu; the data is on cpu",
    ):
        assert sentence in explanation


def test_an_algorithm_that_cannot_win_is_asked_nothing_costly(install):
    def costly(problem, context):
        raise AssertionError("asked for its variants")

    install(
        Toy("toy.conv.top", priority=90, objects=lambda problem: "never"),
        Toy("toy.conv.modest", priority=80, rank=lambda problem, context: 30, variants=costly),
        Toy("toy.conv.last", CHANNELS_LAST, priority=60),
        Toy("toy.conv.vendor", priority=54, variants=costly),
        Toy("toy.conv.vendor_last", CHANNELS_LAST, priority=59, variants=costly),
    )
    assert chosen(activation="relu") == "generic.conv.relayout:toy.conv.last"
    assert chosen(dnn.Spec(X.shape, "float32"), dnn.Spec(W.shape, "float32")) == "toy.conv.last"


@pytest.mark.parametrize("seed", range(30))
def test_a_plan_runs_what_explain_ranks_first(install, seed):
    pick = random.Random(seed).choice
    objections = [
        None,
        lambda conv: conv.post_ops and "no tail",
        lambda conv: conv.window.groups > 1 and "no groups",
        lambda conv: conv.x.dtype != "float32" and "only float32",
    ]
    for index in range(4):
        form, priority = pick([None, CHANNELS_LAST]), pick([20, 45, 50, 55, 60, 70])
        toy = Toy(f"toy.conv.{index}", form, pick(objections), priority=priority)
        install(toy, name=toy.name)
    call = {"x": X.astype("f2"), "w": W[:, :2].astype("f2"), "groups": 2, "activation": "relu"}
    best, plan = dnn.conv.explain(**call).ranking[0], dnn.conv.plan(**call)
    assert best.algo == plan.algo and set(plan.steps) <= set(best.steps)


def test_an_algorithm_says_why_it_offers_no_variant(install):
    class Vendor(Toy):
        def variant_objections(self, problem, variant, context):
            yield "has no engine for this"

    install(Vendor(variants=lambda problem, context: []))
    assert dnn.conv.explain(X, W).objections["toy.conv.plain"] == ["has no engine for this"]


@pytest.mark.parametrize("returned", [None, "needs a full moon"])
def test_objections_that_are_returned_are_blamed_on_their_algorithm(install, returned):
    install(Toy(objections=lambda problem, context: returned))
    with pytest.raises(TypeError, match=r"toy.conv.plain's objections\(\) must yield"):
        chosen()


def test_records(install):
    install(Toy(summary="A toy", exact=False, unavailable=lambda: "no such CPU"))
    (record,) = [record for record in dnn.algos() if record.plugin == "toy"]
    assert vars(record) == {
        "name": "toy.conv.plain", "operator": "conv", "plugin": "toy", "summary": "A toy",
        "reproducible": True, "exact": False, "unavailable": "no such CPU",
    }  # fmt: skip


def test_a_named_algorithm_runs_or_its_objections_are_raised(install):
    install(Toy(delays={"a": 0, "b": 0}), Toy("toy.conv.last", CHANNELS_LAST, priority=40))
    assert chosen(algo="reference.*") == REFERENCE
    assert chosen(algo=" TOY.conv.pl*:b ") == "toy.conv.plain:b"
    with pytest.raises(dnn.NoAlgorithmError, match="no variant 'c' here; it offers a, b"):
        chosen(algo="toy.conv.plain:c")
    with pytest.raises(dnn.NoAlgorithmError, match="needs x dense in NHWC") as raised:
        chosen(algo="toy.conv.last")
    wrapped = "generic.conv.relayout:toy.conv.last"
    assert f"algo={wrapped!r}" in str(raised.value) and chosen(algo=wrapped) == wrapped


def test_a_plans_algo_selects_the_same_kernel_again(install):
    install(Toy(form=CHANNELS_LAST, delays={"a": 0, "b": 0}))
    for algo in (None, "generic.conv.relayout:toy.conv.plain:b"):
        plan = dnn.conv.plan(X, W, algo=algo)
        assert f"toy.conv.plain:{'b' if algo else 'a'}" in plan.steps
        assert dnn.conv.plan(X, W, algo=plan.algo).steps == plan.steps


def test_names_from_a_ranking_select_again_when_layouts_are_left_open(install):
    def tiles(problem, context):
        return ["last" if problem.x.is_dense_in("NHWC") else "first"]

    install(
        Toy("toy.conv.last", replace(CHANNELS_LAST, in_channels=8), priority=70),
        Toy("toy.conv.first", Native({"x": "NCHW", "out": "NCHW"})),
        Toy("toy.conv.either", delays={"last": 0, "first": 0}, variants=tiles),
    )
    x = dnn.Spec(X.shape, "float32")
    best = dnn.conv.plan(x, W)
    again = dnn.conv.plan(x, W, algo=best.algo)
    assert best.algo == "generic.conv.relayout:toy.conv.last" and best.inputs["x"].layout == "NHWC"
    assert (again.steps, again.inputs, again.output) == (best.steps, best.inputs, best.output)
    labels = [label for each in dnn.conv.explain(x, W).ranking for label in each.variants]
    assert {"toy.conv.either:last", "generic.conv.relayout:toy.conv.first"} <= set(labels)
    assert [chosen(x, algo=label) for label in labels] == labels


def test_an_inexact_algorithm_must_be_admitted_for_integers(install):
    name = install(Toy(exact=False)).name
    assert chosen() == name
    assert chosen(X8, W8) == REFERENCE
    assert chosen(X8, W8, exact=False) == chosen(X8, W8, algo=name) == name
    with pytest.raises(dnn.NoAlgorithmError, match="exact=False"):
        chosen(X8, W8, algo="toy.*")


def test_an_irreproducible_algorithm_must_be_admitted(install):
    name = install(Toy(reproducible=False)).name
    assert (chosen(), chosen(reproducible=False)) == (REFERENCE, name)


def test_the_workspace_limit_counts_wrappers_and_their_children(install):
    install(Toy(form=CHANNELS_LAST, scratch=500))
    needed = dnn.conv.plan(X, W).workspace_bytes
    assert needed >= X.nbytes + 2 * 6 * 3 * 3 * 4 + 1000
    assert "toy.conv.plain" in dnn.conv.plan(X, W, workspace_limit=needed).steps
    assert chosen(workspace_limit=needed - 1) == REFERENCE
    objections = dnn.conv.explain(
        channels_last(X), channels_last(W), workspace_limit=999
    ).objections
    assert objections["toy.conv.plain"] == [
        "needs 1000 bytes of workspace; workspace_limit leaves 999"
    ]


def test_options_for_a_block(install):
    toy, elsewhere = install(Toy()), []
    with dnn.options(algo="reference.*"):
        with dnn.options(threads=3) as inner:
            assert (inner.algo, inner.threads) == ("reference.*", 3)
        assert (chosen(), chosen(algo=None)) == (REFERENCE, toy.name)
        dnn.conv(X, W)
        thread = threading.Thread(target=lambda: elsewhere.append(chosen()))
        thread.start(), thread.join()
    assert toy.launches == 0 and elsewhere == [toy.name]
    dnn.conv(X, W)
    assert toy.launches == 1


def test_threads_come_from_the_keyword_the_environment_or_the_cpus(install, monkeypatch, tmp_path):
    toy = install(Toy())

    def threads(**options):
        chosen(**options)
        return toy.built[-1].context.options.threads

    monkeypatch.delenv("PLUGDNN_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: {0, 2, 4})
    monkeypatch.setattr("plugdnn.extension.cpus._QUOTA_FILE", quota := tmp_path / "cpu.max")
    monkeypatch.setattr("plugdnn.extension.options.cpu_quota", cpu_quota.__wrapped__)
    assert threads() == 3
    for microseconds, expected in [("max", 3), (800000, 3), (150000, 2), (1000, 1)]:
        quota.write_text(f"{microseconds} 100000\n")
        assert threads() == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "5,2")
    assert threads() == 5
    monkeypatch.setenv("PLUGDNN_NUM_THREADS", " 7 ")
    assert (threads(), threads(threads=2)) == (7, 2)
    monkeypatch.setenv("PLUGDNN_NUM_THREADS", "many")
    with pytest.raises(dnn.ArgumentError, match=r"PLUGDNN_NUM_THREADS.*'many'"):
        threads()


def test_the_reference_says_once_why_it_runs_a_large_problem(install):
    install(Toy(objects=lambda problem: "needs a full moon"))
    x, w = np.ones((1, 32, 40, 40), np.float32), np.ones((32, 32, 3, 3), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen(), chosen(x, w, algo="reference.*")
        assert not caught
        dnn.conv(x, w), dnn.conv(x, w, padding=1)
    (warning,) = caught
    assert warning.category is dnn.PerformanceWarning and warning.filename == __file__
    assert "toy.conv.plain needs a full moon" in str(warning.message)


def test_any_last_resort_warns_once_and_can_be_foreseen(install):
    toy = install(Toy(last_resort=True, form=CHANNELS_LAST))
    x, w = np.ones((1, 32, 40, 40), np.float32), np.ones((32, 32, 3, 3), np.float32)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert last_resort("conv", dnn.Spec(x.shape, "float32"), w) == toy.name
        assert not caught and not toy.built
        dnn.conv.plan(x, w), dnn.conv.plan(x, w, padding=1)
    (warning,) = caught
    assert f"last resort {toy.name}" in str(warning.message) and warning.filename == __file__
    install(Toy("quick.conv.plain", priority=90), name="quick")
    assert last_resort("conv", x, w) is None


def test_a_plan_fits_the_workspace_that_it_is_given(install):
    hungry = Toy("toy.conv.hungry", priority=90, scratch=64)
    install(hungry, lean := Toy())
    for nbytes, expected in [(128, hungry), (127, lean)]:
        given = {"workspace": np.empty(nbytes, np.uint8)}
        plan = dnn.conv.plan(X, W, **given)
        assert plan.algo == dnn.conv.algos(X, W, **given)[0].name == expected.name
        assert_same(plan(X, **given), dnn.conv(X, W))
    assert chosen(workspace=np.empty(128, np.uint8), workspace_limit=0) == lean.name
    with pytest.raises(dnn.DTypeError, match="workspace must be"):
        chosen(workspace=128)


def test_a_plain_call_is_planned_once_and_reads_its_weights_anew(install):
    toy, w = install(Toy()), W.copy()
    first = dnn.conv(X, w)
    w *= 2
    assert_same(dnn.conv(X.copy(), w), 2 * first)
    assert (len(toy.built), len(toy.bound), toy.launches) == (1, 1, 2)


def test_plain_calls_that_differ_only_in_an_arrays_values(install):
    for stride in (1, 2):
        assert dnn.conv(X, W, stride=np.array([stride])).shape[2] == 4 - stride


def test_a_plain_call_finds_tensors_in_subclasses_of_lists_and_steps(install):
    class Gain(dnn.Binary):
        pass

    Steps = namedtuple("Steps", "gain activation")
    for gain in np.float32([[2], [3]]):
        result = dnn.conv(X, W, post_ops=Steps(Gain("mul", gain), "relu"))
        assert_same(result, gain * dnn.conv(X, W))


def test_a_plain_call_with_other_activation_scales_builds_nothing(install, rng):
    toy = install(Toy())
    x, w = quantised(rng, X.shape, dnn.quint8(0.1, 3)), quantised(rng, W.shape, dnn.qint8(0.1))
    for scale, weight_scale, built in [(0.1, 0.1, 1), (0.2, 0.1, 1), (0.3, 0.1, 1), (0.3, 0.2, 2)]:
        x = dnn.Tensor(x.array, dtype=dnn.quint8(scale, round(100 * scale)))
        w = dnn.Tensor(w.array, dtype=dnn.qint8(weight_scale))
        y = dnn.conv(x, w, out_dtype=dnn.qint8(99 * scale))
        assert_same(y, dnn.conv(x, w, out_dtype=y.dtype, algo="reference.*"))
        assert len(toy.built) == built


def test_a_table_of_scales_may_be_built_into_a_kernel(install):
    toy = install(Toy("toy.relayout.plain"))
    for scales in ([1] * len(X), [2] * len(X)):
        dnn.relayout(X, dtype=dnn.qint8(scales))
    assert len(toy.built) == 2


LARGE = np.ones((1, 32, 40, 40), np.float32), np.ones((32, 32, 3, 3), np.float32)


def test_the_warning_blames_the_workspace_limit_if_that_is_the_cause(install):
    install(Toy(form=CHANNELS_LAST))
    with pytest.warns(
        dnn.PerformanceWarning, match=r"workspace_limit=9 rules out .*toy.conv.plain"
    ):
        dnn.conv.plan(*LARGE, workspace_limit=9)


def test_the_warning_blames_a_failed_tuning_if_that_is_the_cause(install):
    install(Toy(faults={"": "wrong"}))
    with pytest.warns(dnn.PerformanceWarning, match="toy.conv.plain failed or was slower"):
        dnn.conv.plan(*LARGE, strategy="profile")


def test_the_warning_names_a_plugin_that_failed_to_load(install):
    registry().load("fast", "1", lambda: 1 / 0)
    with pytest.warns(dnn.PerformanceWarning, match="No installed plugin.*fast failed: ZeroDiv"):
        dnn.conv.plan(*LARGE)
