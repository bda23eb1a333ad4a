"""Float data times weights with scales for groups."""

import re

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.families import grouped_product
from cuda_support.older_gpus import T4
from plugdnn import testing
from plugdnn_cuda.runtime.compiler import compile_source
from plugdnn_cuda.runtime.device import H100
from plugdnn_cuda.weight_only import streaming

STREAMED = {
    "group_sizes": [32, 64, 96, 128, 256],
    "in_channels": [32, 96, 416, 1056],
    "out_channels": [5, 32, 70],
    "rows": [1, 3, 8, 9, 16, 33],
}
FACTORS = [
    f"{x}/{w}" for x in ("float16", "bfloat16") for w in ("quint4", "qint4", "quint8", "qint8")
]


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


@pytest.mark.gpu
@pytest.mark.parametrize("factors", [*FACTORS, "float32/quint4", "float32/qint8"])
def test_streaming(factors, seed):
    algo = "cuda.inner_product.streaming"
    testing.check(algo, cases=2, seed=seed, variants=1, dtypes=[factors], **STREAMED)


@pytest.mark.gpu
@pytest.mark.parametrize("technique", ["direct", "dequantise"])
def test_any_group_size(technique, seed):
    testing.check(f"cuda.inner_product.{technique}", cases=4, seed=seed, group_sizes=[5, 32, 128])


@pytest.mark.gpu
@pytest.mark.parametrize("narrow", [dnn.float16, dnn.bfloat16])
@pytest.mark.parametrize(("rows", "technique"), [(4, "streaming"), (200, "dequantise")])
def test_the_default_for_a_model_s_weights(rows, technique, narrow):
    rng = np.random.default_rng(0)
    scales = rng.uniform(0.01, 0.02, (96, 4)).astype(narrow.unpacked)
    stored = dnn.quint4(scales, rng.integers(6, 10, scales.shape), group_size=128)
    w = dnn.relayout(rng.standard_normal((96, 512), np.float32) / 20, dtype=stored)
    x = dnn.Tensor(rng.standard_normal((rows, 512)).astype("f2"))
    plan = dnn.inner_product.plan(x.to("cuda"), w.to("cuda"), out_dtype="float32")
    assert plan.algo.startswith(f"cuda.inner_product.{technique}")
    # The plan keeps no float copy of the weights, so it must make one on each run.
    assert (plan.workspace_bytes >= 2 * 96 * 512) == (technique == "dequantise")
    wanted = x.numpy().astype("f8") @ dnn.relayout(w, dtype="float32").numpy().T
    error = np.linalg.norm(plan(x.to("cuda")).numpy() - wanted) / np.linalg.norm(wanted)
    assert error < (2e-5 if technique == "streaming" else 1e-3)  # Streaming rounds no factor.
