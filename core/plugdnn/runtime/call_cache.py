"""What plain calls remember, so that only the first of each kind is planned.

Three tables answer, the quickest first. None holds data: weights are read on every call.

1. The latest call with the same call key, which has little more of an array than its shape. Its
   guards check the rest.
2. An earlier call with the same metadata keys too: strides, dtypes, scales and alignment.
3. The kernels built for the same problem with other activation scales. They need only be bound.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from plugdnn.caching import LruCache
from plugdnn.errors import ArgumentError
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Operator, Problem
from plugdnn.operators.post_ops import Binary, Eltwise
from plugdnn.runtime import planner
from plugdnn.runtime.binding import Binding
from plugdnn.runtime.request import Request, parse_call, positional_names
from plugdnn.runtime.steps import Step
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import (
    KEY_FUNCTIONS,
    Spec,
    Tensor,
    find_key_function,
    guard,
    metadata_key,
)
from plugdnn.tuning import store

MOST_CALLS = 2048
_PLAIN = frozenset({bool, float, DType, Eltwise})  # Finding that these are not arrays takes time.


class CachedCall(NamedTuple):
    """How to run plain calls that look alike."""

    # For each array that `call_key` meets: its place, its operand's name or "", and its guard.
    guards: list[tuple[int, str, Callable[[Any], int]]]
    binding: Binding


by_call_key: LruCache[Hashable, CachedCall] = LruCache(MOST_CALLS)
_by_metadata: LruCache[Hashable, CachedCall] = LruCache(MOST_CALLS)
_steps: LruCache[Hashable, Step] = LruCache(MOST_CALLS)


def call_key(values: Iterable[Any], arrays: list[Any]) -> tuple[Any, ...]:
    """A quick key for arguments, with little more of each array than its shape. Collects those."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or kind is str or value is None:
            key.append(value)
        elif kind in KEY_FUNCTIONS:
            key.append((value._key,) if kind is Tensor else getattr(value, "shape", None))
            arrays.append(value)
        elif kind in _PLAIN:
            key.append((kind, value))  # The type too, since 1 == 1.0 == True.
        elif isinstance(value, (tuple, list)):
            key.append((list, call_key(value, arrays)))
        elif isinstance(value, Binary):
            key.append((Binary, value.name, call_key((value.tensor,), arrays)))
        elif find_key_function(value):  # the first array of its type
            key += call_key((value,), arrays)
        else:
            key.append((kind, value))
    return tuple(key)


def handle_miss(
    operator: Operator,
    key: Hashable,
    arrays: list[Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[CachedCall, dict[str, int]]:
    """For a call unlike the latest with its call key. Gives its operands' addresses too."""
    metadata = [metadata_key(array, "") for array in arrays]
    full_key = key, *(seen for seen, _ in metadata)
    call, is_repeatable = _by_metadata.get(full_key), True
    if call is None:
        call, is_repeatable = prepare(operator, args, kwargs)
    elif call is by_call_key.get(key) and all(address for _, address in metadata):
        # A guard may be stricter than a key, and tell a Parameter from a tensor, say.
        call = call._replace(guards=[(i, name, guard(arrays[i])) for i, name, _ in call.guards])
    if is_repeatable and key is not None:
        by_call_key.put(key, _by_metadata.put(full_key, call))
    return call, {name: metadata[place][1] for place, name, _ in call.guards if name}


@delaying_fork()
def prepare(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[CachedCall, bool]:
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
    binding = Binding(step_for(request, problem), problem, tensors, request.out_layout is not None)

    guards: list[tuple[int, str, Callable[[Any], int]]] = []
    is_repeatable = True
    binaries = (name for name in request.tensors if name not in (*operator.inputs, "out"))
    positional = zip(positional_names(operator), args, strict=False)
    for name, value in (*positional, *kwargs.items()):
        found: list[Any] = []
        call_key((value,), found)
        for array in found:
            operand = next(binaries) if name == "post_ops" else name * (name in tensors)
            guards.append((len(guards), operand, guard(array)))
            # A key leaves out an array's values, so it cannot stand for a stride or a shape.
            is_repeatable &= bool(operand) or isinstance(request.parameters.get(name), Operand)
    return CachedCall(guards, binding), is_repeatable


def step_for(request: Request, problem: Problem) -> Step:
    # A kernel may have the weights' scales built in, and any table of scales.
    rescalable = {
        name: operand.form()
        for name, operand in problem.operands.items()
        if name not in request.operator.constants and not operand.dtype.per_channel
    }
    key = problem.with_operands(**rescalable), request.context.options
    return _steps.get_or_make(key, lambda: planner.build(request, problem)[0])


def request_to_plan(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    request = parse_call(operator, args, kwargs)
    planner.refuse_during_capture(request.context.device)
    if request.context.options.strategy == "profile":
        forget_untuned()
    return request


def forget_untuned() -> None:
    """Tuning may outdate the choices that were made without it."""

    def is_untuned(step: Step) -> bool:
        return step.context.options.strategy != "profile"

    _steps.discard_if(is_untuned)
    for calls in (by_call_key, _by_metadata):
        calls.discard_if(lambda call: is_untuned(call.binding.step))


store.listeners.append(forget_untuned)
