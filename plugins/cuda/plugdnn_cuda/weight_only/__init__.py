"""Inner products of float data by integer weights that have a scale for each group of inputs."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.weight_only.dequantise import Dequantise
from plugdnn_cuda.weight_only.streaming import Streaming
from plugdnn_cuda.weight_only.wgmma import Wgmma


def algorithms() -> Iterator[Algorithm]:
    yield Wgmma()
    yield Streaming()
    yield Dequantise()
