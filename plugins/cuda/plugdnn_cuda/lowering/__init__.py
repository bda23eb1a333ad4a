"""Convolution through the matmul operator, whose algorithm is chosen and tuned like any other."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm, Operator, Reference, RelayoutWrapper
from plugdnn_cuda.lowering.im2col import Gather, Im2col
from plugdnn_cuda.lowering.matmul import BatchedMatmul, Im2colMatmul, Im2colMatmulInt8


def operators() -> list[Operator]:
    return [Im2col()]


def algorithms() -> Iterator[Algorithm]:
    yield from (Reference(Im2col.name), RelayoutWrapper(Im2col.name), Gather())
    yield from (Im2colMatmul(), Im2colMatmulInt8(), BatchedMatmul())
