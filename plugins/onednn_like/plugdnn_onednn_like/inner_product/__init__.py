"""Inner product and its gradients, on any device that has a matmul."""

from plugdnn.backend import Algorithm

from .wrappers import DataGradient, Forward, WeightsGradient


def algorithms() -> list[Algorithm]:
    return [Forward(), DataGradient(), WeightsGradient()]
