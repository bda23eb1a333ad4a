"""The host's side of the generator: geometry, schedules, the catalogue and the cost model."""

import itertools
import random

import numpy as np
import pytest

import plugdnn as dnn
from cuda_support.older_gpus import A100, RTX_4090, T4
from plugdnn import testing
from plugdnn.backend import pose
from plugdnn.selection.adaptation import adapted
from plugdnn_cuda import KernelDesc, Task
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.cost_model import REVISIONS, field_of, networks, predict
from plugdnn_cuda.igemm.forward.kernel import workspace_bytes
from plugdnn_cuda.igemm.operands import native_form
from plugdnn_cuda.igemm.schedule import columns_of, room, schedule
from plugdnn_cuda.igemm.task import family_objections
from plugdnn_cuda.runtime.arguments import divisor
from plugdnn_cuda.runtime.device import H100, Hardware
from plugdnn_cuda.tools import fit
from plugdnn_cuda.tools.shapes import Shape, sample

SMALL_GPU = Hardware((8, 6), 28, 100 << 10)


def test_fast_division():
    rng = random.Random(0)
    for size in (1, 2, 3, 7, 49, 65535, 65536, (1 << 31) - 1, *rng.sample(range(1, 1 << 31), 50)):
        by = divisor(size)
        for n in (0, size - 1, size, (1 << 31) - 1, *rng.sample(range(1 << 31), 20)):
            assert ((n * by["magic"] >> 32) + n) >> by["shift"] == n // size


@pytest.mark.parametrize(
    ("stride", "dilation", "taps", "padding"),
    list(itertools.product((1, 2, 3), (1, 2), (1, 3, 4), (0, 2))),
)
def test_a_transpose_s_phases_compute_it(stride, dilation, taps, padding):
    x, w = np.arange(1.0, 8).reshape(1, 1, 7), 10.0 ** np.arange(taps).reshape(1, 1, taps)
    window = {"stride": stride, "dilation": dilation, "padding": padding}
    expected = dnn.conv_transpose(x, w, **window, algo="reference.*").ravel()
    found = np.full_like(expected, np.nan)
    for which in Task(pose("conv_transpose", x, w, **window)[0]).gemm.passes:
        (a,) = which.axes
        for o in range(a.outputs):
            read = ((k, o * a.stride - a.before + k * a.dilation) for k in range(a.taps))
            terms = (
                x[0, 0, i] * w[0, 0, a.first_tap + k * a.tap_step] for k, i in read if 0 <= i < 7
            )
            found[a.first_out + o * a.out_step] = sum(terms)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("hardware", [H100, SMALL_GPU, T4])
@pytest.mark.parametrize("operator", ["conv", "conv_transpose", "conv_backward_weights"])
def test_the_catalogue_serves_whatever_the_algorithm_accepts(operator, hardware):
    rng, domain, served = random.Random(operator), testing.Domain(groups=[1, 1, 1, "depthwise"]), 0
    while served < 60:
        try:
            problem, _ = domain.draw(operator, rng).posed()
        except (dnn.ShapeError, dnn.DTypeError):
            continue
        gemm = Task(problem.form(), hardware).gemm
        if any(family_objections(gemm)) or not (
            problem := adapted(gemm.problem, native_form(gemm, hardware))
        ):
            continue
        if gemm.prop == "bwd_w" and any(hardware.tensor_core_objections(gemm.x.dtype)):
            continue
        task = Task(problem, hardware, allow_tf32=rng.random() < 0.3)
        found = catalogue.ranked(task)
        if "wei_zp" in task.fields.get("scales", ()) and gemm.window.groups > 1:
            continue  # Groups that share a tile cannot have that zero point.
        assert any(not desc.stream_k for desc in found), problem
        assert all(task.matches(desc) for desc in found[:2])
        for which in task.gemm.passes:
            planned = schedule(found[0], task.gemm, which, hardware)
            assert planned.shared_bytes <= room(hardware) and planned.blocks % planned.cluster == 0
            assert planned.cluster == 1 or hardware == H100
        served += 1


def test_choices_follow_the_shape():
    def best(*sizes, hardware=H100):
        return catalogue.ranked(Shape("fwd", "s8", *sizes).task(hardware))[0]

    one, many = best(1, 7, 512, 512, 3, 1), best(128, 14, 512, 512, 3, 1)
    assert one.pixels * one.outputs < many.pixels * many.outputs and many.fma == "wgmma"
    assert best(32, 224, 3, 64, 7, 2).access == "patch"
    assert best(32, 224, 3, 64, 7, 2).src.tag == "rgb" != best(32, 223, 3, 64, 7, 2).src.tag
    grey, odd = best(32, 224, 1, 64, 7, 2), best(32, 223, 1, 64, 7, 2)
    assert (grey.src.tag, odd.src.tag, grey.word_taps, odd.word_taps) == ("grey", "any", 4, 4)
    assert best(8, 512, 32, 32, 3, 1).access == best(8, 512, 16, 16, 3, 1).access == "box"
    assert best(64, 56, 72, 24, 1, 1).src.tag == "axb8"
    assert best(32, 80, 128, 255, 1, 1).dst.tag == "axb1"
    assert best(128, 14, 512, 512, 3, 1, hardware=SMALL_GPU).fma == "mma"


@pytest.mark.parametrize("kind", ["u8", "f16"])
@pytest.mark.parametrize("width", [4, 12, 24, 40, 48, 56, 104, 232])
def test_each_tile_of_columns_reads_all_the_inputs_of_its_groups(width, kind):
    task = Shape("fwd", kind, 2, 14, 6 * width, 6 * width, 3, 1, groups=6).task()
    for desc in catalogue.ranked(task):
        columns, covered = columns_of(desc, task.gemm), []
        band, per_chunk = columns.bands["outputs"], 16 // desc.element_bytes
        for tile in range(columns.tiles):
            number, within = divmod(tile, columns.bands["tiles"])
            first = number * band + within * desc.outputs
            covered += range(first, min(first + desc.outputs, (number + 1) * band, 6 * width))
            first_input = first // width * width // per_chunk * per_chunk
            assert (
                covered[-1] // width + 1
            ) * width <= first_input + columns.k_tiles * desc.iter.ic
            assert first % max(desc.vector_channels, 4) == 0
        assert covered == list(range(6 * width))


def test_a_tile_ends_with_its_group_if_that_spares_products():
    task = Shape("fwd", "u8", 64, 14, 448, 448, 3, 1, groups=8).task()
    text = "hw=sm_90a prop=fwd src=axb:s8 wei=any:s8 dst=axb:s8 fma=wgmma iter=ic64oc64ow64 2d=tma"
    columns = columns_of(task.fit(KernelDesc.parse(text)), task.gemm)
    assert (columns.bands["outputs"], columns.tiles, columns.k_tiles) == (56, 8, 1)


@pytest.mark.parametrize(("taps", "phases"), [(2, 4), (4, 4), (3, 1), (1, 1)])
def test_phases_with_the_same_taps_share_a_launch(taps, phases):
    best = catalogue.ranked(Shape("bwd_d", "f16", 16, 64, 128, 256, taps, 2).task())[0]
    assert best.phases == phases


@pytest.mark.parametrize(("hardware", "flops"), [(T4, 65e12), (A100, 312e12), (RTX_4090, 330e12)])
def test_predictions_follow_the_card_s_own_rates(hardware, flops):
    def seconds(*sizes):
        task = Shape("fwd", "f16", *sizes).task(hardware)
        return predict(catalogue.ranked(task)[:1], task)[0] / 1e6

    products, moved = 2 * 64 * 28**2 * 512**2 * 9, 2 * 2 * 64 * 112**2 * 32
    assert 0.9 < seconds(64, 28, 512, 512, 3, 1) / (products / flops) < 2.5
    assert 0.9 < seconds(64, 112, 32, 32, 1, 1) / (moved / hardware.bandwidth) < 2.5


def test_every_hopper_gets_the_choices_that_were_fitted():
    h200 = H100._replace(clock=1.98e9, bandwidth=4.8e12)
    tasks = [Shape("fwd", "s8", 64, 28, 128, 512, 1, 1).task(each) for each in (H100, h200)]
    assert catalogue.ranked(tasks[0]) == catalogue.ranked(tasks[1])


def test_predictions_grow_with_the_batch_beyond_what_was_measured():
    tasks = [Shape("fwd", "f16", batch, 56, 128, 128, 3, 1).task() for batch in (512, 5120)]
    small, large = (predict(catalogue.ranked(task)[:1], task)[0] for task in tasks)
    assert 8 < large / small < 12


@pytest.mark.parametrize(
    ("shape", "layout", "form", "dims"),
    [
        ((1, 64, 1, 1), "NCHW", "per_oc", 0),
        ((4, 1, 9, 9), "NCHW", "per_pixel", 0),
        ((4, 64, 9, 9), "NHWC", "axb", 0),
        ((4, 64, 1, 1), "NCHW", "axb", 2),
        ((4, 64, 9, 9), "NCHW", "any", 2),
    ],
)
def test_a_binary_step_is_loaded_as_cheaply_as_its_strides_allow(shape, layout, form, dims):
    x, w = dnn.Spec((4, 32, 9, 9), "float16", "NHWC"), dnn.Spec((64, 32, 1, 1), "float16")
    steps = [dnn.Binary("mul", dnn.Spec(shape, "float32", layout))]
    fields = Task(pose("conv", x, w, post_ops=steps)[0]).fields
    assert (fields["post_ops"], fields["dims"]) == ((f"mul:{form}:f32",), dims)


def test_a_plan_needs_no_im2col_buffer():
    task = Shape("fwd", "f16", 64, 56, 64, 64, 3, 1).task()
    assert {workspace_bytes(d, task) for d in catalogue.ranked(task) if not d.stream_k} == {0}


def test_the_autotuner_s_fit_recovers_a_known_correction():
    features = np.exp(np.random.default_rng(0).uniform(-1, 1, (900, 4)))
    wanted = 0.3 * np.abs(np.log(features[:, 0])) - 0.2 * np.log(features[:, 1])
    network = fit.trained(np.arange(800) // 8, features[:800], wanted[:800])
    assert np.abs(network(features[800:]) - wanted[800:]).mean() < 0.01


def test_a_fit_starts_from_what_the_network_knew():
    network, rng = networks()["hopper classifiers"], np.random.default_rng(0)
    known = np.exp(rng.uniform(network.low, network.high, (50, network.low.size)))
    wider = fit.widened(network, known * np.exp(rng.normal(0, 2, known.shape)))
    assert (wider.low < network.low).all()
    np.testing.assert_allclose(wider(known), network(known), atol=1e-9)


def test_the_cost_model_was_fitted_to_this_revision_of_the_kernels():
    for name, network in networks().items():
        assert network.revision == REVISIONS[name.split()[0]], f"measure and fit {name} again"


def test_the_autotuner_draws_from_many_fields():
    rng = random.Random(0)
    shapes = [sample("fwd", "u8", rng, ["others"]) for _ in range(60)]
    assert {field_of(shape.task().gemm) for shape in shapes} == {"others"}
    assert {shape.dims for shape in shapes} == {1, 2, 3}
    assert any(shape.groups > 1 for shape in shapes) and any(shape.inputs % 16 for shape in shapes)


@pytest.mark.parametrize("kind", ["f16", "u8"])
def test_a_few_rows_spread_large_weights_over_the_gpu(kind):
    """Their time is that of reading the weights, which a few multiprocessors cannot do at speed."""
    rng = random.Random(0)
    for shape in (sample("fwd", kind, rng, ["language"])._replace(batch=1) for _ in range(10)):
        task = shape.task()
        best = catalogue.ranked(task)[0]
        assert field_of(task.gemm) == "language" and best.fma == "wgmma"
        assert task.schedule(best, task.gemm.passes[0]).blocks >= 32


def test_tf32_leaves_a_gradient_s_type_alone():
    x = dnn.Spec((2, 32, 8, 8), "float32", "NHWC")
    problem, _ = pose("conv_backward_weights", x, x, (32, 32, 1, 1), out_dtype="float16")
    found = catalogue.ranked(Task(problem, allow_tf32=True))
    assert {(desc.src.type, desc.wei.type) for desc in found} == {("tf32", "f16"), ("f32", "f16")}


def test_single_pixels_of_few_channels_are_rows_and_not_patches():
    assert catalogue.ranked(Shape("fwd", "f16", 1 << 26, 1, 8, 8, 1, 1).task())[0].dims == 0
