"""plugdnn's kernels for ARMv8-A. One binary picks NEON, SDOT or SMMLA at run time."""

from plugdnn.backend import Algorithm, hookimpl

from . import machine
from .common.epilogue_operator import StandaloneEpilogue
from .common.operators import operator_algorithms
from .common.relayout import Relayout
from .depthwise import Chanwise, Depthwise
from .direct import Direct, DotDirect
from .igemm import ImplicitGemm, Matmul
from .winograd import FloatWinograd, Winograd, WinogradNCHW44

BACKEND_VERSION = 1


@hookimpl
def plugdnn_algos() -> list[Algorithm]:
    return [
        ImplicitGemm(),
        Depthwise(),
        *(family(stride) for family in (Direct, DotDirect, Chanwise) for stride in (1, 2)),
        Winograd(),
        WinogradNCHW44(),
        FloatWinograd(),
        Matmul(),
        Relayout("arm.relayout.tiles", machine.load, machine.unavailable),
        StandaloneEpilogue("arm.epilogue.tiles", machine.load, machine.unavailable),
        *operator_algorithms("arm", machine.load, machine.unavailable),
    ]
