"""Giving a case's operands layouts and views that an algorithm takes."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import replace

from plugdnn.backend import Algorithm, Context, Layout, Problem, as_layout, get_operator, objections
from plugdnn.testing.cases import BROADCASTS, Array, Case
from plugdnn.testing.domain import Domain
from plugdnn.testing.memory import operand_of


class Placer:
    def __init__(
        self, algorithm: Algorithm, case: Case, problem: Problem, context: Context
    ) -> None:
        self._algorithm, self._case = algorithm, case
        self._problem, self._context = problem.form(), context
        operator = get_operator(problem.operator)
        self._constants = {
            name
            for name, _ in problem.inputs
            if name in operator.constants or name not in operator.inputs
        }

    def tame(self, chosen: Mapping[str, str]) -> Case:
        """With the layouts that are given or `chosen`, or else the algorithm's own."""
        arrays, planned = self._case.arrays, self._as_planned(self._problem)
        preferred = self._algorithm.preferred_layouts(planned, list(arrays), self._context)
        placed = {}
        for name, array in arrays.items():
            rank = len(array.shape)
            layout = array.layout or chosen.get(name) or preferred.get(name)
            if layout is None or (array.layout is None and as_layout(layout).rank != rank):
                layout = Layout.logical(rank)
            placed[name] = replace(array, layout=str(layout))
        return self._case.with_arrays(placed)

    def drawn(self, domain: Domain, rng: random.Random) -> Case:
        """Each operand in turn tries an odd layout and view, which stay if nothing objects."""
        chosen = {name: rng.choice(layouts) for name, layouts in domain.layouts.items()}
        case = self.tame(chosen)
        if self.objections(case):  # It may want one layout without saying so in `native`.
            last = {n: Layout.channels_last(len(a.shape)) for n, a in case.arrays.items()}
            if self.objections(other := self.tame(last | chosen)):
                return case
            case = other
        for name, array in case.arrays.items():
            layout = array.layout if name in chosen else self._odd_layout(name, array, rng)
            view = rng.choice(domain.views)
            view = "dense" if view in BROADCASTS and name == "out" else view
            for attempt in dict.fromkeys(
                [replace(array, layout=layout, view=view), replace(array, view=view)]
            ):
                other = case.with_arrays({name: attempt})
                if attempt == array or not self.objections(other, plain=True):
                    case = other
                    break
        return case

    def objections(self, case: Case, plain: bool = False) -> list[str]:
        """To a plan of this case or, if there are none and `plain`, to a plain call."""
        problem, groups, placed = self._problem, self._problem.weight_groups or 1, {}
        for name, array in case.arrays.items():
            posed = problem.operands[name]
            if array.shape == posed.shape:  # The operator may have reshaped a bias.
                operand = operand_of(array, posed.dtype, groups).in_memory_order()
                layout = operand.layout.lettered(posed.layout.for_weights)
                placed[name] = replace(operand, layout=layout, batched=posed.batched)
        problem = problem.with_operands(**placed)
        found = objections(self._algorithm, self._as_planned(problem), self._context)
        if plain and not found and self._constants:
            return objections(self._algorithm, problem, self._context)
        return found

    def _as_planned(self, problem: Problem) -> Problem:
        fixed = {n: replace(problem.operands[n].dense(), constant=True) for n in self._constants}
        return problem.with_operands(**fixed)

    def _odd_layout(self, name: str, array: Array, rng: random.Random) -> str | None:
        rank, problem = len(array.shape), self._problem
        if rank < 2 or rank < problem.operands[name].rank:  # Only a plain one may gain axes.
            return array.layout
        logical, shuffled = tuple(range(rank)), tuple(rng.sample(range(rank), rank))
        twice = (1, rng.choice((2, 4))), (0, rng.choice((3, 4)))
        layouts = [
            *(array.layout, Layout.logical(rank), Layout.channels_last(rank)) * 2,
            Layout(shuffled),
            Layout(logical, ((1, rng.choice((4, 8, 32))),)),
            Layout(rng.choice((logical, shuffled)), twice),
        ]
        if 1 in array.shape:  # Kernels merge axes, and those of size 1 may lie anywhere.
            layouts += [Layout(shuffled), Layout(_with_unit_axes_moved(array.shape, rng))] * 2
        is_weights = problem.operands[name].layout.for_weights or problem.operator == "relayout"
        if is_weights and (problem.weight_groups or 1) > 1:
            blocks = rng.choice(((), ((2, 4), (1, 4))))
            layouts += [Layout(tuple(range(rank + 1)), blocks, True, True)] * 3
        return str(rng.choice(layouts))


def _with_unit_axes_moved(shape: tuple[int, ...], rng: random.Random) -> tuple[int, ...]:
    """Another order of axes for the memory of a logical or channels-last array."""
    usual = rng.choice((Layout.logical, Layout.channels_last))(len(shape)).order
    order = [axis for axis in usual if shape[axis] != 1]
    for axis in usual:
        if shape[axis] == 1:
            order.insert(rng.randint(0, len(order)), axis)
    return tuple(order)
