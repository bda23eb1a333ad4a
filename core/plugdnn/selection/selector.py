"""Choosing an algorithm and a variant for a problem, and for each of its sub-problems."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from typing import NamedTuple

from plugdnn.caching import cached_property
from plugdnn.errors import NoAlgorithmError
from plugdnn.extension.algorithm import Algorithm, Context, Stage, Wrapper
from plugdnn.extension.registry import registry
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Problem
from plugdnn.selection import adaptation
from plugdnn.selection.objections import form_objections, why_unavailable
from plugdnn.selection.search import Search, best_of, lowered, outcome


class Query(NamedTuple):
    """A problem's form, and the terms on which it is to be solved."""

    problem: Problem
    algo: str | None = None
    limit: int | None = None
    # The wrappers above it. None may recur, which bounds the search and rules out cycles.
    inside: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Choice:
    algorithm: Algorithm
    variant: str
    problem: Problem
    rank: float
    workspace: int
    children: Mapping[str, Choice] = field(default_factory=dict)  # by stage key
    main: Choice | None = None

    @property
    def label(self) -> str:
        variant = self.variant
        if self.main and self.main.algorithm.name == variant:  # It names what it wraps.
            variant = self.main.label
        return f"{self.algorithm.name}:{variant}" if variant else self.algorithm.name

    @cached_property
    def signature(self) -> Hashable:
        """Equal for choices of the same kernels in the same layouts, whatever their sizes."""
        layouts = tuple(str(operand.layout) for operand in self.problem.operands.values())
        children = tuple((key, child.signature) for key, child in self.children.items())
        return self.algorithm.name, self.variant, layouts, children

    @property
    def is_last_resort(self) -> bool:
        return self.algorithm.last_resort or (self.main is not None and self.main.is_last_resort)

    @property
    def innermost(self) -> Choice:
        return self.main.innermost if self.main else self


class Verdict(NamedTuple):
    """An algorithm's choices for a problem, best first, or else its objections."""

    algorithm: Algorithm
    choices: list[Choice]
    objections: list[str]


class Selector:
    """Chooses by rank, and runs nothing. Calls use the subclass that `selector_for` gives."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._chosen: dict[Query, Choice | None] = {}

    def query(self, problem: Problem) -> Query:
        options = self.context.options
        return Query(problem.form(), options.algo, options.workspace_limit)

    @delaying_fork()
    def require(self, query: Query) -> Choice:
        if choice := self.choose(query):
            return choice
        raise NoAlgorithmError(self._refusal(query))

    @delaying_fork()
    def choose(self, query: Query) -> Choice | None:
        return outcome(self._choosing(query))

    def has_stored(self, operator: str) -> bool:
        """Whether `stored` may find anything for it, which is far cheaper to ask."""
        return False

    def stored(self, query: Query) -> Choice | None:
        """What tuning found earlier. Only a subclass knows of any."""
        return None

    def decide_by_rank(self, query: Query) -> Choice | None:
        return outcome(self.ranking(query))

    def deciding(self, query: Query) -> Search[Choice | None]:
        """For a query that has no stored result."""
        return self.ranking(query)

    def _choosing(self, query: Query) -> Search[Choice | None]:
        if query not in self._chosen:
            self._chosen[query] = self.stored(query) or (yield from self.deciding(query))
        return self._chosen[query]

    def ranking(self, query: Query) -> Search[Choice | None]:
        kinds = self.context.device.kind, None
        return best_of(self._best_by(a, query) for a in self.candidates(query) if a.device in kinds)

    def _best_by(self, algorithm: Algorithm, query: Query) -> Search[Choice | None]:
        verdict = yield from self._assessing(algorithm, query, every_variant=False)
        return verdict.choices[0] if verdict.choices else None

    def _assessing(
        self, algorithm: Algorithm, query: Query, every_variant: bool
    ) -> Search[Verdict]:
        """The one search. Choosing drops it once it cannot win; explaining runs it to its end."""
        is_wrapper = isinstance(algorithm, Wrapper)
        yield self._most(algorithm, query.problem)
        if objections := form_objections(algorithm, query.problem, self.context):
            return Verdict(algorithm, [], objections)
        query = self._as_named_by(algorithm, query)
        if not is_wrapper:
            yield algorithm.rank(query.problem, self.context)
        variants, objections = self._variants(algorithm, query)
        searches = (self._trying(algorithm, variant, query, objections) for variant in variants)
        if is_wrapper and not every_variant:
            choices = [best] if (best := (yield from best_of(searches))) else []
        else:  # A kernel lists its best guess first.
            found = islice(filter(None, map(outcome, searches)), None if every_variant else 1)
            choices = sorted(found, key=lambda choice: -choice.rank)
        return Verdict(algorithm, choices, [] if choices else list(dict.fromkeys(objections))[:3])

    def _trying(
        self, algorithm: Algorithm, variant: str, query: Query, objections: list[str]
    ) -> Search[Choice | None]:
        wrapped = registry().algorithms.get(variant)
        if wrapped and isinstance(algorithm, Wrapper) and not isinstance(wrapped, Wrapper):
            yield wrapped.priority - algorithm.penalty(query.problem)
        resolved = yield from self._resolving(algorithm, variant, query)
        if isinstance(resolved, str):
            objections.append(resolved)
            return None
        return resolved

    def _most(self, algorithm: Algorithm, problem: Problem) -> float:
        if isinstance(algorithm, Wrapper):
            return self._highest_priority - algorithm.penalty(problem)
        return algorithm.priority

    @cached_property
    def _highest_priority(self) -> float:
        kinds = self.context.device.kind, None
        here = (a for a in registry().algorithms.values() if a.device in kinds)
        ordered = sorted(here, key=lambda algorithm: -algorithm.priority)
        return next(a.priority for a in ordered if not why_unavailable(a))

    def candidates(self, query: Query) -> list[Algorithm]:
        pattern = (query.algo or "*").partition(":")[0].strip().lower()
        return [
            algorithm
            for algorithm in registry().algorithms_for(query.problem.operator)
            if fnmatchcase(algorithm.name.lower(), pattern) and algorithm.name not in query.inside
        ]

    def verdicts(self, query: Query, every_variant: bool = False) -> list[Verdict]:
        """Those that apply, best first, then the others."""
        found = [self.assess(a, query, every_variant) for a in self.candidates(query)]
        return sorted(found, key=lambda v: -v.choices[0].rank if v.choices else float("inf"))

    def assess(self, algorithm: Algorithm, query: Query, every_variant: bool = False) -> Verdict:
        verdict = outcome(self._assessing(algorithm, query, every_variant))
        if verdict.choices or verdict.objections:
            return verdict
        reasons = self._why_no_variant(algorithm, self._as_named_by(algorithm, query))
        return verdict._replace(objections=list(dict.fromkeys(reasons))[:3])

    def _why_no_variant(self, algorithm: Algorithm, query: Query) -> list[str]:
        if isinstance(algorithm, Wrapper):
            return ["finds no algorithm that it would help"]
        explains_itself = type(algorithm).variant_objections is not Algorithm.variant_objections
        own = (
            algorithm.variant_objections(query.problem, "", self.context) if explains_itself else ()
        )
        return list(own) or ["has nothing to offer here"]

    def _as_named_by(self, algorithm: Algorithm, query: Query) -> Query:
        native = algorithm.native(query.problem, self.context)
        return query._replace(problem=adaptation.relabelled(query.problem, native))

    def _variants(self, algorithm: Algorithm, query: Query) -> tuple[Iterable[str], list[str]]:
        """Those to try, and the objections to one that was named."""
        if not (named := (query.algo or "").partition(":")[2].strip()):
            return algorithm.variants(query.problem, self.context), []
        objections = list(algorithm.variant_objections(query.problem, named, self.context))
        return [] if objections else [named], objections

    def resolve(self, algorithm: Algorithm, variant: str, query: Query) -> Choice | str:
        """One variant with its sub-problems chosen, or the objection to it."""
        return outcome(self._resolving(algorithm, variant, query))

    def _resolving(self, algorithm: Algorithm, variant: str, query: Query) -> Search[Choice | str]:
        problem, context, limit = query.problem, self.context, query.limit
        if isinstance(algorithm, Wrapper):
            stages = list(algorithm.distinct_stages(problem, variant, context))
            own = adaptation.scratch_places(problem, [s for s in stages if not s.is_constant])[1]
        else:
            stages, own = [], algorithm.workspace(problem, variant, context)
        if limit is not None and own > limit:
            return f"needs {own} bytes of workspace; workspace_limit leaves {limit}"
        if not isinstance(algorithm, Wrapper):
            return Choice(algorithm, variant, problem, algorithm.rank(problem, context), own)

        children, mains, deepest, penalty = {}, [], 0, algorithm.penalty(problem)
        for stage in sorted(stages, key=lambda stage: not stage.main):
            left = None if limit is None else limit - own
            search = self._child(stage, left, query.inside | {algorithm.name})
            child = (yield from lowered(search, penalty)) if stage.main else outcome(search)
            if child is None:
                under = f" in the {left} bytes of workspace left" * (left is not None)
                return f"found no algorithm for its {stage.problem.operator} step{under}"
            children[stage.key] = child
            mains += [child] * stage.main
            deepest = max(deepest, child.workspace * (not stage.is_constant))
        main = min(mains or children.values(), key=lambda child: child.rank)
        rank = main.rank - penalty
        return Choice(algorithm, variant, problem, rank, own + deepest, children, main)

    def _child(
        self, stage: Stage, limit: int | None, inside: frozenset[str]
    ) -> Search[Choice | None]:
        if stage.is_constant:
            return self.ranking(Query(at_run_time(stage.problem).form(), stage.algo, None, inside))
        return self._choosing(Query(stage.problem.form(), stage.algo, limit, inside))

    def _refusal(self, query: Query) -> str:
        operator, verdicts = query.problem.operator, self.verdicts(query)
        if not verdicts:
            kinds, installed = (self.context.device.kind, None), registry().algorithms_for(operator)
            names = ", ".join(sorted(a.name for a in installed if a.device in kinds)) or "none"
            return (
                f"no {operator} algorithm matches algo={query.algo!r}. Give a whole name, or a "
                f"glob with *. Those for {self.context.device}: {names}.{registry().failures()}"
            )
        lines = [f"no algorithm can run {query.problem}:"]
        lines += [f"  {v.algorithm.name}: {'; '.join(v.objections)}" for v in verdicts]
        if query.algo and (other := self.decide_by_rank(query._replace(algo=None))):
            lines.append(f"Answer the objections, or leave algo out: {other.label} can run it.")
            for verdict in verdicts[:1]:
                wrapped = f"generic.{operator}.relayout:{verdict.algorithm.name}"
                if self.decide_by_rank(query._replace(algo=wrapped)):
                    lines.append(f"To have the operands converted for it, use algo={wrapped!r}.")
        return "\n".join(lines)


def nonempty(problem: Problem) -> Problem:
    """Algorithms never see an empty batch: they are chosen and built for a batch of one."""
    return problem.map(
        lambda o: o if o.size else replace(o.dense(), shape=tuple(max(n, 1) for n in o.shape))
    )


def at_run_time(problem: Problem) -> Problem:
    return problem.map(lambda operand: replace(operand, constant=False))


def choose_helper(problem: Problem, context: Context) -> Choice:
    """For a conversion that the core itself needs: by rank, whatever the user named."""
    selector = Selector(context._replace(options=replace(context.options, algo=None)))
    query = Query(problem.form())
    return selector.decide_by_rank(query) or selector.require(query)
