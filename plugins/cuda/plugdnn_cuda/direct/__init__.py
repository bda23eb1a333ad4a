"""The last resort: one slow kernel for every operator, in any strides."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.direct.algorithm import OPERATORS, Direct


def algorithms() -> Iterator[Algorithm]:
    return map(Direct, OPERATORS)
