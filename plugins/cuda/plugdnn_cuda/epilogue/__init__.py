"""An epilogue by itself."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.epilogue.vector import VectorEpilogue


def algorithms() -> Iterator[Algorithm]:
    yield VectorEpilogue()
