"""Finds the fewest changes of precision that bring the error within the tolerance.

The ranking's predictions are rough, so each guess is built and measured, and corrects the next.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from plugdnn.graph.quantization.candidate import Builder, Candidate
from plugdnn.graph.quantization.ranking import Progress, Step, improvements
from plugdnn.graph.weighted import INT4, INT8, PER_ROW

_MOST_ROUNDS = 7
_MOST_STEPS_BACK = 2
# Shares of the tolerance
_AIM = 0.92
_CLOSE_ENOUGH = 0.85
_MOST_FROM_ONE_PART = 0.4


class _Point(NamedTuple):
    changes: int
    predicted: float  # the logarithms of the errors
    measured: float
    candidate: Candidate


class _Search:
    def __init__(self, builder: Builder, first: Candidate, exact: bool, progress: Progress) -> None:
        self._builder, self._progress = builder, progress
        self._more = improvements(builder, first, exact, progress)
        self.steps = [Step(first.choices, first.error, first.error)]

    def first(self, is_enough: Callable[[Step], bool], after: int, before: float = math.inf) -> int:
        """The first step between those two that is enough, or else the last. `after` if none."""
        place = after
        while place + 1 < before and (place == after or not is_enough(self.steps[place])):
            if place + 1 == len(self.steps):
                if (step := next(self._more, None)) is None:
                    break
                self.steps.append(step)
            place += 1
        return place

    def predicted_at(self, goal: float, after: int, before: float = math.inf) -> _Point | None:
        place = self.first(lambda step: _log(step.error) <= goal, after, before)
        return None if place == after else self.measured(place)

    def measured(self, place: int) -> _Point:
        candidate = self._builder.build(self.steps[place].choices)
        self._progress(f"error {candidate.error:.4f} after {place} changes of precision")
        return _Point(place, _log(self.steps[place].error), _log(candidate.error), candidate)


def refine(
    builder: Builder, first: Candidate, tolerance: float, exact: bool, progress: Progress
) -> Candidate:
    """If no candidate is good enough, the most precise one."""
    if first.error <= tolerance:
        return first
    search, aim = _Search(builder, first, exact, progress), _log(_AIM * tolerance)
    start = failing = passing = _Point(0, _log(first.error), _log(first.error), first)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        # Errors tend to fall faster than predicted.
        slope = min(max(_slope(start, failing), 0.5), 3) if failing.changes else 2
        goal = failing.predicted + (aim - failing.measured) / slope if rounds_left else -math.inf
        if (point := search.predicted_at(goal, failing.changes)) is None:
            break
        if point.candidate.error <= tolerance:
            passing = point
            break
        failing = point
    if passing is start:
        return failing.candidate

    for _ in range(_MOST_STEPS_BACK):
        if passing.candidate.error >= _CLOSE_ENOUGH * tolerance:
            break
        goal = failing.predicted + (aim - failing.measured) / max(_slope(failing, passing), 0.1)
        # Far below the aim, one change may have done it all, so halve the changes at least.
        is_far = passing.candidate.error < tolerance / 2
        before = (failing.changes + passing.changes) // 2 + 1 if is_far else passing.changes
        if (point := search.predicted_at(goal, failing.changes, before)) is None:
            break
        if point.candidate.error <= tolerance:
            passing = point
        else:
            failing = point
    return _without_a_dominant_part(search, passing, tolerance)


def _without_a_dominant_part(search: _Search, point: _Point, tolerance: float) -> Candidate:
    """Many small errors are steady from sample to sample, but one large one is not."""
    limit = _MOST_FROM_ONE_PART * tolerance * math.exp(point.predicted - point.measured)
    if search.steps[point.changes].largest <= limit:
        return point.candidate
    place = search.first(lambda step: step.largest <= limit, point.changes)
    while place > point.changes and {INT4, INT8, PER_ROW}.isdisjoint(
        search.steps[place].choices.precisions.values()
    ):
        place -= 1  # The tolerance is met, so this is no reason to give up int8 altogether.
    if place == point.changes:
        return point.candidate
    return min(point.candidate, search.measured(place).candidate, key=lambda each: each.error)


def _slope(a: _Point, b: _Point) -> float:
    return (a.measured - b.measured) / max(a.predicted - b.predicted, 1e-9)


def _log(error: float) -> float:
    return math.log(max(error, 1e-12))
