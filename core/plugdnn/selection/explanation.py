"""What is installed, and what would run a given problem and why."""

from __future__ import annotations

from dataclasses import dataclass

from plugdnn.extension.algorithm import Algorithm
from plugdnn.extension.registry import PluginInfo, registry
from plugdnn.forking import delaying_fork
from plugdnn.selection.objections import why_unavailable
from plugdnn.selection.selector import Choice, Query, Selector


@dataclass(frozen=True)
class AlgorithmInfo:
    """`exact`: its integer results are the defined bits. `unavailable`: why it cannot run here."""

    name: str
    operator: str
    plugin: str
    summary: str
    reproducible: bool
    exact: bool
    unavailable: str | None


def _info(algorithm: Algorithm) -> AlgorithmInfo:
    return AlgorithmInfo(
        name=algorithm.name,
        operator=algorithm.operator,
        plugin=algorithm.name.partition(".")[0],
        summary=algorithm.summary,
        reproducible=algorithm.reproducible,
        exact=algorithm.exact,
        unavailable=why_unavailable(algorithm),
    )


@delaying_fork()
def algos() -> list[AlgorithmInfo]:
    """Every registered algorithm, by name."""
    return [_info(algorithm) for _, algorithm in sorted(registry().algorithms.items())]


def plugins() -> list[PluginInfo]:
    """Every plugin that was found, with the error of each that failed to load."""
    return list(registry().plugins)


@dataclass(frozen=True)
class Candidate:
    """An algorithm that applies. `algo` and `variants` are values for algo=."""

    info: AlgorithmInfo
    algo: str
    variants: tuple[str, ...]
    steps: tuple[str, ...]
    workspace_bytes: int
    tuned: bool
    remark: str


class Explanation(str):
    """A text to print, which also holds its facts: the ranking, and every objection."""

    problem: str
    ranking: list[Candidate]
    objections: dict[str, list[str]]


def explain(selector: Selector, query: Query) -> Explanation:
    verdicts = selector.verdicts(query, every_variant=True)
    tuned = selector.stored(query)
    ranking = []
    for algorithm, choices, _ in verdicts:
        if choices:
            is_tuned = tuned is not None and tuned.algorithm is algorithm
            best = tuned if tuned and is_tuned else choices[0]
            candidate = Candidate(
                info=_info(algorithm),
                algo=best.label,
                variants=tuple(choice.label for choice in choices),
                steps=tuple(_steps(best)),
                workspace_bytes=best.workspace,
                tuned=is_tuned,
                remark=algorithm.remark(best.problem, best.variant, selector.context),
            )
            ranking.append(candidate)
    ranking.sort(key=lambda candidate: not candidate.tuned)
    objections = {v.algorithm.name: v.objections for v in verdicts if v.objections}

    lines = [f"{query.problem} on {selector.context.device}", "Applies, best first:"]
    for place, candidate in enumerate(ranking, 1):
        notes = ["fastest when tuned"] * candidate.tuned + [
            f"workspace {candidate.workspace_bytes} bytes"
        ]
        lines.append(f"  {place}. {candidate.algo}  ({', '.join(notes)})")
        lines += [f"       {candidate.remark}"] * bool(candidate.remark)
        lines += [f"       with {step}" for step in dict.fromkeys(candidate.steps[1:])]
    lines += ["  nothing"] * (not ranking) + ["Does not apply:"] * bool(objections)
    lines += [f"  {name}: {'; '.join(reasons)}" for name, reasons in objections.items()]
    explanation = Explanation("\n".join(lines))
    explanation.problem = str(query.problem)
    explanation.ranking, explanation.objections = ranking, objections
    return explanation


def _steps(choice: Choice) -> list[str]:
    return [choice.label, *(label for child in choice.children.values() for label in _steps(child))]
