"""The general kernel: every operator, with any strides and no workspace."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import plugdnn
from plugdnn.backend import (
    Context,
    Fused,
    Kernel,
    Launch,
    Layout,
    Native,
    Problem,
    Setup,
    Tail,
    in_sequence,
)
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    epilogue_arguments,
    post_op_name,
    type_objections,
)
from plugdnn_cuda.direct.contraction import Contraction, contractions
from plugdnn_cuda.runtime.arguments import (
    NARROW_LIMIT,
    address_strides,
    divisor,
    record,
    type_name,
    type_of,
)
from plugdnn_cuda.runtime.compiler import Source
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer

OPERATORS = (
    "conv", "conv_transpose", "conv_backward_data", "conv_backward_weights", "inner_product",
    "inner_product_backward_data", "inner_product_backward_weights", "matmul", "epilogue",
    "conv_pool",
)  # fmt: skip
_ENOUGH_THREADS = 1 << 17  # With fewer outputs than this, a warp shares each long sum.


class Direct(CudaAlgorithm[Problem]):
    summary = "A thread or warp for each output: any strides, types and epilogue, with no workspace"
    priority = 20
    last_resort = takes_float8 = True

    def __init__(self, operator: str) -> None:
        self.name = f"cuda.{operator}.direct"
        self.takes_group_scales = operator == "inner_product"

    def native(self, problem: Problem, context: Context) -> Native:
        nibbles = {n: o for n, o in problem.operands.items() if o.dtype.bits == 4}
        return Native({
            name: Layout.logical(o.rank) if o.layout.grouped else Layout(o.layout.order)
            for name, o in nibbles.items()
        })  # fmt: skip

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        return type_objections(problem)

    def build(self, setup: Setup) -> Kernel:
        return _DirectKernel(setup.problem, gpu_of(setup.context))


class _DirectKernel(Kernel):
    def __init__(self, problem: Problem, gpu: Cuda) -> None:
        self._gpu = gpu
        self._scaled, self._scaling = None, ChannelScaling(1, 0)
        if isinstance(problem, Fused):
            self._scaled = _scaled_dtype(problem)
            channels = 0 if self._scaled.per_group else problem.out_channels
            self._scaling = ChannelScaling.of(self._scaled, gpu, channels)

    def bind(self, problem: Problem) -> Launch:
        scaling = self._scaling
        if isinstance(problem, Tail) and problem.x.dtype != self._scaled:
            scaling = ChannelScaling.of(problem.x.dtype, self._gpu, problem.out_channels)
        return in_sequence([self._launcher(problem, c, scaling) for c in contractions(problem)])

    def _launcher(self, problem: Problem, sums: Contraction, scaling: ChannelScaling) -> Launcher:
        out = problem.operands[sums.out]
        count = math.prod(out.array_shape)
        values = _geometry(problem, sums)
        tensors = {"x": sums.x, "w": sums.w, "out": sums.out}
        binaries = {}
        if isinstance(problem, Fused):
            # For an epilogue by itself, the sums' scale stands in for the weights'.
            x = plugdnn.float32 if isinstance(problem, Tail) else problem.factor_dtype
            in_sums = problem.has_group_scales
            weights = ChannelScaling(1, 0) if in_sums else scaling
            values["epilogue"] = epilogue_arguments(problem, weights, x)
            values |= _group_arguments(problem.w.dtype, scaling) if in_sums else {}
            tensors |= {name: name for name in ("bias", "z") if name in problem.operands}
            binaries = {i: step.operand for i, step in enumerate(problem.post_ops) if step.operand}
        arguments = record("direct/direct.cu", "DirectArguments", values)
        fields = [(arguments[field], name) for field, name in tensors.items() if name]
        fields += [(arguments["operands"][i, ...], name) for i, name in binaries.items()]
        for field, name in fields:
            if name not in (sums.x, sums.w):
                strides = address_strides(problem.operands[name])
                is_vector = name == "bias" and len(strides) == 1
                first = sums.channel_axis if is_vector else 0
                field["strides"][first : first + len(strides)] = strides
        pointers = [Pointer(field["base"], name) for field, name in fields]
        grid = Grid.covering(count * _lanes(count, sums))
        return Launcher(
            self._gpu, source_for(problem, sums), grid, arguments, pointers, scaling.tables
        )


def _scaled_dtype(problem: Fused) -> plugdnn.DType:
    return (problem.x if isinstance(problem, Tail) else problem.w).dtype


def _group_arguments(w: plugdnn.DType, scaling: ChannelScaling) -> dict[str, Any]:
    tables = {"group_scales": scaling.scales, "group_zeros": scaling.zeros}
    return tables | {"runs": w.scale.shape[1], "run_length": w.group_size}


def _lanes(outputs: int, sums: Contraction) -> int:
    return 32 if outputs < _ENOUGH_THREADS and sums.channels >= 32 and not sums.pool else 1


def _geometry(problem: Problem, sums: Contraction) -> dict[str, Any]:
    out = problem.operands[sums.out]
    return {
        "x": {"strides": sums.x_strides},
        "w": {"strides": sums.w_strides},
        "extents": [divisor(extent) for extent in reversed(out.array_shape)],
        "group_size": divisor(sums.group_size),
        "space": [
            {k: v for k, v in axis._asdict().items() if k != "driver"} for axis in sums.space
        ],
        "pool": [axis._asdict() for axis in sums.pool],
        "count": math.prod(out.array_shape),
        "innermost_size": out.digits[-1].extent if out.rank else 1,
        "channels": sums.channels,
        "x_channel_stride": sums.channel_strides[0],
        "w_channel_stride": sums.channel_strides[1],
        "x_group_stride": sums.group_strides[0],
        "w_group_stride": sums.group_strides[1],
    }


def source_for(problem: Problem, sums: Contraction) -> Source:
    operands, out = problem.operands, problem.operands[sums.out]
    steps = problem.defined_post_ops if isinstance(problem, Fused) else ()
    has_groups, given = problem.has_group_scales, type_of(operands[sums.x])
    indexed = out.size, has_groups * sums.channels, *(axis.size for axis in sums.pool)
    settings = {
        "SRC": type_name(problem.factor_dtype) if isinstance(problem, Fused) else given,
        "GIVEN": given,
        "POOLED": bool(sums.pool),
        "WEI": type_of(operands.get(sums.w or "")),
        "DST": type_of(out),
        "BIAS": type_of(operands.get("bias")),
        "RESIDUAL": type_of(operands.get("z")),
        "POST_OPS": [f"op_{post_op_name(step)}" for step in steps],
        "OPERAND_TYPES": [type_of(operands.get(step.operand or "")) for step in steps],
        "ORDER": out.layout.order[::-1],
        "CHANNEL": sums.channel_axis,
        "SPACE": [axis.driver for axis in sums.space],
        "TRANSPOSED": any(axis.divide > 1 for axis in sums.space),
        "LANES": _lanes(math.prod(out.array_shape), sums),
        "WIDE": max(indexed) >= NARROW_LIMIT,
        "GROUP_SCALES": has_groups,
    }
    return Source.of("direct/direct.cu", "direct", settings)
