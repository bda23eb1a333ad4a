"""Implicit GEMMs that run natively on blocked layouts, all from blocked.cu."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.blocked.algorithm import Blocked
from plugdnn_cuda.blocked.techniques import TECHNIQUES


def algorithms() -> Iterator[Algorithm]:
    return map(Blocked, TECHNIQUES)
