"""What plain calls remember, so that only the first of each kind is planned.

Three tables answer, the quickest first. None holds data: weights are read on every call.

1. The latest call with the same outline, which is little more than the arrays' shapes.
2. An earlier call whose arrays also had the same strides, dtypes, scales and alignment.
3. The kernels built for the same problem with other activation scales. They need only be bound.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from plugdnn.errors import ArgumentError
from plugdnn.operators.base import Operator, Problem
from plugdnn.operators.post_ops import Binary, Eltwise
from plugdnn.runtime import planner
from plugdnn.runtime.binding import Binding
from plugdnn.runtime.request import Request, parse_call, positional_names
from plugdnn.runtime.steps import Step
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import GLANCES, Spec, Tensor, find_glance, glance, recogniser

MOST_CALLS = 2048
_PLAIN = frozenset({bool, float, DType, Eltwise})  # Finding that these are not arrays takes time.


class Call(NamedTuple):
    """How to run plain calls that look alike."""

    # For each array that `outline` meets: its operand's name, or "", and its recogniser.
    finders: list[tuple[str, Callable[[Any], int]]]
    binding: Binding


by_outline: dict[Hashable, Call] = {}
_by_glances: dict[Hashable, Call] = {}
_steps: dict[Hashable, Step] = {}


def outline(values: Iterable[Any], arrays: list[Any]) -> tuple[Any, ...]:
    """A quick key for arguments, with little more of each array than its shape. Collects those."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is str or value is None:
            key.append(value)
        elif kind in GLANCES:
            key.append((value._key,) if kind is Tensor else value.shape)
            arrays.append(value)
        elif kind in _PLAIN:
            key.append((kind, value))  # The type too, since 1 == 1.0 == True.
        elif isinstance(value, (tuple, list)):
            key.append((list, outline(value, arrays)))
        elif isinstance(value, Binary):
            key.append((Binary, value.name, outline((value.tensor,), arrays)))
        elif find_glance(value):  # The first array of its type, which GLANCES now holds.
            key += outline((value,), arrays)
        else:
            key.append((kind, value))
    return tuple(key)


def look_closer(
    operator: Operator,
    key: Hashable,
    arrays: list[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Call, dict[str, int]]:
    """For a call unlike the latest of its outline, `key`. Gives its operands' addresses too."""
    glances = [glance(array, "") for array in arrays]
    full_key = key, *(seen for seen, _ in glances)
    call, is_repeatable = _by_glances.get(full_key), True
    if call is None:
        call, is_repeatable = prepare(operator, args, kwargs)
    elif call is by_outline.get(key) and all(address for _, address in glances):
        # A recogniser may be stricter than a key, and tell a Parameter from a tensor, say.
        names = (name for name, _ in call.finders)
        call = call._replace(finders=list(zip(names, map(recogniser, arrays), strict=True)))
    if is_repeatable and key is not None:
        if len(_by_glances) >= MOST_CALLS:
            _by_glances.clear()
            by_outline.clear()
        _by_glances[full_key] = by_outline[key] = call
    pairs = zip(call.finders, glances, strict=True)
    return call, {name: address for (name, _), (_, address) in pairs}


def prepare(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Call, bool]:
    """Plan a call. Also says whether its keys hold all that it depends on."""
    request = request_to_plan(operator, args, kwargs)
    tensors = dict(request.tensors)
    if specs := [name for name, value in tensors.items() if isinstance(value, Spec)]:
        raise ArgumentError(
            f"{specs[0]} is a Spec, which has no data. Use {operator.name}.plan(...)."
        )
    problem = request.problem(request.operands(tensors))
    if kwargs.get("workspace") is not None:
        tensors["workspace"] = kwargs["workspace"]
    binding = Binding(_step_for(request, problem), problem, tensors, request.out_layout is not None)

    finders, is_repeatable = [], True
    binaries = (name for name in request.tensors if name not in (*operator.inputs, "out"))
    positional = zip(positional_names(operator), args, strict=False)
    for name, value in (*positional, *kwargs.items()):
        found: list[Any] = []
        outline((value,), found)
        for array in found:
            operand = next(binaries) if name == "post_ops" else name * (name in tensors)
            finders.append((operand, recogniser(array)))
            # A key leaves out an array's values, so it cannot stand for a stride or a shape.
            is_repeatable &= bool(operand) or isinstance(request.parameters.get(name), Operand)
    return Call(finders, binding), is_repeatable


def _step_for(request: Request, problem: Problem) -> Step:
    # A kernel may have the weights' scales built in, and any table of scales.
    rescalable = {
        name: operand.form()
        for name, operand in problem.operands.items()
        if name not in request.operator.constants and not operand.dtype.per_channel
    }
    key = problem.with_operands(**rescalable), request.context.options
    if (step := _steps.get(key)) is None:
        step, _ = planner.build(request, problem)
        if len(_steps) >= MOST_CALLS:
            _steps.clear()
        _steps[key] = step
    return step


def request_to_plan(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    request = parse_call(operator, args, kwargs)
    planner.refuse_during_capture(request)
    if request.context.options.strategy == "profile":
        forget_untuned()
    return request


def forget_untuned() -> None:
    """Tuning may outdate the choices that were made without it."""
    for calls in (by_outline, _by_glances):
        for key, call in list(calls.items()):
            if call.binding.step.context.options.strategy != "profile":
                calls.pop(key, None)
    for key, step in list(_steps.items()):
        if step.context.options.strategy != "profile":
            _steps.pop(key, None)
