"""Why an algorithm cannot run a problem: its own reasons, and those that the core gives for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from plugdnn.extension.algorithm import Algorithm, Context
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Problem
from plugdnn.selection import adaptation


@delaying_fork()
def objections(algorithm: Algorithm, problem: Problem, context: Context) -> list[str]:
    """The algorithm's own objections to a problem, and those that the core makes for it."""
    return form_objections(algorithm, problem.form(), context)


def form_objections(algorithm: Algorithm, form: Problem, context: Context) -> list[str]:
    general = list(general_objections(algorithm, form, context))
    return general or problem_objections(algorithm, form, context)


def problem_objections(algorithm: Algorithm, problem: Problem, context: Context) -> list[str]:
    own: Iterable[str] | None = algorithm.objections(problem, context)
    if own is None or isinstance(own, str):
        raise TypeError(f"{algorithm.name}'s objections() must yield each reason; got {own!r}.")
    return [*own, *adaptation.native_objections(problem, algorithm.native(problem, context))]


def why_unavailable(algorithm: Algorithm) -> str | None:
    """Plugins load their libraries here, and one that fails must not stop the others."""
    try:
        return algorithm.unavailable()
    except Exception as error:
        return f"failed to load: {type(error).__name__}: {error}"


def general_objections(algorithm: Algorithm, problem: Problem, context: Context) -> Iterator[str]:
    """Those that no change of layout would answer."""
    options = context.options
    if algorithm.device not in (None, context.device.kind):
        yield f"runs on {algorithm.device}; the data is on {context.device}"
    elif reason := why_unavailable(algorithm):
        yield reason
    if not algorithm.takes_group_scales and problem.has_group_scales:
        yield "needs one scale for a tensor or a channel; got scales for groups"
    if not algorithm.takes_float8 and problem.has_float8:
        yield "takes no FP8 operands"
    if options.reproducible and not algorithm.reproducible:
        yield "may give other bits on each run; allow that with reproducible=False"
    if not options.exact or algorithm.exact:
        return
    named = algorithm.name.lower() in map(str.strip, (options.algo or "").lower().split(":"))
    if not named and (problem.out.dtype.holds_integers or problem.x.dtype.holds_integers):
        yield "may be one level off; allow that with exact=False, or by naming it"
