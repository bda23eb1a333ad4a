"""Implicit GEMM kernels, each generated from a KernelDesc: the algorithms cuda.*.jit."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.igemm.algorithm import OPERATORS, Jit
from plugdnn_cuda.igemm.matmul import Matmul
from plugdnn_cuda.igemm.patches import Patches


def algorithms() -> Iterator[Algorithm]:
    yield from map(Jit, OPERATORS)
    yield from (Matmul(), Patches())
