"""The operators between the layers that stream through memory once, and what all of them share."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.auxiliary.elementwise import Elementwise
from plugdnn_cuda.auxiliary.gather import Gather
from plugdnn_cuda.auxiliary.pool import Pool
from plugdnn_cuda.auxiliary.reduce import Reduce
from plugdnn_cuda.auxiliary.resize import Resize


def algorithms() -> Iterator[Algorithm]:
    yield from (Elementwise(), Pool(), Reduce(), Resize(), Gather())
