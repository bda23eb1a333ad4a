"""Float data times weights with scales for groups."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.families import grouped_product
from cuda_support.older_gpus import T4
from plugdnn import testing
from plugdnn.backend import get_device
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100
from plugdnn_cuda.weight_only import panels, streaming, wgmma
from plugdnn_cuda.weight_only.tilings import Sizes

STREAMED = {
    "group_sizes": [32, 64, 96, 128, 256],
    "in_channels": [32, 96, 416, 1056],
    "out_channels": [5, 32, 70],
    "rows": [1, 3, 8, 9, 16, 33],
}
PACKED = STREAMED | {"out_channels": [5, 64, 70, 264], "rows": [1, 7, 16, 33, 130, 300]}
TILINGS = ["1x2n8s2b2", "2x1n8s8b2", "2x2n32s3b1", "3x1n128s2b1", "2x1n256s1b1"]
FACTORS = [
    f"{x}/{w}" for x in ("float16", "bfloat16") for w in ("quint4", "qint4", "quint8", "qint8")
]


@pytest.fixture
def hopper():
    if not get_device("cuda").hardware.is_hopper:
        pytest.skip("needs a Hopper GPU")


def best_program(problem, hardware=H100):
    variant = streaming.tilings(problem, hardware)[0]
    return streaming.program_for(problem, variant, dnn.float32, hardware)


@pytest.mark.parametrize(
    ("rows", "dtype", "family", "group_size"),
    [
        (1, "float16", dnn.quint4, 32),
        (16, "bfloat16", dnn.qint8, 128),
        (16, "float32", dnn.qint4, 64),
    ],
)
def test_compiles_to_tensor_cores_with_no_spill(rows, dtype, family, group_size):
    program = best_program(grouped_product(rows, 256, 4096, dtype, family, group_size))
    compiled = compile_source(program.source, "sm_90a", "--ptxas-options=-v")
    assert "mma.sync.aligned.m16n8k16" in compiled.ptx and " 0 bytes stack frame" in compiled.log
    assert int(re.search(r"_param_0\[(\d+)\]", compiled.ptx)[1]) == program.record().nbytes


@pytest.mark.parametrize("hardware", [H100, T4])
@pytest.mark.parametrize("rows", [1, 16])
def test_a_language_model_s_layers_fill_the_gpu(hardware, rows):
    grid = best_program(
        grouped_product(rows, 4096, 4096, "float16", dnn.quint4, 128), hardware
    ).grid
    assert grid.blocks >= 0.75 * hardware.multiprocessors and grid.threads >= 128
    assert grid.shared_bytes < hardware.shared_bytes


def test_scales_are_narrowed_only_where_that_is_exact():
    def narrowed(scale):
        return streaming.scale_type(dnn.qint4([[1, scale]], group_size=32))

    assert [narrowed(s) for s in (3 / 1024, 2.0**-30, 0.1)] == [
        dnn.float16,
        dnn.bfloat16,
        dnn.float32,
    ]


def test_the_table_gives_each_run_its_group_s_scale_and_zero_point():
    scales, zeros = np.arange(1.0, 81).reshape(40, 2), np.arange(80).reshape(40, 2) % 16 - 8
    w = grouped_product(1, 40, 160, "float16", dnn.qint4, 96).w
    w = w.replace(dtype=dnn.qint4(scales, zeros, group_size=96))
    table = streaming.scale_table(w, dnn.float32)
    assert table.shape == (2, 8, 160)  # two steps, each of four runs of 32
    for output, run in np.ndindex(40, 5):
        record, place = table[output // 32, run], output % 8 * 4 + output % 32 // 8
        assert record[:128].view("f4")[place] == scales[output, run // 3]
        assert record[128 + place] == zeros[output, run // 3] + 8


@pytest.mark.parametrize(
    ("tiling", "dtype", "family", "group_size"),
    [
        ("1x2n8s2b2", "bfloat16", dnn.quint4, 128),
        ("2x2n64s2b1", "float16", dnn.quint8, 32),
        ("2x1n256s1b1", "float16", dnn.qint4, 64),
    ],
)
def test_wgmmas_overlap_and_their_registers_suffice(tiling, dtype, family, group_size):
    problem = grouped_product(300, 256, 4096, dtype, family, group_size)
    tiling = wgmma.tiling_for(problem, tiling, H100)
    program = wgmma.program_for(problem, tiling, H100)
    log = compile_source(program.source, "sm_90a", "--ptxas-options=-v").log
    assert " 0 bytes stack frame" in log and "Performance Loss" not in log
    # A warpgroup that asks for more registers than its block has waits for ever.
    loader, multiplier = tiling.registers
    at_launch = int(re.search(r"Used (\d+) registers", log)[1])
    assert loader + tiling.warpgroups * multiplier <= (tiling.warpgroups + 1) * at_launch


@pytest.mark.parametrize("outputs", [4096, 14336])
@pytest.mark.parametrize("rows", [1, 16, 100, 512, 5000])
def test_wgmma_s_tiling_follows_the_rows_and_fills_the_gpu(rows, outputs):
    problem = grouped_product(rows, outputs, 4096, "float16", dnn.quint4, 128)
    tiling = wgmma.tiling_for(problem, "auto", H100)
    assert min(rows, 48) <= tiling.rows <= max(2 * rows, 8)
    assert tiling.grid(Sizes.of(problem)) >= 0.75 * H100.multiprocessors


@pytest.mark.parametrize(("data", "unit"), [(dnn.float16, 2.0**-9), (dnn.bfloat16, 2.0**-6)])
def test_a_panel_s_scales_keep_their_precision_at_any_size(data, unit):
    scales = np.geomspace(1e-20, 1e20, 70)[:, None] * [1, 1e-3]
    w = grouped_product(1, 70, 256, "float16", dnn.qint4, 128).w
    table, factors = panels.tables(w.replace(dtype=dnn.qint4(scales, group_size=128)), data)
    stored = table.view(data.unpacked).astype("f8").transpose(0, 2, 1).reshape(128, 2)
    assert np.allclose((stored * unit * factors[:, None])[:70], scales, rtol=2**-8, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("factors", [*FACTORS, "float32/quint4", "float32/qint8"])
def test_streaming(factors, seed):
    algo = "cuda.inner_product.streaming"
    testing.check(algo, cases=2, seed=seed, variants=1, dtypes=[factors], **STREAMED)


@pytest.mark.gpu
@pytest.mark.parametrize("factors", FACTORS)
def test_wgmma(factors, seed, hopper):
    algo = "cuda.inner_product.wgmma"
    testing.check(algo, cases=3, seed=seed, variants=2, dtypes=[factors], **PACKED)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", TILINGS)
def test_wgmma_reuses_its_stages_and_adds_up_its_teams(tiling, seed, hopper):
    long = PACKED | {"in_channels": [12320], "out_channels": [264], "dtypes": FACTORS[::4]}
    testing.check(f"cuda.inner_product.wgmma:{tiling}", cases=1, seed=seed, **long)


@pytest.mark.gpu
@pytest.mark.parametrize("technique", ["direct", "dequantise"])
def test_any_group_size(technique, seed):
    testing.check(f"cuda.inner_product.{technique}", cases=4, seed=seed, group_sizes=[5, 32, 128])


def model_s_layer(rows, narrow):
    """Data, weights whose scales fit this type, and their product."""
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.01, 0.02, (96, 4)).astype(narrow.unpacked)
    stored = dnn.quint4(scales, rng.integers(6, 10, scales.shape), group_size=128)
    w = dnn.relayout(rng.standard_normal((96, 512), np.float32) / 20, dtype=stored)
    x = dnn.Tensor(rng.standard_normal((rows, 512)).astype("f2"))
    wanted = x.numpy().astype("f8") @ dnn.relayout(w, dtype="float32").numpy().T
    return x.to("cuda"), w.to("cuda"), wanted


def error(result, wanted):
    return np.linalg.norm(result.numpy() - wanted) / np.linalg.norm(wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "elsewhere"), [(4, "streaming"), (200, "dequantise")])
def test_the_default_for_a_model_s_weights(rows, elsewhere):
    x, w, wanted = model_s_layer(rows, dnn.float16)
    plan = dnn.inner_product.plan(x, w, out_dtype="float32")
    technique = "wgmma" if get_device("cuda").hardware.is_hopper else elsewhere
    assert plan.algo.startswith(f"cuda.inner_product.{technique}")
    # The plan keeps no float copy of the weights, so `dequantise` must make one on each run.
    assert (plan.workspace_bytes >= 2 * 96 * 512) == (technique == "dequantise")
    assert error(plan(x), wanted) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "technique"), [(4, "streaming"), (200, "wgmma")])
def test_a_plain_call_packs_weights_only_for_many_rows(rows, technique, hopper):
    x, w, wanted = model_s_layer(rows, dnn.float16)
    assert technique in dnn.inner_product.plan(x, dnn.Spec(w.shape, w.dtype, device="cuda")).algo
    assert error(dnn.inner_product(x, w), wanted) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [dnn.float16, dnn.bfloat16])
def test_streaming_rounds_no_factor(narrow):
    x, w, wanted = model_s_layer(4, narrow)
    result = dnn.inner_product(x, w, out_dtype="float32", algo="cuda.*.streaming")
    assert error(result, wanted) < 2e-5


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_wgmma_takes_scales_outside_float16_s_range(size, hopper):
    x, w, wanted = model_s_layer(4, dnn.float32)
    stored = dnn.quint4(w.dtype.scale * size, w.dtype.zero_point, group_size=128)
    w = dnn.Tensor(w.array, dtype=stored, shape=w.shape)
    result = dnn.inner_product(x, w, out_dtype="float32", algo="cuda.*.wgmma")
    assert error(result, wanted * size) < 1e-3
