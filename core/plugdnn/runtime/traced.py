"""A plain call or a plan's call inside `jax.jit`: bound as it is traced, and launched by XLA."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError
from plugdnn.extension.algorithm import Context
from plugdnn.extension.device import Buffer
from plugdnn.extension.lookup import get_device
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Operator, Problem
from plugdnn.runtime.binding import bind_within
from plugdnn.runtime.call_cache import request_to_plan, step_for
from plugdnn.runtime.request import positional_names
from plugdnn.runtime.steps import Step
from plugdnn.tensors.arrays.jax import traced_device
from plugdnn.tensors.tensor import Spec, Tensor
from plugdnn.tensors.tracing import TracedInput, launch_traced, traced_input


def traced_inputs(tensors: Mapping[str, Any]) -> dict[str, TracedInput]:
    if written := [name for name in ("out", "workspace") if tensors.get(name) is not None]:
        raise ArgumentError(f"under jit, XLA owns all memory. Leave {written[0]}= out.")
    return {name: traced_input(value, name) for name, value in tensors.items() if value is not None}


@delaying_fork()
def plain_call(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    device = get_device(traced_device())

    def without_data(name: str, value: Any) -> Any:
        if name not in operator.templates or len(getattr(value, "shape", ())) < 2:
            return value
        tensor = Tensor(value)
        return Spec(tensor.shape, tensor.dtype, tensor.layout, device.name)

    if operator.templates:
        args = tuple(map(without_data, chain(positional_names(operator), repeat("")), args))
        kwargs = {name: without_data(name, value) for name, value in kwargs.items()}
    request = request_to_plan(operator, args, kwargs)
    request = replace(request, context=Context(device, request.context.options))
    inputs = traced_inputs({**request.tensors, "workspace": kwargs.get("workspace")})
    problem = request.problem({name: each.operand for name, each in inputs.items()})
    as_tensors = isinstance(request.tensors[request.first], Tensor) or bool(request.out_layout)
    return launched(step_for(request, problem), problem, inputs, {}, as_tensors)


def launched(
    step: Step,
    problem: Problem,
    inputs: Mapping[str, TracedInput],
    constants: Mapping[str, Buffer],
    as_tensors: bool,
) -> Any:
    """The results, presented as those of an eager call are."""
    step, (launch, workspace_bytes) = bind_within(
        step, problem, step.context.options.workspace_limit
    )
    names = [*inputs, *dict(problem.outputs)]

    # The compiled function keeps this alive, and so the memory that the step and constants own.
    def run(addresses: list[int], workspace: int, stream: int, _: Step = step) -> None:
        pointers = {name: buffer.address for name, buffer in constants.items()}
        launch(pointers | dict(zip(names, addresses, strict=True)), workspace, stream)

    outputs = [out for _, out in problem.outputs]
    stored = [(out.array_shape, out.dtype.storage) for out in outputs]
    arrays = launch_traced(run, [*inputs.values()], stored, workspace_bytes, problem.device)
    results = tuple(
        Tensor(array, out.layout, out.dtype, out.shape)
        if as_tensors or out.dtype.is_quantised or not out.is_plain
        else array.transpose(np.argsort(out.layout.order).tolist())
        for array, out in zip(arrays, outputs, strict=True)
    )
    return results[0] if len(results) == 1 else results
