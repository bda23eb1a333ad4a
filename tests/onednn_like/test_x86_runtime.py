"""Thread counts, the floating-point mode, workspace, and the choice of instruction set."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from textwrap import dedent

import numpy as np
import pytest

import plugdnn as dnn
from onednn_like import builds
from plugdnn import workloads
from plugdnn.backend import mismatch

LAYERS = {
    "conv.igemm": "mb2ic160oc80ih28kh3sh3ph1",
    "conv.stem": "mb2ic3oc32ih64kh7sh2ph3",
    "conv.winograd": "mb1ic64oc80ih30kh3ph1",
    "conv.winograd:f2": "mb2ic160oc80ih26kh3sh2ph1",
    "conv.depthwise": "g96mb2ic96oc96ih30kh3ph1",
    "matmul.gemm": "mb70ic600oc200",
    "matmul.dots": "mb1ic1500oc1100",
}


def prepared(problem, dtype="float32", direction="forward", **options):
    """A plan, and a function that runs it and gives the values."""
    (case,) = workloads.instances(workloads.load(problem), dtype, direction=direction)
    plan = case.plan(**options)
    inputs = case.inputs(plan)
    return case, plan, lambda: plan(**inputs).numpy()


def python(source, **environment):
    command = [sys.executable, "-c", dedent(source)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("kernel", LAYERS)
def test_the_thread_count_changes_no_bit(kernel, dtype):
    # VNNI's direct products of bytes are as fast as Winograd's fewer products of words.
    named = "onednn_like.conv.winograd" if "winograd" in kernel and dtype == "uint8" else None
    layer = partial(prepared, LAYERS[kernel], dtype, algo=named)
    case, plan, run = layer(threads=1)
    assert plan.steps[-1].startswith(f"onednn_like.{kernel}")
    alone = run()
    assert not mismatch(alone, case.expected(), plan.output.dtype)
    for threads in (2, 3, 7):
        np.testing.assert_array_equal(layer(threads=threads)[2](), alone)


def test_the_thread_count_changes_no_bit_where_tasks_skip_padding():
    rng = np.random.default_rng(0)
    x, w, bias = (rng.random(s, np.float32) for s in [(1, 300, 4, 4), (20, 300, 7, 7), (20,)])
    x = dnn.relayout(x, "NHWC").array.transpose(0, 3, 1, 2)
    alone, *others = (dnn.conv(x, w, bias, padding=6, threads=n) for n in (1, 3, 7))
    np.testing.assert_array_equal(others, [alone, alone])


@pytest.mark.parametrize(("variant", "stride"), [("f4", 1), ("f2", 1), ("f2", 2)])
@pytest.mark.parametrize("side", [8, 14, 30])
def test_the_thread_count_changes_no_bit_where_winograd_is_given_its_weights(variant, stride, side):
    rng, algo = np.random.default_rng(0), f"onednn_like.conv.winograd:{variant}"
    x, w = (rng.random(s, np.float32) for s in [(1, 128, side, side), (32, 128, 3, 3)])
    alone, *others = (dnn.conv(x, w, stride=stride, algo=algo, threads=n) for n in (1, 2, 7))
    np.testing.assert_array_equal(others, [alone, alone])


@pytest.mark.parametrize("direction", ["backward_data", "backward_weights"])
@pytest.mark.parametrize("kernel", LAYERS)
def test_gradients_are_right_and_reproducible_on_many_threads(kernel, direction):
    case, plan, run = prepared(LAYERS[kernel], direction=direction, threads=3)
    assert all(step.startswith("onednn_like.") for step in plan.steps)
    first = run()
    assert not mismatch(first, case.expected(), dnn.float32)
    np.testing.assert_array_equal(run(), first)


@pytest.mark.parametrize("kernel", LAYERS)
def test_one_plan_runs_from_many_threads_at_once(kernel):
    run = prepared(LAYERS[kernel], "uint8", threads=2)[2]
    expected = run()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: run(), range(12)):
            np.testing.assert_array_equal(result, expected)


def test_kernels_release_the_gil():
    x, w = np.ones((1024, 1024), np.float32), np.ones((1024, 2048), np.float32)
    plan, out = dnn.matmul.plan(x, w, threads=1), np.zeros((1024, 2048), np.float32)
    corners, seen_half_done = out.reshape(-1)[:: out.size - 1], False
    for _ in range(20):
        out[...] = 0
        (worker := threading.Thread(target=lambda: plan(x, out=out))).start()
        while worker.is_alive():
            seen_half_done |= corners.tolist() == [1024, 0]
            time.sleep(1e-4)
        if seen_half_done:
            break
    assert seen_half_done


def test_a_few_output_channels_are_not_packed_as_a_whole_panel():
    a, b = dnn.Spec((200, 4096), "float32"), dnn.Spec((4096, 1), "float32")
    plan = dnn.matmul.plan(a, b, threads=1, algo="onednn_like.matmul.gemm")
    assert plan.workspace_bytes < 2 * 4 * 4096


@pytest.fixture(scope="module")
def mode(tmp_path_factory):
    """Reads and writes MXCSR."""
    source = """unsigned get(void) { return __builtin_ia32_stmxcsr(); }
                void set(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }"""
    library = tmp_path_factory.mktemp("mode") / "mode.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", library], input=source.encode(), check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("bits", [0x6000, 0x4000, 0x8040], ids=["truncate", "upward", "flush"])
def test_the_floating_point_mode_is_ignored_and_kept(mode, bits, threads):
    tiny = np.full((256, 256), 1e-21, np.float32)
    subnormal = dnn.matmul.plan(tiny, tiny, threads=threads)
    runs = [prepared(layer, "uint8", threads=threads)[2] for layer in LAYERS.values()]
    runs.append(lambda: subnormal(tiny))
    expected, before = [run() for run in runs], mode.get()
    assert expected[-1].all()
    mode.set(before | bits)
    try:
        results, after = [run() for run in runs], mode.get()
    finally:
        mode.set(before)
    assert after == before | bits
    assert [r.tobytes() for r in results] == [e.tobytes() for e in expected]


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("kernel", LAYERS)
def test_runs_with_no_workspace(kernel, dtype):
    case, plan, run = prepared(LAYERS[kernel], dtype, workspace_limit=0)
    assert plan.workspace_bytes == 0
    assert all(step.startswith("onednn_like.") for step in plan.steps)
    assert not mismatch(run(), case.expected(), plan.output.dtype)


@pytest.mark.parametrize(
    ("algo", "channels", "kernel"),
    [("igemm", 3600, 3), ("winograd", 900, 3), ("stem", 4, 7), ("depthwise", 1, 31)],
)
@pytest.mark.parametrize(("x_level", "w_level"), [(255, -128), (255, 127)])
def test_the_largest_sums_are_exact(algo, channels, kernel, x_level, w_level):
    groups = 32 if algo == "depthwise" else 1
    x = np.full((1, groups * channels, kernel + 3, kernel + 3), x_level, np.uint8)
    w = np.full((32, channels, kernel, kernel), w_level, np.int8)
    plan = dnn.conv.plan(x, w, groups=groups, algo=f"onednn_like.conv.{algo}")
    np.testing.assert_array_equal(plan(x), x_level * w_level * channels * kernel**2)


@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_is_exact_where_its_transforms_are_largest(stride):
    rows, columns = np.indices((9, 9)) // stride
    x = np.broadcast_to(255 * ((rows + columns) % 2), (1, 1827, 9, 9)).astype(np.uint8)
    w = np.full((16, 1827, 3, 3), -128, np.int8)
    plan = dnn.conv.plan(x, w, stride=stride, algo="onednn_like.conv.winograd")
    for each in (x, np.full_like(x, 255)):
        np.testing.assert_array_equal(plan(each), dnn.conv(each, w, stride=stride, algo="ref*"))


@pytest.mark.parametrize(("operator", "stride"), [("conv", (1, 2)), ("conv_transpose", (2, 2))])
def test_winograd_declines_other_strides(operator, stride):
    x, w = np.zeros((1, 16, 8, 8), np.float32), np.zeros((16, 16, 3, 3), np.float32)
    with pytest.raises(dnn.NoAlgorithmError, match=r"needs stride \(1, 1\)"):
        dnn.operator(operator).plan(x, w, stride=stride, algo="onednn_like.*.winograd")


def test_winograd_declines_sums_that_would_overflow():
    x, w = np.zeros((1, 2048, 4, 4), np.uint8), np.zeros((16, 2048, 3, 3), np.int8)
    with pytest.raises(dnn.NoAlgorithmError, match="stay exact in int32; got 2048"):
        dnn.conv.plan(x, w, algo="onednn_like.conv.winograd")


@pytest.mark.parametrize(("variant", "stride"), [("f4", 1), ("f2", 1), ("f2", 2)])
def test_winograd_is_accurate_at_its_most_channels(variant, stride):
    algo = f"onednn_like.conv.winograd:{variant}"
    case, _, run = prepared(f"mb1ic2048oc16ih12kh3sh{stride}ph1", algo=algo)
    assert not mismatch(run(), case.expected(), dnn.float32)


EXPLAIN = """
    import numpy as np, plugdnn as dnn
    ones = np.ones((40, 40), np.float32)
    print(dnn.matmul.explain(ones, ones))
"""


@pytest.mark.parametrize(("cap", "isa"), [("portable", "portable"), (" AVX-2 ", "avx2")])
def test_the_instruction_set_can_be_capped(cap, isa):
    if not builds.native(isa):
        pytest.skip(f"this CPU lacks {isa}")
    assert f"uses {isa}" in python(EXPLAIN, PLUGDNN_MAX_ISA=cap).stdout


def test_a_cap_above_the_cpu_gives_its_best():
    best = [isa for isa in builds.machine.INSTRUCTION_SETS if builds.native(isa)][-1]
    assert f"uses {best}" in python(EXPLAIN, PLUGDNN_MAX_ISA="avx512").stdout


def test_an_unknown_cap_is_named():
    result = python(EXPLAIN, PLUGDNN_MAX_ISA="neon")
    assert "PLUGDNN_MAX_ISA is 'neon'" in result.stdout + result.stderr
