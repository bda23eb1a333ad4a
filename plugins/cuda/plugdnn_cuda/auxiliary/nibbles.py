"""4-bit operands where no workspace can hold them widened. Kernels then count in nibbles."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from plugdnn.backend import Context, Launch, Native, Operand, Problem

P = TypeVar("P", bound=Problem)
_STAGE_ALIGNMENT = 256


def _of(problem: Problem) -> dict[str, Operand]:
    return {name: each for name, each in problem.operands.items() if each.dtype.bits == 4}


def widened(problem: Problem) -> Native:
    return Native(dtypes={name: each.dtype.name[:-1] + "8" for name, each in _of(problem).items()})


def native(problem: Problem, context: Context) -> Native:
    """Widening is far faster, since kernels move nibbles one at a time."""
    operands, limit = _of(problem), context.options.workspace_limit
    fits = limit is None or limit >= sum(each.size + _STAGE_ALIGNMENT for each in operands.values())
    if fits or not all(each.layout.is_plain for each in operands.values()):
        return widened(problem)
    return Native(layouts={name: each.layout for name, each in operands.items()})


def counted(problem: P) -> P:
    """With the strides of its 4-bit operands in nibbles, and no alignment to allow vectors."""
    return problem.with_operands(
        **{
            name: each.replace(strides=(*(2 * s for s in each.array_strides[:-1]), 1), alignment=1)
            for name, each in _of(problem).items()
        }
    )


def addressed(launch: Launch, problem: Problem) -> Launch:
    """Gives the launch the addresses of 4-bit operands in nibbles too."""
    if not (names := list(_of(problem))):
        return launch

    def run(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        launch({**pointers, **{name: 2 * pointers[name] for name in names}}, workspace, stream)

    return run
