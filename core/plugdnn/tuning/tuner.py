"""Choosing by measurement: sub-problems first, then every candidate that holds them."""

from __future__ import annotations

import logging
import math
from itertools import groupby

from plugdnn.errors import NoAlgorithmError
from plugdnn.extension.algorithm import Context, Wrapper
from plugdnn.forking import allow_fork
from plugdnn.selection.search import Search
from plugdnn.selection.selector import Choice, Query
from plugdnn.tuning.store import tuning_file
from plugdnn.tuning.stored_choices import TunedSelector
from plugdnn.tuning.trial import Builder, Trial

log = logging.getLogger("plugdnn.tuner")


class Tuner(TunedSelector):
    """Chooses by a stored result, or else measures. `build` turns a candidate into kernels."""

    def __init__(self, context: Context, build: Builder) -> None:
        super().__init__(context)
        self._build, self._by_rank = build, TunedSelector(context)
        self._failures: list[str] = []
        self._shortages = 0

    def require(self, query: Query) -> Choice:
        if choice := self.choose(query):
            return choice
        self._by_rank.require(query)
        raise NoAlgorithmError(
            "\n  ".join(
                [f"every candidate for {query.problem} failed when it was tried:", *self._failures]
            )
        )

    def deciding(self, query: Query) -> Search[Choice | None]:
        yield math.inf
        return self._fastest(query)

    def _fastest(self, query: Query) -> Choice | None:
        shortages = self._shortages
        if not (ranked := self._ranked(query)):
            return None
        try:
            trial = Trial(query.problem, self.context, self._build)
        except MemoryError as error:
            log.warning("no memory to tune %s in: %s", query.problem, error)
            self._shortages += 1
            return ranked[0]
        likely = [c for c in ranked if not c.is_last_resort or c.rank == ranked[0].rank]
        timed = self._measure(likely, query, trial)
        timed = timed or self._measure([c for c in ranked if c not in likely], query, trial)
        if not timed:
            return None
        seconds, best = min(timed, key=lambda pair: pair[0])
        # A candidate that found no memory today might be the fastest tomorrow.
        if self._shortages == shortages and not self.keep(query, best, seconds):
            log.warning("%s cannot be written, so this tuning will be repeated", tuning_file())
        return best

    def _ranked(self, query: Query) -> list[Choice]:
        """Every variant of every algorithm that applies, the best algorithm's first."""
        offers = []
        for algorithm in self.candidates(query):
            try:
                offers.append(self._by_rank.assess(algorithm, query, every_variant=True).choices)
            except Exception as error:
                self._pass_over(algorithm.name, query, error)
        offers = sorted(filter(None, offers), key=lambda choices: -choices[0].rank)
        return [choice for choices in offers for choice in choices]

    def _pass_over(self, label: str, query: Query, error: Exception) -> None:
        self._shortages += isinstance(error, MemoryError)
        self._failures.append(f"{label}: {error}")
        log.warning("passing over %s for %s: %s", label, query.problem, error)

    def _measure(
        self, choices: list[Choice], query: Query, trial: Trial
    ) -> list[tuple[float, Choice]]:
        timed = []
        for algorithm, group in groupby(choices, key=lambda choice: choice.algorithm):
            siblings = list(group)
            try:
                algorithm.precompile(
                    siblings[0].problem, [c.variant for c in siblings], self.context
                )
            except Exception as error:  # The variant at fault fails again below, by itself.
                log.debug("%s failed to precompile: %s", algorithm.name, error)
            for guess in siblings:
                allow_fork()
                try:
                    choice = self._with_tuned_children(guess, query)
                    timed.append((trial.seconds(choice), choice))
                    log.info("%s: %.1f us", choice.label, 1e6 * timed[-1][0])
                except Exception as error:
                    self._pass_over(guess.label, query, error)
        return timed

    def _with_tuned_children(self, guess: Choice, query: Query) -> Choice:
        if not isinstance(guess.algorithm, Wrapper):
            return guess
        outcome = self.resolve(
            guess.algorithm, guess.variant, query._replace(problem=guess.problem)
        )
        if isinstance(outcome, str):
            raise NoAlgorithmError(outcome)
        return outcome
