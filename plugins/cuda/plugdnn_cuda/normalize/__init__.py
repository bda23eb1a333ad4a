"""Normalisation and softmax: the statistics of a row or group, and then each of its values."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.normalize.algorithm import Normalize, Softmax


def algorithms() -> Iterator[Algorithm]:
    yield from (Normalize(), Softmax())
