"""Saying, once, why a last-resort kernel runs a large problem."""

from __future__ import annotations

import sys
import warnings

from plugdnn.errors import PerformanceWarning
from plugdnn.extension.registry import registry
from plugdnn.selection.selector import Choice, Query, Selector

LARGE_OPERATIONS = 2e7
_OUR_FRAMES = ("plugdnn", "contextlib")
_warned: set[tuple[object, ...]] = set()


def warn_if_slow(choice: Choice, query: Query, selector: Selector) -> None:
    problem = query.problem
    if not _is_slow(choice) or problem.operations < LARGE_OPERATIONS or query.algo:
        return
    dtypes = (operand.dtype.name for operand in problem.operands.values())
    name = choice.innermost.algorithm.name
    if (kind := (name, query.limit is None, *dtypes)) not in _warned:
        _warned.add(kind)
        kernel = "NumPy reference" if name.startswith("reference.") else f"last resort {name}"
        warnings.warn(
            f"the slow {kernel} is running {problem}. {_why(query, selector)}",
            PerformanceWarning,
            stacklevel=_frames_in_plugdnn(),
        )


def _is_slow(choice: Choice) -> bool:
    return choice.innermost.algorithm.last_resort


def _why(query: Query, selector: Selector) -> str:
    operator, device = query.problem.operator, selector.context.device
    if (ranked := selector.decide_by_rank(query)) and not _is_slow(ranked):
        return (
            f"When it was tuned, {ranked.label} failed or was slower. `plugdnn cache clear` "
            "forgets that, and the logger plugdnn.tuner reports failures."
        )
    unlimited = selector.decide_by_rank(query._replace(limit=None))
    if unlimited and not _is_slow(unlimited):
        return (
            f"workspace_limit={query.limit} rules out {unlimited.label}, which needs "
            f"{unlimited.workspace} bytes. Raise the limit, or pass channels-last tensors."
        )
    reasons = [
        f"{verdict.algorithm.name} {'; '.join(verdict.objections)}"
        for verdict in selector.verdicts(query)
        if verdict.objections and verdict.algorithm.device == device.kind
    ]
    why = ". ".join(reasons) or f"No installed plugin has a {operator} kernel for this device"
    return f"{why}. See `plugdnn plugins` and {operator}.explain(...).{registry().failures()}"


def _frames_in_plugdnn() -> int:
    """The stack level that points at the user's line. Our decorators add contextlib's frames."""
    frame, count = sys._getframe(), 0
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _OUR_FRAMES:
        frame, count = frame.f_back, count + 1
    return count
