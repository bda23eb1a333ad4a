"""The kernels that run several layers in one pass."""

from dataclasses import replace

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support import family_cases
from cuda_support.families import case_problem
from graph_support.fusable import bottlenecks, perceptrons, stem_graph, two_stages
from plugdnn import testing
from plugdnn.backend import get_algorithm, get_device
from plugdnn_cuda.fused.pair import program_for
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100

STEM, PAIR = "cuda.conv_pool.stem", "cuda.conv_pair.registers"
PAIRS = {
    "dims": 2,
    "dtypes": ["qint8", "quint8/qint8", "quint8"],
    "zero_points": ["x", "z", "out"],
    "layouts": dict.fromkeys(("x", "z", "out", "z2", "x0"), "NHWC"),
    "views": ["dense"],
    "in_channels": [16, 48, 64, 96, 128, 144, 256],
    "out_channels": [64, 128, 320],
    "groups": 1,
    "kernels": 1,
    "strides": 1,
    "dilations": 1,
    "paddings": 0,
    "flips": False,
    "biases": [None, "float", "int32"],
    "residuals": [None, "z", "out"],
    "unit_axes": False,
}
STEMS = {
    "dims": 2,
    "dtypes": ["qint8", "quint8/qint8", "qint8/quint8"],
    "out_dtypes": ["qint8", "quint8"],
    "zero_points": ["x", "out"],
    "in_channels": [1, 2, 3, 3, 3, 4],
    "out_channels": [7, 24, 64, 64, 96, 130],
    "groups": 1,
    "kernels": [1, 2, 3, 4, 5, 6, 7, 7, 7],
    "strides": 2,
    "dilations": 1,
    "paddings": [0, 1, 2, 3, 3, -1, "same"],
    "biases": [None, "float", "int32"],
    "residuals": [None],
    "binaries": [None],
    "unit_axes": False,
}


@pytest.fixture
def hopper():
    if not get_device("cuda").hardware.is_hopper:
        pytest.skip("needs compute capability 9.0")


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


def test_their_products_run_together():
    stem = case_problem(family_cases.OURS["conv_pool.stem"][0])
    pairs = map(case_problem, family_cases.OURS["conv_pair.registers"][:2])
    programs = [program_for(pair, 4, H100) for pair in pairs]
    for program in get_algorithm(STEM).program(stem, "", H100), *programs:
        log = compile_source(program.source, "sm_90a", "--ptxas-options=-v").log
        assert "serialized" not in log and " 0 bytes stack frame" in log


@pytest.mark.parametrize("name", ["w", "w2", "w0"])
def test_a_pair_needs_dense_weights(name):
    pair = case_problem(family_cases.OURS["conv_pair.registers"][1])
    assert get_algorithm(PAIR).native(pair, None).layouts[name] == pair.operands[name].layout


@on_hopper
@pytest.mark.parametrize("name", ["w", "w2", "w0"])
def test_a_pairs_weights_may_be_transposed(name):
    case = family_cases.OURS["conv_pair.registers"][1]
    transposed = replace(case.arrays[name], layout="IOHW")
    testing.check_case(
        "generic.conv_pair.relayout", case.with_arrays({name: transposed}), device="cuda"
    )


@on_hopper
@pytest.mark.parametrize(
    "images",
    [
        {"sizes": range(7, 40)},
        {"sizes": [(9, 224), (12, 226), (10, 250), (8, 460)]},
        {"sizes": [(500, 12), (401, 9)], "batches": [25]},  # Only here do blocks have many rows.
    ],
    ids=["small", "wide", "tall"],
)
def test_random_stems(images, seed):
    testing.check(STEM, cases=6, seed=seed, variants=1, **STEMS | images)


@on_hopper
@pytest.mark.parametrize("name", [STEM, PAIR])
def test_fixed_cases(name):
    family_cases.check(name.removeprefix("cuda."))


@on_hopper
@pytest.mark.parametrize("sizes", [range(1, 12), [(130, 131)]], ids=["few tiles", "many"])
def test_random_pairs(sizes, seed):
    testing.check(PAIR, cases=8, seed=seed, variants=1, sizes=sizes, **PAIRS)


@on_hopper
@pytest.mark.parametrize(
    ("network", "shape"),
    [(bottlenecks, (1, 256, 56, 56)), (two_stages, (1, 64, 57, 56)), (perceptrons, (1, 3001, 96))],
)
def test_pairs_give_the_cpus_bits_at_any_batch(network, shape, seed):
    """The later calls are replays, in which layers walk their tensors in both directions."""
    graph = network(rng := np.random.default_rng(seed))
    x, model = rng.standard_normal(shape, np.float32), dnn.Model(graph, "cuda")
    expected = dnn.Model(graph)(x)
    for batch, algorithm in (1, "generic.conv_pair.in_turn"), (53, PAIR):
        many = x.repeat(batch, 0)
        assert all((model(many) == expected).all() for _ in range(3))
        ran = [s.algorithms[0] for s in model.explain(many).steps if s.operator == "conv_pair"]
        assert [name.partition(":")[0] for name in ran] == [algorithm] * 2


@on_hopper
@pytest.mark.parametrize("dtype", [dnn.qint8(0.03), dnn.quint8(0.017, 120)], ids=repr)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_model_has_the_bits_of_its_three_layers(dtype, layout, seed):
    graph = stem_graph(rng := np.random.default_rng(seed), dtype)
    on_cpu, on_gpu = (dnn.Model(graph, device) for device in ("cpu", "cuda"))
    for shape in (9, 3, 224, 224), (1, 3, 33, 250):
        x = 2 * rng.standard_normal(shape, np.float32)
        x.flat[rng.integers(x.size, size=6)] = np.nan, np.inf, -np.inf, 3e38, -0.0, 1e-42
        x = np.moveaxis(np.moveaxis(x, 1, 3).copy(), 3, 1) if layout == "NHWC" else x
        assert np.array_equal(on_gpu(x), on_cpu(x))
        assert on_gpu.explain(x).steps[0].algorithms == (STEM,)
