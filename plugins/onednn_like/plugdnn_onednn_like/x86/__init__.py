"""The x86-64 algorithms. Each configures a job for the C kernels."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm

from ..common.epilogue_operator import StandaloneEpilogue
from ..common.grouped_product import GroupedProduct
from ..common.job import KernelModule
from ..common.operators import operator_algorithms
from ..common.relayout import Relayout
from . import machine
from .attention import Attention
from .depthwise import Depthwise
from .dots import PixelDots
from .gradients import DepthwiseWeightGradient, WeightGradientGemm
from .igemm import ImplicitGemm, Stem
from .matmul import Dots, PackedGemm
from .winograd import Winograd


def _module() -> KernelModule:
    return machine.current().module


def algorithms() -> Iterator[Algorithm]:
    for operator in ("conv", "conv_transpose", "conv_backward_data"):
        yield ImplicitGemm(operator)
        yield Winograd(operator)
        yield Depthwise(operator)
    yield Stem("conv")
    yield PixelDots("conv")
    yield WeightGradientGemm("conv_backward_weights")
    yield DepthwiseWeightGradient("conv_backward_weights")
    yield PackedGemm("matmul")
    yield Dots("matmul")
    yield GroupedProduct("onednn_like.inner_product.grouped", _module, machine.unavailable)
    yield Relayout("onednn_like.relayout.tiles", _module, machine.unavailable)
    yield StandaloneEpilogue("onednn_like.epilogue.tiles", _module, machine.unavailable)
    yield from operator_algorithms("onednn_like", _module, machine.unavailable, Attention)
