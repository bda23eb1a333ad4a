"""A plan's operands: which are constant, and the best layouts for those given as "any"."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from plugdnn.extension.algorithm import Algorithm
from plugdnn.runtime.request import Request
from plugdnn.selection.objections import general_objections
from plugdnn.selection.search import Search, best_of, outcome
from plugdnn.selection.selector import Query, Selector, nonempty
from plugdnn.tensors.layouts import Layout, as_layout
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import Spec
from plugdnn.tuning.stored_choices import TunedSelector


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
    selector, context = TunedSelector(request.context), request.context
    start = selector.query(nonempty(request.problem(operands)))
    out_is_free = request.first in free and "out" not in operands and request.out_layout is None

    def proposal(algorithm: Algorithm) -> tuple[Request, dict[str, Operand]]:
        wanted = algorithm.preferred_layouts(start.problem, free + ["out"] * out_is_free, context)
        fits = {
            n: _in_layout(operands[n], wanted[n], groups)
            for n in free
            if n in wanted and as_layout(wanted[n]).rank == operands[n].rank
        }
        proposed = replace(request, out_layout=wanted.get("out")) if out_is_free else request
        return proposed, operands | fits

    def judged(query: Query) -> Search[_Verdict | None]:
        choice = yield from selector.ranking(query)
        return _Verdict(choice.rank, query) if choice else None

    for algorithms in _proposers(selector, start):
        proposals: dict[Query, tuple[Request, dict[str, Operand]]] = {}
        for algorithm in algorithms:
            if not any(general_objections(algorithm, start.problem, context)):
                proposed, placed = proposal(algorithm)
                query = selector.query(nonempty(proposed.problem(placed)))
                proposals.setdefault(query, (proposed, placed))
        if best := outcome(best_of(map(judged, proposals))):
            return proposals[best.query]
    return request, operands


def _proposers(selector: Selector, query: Query) -> Iterator[list[Algorithm]]:
    """Those to ask first, and those to ask if that fails.

    A variant's name comes from an earlier plan or ranking, whose layouts another algorithm may have
    proposed: most likely the one that a wrapper's variant names.
    """
    variant = (query.algo or "").partition(":")[2].strip()
    wrapped = selector.candidates(query._replace(algo=variant)) if variant else []
    yield wrapped + selector.candidates(query)
    if variant:
        yield selector.candidates(query._replace(algo=None))


class _Verdict(NamedTuple):
    rank: float
    query: Query
