"""NVIDIA GPU kernels for plugdnn, generated and compiled at run time."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm, Device, Operator, hookimpl
from plugdnn_cuda import (
    attention,
    auxiliary,
    blocked,
    depthwise,
    direct,
    epilogue,
    fused,
    igemm,
    lowering,
    normalize,
    relayout,
    vendor,
    weight_only,
)
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.device import Cuda

BACKEND_VERSION = 1
__all__ = ["KernelDesc", "Task"]


@hookimpl
def plugdnn_devices() -> list[type[Device]]:
    return [Cuda]


@hookimpl
def plugdnn_operators() -> list[Operator]:
    return lowering.operators()


@hookimpl
def plugdnn_algos() -> Iterator[Algorithm]:
    layers = igemm, direct, epilogue, relayout, depthwise, blocked, lowering, weight_only
    for family in (*layers, fused, auxiliary, normalize, attention, vendor):
        yield from family.algorithms()
