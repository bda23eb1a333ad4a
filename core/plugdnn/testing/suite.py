"""Drawing cases for an algorithm, and putting each through every way of running it."""

from __future__ import annotations

import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import get_algorithm, get_device
from plugdnn.testing.cases import Case
from plugdnn.testing.data import sample
from plugdnn.testing.domain import Domain, listed
from plugdnn.testing.placing import Placer
from plugdnn.testing.runs import Harness, Subject

_DRAWS_PER_CASE = 40
_GROUP_SIZES = (None, None, None, 3, 8, 32)


@dataclass
class Report:
    """What was checked. `runs` counts "call", "plan" and "other batch"; `variants` counts cases."""

    cases: list[Case] = field(default_factory=list)
    runs: Counter[str] = field(default_factory=Counter)
    variants: Counter[str] = field(default_factory=Counter)
    objections: Counter[str] = field(default_factory=Counter)


def check(
    algo: str,
    domain: Domain | None = None,
    *,
    cases: int = 30,
    seed: int = 0,
    variants: int | Sequence[str] | None = 2,
    device: str | None = None,
    guard_pages: bool = False,
    options: Mapping[str, Any] | None = None,
    verbose: bool = False,
    **narrowing: Any,
) -> Report:
    """Hold an algorithm to the reference on this many random cases that it takes.

    `narrowing` sets fields of the Domain. `variants` is how many to try on each case, the least
    tried first; or their names; or None for all. A fault at a guard page ends the process, so
    `verbose` prints each case before it runs. Raises AssertionError with the case that failed, or
    with the commonest objections if too few draws apply.
    """
    suite = _Suite(algo, variants, device, guard_pages, options, verbose)
    algorithm, rng, report = suite.subject.algorithm, random.Random(seed), suite.report
    usual = Domain.usual(algorithm.operator)
    if algorithm.takes_group_scales and algorithm.operator in ("inner_product", "relayout"):
        usual = replace(usual, group_sizes=_GROUP_SIZES)
    domain = replace(domain or usual, **narrowing)
    for _ in range(_DRAWS_PER_CASE * max(cases, 10)):
        try:
            placer = suite.placer(domain.draw(algorithm.operator, rng))
        except (dnn.ShapeError, dnn.DTypeError) as error:
            objections = [f"invalid draw: {error}"]
        else:
            case = placer.drawn(domain, rng)
            objections = placer.objections(case) or suite.run(case)
        report.objections.update(
            re.split("; got|[0-9(]", text)[0]
            if text.startswith("invalid")
            else text.partition("; got")[0]
            for text in objections
        )
        if len(report.cases) == cases:
            return report
    commonest = "".join(f"\n  {n} times: {text}" for text, n in report.objections.most_common(8))
    raise AssertionError(
        f"{algo} took only {len(report.cases)} of the draws, and {cases} were asked for. "
        f"Narrow the domain to what it takes. It objected:{commonest}"
    )


def check_case(
    algo: str,
    case: Case,
    *,
    variants: int | Sequence[str] | None = None,
    device: str | None = None,
    guard_pages: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Report:
    """Hold an algorithm to the reference on one case, which it must take."""
    suite = _Suite(algo, variants, device, guard_pages, options, verbose=False)
    if objections := suite.run(suite.placer(case.completed()).tame({})):
        raise AssertionError(f"{algo} does not take {case}: {'; '.join(objections)}")
    return suite.report


class _Suite:
    def __init__(
        self,
        algo: str,
        variants: int | Sequence[str] | None,
        device: str | None,
        guard_pages: bool,
        options: Mapping[str, Any] | None,
        verbose: bool,
    ) -> None:
        algorithm = get_algorithm(algo.partition(":")[0])
        place = get_device(device or algorithm.device or "cpu")
        if guard_pages and place.kind != "cpu":
            raise ValueError(f"guard pages need host memory; the device is {place}.")
        self._options = dict(options or {})
        admitted = {"reproducible": algorithm.reproducible} | self._options
        may_spread = "fft" in algo or admitted.get("accumulation") == "relaxed"
        self.subject = Subject(algorithm, place, guard_pages, may_spread, admitted)
        self.report, self._algo, self._variants, self._verbose = Report(), algo, variants, verbose

    def placer(self, case: Case) -> Placer:
        posed = case.posed(self.subject.device.name, algo=self._algo, **self.subject.options)
        return Placer(self.subject.algorithm, case, *posed)

    def run(self, case: Case) -> list[str]:
        """Check a placed case, or give the objections to it."""
        data, report = sample(case), self.report
        if self.subject.may_spread and case.values in ("huge", "infinite", "zeros"):
            data = sample(Case(case.operator, seed=case.seed, **case.arguments))
        harness = Harness(data, self.subject)
        explanation = harness.function.explain(**harness.keywords(), algo=self._algo)
        if not explanation.ranking:
            return explanation.objections[self.subject.algorithm.name]
        if not (labels := self._chosen(explanation.ranking[0].variants)):
            return [f"offers none of the variants {self._variants}"]
        batch = (*next(iter(case.arrays.values())).shape, 1)[0]
        other = Harness(
            data.at_batch(batch + 2 if batch == 1 or case.seed % 2 else batch - 1), self.subject
        )
        for label in labels:
            with self._attempt("call", label, case, may_decline=True):
                harness.call(label)
            with self._attempt("plan", label, case, may_decline=False):
                plan = harness.plan(label)
                first, second = (
                    harness.run(plan, own_workspace) for own_workspace in (True, False)
                )
                if self.subject.algorithm.reproducible and first.tobytes() != second.tobytes():
                    raise AssertionError("two runs gave different bits, but it is `reproducible`")
            with self._attempt("other batch", label, case, may_decline=False):
                other.run(plan, own_workspace=False)
        report.cases.append(case)
        report.variants.update(labels)
        return []

    def _chosen(self, offered: Sequence[str]) -> Sequence[str]:
        wanted = self._variants
        if wanted is None:
            return offered
        if isinstance(wanted, int):
            return sorted(offered, key=lambda label: self.report.variants[label])[:wanted]
        return [label for label in offered if label.partition(":")[2] in listed(wanted)]

    @contextmanager
    def _attempt(self, way: str, label: str, case: Case, may_decline: bool) -> Iterator[None]:
        subject = self.subject
        again = (
            f"check_case({label!r}, {case!r}, device={subject.device.name!r}"
            f"{', guard_pages=True' * subject.guard_pages}"
            f"{f', options={self._options!r}' * bool(self._options)})"
        )
        if self._verbose:
            print(f"{way}: {again}", file=sys.stderr, flush=True)
        try:
            with np.errstate(all="ignore"):
                yield
        except Exception as error:
            if may_decline and isinstance(error, dnn.NoAlgorithmError):  # It may need constants.
                return
            raise AssertionError(
                f"{label} failed ({way}): {error}\nTo run it again:\n"
                "  from plugdnn import Binary, Eltwise\n"
                "  from plugdnn.testing import Array, Case, check_case\n"
                f"  {again}"
            ) from error
        self.report.runs[way] += 1
