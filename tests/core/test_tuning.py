"""The tuner."""

import ctypes

import numpy as np
import pytest

import plugdnn as dnn
from core.toys import CHANNELS_LAST, Toy, quantised
from plugdnn.backend import Buffer, tuning_results
from plugdnn.builtin import cpu
from plugdnn.extension import registry

X, W = np.ones((2, 4, 5, 5), np.float32), np.ones((6, 4, 3, 3), np.float32)
SLOW = 0.02
pytestmark = pytest.mark.usefixtures("toy_clock")


@pytest.fixture
def toy(install):
    return install(Toy(delays={"guess": SLOW, "best": 0, "third": SLOW}))


def chosen(x=X, w=W, **options):
    return dnn.conv.plan(x, w, **options).algo.rpartition(":")[2]


def test_the_fastest_is_stored_and_then_used_without_measuring(toy):
    assert (chosen(), chosen(strategy="profile")) == ("guess", "best")
    toy.launches = 0
    assert chosen() == chosen(strategy="profile") == "best" and toy.launches == 0
    assert "toy.conv.plain:best  (fastest when tuned" in dnn.conv.explain(X, W)


def test_a_plain_call_takes_up_a_later_tuning(toy):
    dnn.conv(X, W), dnn.conv(X, W, strategy="profile")
    toy.built.clear()
    dnn.conv(X, W), dnn.conv(X, W, strategy="profile")
    assert [setup.variant for setup in toy.built] == ["best"]


def test_a_result_holds_for_other_scales_only(toy, rng, install, monkeypatch):
    x, w = quantised(rng, X.shape, dnn.quint8(0.1, 3)), quantised(rng, W.shape, dnn.qint8(0.1))
    assert chosen(x, w, strategy="profile", threads=2) == "best"
    assert chosen(dnn.Tensor(x.array, dtype=dnn.quint8(0.7, 99)), w, threads=2) == "best"
    others = [
        {"threads": 3}, {"padding": 1}, {"activation": "relu"}, {"exact": False},
        {"reproducible": False}, {"allow_tf32": True}, {"accumulation": "relaxed"},
        {"workspace_limit": 10}, {"algo": "toy.*"},
    ]  # fmt: skip
    assert {chosen(x, w, **{"threads": 2} | other) for other in others} == {"guess"}
    with monkeypatch.context() as patch:
        patch.setattr(cpu.Cpu, "description", property(lambda self: "another CPU"))
        assert chosen(x, w, threads=2) == "guess"
    registry.registry().plugins[-1] = registry.PluginInfo("toy", "2")
    assert chosen(x, w, threads=2) == "guess"


def test_a_stored_variant_that_is_gone_is_passed_over(toy):
    chosen(strategy="profile")
    del toy.delays["best"]
    assert chosen() == "guess"


def test_sub_problems_are_tuned_and_the_limit_is_kept(install):
    install(
        Toy(form=CHANNELS_LAST, delays={"guess": 2 * SLOW, "best": SLOW}),
        Toy("toy.conv.greedy", scratch=1 << 20, priority=10),
    )
    plan = dnn.conv.plan(X, W, strategy="profile", workspace_limit=1 << 20)
    assert "toy.conv.plain:best" in plan.steps and plan.workspace_bytes <= 1 << 20
    assert dnn.conv.plan(X, W, workspace_limit=1 << 20).steps == plan.steps
    assert dnn.conv.plan(X, W, strategy="profile").algo == "toy.conv.greedy"


def test_tuning_leaves_the_callers_arrays_alone(toy):
    out = np.full((2, 6, 3, 3), 5, np.float32)
    dnn.conv.plan(X, W, z=out, out=out, strategy="profile")
    assert (out == 5).all()
    assert (dnn.conv(X, W, z=out, out=out, strategy="profile") == 41).all()


@pytest.mark.parametrize(
    "dtype", [dnn.float32, dnn.float16, dnn.qint8(0.1), dnn.quint4(0.1, 3)], ids=str
)
@pytest.mark.parametrize("fault", ["wrong", "spoils x", RuntimeError("on fire")], ids=str)
def test_a_candidate_that_fails_is_passed_over(fault, dtype, toy, caplog):
    toy.faults["best"], toy.delays["third"] = fault, SLOW / 2
    toy.native = lambda problem, context: None
    x, w = (dnn.relayout(array, dtype=dtype) for array in (X, W))
    assert chosen(x, w, strategy="profile", out_dtype=dtype, activation="relu") == "third"
    assert "passing over toy.conv.plain:best" in caplog.text


def test_a_large_batch_is_checked_at_both_ends_and_timed_on_rotating_buffers(install, monkeypatch):
    class Tiring(Toy):
        def build(self, setup):
            kernel, is_sound = super().build(setup), setup.variant == "sound"
            whole = kernel.bind(setup.problem if is_sound else setup.problem.batch_slice(0, 3)[0])
            kernel.bind = lambda problem: lambda at, *rest: (outs.add(at["out"]), whole(at, *rest))
            return kernel

    outs = set()
    install(Tiring(delays={"skips the last": 0, "sound": SLOW}))
    x, w = np.ones((4, 32, 16, 16), np.float32), np.ones((32, 32, 3, 3), np.float32)
    monkeypatch.setattr(cpu.Cpu, "cache_bytes", x.nbytes)
    assert chosen(x, w, strategy="profile") == "sound" and len(outs) == 2


@pytest.mark.parametrize("member", ["objections", "variants", "workspace", "precompile", "build"])
def test_a_candidate_that_raises_before_it_runs_is_passed_over(member, toy, install):
    def fail(*arguments):
        raise RuntimeError("on fire")

    install(
        Toy("other.conv.plain", priority=90, delays={"only": SLOW}, **{member: fail}), name="other"
    )
    assert chosen(strategy="profile") == chosen() == "best"


def test_a_candidate_may_not_count_on_a_clean_workspace(install, monkeypatch):
    class Hopeful(Toy):
        def build(self, setup):
            kernel = super().build(setup)
            right = kernel.bind(setup.problem)

            def launch(at, workspace, stream):
                if setup.variant == "sound" or ctypes.string_at(workspace, 1) in b"\0\xab":
                    right(at, workspace, stream)

            kernel.bind = lambda problem: launch
            return kernel

    def zeroed(self, nbytes):  # as fresh memory often is
        return Buffer(array := np.zeros(nbytes, np.uint8), array.ctypes.data)

    monkeypatch.setattr(cpu.Cpu, "allocate", zeroed)
    install(Hopeful(delays={"hopeful": 0, "sound": SLOW}, scratch=16))
    assert chosen(strategy="profile") == "sound"


def test_when_every_candidate_fails(toy):
    toy.faults = dict.fromkeys(toy.delays, "wrong")
    assert chosen(strategy="profile") == "reference.conv.numpy"
    with pytest.raises(dnn.NoAlgorithmError, match="best: out is wrong"):
        chosen(strategy="profile", algo="toy.*")


@pytest.mark.parametrize("activation", ["exp", "round", "log", "sqrt"])
def test_a_right_kernel_is_not_blamed_for_a_sensitive_tail(activation, cache_dir, normal):
    x, w = normal(1, 256, 14, 14), normal(64, 256, 3, 3)
    untuned = dnn.conv.algos(x, w, activation=activation)[0].name
    dnn.conv.plan(x, w, activation=activation, algo=untuned, strategy="profile")
    assert tuning_results()


def test_a_shortage_of_memory_is_not_remembered(toy, monkeypatch):
    toy.faults["best"] = MemoryError()
    assert chosen(strategy="profile") == "guess" and not tuning_results()

    def refuse(self, values):
        raise MemoryError

    monkeypatch.setattr(cpu.Cpu, "upload", refuse)
    assert chosen(strategy="profile") == "guess" and not tuning_results()


def test_ctrl_c_stops_tuning_and_stores_nothing(toy):
    toy.faults["best"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        chosen(strategy="profile")
    assert not tuning_results()
    toy.faults.clear()
    assert chosen(strategy="profile") == "best"
