"""plugdnn's kernels for ARMv8-A. One binary picks NEON, SDOT or SMMLA at run time."""

from plugdnn.backend import Algorithm, hookimpl

from . import machine
from .common.epilogue_operator import StandaloneEpilogue
from .common.grouped_product import GroupedProduct
from .common.operators import operator_algorithms
from .common.relayout import Relayout
from .depthwise import Chanwise, Depthwise, Depthwise3x3
from .direct import Direct, DotDirect
from .gradients import DepthwiseGradient, GemmGradient, InnerProductDataGradient
from .igemm import ImplicitGemm, Matmul
from .winograd import FloatWinograd, Winograd, WinogradNCHW44

BACKEND_VERSION = 1
_CONVOLUTIONS = ("conv", "conv_transpose", "conv_backward_data")


@hookimpl
def plugdnn_algos() -> list[Algorithm]:
    return [
        *(family(operator) for family in (ImplicitGemm, Depthwise) for operator in _CONVOLUTIONS),
        Depthwise3x3(),
        *(family(stride) for family in (Direct, DotDirect, Chanwise) for stride in (1, 2)),
        Winograd(),
        WinogradNCHW44(),
        FloatWinograd(),
        Matmul(),
        GemmGradient("conv_backward_weights"),
        GemmGradient("inner_product_backward_weights"),
        DepthwiseGradient(),
        InnerProductDataGradient(),
        GroupedProduct("arm.inner_product.grouped", machine.load, machine.unavailable),
        Relayout("arm.relayout.tiles", machine.load, machine.unavailable),
        StandaloneEpilogue("arm.epilogue.tiles", machine.load, machine.unavailable),
        *operator_algorithms("arm", machine.load, machine.unavailable),
    ]
