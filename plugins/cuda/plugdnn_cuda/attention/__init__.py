"""Attention that stores no scores: on tensor cores, and in float32 for all the rest."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.attention.algorithm import Flash, General


def algorithms() -> Iterator[Algorithm]:
    yield from (Flash(), General())
