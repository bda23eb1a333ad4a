"""Calling an imported graph's Model as the PyTorch model was called."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.graph.model import Model
from plugdnn.torch.capture.signature import Signature
from plugdnn.torch.importer.arrays import DTYPES, carried, carrier_dtype, form_of, restored
from plugdnn.torch.internals import tree_structure, tree_unflatten

Caller = Callable[[Sequence[Tensor]], Any]


def caller(
    model: Model, signature: Signature, written: Sequence[int], like: Sequence[Tensor]
) -> Caller:
    """For inputs of the dtypes and layouts of `like`. They include the state."""
    structure, results = tree_structure(signature.returned), signature.results
    is_ordinary = not written and not any(map(form_of, like))
    is_single = type(signature.returned) is int and results[0][0] != "squeezed"
    if is_ordinary and is_single and results[0][1] in DTYPES:
        is_contiguous = results[0][0] == "contiguous"
        return lambda inputs: model(*inputs).contiguous() if is_contiguous else model(*inputs)

    # A foreign node's result is handed on as it is, though the model may have cloned it.
    nodes = list(model.graph.outputs.values())
    repeated = [i for i, node in enumerate(nodes) if node.op == "result" and node in nodes[:i]]

    def call(inputs: Sequence[Tensor]) -> Any:
        if overlaps_another(inputs, written):
            raise dnn.ArgumentError(
                "the model changes an input in place, and another input shares its memory. Pass a "
                "clone of one of them."
            )
        made = model(*(inputs if is_ordinary else map(carried, inputs)))
        tensors = list(made) if isinstance(made, tuple) else [made]
        for place in repeated:
            tensors[place] = tensors[place].clone()
        outputs = iter(tensors)
        leaves = [
            detail if kind == "fixed" else _result(next(outputs), kind, detail)
            for kind, detail in results
        ]
        for place, value in zip(written, outputs, strict=True):
            inputs[place].detach().copy_(restored(value, form_of(inputs[place])))
        return tree_unflatten(leaves, structure)

    return call


def overlaps_another(inputs: Sequence[Any], written: Iterable[int]) -> bool:
    """A graph takes its inputs to be apart, so a write to one would not show in the other."""
    return any(
        _overlap(inputs[place], other)
        for place in written
        for index, other in enumerate(inputs)
        if index != place and isinstance(other, Tensor)
    )


def _overlap(a: Tensor, b: Tensor) -> bool:
    """Asking for addresses would count as a write to copy-on-write memory."""
    if not a.numel() or not b.numel() or {a.layout, b.layout} != {torch.strided}:
        return False
    return (
        a.untyped_storage() is b.untyped_storage() and _start(a) < _end(b) and _start(b) < _end(a)
    )


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _end(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return _start(tensor) + (1 + sum((n - 1) * step for n, step in steps)) * tensor.itemsize


def _result(tensor: Tensor, kind: str, dtype: torch.dtype) -> Any:
    if kind == "number":
        return tensor.item()
    if kind == "squeezed":
        return _result(tensor, "contiguous", dtype).squeeze(0)
    if dtype in DTYPES:
        return tensor.contiguous() if kind == "contiguous" else tensor
    return restored(tensor.to(carrier_dtype(dtype)), str(dtype).removeprefix("torch."))
