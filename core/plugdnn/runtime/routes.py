"""Following a choice down to its one kernel, at sizes that it may not have been made for.

Most wrappers only rename operands, or convert constants once. Nothing of them is left to run, so
the layers that share a form need to look through them only once.
"""

from __future__ import annotations

from typing import NamedTuple

from plugdnn.extension.algorithm import Context, Wrapper
from plugdnn.operators.base import Problem
from plugdnn.selection.adaptation import in_layouts_of
from plugdnn.selection.objections import problem_objections
from plugdnn.selection.selector import Choice

# For each wrapper from the outside in: its stage's key, and each operand's name with its source.
Wiring = tuple[tuple[str, tuple[tuple[str, str], ...]], ...]


class Route(NamedTuple):
    form: Problem  # the kernel's
    workspace: int
    wiring: Wiring


def route_of(choice: Choice, form: Problem, context: Context) -> Route | None:
    """None if the choice cannot take this form as it lies, or would run several stages."""
    algorithm, variant = choice.algorithm, choice.variant
    if form is choice.problem or (fitted := in_layouts_of(choice.problem, form)) == choice.problem:
        fitted = choice.problem
    elif fitted is None or problem_objections(algorithm, fitted, context):
        return None
    if not isinstance(algorithm, Wrapper):
        is_planned = fitted is choice.problem
        workspace = (
            choice.workspace if is_planned else algorithm.workspace(fitted, variant, context)
        )
        return Route(fitted, workspace, ())
    stages = algorithm.stages(fitted, variant, context)
    running = [stage for stage in stages if not stage.is_constant]
    if len(running) != 1 or {stage.key for stage in stages} != choice.children.keys():
        return None
    (stage,) = running
    if any(wire.offset for wire in stage.wires.values()) or any(
        stage.wire(name).source not in fitted.operands for name, _ in stage.problem.outputs
    ):
        return None
    if (inner := route_of(choice.children[stage.key], stage.problem.form(), context)) is None:
        return None
    sources = tuple([(name, stage.wire(name).source) for name in stage.problem.operands])
    return Route(inner.form, inner.workspace, ((stage.key, sources), *inner.wiring))
