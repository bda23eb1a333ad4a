"""A new algorithm for a built-in operator. The generic wrappers supply what it leaves out."""

from collections.abc import Iterator, Mapping

import numpy as np

from plugdnn.backend import (
    Algorithm,
    Context,
    Convolution,
    Kernel,
    Launch,
    Layout,
    Native,
    Setup,
    array_at,
    values_at,
)


class Pointwise(Algorithm[Convolution]):
    name = "example.conv.pointwise"
    summary = "A 1x1 float32 convolution as one matrix product"
    priority = 40  # above the reference even when it is wrapped, and below tuned kernels

    def native(self, problem: Convolution, context: Context) -> Native:
        last = Layout.channels_last(problem.x.rank)
        return Native(layouts={"x": last, "out": last})

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        window = problem.window
        if {*window.kernel, *window.stride, window.groups} != {1} or np.any(window.padding):
            yield f"needs a plain 1x1 filter; got {window.kernel} {window}"
        for name, operand in problem.operands.items():
            if operand.dtype != "float32":
                yield f"needs {name} in float32; got {operand.dtype.name}"
        if problem.bias or problem.z or problem.post_ops:
            yield "fuses no bias or tail"
        if not problem.w.constant:
            yield "needs a plan that is given the weights, which it packs"

    def build(self, setup: Setup[Convolution]) -> Kernel[Convolution]:
        return PackedWeights(setup)


class PackedWeights(Kernel[Convolution]):
    packed = ("w",)  # The plan may free its own copy.

    def __init__(self, setup: Setup) -> None:
        w = values_at(setup.constants["w"], setup.problem.operands["w"])
        self.matrix = w.reshape(w.shape[:2]).T.copy()  # (C, OC)

    def bind(self, problem: Convolution) -> Launch:
        channels, filters = problem.x.shape[1], problem.out.shape[1]

        def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
            x, out = array_at(pointers["x"], problem.x), array_at(pointers["out"], problem.out)
            np.matmul(x.reshape(-1, channels), self.matrix, out=out.reshape(-1, filters))

        return launch
