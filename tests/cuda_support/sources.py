"""A kernel from every template that a GPU can run, as its algorithms would make it."""

from itertools import chain

import plugdnn as dnn
from cuda_support.auxiliary_cases import AUXILIARY
from cuda_support.families import case_problem, convolution, grouped_product
from cuda_support.family_cases import OURS
from plugdnn.backend import get_algorithm, pose
from plugdnn_cuda.depthwise import gradient
from plugdnn_cuda.direct.algorithm import source_for
from plugdnn_cuda.direct.contraction import contractions
from plugdnn_cuda.epilogue import vector
from plugdnn_cuda.fused import pair
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.generator import pack_source, reduce_source, source_of
from plugdnn_cuda.lowering import im2col
from plugdnn_cuda.relayout import strided
from plugdnn_cuda.relayout.tiling import Tiling
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.tools.shapes import Shape
from plugdnn_cuda.weight_only import panels, streaming, wgmma

INT8 = dnn.qint8(0.1)
# The algorithm, the groups of its 64 channels, the filter's side, the dtype and the layout.
IMAGE_LAYERS = [
    ("chanwise_int8", 64, 3, INT8, "NHWC"),
    ("chanwise_small", 64, 3, "float16", "NCHW"),
    ("chanwise_large", 64, 9, "float16", "NCHW"),
    ("chanwise_diagonal", 64, 5, "float16", "NHWC"),
    ("imma_nchw32", 1, 3, INT8, "NCHW32"),
]


def _generated(hardware):
    for shape in (
        Shape("fwd", "u8", 8, 28, 128, 128, 3, 1),
        Shape("fwd", "f16", 1, 14, 24, 24, 3, 1, groups=2),
        Shape("fwd", "e4m3", 8, 14, 256, 64, 1, 1),
        Shape("fwd", "f16", 8, 64, 3, 32, 3, 2),
        Shape("bwd_w", "f16", 8, 28, 64, 64, 3, 1),
    ):
        found = catalogue.ranked(shape.task(hardware))
        yield source_of(found[0])
        yield (reduce_source if shape.prop == "bwd_w" else pack_source)(found[0])
    portable = catalogue.ranked(Shape("fwd", "f32", 1, 14, 32, 32, 1, 1).task(hardware))[0]
    yield source_of(portable)


def _on_images(hardware):
    for name, groups, taps, dtype, layout in IMAGE_LAYERS:
        shapes = (8, 64, 14, 14), (64, 64 // groups, taps, taps)
        problem = convolution(*shapes, dtype, layout, groups=groups, padding=taps // 2)
        algorithm = get_algorithm(f"cuda.conv.{name}")
        variant = next(iter(algorithm.tilings(problem, hardware)))
        yield algorithm.program(problem, variant, hardware).source
        yield algorithm.packer(problem).program.source
    x = dnn.Spec((8, 64, 14, 14), "float16", "NHWC")
    problem, _ = pose("conv_backward_weights", x, x, (64, 1, 3, 3), padding=1, groups=64)
    division = gradient.division_for(problem, gradient.tilings(problem, hardware)[0], hardware)
    yield from (program.source for program in division.programs())


def _between_layers(hardware):
    flash = "wgmma-64x2" if hardware.is_hopper else "mma-64x1" if hardware.is_turing else "mma-64x2"
    for name, cases in AUXILIARY.items():
        algorithm, variant = get_algorithm(f"cuda.{name}"), flash if "flash" in name else "split"
        for case in (cases[0], *cases[3:4] * (name == "normalize.rows")):
            yield algorithm.dispatches(case_problem(case), variant, hardware)[0].source


def _weight_only(hardware):
    problem = grouped_product(16, 256, 512, "float16", dnn.quint4, 128)
    variant = streaming.tilings(problem, hardware)[0]
    yield streaming.program_for(problem, variant, dnn.float16, hardware).source
    if hardware.is_hopper:
        yield wgmma.program_for(
            problem, wgmma.tiling_for(problem, "auto", hardware), hardware
        ).source
        yield panels.packer(problem).source


def _fused(hardware):
    for problem in map(case_problem, OURS["conv_pair.registers"] * hardware.is_hopper):
        yield pair.program_for(problem, 3, hardware).source
    algorithm = get_algorithm("cuda.conv_pool.stem")
    for problem in map(case_problem, OURS["conv_pool.stem"] * hardware.is_hopper):
        yield algorithm.program(problem, "", hardware).source
        yield algorithm.packer(problem).program.source
        yield source_for(problem, contractions(problem)[0])


def _general():
    x, sums = (dnn.Spec((2, 16, 8, 8), dtype) for dtype in ("bfloat16", "float32"))
    conv = pose("conv", x, x, activation="relu")[0]
    relayout = pose("relayout", sums, "NHWC", dtype="bfloat16")[0]
    yield source_for(conv, contractions(conv)[0])
    yield Source.of("auxiliary/nibble_padding.cu", "nibble_padding", {})
    yield vector.program_for(pose("epilogue", sums, out_dtype="bfloat16")[0]).source
    yield strided.program_for(relayout)[0]
    yield Tiling(relayout, 8 << 10).program().source
    yield im2col.program_for(pose("im2col", x, 3)[0]).source


def sources(hardware):
    families = _generated, _on_images, _between_layers, _weight_only, _fused
    return list(dict.fromkeys(chain(*(family(hardware) for family in families), _general())))
