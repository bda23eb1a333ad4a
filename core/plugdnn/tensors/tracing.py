"""Launches inside `jax.jit`. XLA owns every buffer, the workspace too, and calls back with them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from plugdnn.errors import DeviceError, DTypeError
from plugdnn.tensors.arrays import dlpack
from plugdnn.tensors.arrays.base import LOW_BITS, Shape
from plugdnn.tensors.arrays.jax import traced_device
from plugdnn.tensors.arrays.numpy import CACHE_LINE
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import as_tensor

# launch(the addresses of the inputs and then of the results, workspace, stream)
TracedLaunch = Callable[[list[int], int, int], object]


class TracedInput(NamedTuple):
    array: Any
    operand: Operand  # XLA hands each array over dense, whatever strides it had before.


def traced_input(value: Any, name: str) -> TracedInput:
    """Of a tracer, or of an array that the traced function closes over."""
    tensor = as_tensor(value, name)
    _check_held(tensor.dtype.storage, name)
    return TracedInput(import_module("jax.numpy").asarray(tensor.array), tensor._described)


def launch_traced(
    launch: TracedLaunch,
    inputs: Sequence[TracedInput],
    results: Sequence[tuple[Shape, np.dtype[Any]]],
    workspace_bytes: int,
    device: str,
) -> list[Any]:
    """Put a launch into the trace. Gives its results, which are dense, as tracers."""
    if (traced := traced_device()) != device:
        raise _elsewhere(traced, device)
    for _, dtype in results:
        _check_held(dtype, "the result")

    def address_of(buffer: Any) -> int:
        facts, address, _, _ = dlpack.export(buffer)
        if facts.device != device:
            raise _elsewhere(facts.device, device)
        if address & LOW_BITS and 0 not in facts.shape:
            raise DeviceError(f"XLA gave a buffer at {address:#x}, which is not aligned.")
        return address

    def callback(context: Any, outputs: Sequence[Any], *buffers: Any) -> None:
        *addresses, workspace = map(address_of, (*buffers, *outputs))
        stream = 0 if device == "cpu" else context.stream
        launch(addresses, workspace + -workspace % CACHE_LINE, stream)

    described = import_module("jax").ShapeDtypeStruct
    wanted = [described(*each) for each in (*results, ((workspace_bytes + CACHE_LINE,), np.uint8))]
    buffer_callback = import_module("jax.experimental.buffer_callback").buffer_callback
    call = buffer_callback(callback, wanted, vmap_method="sequential")
    return list(call(*(each.array for each in inputs))[:-1])


def _check_held(dtype: np.dtype[Any], name: str) -> None:
    if (held := import_module("jax").dtypes.canonicalize_dtype(dtype)) != dtype:
        raise DTypeError(
            f"{name} is {dtype}, which JAX would narrow to {held}. Use {held}, or set "
            'jax.config.update("jax_enable_x64", True).'
        )


def _elsewhere(traced: str, device: str) -> DeviceError:
    return DeviceError(
        f"the jitted function runs on {traced}, but plugdnn's part of it is for {device}. Call it "
        "under jax.default_device(...), with arrays, plans and models that are all on that device."
    )
