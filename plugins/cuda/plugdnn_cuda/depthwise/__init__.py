"""Depthwise convolution, its transpose and its gradients."""

from collections.abc import Iterator

from plugdnn.backend import Algorithm
from plugdnn_cuda.depthwise.diagonal import ChanwiseDiagonal
from plugdnn_cuda.depthwise.gradient import ChanwiseGradient
from plugdnn_cuda.depthwise.large import ChanwiseLarge
from plugdnn_cuda.depthwise.registers import Chanwise, ChanwiseInt8
from plugdnn_cuda.depthwise.small import ChanwiseSmall


def algorithms() -> Iterator[Algorithm]:
    for family in (Chanwise, ChanwiseSmall, ChanwiseLarge, ChanwiseDiagonal):
        yield from map(family, ("conv", "conv_transpose"))
    yield ChanwiseInt8("conv")
    yield ChanwiseGradient("conv_backward_weights")
