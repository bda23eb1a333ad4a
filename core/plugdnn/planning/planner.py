"""From a Request to a built Step: open layouts, selection or tuning, constants, building."""

from __future__ import annotations

import sys
import warnings
from dataclasses import replace
from typing import NamedTuple

from plugdnn.errors import DeviceError, PerformanceWarning
from plugdnn.operators.base import Problem
from plugdnn.operators.elementwise import conversion
from plugdnn.planning.device import Buffer
from plugdnn.planning.request import Request
from plugdnn.planning.search import Search, best_of, outcome
from plugdnn.planning.selection import Choice, Query, Selector, general_objections
from plugdnn.planning.steps import Step, run_once
from plugdnn.tensors.layouts import Layout, as_layout
from plugdnn.tensors.libraries import active_libraries
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import Spec, glance

LARGE_OPERATIONS = 2e7
_warned: set[tuple[str, ...]] = set()


def plan_operands(request: Request) -> tuple[Request, dict[str, Operand]]:
    """The operands as a plan sees them, with its constants marked and no layout left open."""
    operator, operands = request.operator, request.operands(request.tensors)
    for name, value in request.tensors.items():
        is_fixed = name in operator.constants or name not in (*operator.inputs, "out")
        if is_fixed and not isinstance(value, Spec):
            operands[name] = replace(operands[name].dense(), constant=True)
    specs = {name: value for name, value in request.tensors.items() if isinstance(value, Spec)}
    groups = request.problem(operands).weight_groups or 1
    for name in specs:
        operands[name] = _in_layout(operands[name], operands[name].layout, groups)
    free = [name for name, spec in specs.items() if not isinstance(spec.layout, Layout)]
    return _best_layouts(request, operands, free, groups) if free else (request, operands)


def _in_layout(operand: Operand, layout: Layout | str, groups: int) -> Operand:
    parsed = as_layout(layout, operand.rank)
    return replace(operand.dense(parsed), groups=groups if parsed.grouped else 1)


def _best_layouts(
    request: Request, operands: dict[str, Operand], free: list[str], groups: int
) -> tuple[Request, dict[str, Operand]]:
    """Let each algorithm propose layouts, and keep the proposal whose solution ranks highest."""
    selector, context = Selector(request.context), request.context
    start = selector.query(nonempty(request.problem(operands)))
    out_is_free = request.first in free and "out" not in operands and request.out_layout is None
    proposals: dict[Query, tuple[Request, dict[str, Operand]]] = {}
    for algorithm in selector.candidates(start):
        if any(general_objections(algorithm, start.problem, context)):
            continue
        wanted = algorithm.preferred_layouts(start.problem, free + ["out"] * out_is_free, context)
        fits = {
            n: _in_layout(operands[n], wanted[n], groups)
            for n in free
            if n in wanted and as_layout(wanted[n]).rank == operands[n].rank
        }
        proposed = replace(request, out_layout=wanted.get("out")) if out_is_free else request
        query = selector.query(nonempty(proposed.problem(operands | fits)))
        proposals.setdefault(query, (proposed, operands | fits))

    def judged(query: Query) -> Search[_Verdict | None]:
        choice = yield from selector.ranking(query)
        return _Verdict(choice.rank, query) if choice else None

    best = outcome(best_of(map(judged, proposals)))
    return proposals[best.query] if best else (request, operands)


class _Verdict(NamedTuple):
    rank: float
    query: Query


def nonempty(problem: Problem) -> Problem:
    """Algorithms never see an empty batch: they are chosen and built for a batch of one."""
    return problem.map(
        lambda o: o if o.size else replace(o.dense(), shape=tuple(max(n, 1) for n in o.shape))
    )


def build(request: Request, problem: Problem) -> tuple[Step, dict[str, Buffer]]:
    """The step that runs a problem, and the copies of its constants that the step still reads."""
    context, device = request.context, request.context.device
    selector = Selector(context)
    if context.options.strategy == "profile":
        from plugdnn.planning.tuner import Tuner

        selector = Tuner(context)
    problem = nonempty(problem)
    choice = selector.require(selector.query(problem))
    _warn_if_slow(choice, selector)
    device.synchronize()
    constants = {
        name: _private_copy(request, name, operand.nbytes)
        for name, operand in problem.inputs
        if operand.constant
    }
    device.synchronize()
    step = Step(
        choice, problem, {name: buffer.address for name, buffer in constants.items()}, context
    )
    device.synchronize()
    return step, {name: buffer for name, buffer in constants.items() if name not in step.packed}


def refuse_during_capture(request: Request) -> None:
    device = request.context.device
    libraries = {device.library, *active_libraries(device.name)}
    if any(device.is_capturing(library.stream(device.name)()) for library in libraries):
        raise DeviceError(
            "planning may synchronise the device, so it cannot happen while a graph is being "
            "captured. Make the plan, or the same call once, before the capture begins."
        )


def _private_copy(request: Request, name: str, nbytes: int) -> Buffer:
    device, value = request.context.device, request.tensors[name]
    source, address = request.operands({name: value})[name], glance(value, name)[1]
    buffer = device.allocate(nbytes)
    if source.strides is None:
        device.copy(buffer.address, address, source.nbytes)
    else:
        copy = conversion(source, source.dense(), device.name)
        run_once(copy, {"x": address, "out": buffer.address}, request.context)
    return buffer


def _warn_if_slow(choice: Choice, selector: Selector) -> None:
    problem, context = choice.problem, selector.context
    is_reference = choice.innermost.algorithm.name.startswith("reference.")
    if not is_reference or problem.operations < LARGE_OPERATIONS or context.options.algo:
        return
    kind = (problem.operator, *(operand.dtype.name for operand in problem.operands.values()))
    if kind in _warned:
        return
    _warned.add(kind)
    reasons = [
        f"{verdict.algorithm.name} {'; '.join(verdict.objections)}"
        for verdict in selector.verdicts(selector.query(problem))
        if verdict.objections and verdict.algorithm.device == context.device.kind
    ]
    why = (
        ". ".join(reasons) or f"No installed plugin has a {problem.operator} kernel for this device"
    )
    warnings.warn(
        f"the slow NumPy reference is running {problem}. {why}. "
        f"See `plugdnn plugins` and {problem.operator}.explain(...).",
        PerformanceWarning,
        stacklevel=_frames_in_this_package(),
    )


def _frames_in_this_package() -> int:
    frame, count = sys._getframe(), 0
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, count = frame.f_back, count + 1
    return count
