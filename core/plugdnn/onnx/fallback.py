"""Nodes that plugdnn lacks, as foreign nodes that ONNX's reference evaluator runs."""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

import plugdnn as dnn
from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Shape, Size, symbol
from plugdnn.onnx.tensors import (
    DTYPES,
    Deferred,
    ForeignStep,
    Value,
    as_value,
    single_node_model,
    type_of,
)

_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
_MOST_FOLDED = 1 << 24
_FEW_VALUES = 256  # Inference reads constants up to this size, such as axes and shapes.


class UnknownOperatorError(ArgumentError):
    """Neither plugdnn nor the evaluator can run a node."""


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and the names that its subgraphs take from outside."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += (name for name in (*read, *(o.name for o in graph.output)) if name not in own)
    return [name for name in dict.fromkeys(names) if name]


class _Step(NamedTuple):
    model: bytes  # of the one node
    label: str
    # For each name, the places of its value or of its sequence's values among those known so far.
    arguments: dict[str, int | list[int]]


class Evaluation:
    """A foreign node's call: the steps that its node needs first, and then that node."""

    def __init__(self, steps: Sequence[ForeignStep], inputs: Sequence[Node]) -> None:
        values = [value for step in steps for value in step.arguments.values()]
        self._arrays = [value for value in values if isinstance(value, np.ndarray)]
        places = {id(each): place for place, each in enumerate([*inputs, *self._arrays])}
        starts: dict[ForeignStep, int] = {}
        count = len(inputs) + len(self._arrays)

        def place_of(value: Value) -> int | list[int]:
            if isinstance(value, Deferred):
                return starts[value.step] + value.output
            return [places[id(n)] for n in value] if isinstance(value, list) else places[id(value)]

        self._steps = []
        for step in steps:
            arguments = {name: place_of(value) for name, value in step.arguments.items()}
            label = f"{step.node.name or step.node.output[0]} ({step.node.op_type})"
            self._steps.append(_Step(_model_of(step).SerializeToString(), label, arguments))
            starts[step], count = count, count + sum(map(bool, step.node.output))
        self._local = threading.local()  # An evaluator keeps state while it runs.

    def __getstate__(self) -> dict[str, Any]:
        return {"_steps": self._steps, "_arrays": self._arrays}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _local=threading.local())

    def _evaluators(self) -> list[Any]:
        if not hasattr(self._local, "evaluators"):
            self._local.evaluators = [_evaluator(step.model) for step in self._steps]
        return list(self._local.evaluators)

    def __call__(self, arrays: Sequence[Any], sizes: Mapping[str, int]) -> Sequence[Any]:
        # Copies, since some of the evaluator's nodes give back their input or write to it.
        values = [*(_as_numpy(array).copy() for array in arrays), *self._arrays]
        for step, evaluator in zip(self._steps, self._evaluators(), strict=True):
            feeds = {
                name: [values[p] for p in place] if isinstance(place, list) else values[place]
                for name, place in step.arguments.items()
            }
            try:
                with np.errstate(all="ignore"):
                    results = evaluator.run(None, feeds)
            except Exception as error:
                cause = f"{error.__cause__ or error}"[:300]
                raise ArgumentError(
                    printable(f"ONNX's evaluator failed on {step.label}: {cause}")
                ) from error
            values += results
        return [np.asarray(r) if isinstance(r, np.generic) else r for r in results]


def _evaluator(model: bytes) -> Any:
    from onnx.reference import ReferenceEvaluator  # It is slow to import.

    from plugdnn.onnx.corrections import CORRECTED

    return ReferenceEvaluator(model, new_ops=CORRECTED)


def _as_numpy(array: Any) -> np.ndarray[Any, Any]:
    return array if isinstance(array, np.ndarray) else dnn.Tensor(array).numpy()


def _in_order(last: ForeignStep) -> list[ForeignStep]:
    done: dict[ForeignStep, None] = {}
    stack = [last]
    while stack:
        needed = (v.step for v in stack[-1].arguments.values() if isinstance(v, Deferred))
        if waiting := [step for step in needed if step not in done]:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)


def _model_of(step: ForeignStep) -> onnx.ModelProto:
    types = {name: type_of(value) for name, value in step.arguments.items()}
    return single_node_model(step.node, types, step.opsets)


class Fallbacks:
    """`declared` has the types that the model states, for where inference finds none."""

    def __init__(self, declared: Mapping[str, onnx.TypeProto]) -> None:
        self._declared, self._numbers = declared, itertools.count(1)
        self._fixed: set[ForeignStep] = set()  # the steps that depend only on constants
        self.size_sources: dict[Node, frozenset[str]] = {}  # with the symbols that each defines

    def results(self, step: ForeignStep, name: str, reason: str) -> list[Value]:
        """One for each output that has a name."""
        model = _model_of(step)
        try:
            _evaluator(model.SerializeToString())
        except Exception as error:
            raise UnknownOperatorError(
                f"{reason}, and ONNX's evaluator cannot run it either: {str(error)[:160]}"
            ) from None
        types = self._types(step, model)
        is_fixed = _can_fold(step.node) and all(map(self._is_fixed, step.arguments.values()))
        if is_fixed:
            self._fixed.add(step)
        elif not any(map(_is_held, types)):  # Each step of a long chain must not gather it anew.
            return [Deferred(step, index, each) for index, each in enumerate(types)]
        steps = _in_order(step)
        given = [value for each in steps for value in each.arguments.values()]
        tensors = (n for value in given for n in (value if isinstance(value, list) else [value]))
        inputs = list(dict.fromkeys(n for n in tensors if isinstance(n, Node)))
        call = Evaluation(steps, inputs)
        if is_fixed and all(_stated_size(each) <= _MOST_FOLDED for each in types):
            values = call([each.data for each in inputs], {})
            if all(isinstance(value, np.ndarray) for value in values):
                return [as_value(value, name) for value in values]
        return self._foreign(steps, call, inputs, types, name)

    def _is_fixed(self, value: Value) -> bool:
        if isinstance(value, list):
            return all(each.is_constant for each in value)
        if isinstance(value, Deferred):
            return value.step in self._fixed
        return isinstance(value, np.ndarray) or value.is_constant

    def _foreign(
        self,
        steps: list[ForeignStep],
        call: Evaluation,
        inputs: list[Node],
        types: list[onnx.TypeProto],
        name: str,
    ) -> list[Value]:
        known = {str(size): size for each in inputs for size in each.shape}
        found = [self._shape(each, known, name) for each in types]
        held = [
            (shape, DTYPES.get(each.tensor_type.elem_type, DTYPES[1]))
            for (shape, _), each in zip(found, types, strict=True)
        ]
        kinds = ", ".join(dict.fromkeys(step.node.op_type for step in steps))
        results = ops.foreign(kinds, call, inputs, held, name)
        values: list[Value] = []
        for index, (node, each) in enumerate(zip(results, types, strict=True)):
            values.append(node if _is_held(each) else Deferred(steps[-1], index, each))
            if _is_held(each) and found[index][1]:
                self.size_sources[node] = found[index][1]
        return values

    def _shape(
        self, found: onnx.TypeProto, known: Mapping[str, Size], name: str
    ) -> tuple[Shape, frozenset[str]]:
        shape: list[Size] = []
        new = set()
        for dim in found.tensor_type.shape.dim:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif dim.dim_param in known:
                shape.append(known[dim.dim_param])
            else:
                new.add(label := f"{name.rsplit('/', 1)[-1]}#{next(self._numbers)}")
                shape.append(symbol(label) - 1)  # It may be 0, and a symbol is at least 1.
        return tuple(shape), frozenset(new)

    def _types(self, step: ForeignStep, model: onnx.ModelProto) -> list[onnx.TypeProto]:
        for name, value in step.arguments.items():
            if isinstance(value, Node) and value.is_constant and value.data.size <= _FEW_VALUES:
                model.graph.initializer.append(numpy_helper.from_array(value.data, name))
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
        return [
            self._completed(step, index, output) for index, output in enumerate(model.graph.output)
        ]

    def _completed(
        self, step: ForeignStep, index: int, output: onnx.ValueInfoProto
    ) -> onnx.TypeProto:
        """Where inference finds no rank, the model may state one. Its sizes are not relied on."""
        found = output.type
        if _is_tensor(found):
            return found
        stated = self._declared.get(output.name, found)
        rank = len(stated.tensor_type.shape.dim) if _is_tensor(stated) else _rank(step, index)
        code = found.tensor_type.elem_type or stated.tensor_type.elem_type
        return (
            found
            if rank is None or not code
            else helper.make_tensor_type_proto(code, [None] * rank)
        )


def _is_tensor(found: onnx.TypeProto) -> bool:
    """Of a known type and rank."""
    return bool(found.tensor_type.elem_type) and found.tensor_type.HasField("shape")


def _is_held(found: onnx.TypeProto) -> bool:
    """Whether a node can stand for it."""
    return _is_tensor(found) and found.tensor_type.elem_type in DTYPES


def _rank(step: ForeignStep, index: int) -> int | None:
    """For the nodes whose inference gives up when their parameters depend on data."""
    node = step.node
    given = [step.arguments.get(name) for name in node.input]
    ranks = [each.rank if isinstance(each, Node) else None for each in given]
    if node.op_type in ("Slice", "Pad", "Tile", "Split", "Resize", "TopK"):
        return ranks[0]
    if node.op_type == "Loop" and 2 + index < len(ranks):
        body = next(subgraphs(node)).output[1 + index].type
        return len(body.tensor_type.shape.dim) if _is_tensor(body) else None
    return None


def _can_fold(node: onnx.NodeProto) -> bool:
    """Random numbers differ from run to run, and a loop might never end."""
    return not node.op_type.startswith(_RANDOM) and not list(subgraphs(node))


def _stated_size(found: onnx.TypeProto) -> int:
    return math.prod(max(dim.dim_value, 1) for dim in found.tensor_type.shape.dim)
