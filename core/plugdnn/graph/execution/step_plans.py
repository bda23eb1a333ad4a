"""Each step's plan at one set of sizes, found in the cheapest way that the step allows.

From the cheapest: a step with no open size keeps its first plan; one that is only shorter than at
the typical sizes has its launch rewritten; one that only needs its axes to agree is resized; and
any other is posed and selected anew.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import plugdnn as dnn
from plugdnn.backend import BoundPlan, Context, LruCache, PlanFamily, Planning, Problem, Selection
from plugdnn.graph.execution.posing import Poser, Sizes, form_key, has_open_sizes
from plugdnn.graph.execution.resizing import OneAxis, OpenOperands
from plugdnn.graph.execution.schedule import Schedule, ScheduledStep
from plugdnn.graph.sizes import symbols

_MOST_TYPICAL_SIZES = 32
_MOST_OPTIONS = 8


class _Forms(NamedTuple):
    """A schedule's steps, by their places. A form goes by the place of its first step."""

    steps: Sequence[ScheduledStep]
    families: Sequence[PlanFamily]
    alike: Sequence[int]  # each step's form
    open: Mapping[int, OpenOperands]  # the forms that have an open size

    def pose(self, poser: Poser, place: int) -> Problem:
        return poser.problem(self.steps[place], self.families[place])


class _Typical(NamedTuple):
    """The forms that can take one set of typical sizes."""

    problems: dict[int, Problem]
    resizable: dict[int, tuple[Selection, tuple[int, ...]]]  # with the lengths of their axes
    one_axis: dict[int, OneAxis]
    shorteners: dict[int, Callable[[int], BoundPlan | None] | None]  # for those, by step


class StepPlans:
    def __init__(
        self, schedule: Schedule, family_of: Callable[[ScheduledStep, Hashable], PlanFamily]
    ) -> None:
        steps, self._has_open_strides = schedule.steps, schedule.has_open_strides
        keys = [form_key(step) for step in steps]
        families, alike = list(map(family_of, steps, keys)), _firsts(keys)
        opened = {
            i: OpenOperands(steps[i]) for i in dict.fromkeys(alike) if has_open_sizes(steps[i])
        }
        self._forms = _Forms(steps, families, alike, opened)
        # For each step, the place of the first that has its plan.
        self._same = _firsts(zip(alike, families, strict=True))
        self._open = [i for i in dict.fromkeys(self._same) if alike[i] in opened]
        self._first_plans: LruCache[Hashable, dict[int, BoundPlan | None]] = LruCache(_MOST_OPTIONS)
        self._typical: LruCache[Hashable, _Typical] = LruCache(_MOST_TYPICAL_SIZES)
        self._choices: LruCache[Hashable, Any] = LruCache(_MOST_TYPICAL_SIZES * len(opened) + 1)

    def check(self, sizes: Sizes, context: Context) -> None:
        """Pose every problem. Only where a size is open may it be the sizes that do not fit."""
        poser = Poser(sizes, defaultdict(lambda: 16), context)
        for place in dict.fromkeys(self._same):
            step = self._forms.steps[place]
            try:
                if not poser.is_empty(step):
                    self._forms.pose(poser, place)
            except dnn.ShapeError:
                shapes = tuple(region.shape for region in step.operands.values())
                if not symbols((shapes, *step.parameters.values())):
                    raise

    def problem(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context, place: int
    ) -> Problem:
        return self._forms.pose(Poser(sizes, alignments, context), place)

    def at(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context
    ) -> list[BoundPlan | None]:
        """None where a step's output is empty."""
        forms, planning = self._forms, Planning(context, self._choices)
        typical = self._typical_forms(sizes, alignments, planning)
        current = _Round(forms, typical, sizes, Poser(sizes, alignments, context), planning)
        if earlier := self._first_plans.get(key := (context.options.key, *alignments.values())):
            # Their kernels are mostly compiled, and threads would only slow them down.
            current.choose(forms.open)
            plans = earlier | {place: current.plan(place) for place in self._open}
        else:
            current.choose(dict.fromkeys(forms.alike))
            tasks = {place: partial(current.plan, place) for place in self._same}
            plans = dict(zip(tasks, planning.in_parallel([*tasks.values()]), strict=True))
            self._first_plans.put(key, plans)
        return [plans[first] for first in self._same]

    def _typical_forms(
        self, sizes: Sizes, alignments: Mapping[int, int], planning: Planning
    ) -> _Typical:
        if self._has_open_strides:
            return _Typical({}, {}, {}, {})
        rounded = {name: planning.typical_size(n) for name, n in sizes.values.items()}
        key = planning.context.options.key, *rounded.items(), *alignments.values()
        if typical := self._typical.get(key):
            return typical
        poser = Poser(typical_sizes := Sizes(rounded), alignments, planning.context)
        problems, resizable, one_axis, _ = typical = _Typical({}, {}, {}, {})
        for form, operands in self._forms.open.items():
            with suppress(dnn.Error):
                if poser.has_positive_sizes(self._forms.steps[form]):
                    problems[form] = self._forms.pose(poser, form)
            if (
                form in problems
                and operands.are_all_that_is_open
                and (selection := planning.select_typical(problems[form]))
            ):
                resizable[form] = selection, operands.lengths(typical_sizes)
                if found := operands.one_axis(typical_sizes):
                    one_axis[form] = found
        return self._typical.put(key, typical)


class _Round:
    """One set of sizes. It chooses for each form, and then plans each step."""

    def __init__(
        self, forms: _Forms, typical: _Typical, sizes: Sizes, poser: Poser, planning: Planning
    ) -> None:
        self._forms, self._typical, self._sizes = forms, typical, sizes
        self._poser, self._planning = poser, planning
        self._lengths: dict[int, int] = {}  # of the forms that are only shorter
        self._selections: dict[int, Selection | None] = {}  # of the others
        self._posed: dict[int, Selection] = {}

    def choose(self, forms: Iterable[int]) -> None:
        for form in forms:
            axis = self._typical.one_axis.get(form)
            length = axis and axis.length(self._sizes)
            if length and not self._was_tuned(form):
                self._lengths[form] = length
            else:
                self._selections[form] = self._resized(form) or self._selected(form)

    def plan(self, place: int) -> BoundPlan | None:
        form = self._forms.alike[place]
        if form not in self._selections:
            shorten = self._typical.shorteners.get(place) or self._shortener(place)
            if shorten and (shortened := shorten(self._lengths[form])):
                return shortened
            self._selections[form] = self._resized(form) or self._selected(form)
        selection, family = self._selections[form], self._forms.families[place]
        if selection and selection.batch:
            if rebound := family.rebind(selection, self._pose(place), self._planning.context):
                return rebound
            selection = self._selected(form)
        return selection and family.bind(selection, self._pose(place), self._planning.context)

    def _pose(self, place: int) -> Callable[[], Problem]:
        return partial(self._forms.pose, self._poser, place)

    def _was_tuned(self, form: int) -> bool:
        return self._planning.was_tuned(self._forms.steps[form].operator, self._pose(form))

    def _shortener(self, place: int) -> Callable[[int], BoundPlan | None] | None:
        typical, form = self._typical, self._forms.alike[place]
        if place not in typical.shorteners:
            (selection, _), axis = typical.resizable[form], typical.one_axis[form]
            typical.shorteners[place] = self._forms.families[place].shortener(
                selection, axis.axes, axis.stays_valid, self._pose(place), self._planning.context
            )
        return typical.shorteners[place]

    def _resized(self, form: int) -> Selection | None:
        if form not in self._typical.resizable:
            return None
        resized = self._forms.open[form].resized(*self._typical.resizable[form], self._sizes)
        return None if not resized or self._was_tuned(form) else resized

    def _selected(self, form: int) -> Selection | None:
        if form not in self._posed and not self._poser.is_empty(self._forms.steps[form]):
            problem = self._forms.pose(self._poser, form)
            self._posed[form] = self._planning.select(problem, self._typical.problems.get(form))
        return self._posed.get(form)


def _firsts(keys: Iterable[Hashable]) -> list[int]:
    """For each key, the place of the first that equals it."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, place) for place, key in enumerate(keys)]
