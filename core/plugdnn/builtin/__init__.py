"""The built-in plugin: dtypes, layout names, operators, the CPU, the reference and the wrappers."""

from collections.abc import Iterator

from plugdnn.builtin import group_scales, groups, lowering, wrappers
from plugdnn.builtin.cpu import Cpu
from plugdnn.builtin.reference import Reference
from plugdnn.extension.algorithm import Algorithm
from plugdnn.extension.device import Device
from plugdnn.extension.hooks import hookimpl
from plugdnn.operators import conv_pair, conv_pool, convolution, epilogue, products, relayout
from plugdnn.operators.auxiliary import (
    attention,
    elementwise,
    gather,
    normalize,
    pool,
    reduce,
    resize,
)
from plugdnn.operators.base import Operator
from plugdnn.operators.fused import FusedOperator
from plugdnn.tensors import dtypes

OPERATORS: list[Operator] = [
    convolution.Conv(),
    convolution.ConvTranspose(),
    convolution.ConvBackwardData(),
    convolution.ConvBackwardWeights(),
    conv_pair.ConvPair(),
    conv_pool.ConvPool(),
    products.InnerProduct(),
    products.InnerProductBackwardData(),
    products.InnerProductBackwardWeights(),
    products.Matmul(),
    relayout.Relayout(),
    epilogue.Epilogue(),
    elementwise.Elementwise(),
    pool.Pool(),
    reduce.Reduce(),
    resize.Resize(),
    normalize.Normalize(),
    attention.Softmax(),
    attention.Attention(),
    gather.Gather(),
]


@hookimpl
def plugdnn_operators() -> list[Operator]:
    return OPERATORS


@hookimpl
def plugdnn_dtypes() -> list[dtypes.DType | dtypes.QuantisedFamily]:
    return [
        v for v in vars(dtypes).values() if isinstance(v, dtypes.DType | dtypes.QuantisedFamily)
    ]


@hookimpl
def plugdnn_layouts() -> dict[str, str]:
    blocked = {f"NCHW{block}": f"NCHW{block}c" for block in (4, 8, 16, 32, 64)}
    return blocked | {"CHWN4": "CHWN4c", "NCHW44": "NCHW4c"}


@hookimpl
def plugdnn_devices() -> list[type[Device]]:
    return [Cpu]


@hookimpl
def plugdnn_algos() -> Iterator[Algorithm]:
    for operator in OPERATORS:
        yield Reference(operator.name)
        if operator.name != "relayout":
            yield wrappers.RelayoutWrapper(operator.name)
        if operator.name in ("conv_pair", "conv_pool"):  # They multiply only integers.
            continue
        if operator.name != "relayout" and "backward" not in operator.name:
            yield wrappers.Widen(operator.name, "float8")
        if operator.name not in ("relayout", "epilogue") and not operator.any_shape:
            yield wrappers.Widen(operator.name, "bfloat16")
            yield wrappers.Widen(operator.name, "float16")
        if isinstance(operator, FusedOperator) and "z" in operator.inputs:
            yield wrappers.PostOps(operator.name)
    yield groups.Group()
    yield groups.Ungroup()
    yield group_scales.GroupsAsChannels()
    yield group_scales.DequantisedWeights()
    yield lowering.DataGradientAsTranspose()
    yield lowering.InnerProductAsConv()
    yield lowering.PairInTurn()
