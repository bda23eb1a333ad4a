"""What each CPU offers, and what it picks unasked."""

import os
import sys

import numpy as np
import pytest

import plugdnn as dnn
from plugdnn_arm import machine

KNOWN_CPUS = {"cortex-a53": (False, False), "neoverse-n1": (True, False), "max": (True, True)}


def best_arithmetic():
    return "smmla" if machine.has_i8mm() else "sdot" if machine.has_dotprod() else "smlal"


def plan(ins, outs, size, layout, **arguments):
    x = dnn.Spec((1, ins, 16, 16), dnn.quint8(0.1, 7), layout)
    w = np.ones((outs, ins // arguments.get("groups", 1), size, size), np.int8)
    w = dnn.Tensor(w, dtype=dnn.qint8(0.1))
    arguments.setdefault("threads", 2)
    return dnn.conv.plan(x, w, padding="same", out_dtype=dnn.quint8(1), **arguments)


@pytest.mark.skipif(os.environ.get("QEMU_CPU") not in KNOWN_CPUS, reason="needs a known QEMU_CPU")
def test_the_cpu_is_recognised():
    assert (machine.has_dotprod(), machine.has_i8mm()) == KNOWN_CPUS[os.environ["QEMU_CPU"]]


def test_only_what_needs_dotprod_can_be_unavailable():
    reasons = {a.name: a.unavailable for a in dnn.algos() if a.plugin == "arm" and a.unavailable}
    needing = [] if machine.has_dotprod() else [f"arm.conv.dot_direct_s{s}" for s in (1, 2)]
    assert sorted(reasons) == needing
    assert all("dotprod" in reason for reason in reasons.values())


def test_a_wheel_without_kernels_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "_plugdnn_arm", None)
    monkeypatch.setattr(machine, "load", machine.load.__wrapped__)
    assert "linux_aarch64 wheel" in machine.unavailable.__wrapped__()


@pytest.mark.parametrize(
    ("algo", "layout", "is_there"),
    [
        ("arm.conv.igemm:smmla", "NHWC", machine.has_i8mm),
        ("arm.conv.igemm:sdot", "NHWC", machine.has_dotprod),
        ("arm.conv.depthwise:sdot", "NHWC", machine.has_dotprod),
        ("arm.conv.dot_direct_s1:small_group", "NCHW", machine.has_dotprod),
    ],
)
def test_naming_a_missing_instruction_is_an_error(algo, layout, is_there):
    if is_there():
        assert plan(8, 8, 3, layout, groups=8, algo=algo).algo == algo
    else:
        with pytest.raises(dnn.NoAlgorithmError, match=r"it offers|dotprod"):
            plan(8, 8, 3, layout, groups=8, algo=algo)


def test_channels_last_layers_need_no_wrapper():
    igemm = f"arm.conv.igemm:{best_arithmetic()}"
    assert plan(3, 32, 3, "NHWC", stride=2).steps == [igemm]
    assert plan(64, 32, 1, "NHWC").steps == [igemm]
    assert plan(32, 32, 3, "NHWC", groups=32).algo.startswith("arm.conv.depthwise_3x3:")
    dense = plan(32, 32, 3, "NHWC").algo
    assert dense.startswith(igemm if machine.has_dotprod() else "arm.conv.winograd_f23:")


def test_other_layouts_get_their_own_kernels():
    direct = "dot_direct" if machine.has_dotprod() else "direct"
    assert plan(3, 16, 5, "NCHW").algo.startswith(f"arm.conv.{direct}_s1:")
    assert plan(8, 8, 3, "NCHW44", groups=8, stride=2).algo == "arm.conv.chanwise_s2_nchw44"


@pytest.mark.parametrize(("ins", "outs"), [(1, 8), (3, 3), (4, 4), (16, 32)])
def test_few_channels_favour_direct_even_with_one_in_each_group(ins, outs):
    direct = "dot_direct" if machine.has_dotprod() else "direct"
    assert plan(ins, outs, 3, "NCHW", groups=ins).algo.startswith(f"arm.conv.{direct}_s1:")
    assert plan(ins, outs, 3, "NHWC", groups=ins).algo.startswith("arm.conv.depthwise:")


@pytest.mark.parametrize(
    ("size", "arguments", "technique"),
    [(1, {"stride": 3}, "depthwise"), (5, {"dilation": 18}, "depthwise"),
     (5, {"dilation": 900}, "igemm"), (1, {"stride": 40}, "igemm")],
)  # fmt: skip
def test_depthwise_yields_only_if_it_would_mostly_stage_unread_pixels(size, arguments, technique):
    chosen = plan(16, 16, size, "NHWC", groups=16, **arguments)
    assert chosen.algo.startswith(f"arm.conv.{technique}:")
    assert chosen.workspace_bytes < 1 << 20


def test_many_channels_are_worth_a_relayout_but_direct_still_takes_them():
    assert f"arm.conv.igemm:{best_arithmetic()}" in plan(64, 64, 5, "NCHW").steps
    assert plan(64, 64, 5, "NCHW", algo="arm.conv.direct_s1").algo.startswith("arm.conv.direct")


@pytest.mark.parametrize(("threads", "variant"), [(4, "large_group"), (5, "small_group")])
def test_direct_shares_out_groups_if_there_are_enough(threads, variant):
    chosen = plan(8, 8, 3, "NCHW", groups=4, threads=threads, algo="arm.conv.direct_s1")
    assert chosen.algo == f"arm.conv.direct_s1:{variant}"


def test_a_planned_igemm_needs_no_workspace():
    assert plan(16, 16, 3, "NHWC", workspace_limit=0).algo.startswith("arm.conv.igemm")


@pytest.mark.parametrize("space", [(9,), (9, 9, 9)])
def test_open_layouts_resolve_in_one_and_three_dimensions(space):
    x, w = dnn.Spec((1, 8, *space), "int8"), dnn.Spec((8, 8, *[3] * len(space)), "int8")
    assert dnn.conv.plan(x, w).algo.startswith("arm.conv.igemm")
    objections = dnn.conv.explain(x, w).objections["arm.conv.chanwise_s1_nchw44"]
    assert f"needs a convolution in 2 dimensions; got {len(space)}" in objections
