"""Finds the fewest changes of precision that bring the error within the tolerance.

The ranking's predictions are rough, so each guess is built and measured, and corrects the next.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from plugdnn.graph.quantization.candidate import Builder, Candidate
from plugdnn.graph.quantization.ranking import Progress, improvements

_MOST_ROUNDS = 7
_MOST_STEPS_BACK = 2
_AIM = 0.92  # of the tolerance
_CLOSE_ENOUGH = 0.78


class _Point(NamedTuple):
    changes: int
    predicted: float  # the logarithms of the errors
    measured: float
    candidate: Candidate


def refine(
    builder: Builder, first: Candidate, tolerance: float, exact: bool, progress: Progress
) -> Candidate:
    """If no candidate is good enough, the most precise one."""
    if first.error <= tolerance:
        return first
    more = improvements(builder, first, exact, progress)
    steps, aim = [(first.choices, first.error)], _log(_AIM * tolerance)

    def measured_at(predicted: float, after: int, before: float = math.inf) -> _Point | None:
        """The first step between those two that is predicted to be so good, or else the last."""
        place = after
        while place + 1 < before and (place == after or _log(steps[place][1]) > predicted):
            if place + 1 == len(steps):
                if (step := next(more, None)) is None:
                    break
                steps.append(step)
            place += 1
        if place == after:
            return None
        candidate = builder.build(steps[place][0])
        progress(f"error {candidate.error:.4f} after {place} changes of precision")
        return _Point(place, _log(steps[place][1]), _log(candidate.error), candidate)

    start = failing = point = _Point(0, _log(first.error), _log(first.error), first)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        # The first guess is short of the aim, since errors tend to fall faster than predicted.
        slope = min(max(_slope(start, failing), 0.5), 3) if failing.changes else 1.5
        guess = failing.predicted + (aim - failing.measured) / slope if rounds_left else -math.inf
        if (found := measured_at(guess, failing.changes)) is None:
            return failing.candidate
        point = found
        if point.candidate.error <= tolerance:
            break
        failing = point
    passing = point
    for _ in range(_MOST_STEPS_BACK):
        if passing.candidate.error >= _CLOSE_ENOUGH * tolerance:
            break
        guess = failing.predicted + (aim - failing.measured) / max(_slope(failing, passing), 0.1)
        if (found := measured_at(guess, failing.changes, passing.changes)) is None:
            break
        if found.candidate.error <= tolerance:
            passing = found
        else:
            failing = found
    return passing.candidate


def _slope(a: _Point, b: _Point) -> float:
    return (a.measured - b.measured) / max(a.predicted - b.predicted, 1e-9)


def _log(error: float) -> float:
    return math.log(max(error, 1e-12))
