"""What holds of every installed algorithm, beyond the right answers that conformance checks."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from core.catalogue import ALGORITHMS, job_for
from core.toys import assert_same, definition
from plugdnn.backend import get_algorithm, get_device, mismatch
from plugdnn.testing import Array, Case, check_case

ON_THE_CPU = [param for param in ALGORITHMS if param.values[1] == "cpu"]
ON_A_GPU = [param for param in ALGORITHMS if param.values[1] == "cuda"]
SUMMING = [
    pytest.param(*param.values, marks=[*param.marks, *[pytest.mark.slow] * bool(param.marks)])
    for param in ALGORITHMS
    if param.values[0].split(".")[1]
    in ("conv", "conv_transpose", "conv_backward_weights", "matmul")
]
THREADS, BATCH = 4, 3


def new_stream(device):
    if device == "cpu":
        return nullcontext()
    return pytest.importorskip("cupy").cuda.Stream(non_blocking=True)


@pytest.mark.parametrize(("algo", "device"), ALGORITHMS)
def test_one_plan_from_many_threads_and_streams(algo, device):
    job = job_for(algo, device)
    plan, together = job.plan(BATCH), threading.Barrier(THREADS, timeout=60)
    inputs = [job.inputs(plan, BATCH - seed % 2, seed) for seed in range(THREADS)]
    streams = [new_stream(device) for _ in inputs]

    def repeat(given, stream):
        together.wait()
        with stream:
            return [plan(**given) for _ in range(8)]

    with ThreadPoolExecutor(THREADS) as pool:
        results = list(pool.map(repeat, inputs, streams))
    get_device(device).synchronize()
    for seed, (first, *others) in enumerate(results):
        job.check(first, BATCH - seed % 2, seed)
        for other in others:  # The sums are exact, so their order cannot matter.
            assert_same(other, first)
    assert not plan(**job.inputs(plan, 0)).numpy().any()


@pytest.mark.parametrize(("algo", "device"), ALGORITHMS)
def test_scratch_grows_no_faster_than_the_data(algo, device):
    job = job_for(algo, device)
    ins, outs, size, *window = job.layer
    wide = replace(job, layer=(ins, outs, 3 * size, *window))
    usual, *larger = job.ranking(8), job.ranking(80), wide.ranking(8)
    for ranking in filter(None, larger):  # It may decline a size, and say so.
        # A larger problem may take a variant that needs some, as a split sum does.
        assert ranking[0].workspace_bytes <= max(11 * usual[0].workspace_bytes, 32 << 20)


@pytest.mark.parametrize(("algo", "device"), ALGORITHMS)
def test_kernels_are_bound_again_to_other_scales(algo, device):
    """Plain calls that differ only in their activations' scales share their kernels."""
    job = job_for(algo, device)
    if not job.dtype.is_quantised or job.operator == "gather":  # Indices have no scale.
        return
    plan, function = job.plan(BATCH), dnn.operator(job.operator)
    arguments = job.arguments(BATCH) | job.inputs(plan, BATCH)
    on_host, first = job.values(BATCH) | job.parameters(BATCH), next(iter(plan.inputs))

    def rescaled(dtype, factor, shift):
        zero_point = dtype.zero_point and dtype.zero_point + shift  # 0 would be another problem.
        return replace(dtype, scale=dtype.scale * np.float32(factor), zero_point=zero_point)

    def changed(given, x_factor, out_factor, shift):
        x = dnn.Tensor(given[first], dtype=rescaled(job.dtype, x_factor, shift))
        out_dtype = rescaled(plan.output.dtype, out_factor, -shift)
        return given | {first: x, "out_dtype": out_dtype, "out_layout": plan.output.layout}

    for turn, changes in enumerate([(1, 1, 0), (2.7, 1, 1), (1, 0.3, 2)]):
        try:
            result = function(**(call := changed(arguments, *changes)))
        except dnn.NoAlgorithmError:
            assert not turn  # It needs a plan's constant weights.
            return
        expected = definition(job.operator, **changed(on_host, *changes))
        assert result.dtype == call["out_dtype"]
        assert not mismatch(result.numpy(), expected, result.dtype, job.levels())


def long_sums(operator, dtype):
    """Cases of nearly 100,000 terms a sum."""
    ins = 11_072

    def case(arguments, **shapes):
        arrays = {name: Array(shape, dtype) for name, shape in shapes.items()}
        values = "lowest" if dtype == "qint8" else "random"  # -128 times -128, all the way
        return Case(operator, values=values, **arrays, **arguments)

    if operator == "conv":
        yield case({}, x=(1, ins, 6, 6), w=(16, ins, 3, 3))
    elif operator == "conv_transpose":
        yield case({"padding": 2}, x=(1, ins, 6, 6), w=(ins, 16, 3, 3))
    elif operator == "matmul":
        yield case({}, a=(4, 9 * ins), b=(9 * ins, 16))
    elif operator == "conv_backward_weights" and dtype != "qint8":
        for groups in (1, 8):
            window = {"w_shape": (8, 8 // groups, 3, 3), "padding": 1, "groups": groups}
            yield case(window, x=(8, 8, 111, 111), dy=(8, 8, 111, 111))


def check_those_it_takes(algo, device, cases):
    if reason := get_algorithm(algo).unavailable():
        pytest.skip(reason)
    for case in cases:
        try:
            check_case(algo, case, variants=1, device=device)
        except AssertionError as error:
            if " does not take " not in str(error):
                raise


@pytest.mark.parametrize(("algo", "device"), SUMMING)
def test_the_longest_sums_are_as_accurate_as_promised(algo, device):
    for dtype in ("float32", "float16", "qint8"):
        check_those_it_takes(algo, device, long_sums(algo.split(".")[1], dtype))


@pytest.mark.parametrize(("algo", "device"), SUMMING)
def test_results_next_to_a_tie_have_the_defined_bits(algo, device):
    """The suite gives such data to a case whose seed is 1 more than a multiple of 4."""
    job = job_for(algo, device)
    if not job.dtype.is_quantised:
        return
    arrays = {name: Array(shape, job.dtype.name) for name, shape in job.shapes(1).items()}
    bare = Case(job.operator, **arrays, **job.parameters(1) | {"out_dtype": None}).completed()
    out = replace(bare.arrays["out"], dtype=job.dtype.name)
    bias = Array((out.shape[1],), "float32")
    tails = [{"z": out, "activation": "relu6"}, {"activation": dnn.Eltwise("relu", 0.5)}]
    cases = (
        Case(job.operator, seed=seed, **bare.arguments | {"out": out, "bias": bias} | tail)
        for seed in (1, 5, 9)
        for tail in tails
    )
    check_those_it_takes(algo, device, cases)


@pytest.mark.parametrize(("algo", "device"), ON_THE_CPU)
@pytest.mark.filterwarnings("ignore:.*fork:RuntimeWarning", "ignore:.*fork:DeprecationWarning")
def test_a_plan_that_has_run_on_threads_runs_after_fork(algo, device):
    job = job_for(algo, device)
    plan = job.plan(16, threads=2)
    given = job.inputs(plan, 16)
    before = plan(**given)
    forking = multiprocessing.get_context("fork")
    child = forking.Process(target=lambda: assert_same(plan(**given), before))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize(("algo", "device"), ON_A_GPU)
def test_the_first_call_of_a_plan_can_be_captured(algo, device):
    """Capture also proves that all work goes to the current stream, and that nothing waits."""
    cupy, job = pytest.importorskip("cupy"), job_for(algo, device)
    plan = job.plan(BATCH)
    given, later = (job.inputs(plan, BATCH, seed) for seed in (0, 1))
    zeros = dnn.relayout(
        np.zeros(plan.output.shape, "f"), plan.output.layout, dtype=plan.output.dtype
    )
    out, workspace = zeros.to(device), cupy.empty(plan.workspace_bytes, np.uint8)
    with new_stream(device) as stream:
        stream.begin_capture()
        try:
            plan(**given, out=out, workspace=workspace)
        finally:
            graph = stream.end_capture()
        assert_same(out, zeros)
        for name, tensor in later.items():
            given[name].array[...] = tensor.array
        graph.launch(), graph.launch()
        stream.synchronize()
    job.check(out, BATCH, seed=1)
