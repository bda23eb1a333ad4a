"""Steps that PyTorch runs, written as JSON, so that a pickle of them names none of its classes.

A step is [operator, arguments, keywords]. Its result joins the values, which start as the inputs.
An argument is a plain value, a list, or a dict with one key that says what it stands for.
"""

from __future__ import annotations

import builtins
import json
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

import plugdnn as dnn
from plugdnn.graph.document import size_from_json
from plugdnn.graph.sizes import evaluate
from plugdnn.torch.importer.arrays import carried, restored, to_numpy, to_tensor
from plugdnn.torch.internals import tree_leaves

_PYTHON = {"operator": operator, "math": math, "torch": torch, "builtins": builtins}
# Outside a trace, PyTorch's own would trace the branches again.
_FUNCTIONS = {"higher_order.cond": lambda test, a, b, operands: (a if test else b)(*operands)}


def operator_name(target: Any) -> str:
    name: str = target.__name__
    if hasattr(target, "overloadpacket"):
        return str(target)
    if getattr(target, "namespace", None) == "higher_order":
        return f"higher_order.{name}"
    for prefix, module in _PYTHON.items():
        if getattr(module, name, None) is target:
            return f"{prefix}:{name}"
    raise dnn.ArgumentError(f"the captured graph calls {target}, which plugdnn cannot store.")


@lru_cache(maxsize=1024)
def operator_named(name: str) -> Any:
    prefix, is_python, function = name.partition(":")
    return getattr(_PYTHON[prefix], function) if is_python else operator.attrgetter(name)(torch.ops)


def step_of(node: fx.Node, refer: Callable[[fx.Node], Any]) -> list[Any]:
    """`refer` gives the argument that stands for another node."""
    keywords = {key: _argument(value, refer) for key, value in node.kwargs.items()}
    return [operator_name(node.target), _argument(node.args, refer), keywords]


def _argument(value: Any, refer: Callable[[fx.Node], Any]) -> Any:
    if isinstance(value, fx.Node):
        return refer(value)
    if isinstance(value, list | tuple):
        items = [_argument(item, refer) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return {"device": None} if isinstance(value, torch.device) else value


def content_of(module: fx.GraphModule, tensors: Sequence[fx.Node] = ()) -> dict[str, Any]:
    """A whole graph. Its inputs are its placeholders, and then these attributes."""
    inputs = [*module.graph.find_nodes(op="placeholder"), *tensors]
    known: dict[fx.Node, Any] = {node: {"value": place} for place, node in enumerate(inputs)}
    steps: list[Any] = []
    for node in module.graph.nodes:
        if node.op == "get_attr" and node not in known:
            known[node] = attribute_argument(operator.attrgetter(node.target)(module))
        elif node.op == "call_function":
            known[node] = {"value": len(inputs) + len(steps)}
            steps.append(step_of(node, known.__getitem__))
    result = _argument(module.graph.output_node().args[0], known.__getitem__)
    return {"forms": [""] * len(inputs), "steps": steps, "result": result}


def attribute_argument(value: Any) -> Any:
    """The inner graph of an operator such as torch.cond."""
    if not isinstance(value, fx.GraphModule):
        raise dnn.ArgumentError(
            f"the captured graph holds a {type(value).__name__}, which plugdnn cannot store. "
            "Quantise the parts of the model that do not use it."
        )
    return {"graph": content_of(value)}


def resolved(
    given: Any, values: Sequence[Any], sizes: Mapping[str, int], device: Any,
    inner_graph: Callable[[Any], Any] | None = None,
) -> Any:  # fmt: skip
    """An inner graph becomes a function that runs it, unless `inner_graph` makes something else."""
    if isinstance(given, list):
        return [resolved(item, values, sizes, device, inner_graph) for item in given]
    if not isinstance(given, dict):
        return given
    ((kind, content),) = given.items()
    match kind:
        case "value":
            return values[content]
        case "tuple":
            return tuple(resolved(content, values, sizes, device, inner_graph))
        case "size":
            return evaluate(size_from_json(content), sizes)
        case "torch":
            return getattr(torch, content)
        case "graph":
            return inner_graph(content) if inner_graph else partial(_run, content, sizes, device)
    return complex(*content) if kind == "complex" else device


def _run(content: Mapping[str, Any], sizes: Mapping[str, int], device: Any, *inputs: Any) -> Any:
    values = list(inputs)
    for name, arguments, keywords in content["steps"]:
        given = resolved(arguments, values, sizes, device)
        named = {key: resolved(value, values, sizes, device) for key, value in keywords.items()}
        values.append(_FUNCTIONS.get(name, operator_named(name))(*given, **named))
    return resolved(content["result"], values, sizes, device)


class Program:
    """The call of a foreign node. It creates tensors on the device that its inputs are on."""

    runs_on_devices = True

    def __init__(self, text: str) -> None:
        self.text, self._content = text, json.loads(text)
        self._constants: dict[tuple[int, torch.device], tuple[Any, Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self.text,)

    def operators(self) -> set[str]:
        return set(_operators_in(self._content))

    def __call__(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> list[Any]:
        device = next((each.device for each in arrays if isinstance(each, Tensor)), None)
        inputs = [
            self._tensor(array, form, device)
            for array, form in zip(arrays, self._content["forms"], strict=True)
        ]
        where = device or torch.device("cpu")
        with torch.no_grad(), torch.autocast(where.type, enabled=False):
            results = tree_leaves(_run(self._content, sizes, where, *inputs))
        tensors = [
            carried(each if isinstance(each, Tensor) else torch.tensor(each, device=where))
            for each in results
            if each is not None
        ]
        if device is None:
            return list(map(to_numpy, tensors))
        # A result may become the caller's, who may change it.
        shared = {_memory(each) for each in inputs}
        return [each.clone() if _memory(each) in shared else each for each in tensors]

    def _tensor(self, array: Any, form: str, device: torch.device | None) -> Tensor:
        if not isinstance(array, np.ndarray):
            return restored(torch.as_tensor(array), form)
        if device is None:
            return restored(to_tensor(array), form)
        # Beside tensors, an array is a constant. Holding it keeps its id its own.
        if (key := (id(array), device)) not in self._constants:
            with torch.inference_mode(False):
                self._constants[key] = array, restored(to_tensor(array).to(device), form)
        return self._constants[key][1]


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _operators_in(content: Any) -> Iterator[str]:
    if isinstance(content, dict):
        yield from (step[0] for step in content.get("steps", ()))
        content = list(content.values())
    for item in content if isinstance(content, list) else ():
        yield from _operators_in(item)
