"""Kernels that run several layers in one pass."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.fused.pair import Pair
from plugdnn_cuda.fused.stem import Stem


def algorithms() -> Iterator[Algorithm]:
    yield from (Stem(), Pair())
