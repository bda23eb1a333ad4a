"""Wrappers that pose one operator as another, on the same memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from plugdnn.extension.algorithm import Context, Native, Stage, Wire, Wrapper
from plugdnn.operators.base import Problem
from plugdnn.operators.conv_pair import ConvolutionPair
from plugdnn.operators.convolution import Convolution
from plugdnn.operators.fused import Fused
from plugdnn.operators.window import Window
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand


class DataGradientAsTranspose(Wrapper):
    name = "generic.conv_backward_data.transpose"
    summary = "Runs the data gradient as the transposed convolution that it is"
    passes_batch = True

    def penalty(self, problem: Problem) -> float:
        return 1

    def native(self, problem: Problem, context: Context) -> None:
        return None

    def preferred_layouts(
        self, problem: Problem, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return dict.fromkeys(free, Layout.channels_last(problem.x.rank))

    def stages(self, problem: Problem, variant: str, context: Context) -> Sequence[Stage]:
        inputs = (("x", problem.x), *problem.inputs[1:])
        transposed = replace(problem, operator="conv_transpose", inputs=inputs)
        return [Stage("main", transposed, {"x": Wire("dy")}, main=True)]


class PairInTurn(Wrapper[ConvolutionPair]):
    name = "generic.conv_pair.in_turn"
    summary = "Runs the convolutions one after the other"
    takes_float8 = True

    def penalty(self, problem: ConvolutionPair) -> float:
        return 1

    def native(self, problem: ConvolutionPair, context: Context) -> None:
        return None

    def preferred_layouts(
        self, problem: ConvolutionPair, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        return dict.fromkeys(free, Layout.channels_last(problem.x.rank))

    def stages(self, problem: ConvolutionPair, variant: str, context: Context) -> Sequence[Stage]:
        return [
            Stage(key, layer, {n: Wire(problem.operand_of(key, n)) for n in layer.operands}, True)
            for key, layer in problem.layers.items()
        ]


class InnerProductAsConv(Wrapper[Fused]):
    name = "generic.inner_product.conv"
    summary = "Runs an inner product as a 1x1 convolution over all of x's features"
    passes_batch = takes_float8 = True

    def native(self, problem: Fused, context: Context) -> Native:
        operands = problem.operands
        wide = {n: o.dtype.name.replace("int4", "int8") for n, o in operands.items()}
        wide["w"] = wide["x"] if problem.x.dtype.is_float else wide["w"]
        if problem.x.rank == 2:
            return Native(dtypes=wide)
        # Features flatten alike in x and w if both lie in one order.
        order = Layout((0, *(axis for axis in problem.x.layout.order if 0 < axis < problem.x.rank)))
        return Native({"x": order, "w": order}, wide)

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        conv = Convolution(
            operator="conv",
            inputs=problem.inputs,
            outputs=problem.outputs,
            device=problem.device,
            post_ops=problem.post_ops,
            window=Window(kernel=(1,), stride=(1,), padding=((0, 0),), dilation=(1,)),
        )
        return [Stage("main", conv.map(_as_image), main=True)]


def _as_image(operand: Operand) -> Operand:
    """(N, features...) as (N, C, 1), channels last."""
    if operand.rank == 1:
        return operand
    features = math.prod(operand.shape[1:])
    step = operand.logical_strides[1] if operand.rank == 2 else operand.itemsize
    image = operand.viewed((operand.shape[0], features, 1), (operand.logical_strides[0], step, 0))
    return image.relabelled(Layout.channels_last(3)) or image
