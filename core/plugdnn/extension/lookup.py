"""What tests and tools ask of the core: things by name, and problems that are not yet solved."""

from collections.abc import Mapping
from typing import Any, TypeVar

from plugdnn.errors import ArgumentError
from plugdnn.extension.algorithm import Algorithm, Context
from plugdnn.extension.registry import registry
from plugdnn.operators.base import Operator, Problem
from plugdnn.runtime.request import parse_call
from plugdnn.selection.selector import general_objections, problem_objections
from plugdnn.tensors.dtypes import DType, QuantisedFamily

T = TypeVar("T")


def _named(kind: str, table: Mapping[str, T], name: str) -> T:
    if not isinstance(name, str) or name not in table:
        raise ArgumentError(
            f"there is no {kind} {name!r}.{registry().failures()} Installed: {', '.join(table)}."
        )
    return table[name]


def get_operator(name: str) -> Operator:
    return _named("operator", registry().operators, name)


def get_algorithm(name: str) -> Algorithm:
    return _named("algorithm", registry().algorithms, name)


def get_dtype(name: str) -> DType | QuantisedFamily:
    return _named("dtype", registry().dtypes, name)


def pose(operator: str, /, *args: Any, **kwargs: Any) -> tuple[Problem, Context]:
    """The problem that a plain call poses. It takes Specs too, in which "any" is logical order."""
    request = parse_call(get_operator(operator), args, kwargs)
    return request.problem(request.operands(request.tensors)), request.context


def objections(algorithm: Algorithm, problem: Problem, context: Context) -> list[str]:
    """The algorithm's own objections to a problem, and those that the core makes for it."""
    general = list(general_objections(algorithm, problem, context))
    return general or problem_objections(algorithm, problem.form(), context)
