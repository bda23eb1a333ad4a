"""Choosing by what tuning found earlier, in this process or another."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from plugdnn.caching import cached_property
from plugdnn.extension.algorithm import Context
from plugdnn.selection.selector import Choice, Query, Selector
from plugdnn.tuning import store
from plugdnn.tuning.store import TuningResult

_recorded: ContextVar[list[TuningResult] | None] = ContextVar("plugdnn_recorded", default=None)


class TunedSelector(Selector):
    """Chooses by a stored tuning result, or else by rank. It runs nothing."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # One plan makes many lookups, and must not wait out a stuck writer for each.
        self._has_store = os.path.exists(store.tuning_file())

    def has_stored(self, operator: str) -> bool:
        return self._has_store and operator in self._tuned_operators

    def stored(self, query: Query) -> Choice | None:
        found = store.results_for(self._key(query)) if self._has_store else None
        self._has_store = found is not None
        return self.decide_by_rank(query._replace(algo=_record(found[0]).algo)) if found else None

    def keep(self, query: Query, choice: Choice, seconds: float) -> bool:
        """Store a measurement, and say whether that worked."""
        result = TuningResult(*self._key(query), choice.label, seconds)
        return store.store_tuning_results([_record(result)])

    @cached_property
    def _tuned_operators(self) -> set[str]:
        found = store.tuned_operators(self.context.device.description, self._versions)
        self._has_store = found is not None
        return found or set()

    @cached_property
    def _versions(self) -> str:
        return store.tuning_versions()

    def _key(self, query: Query) -> tuple[str, str, str, str]:
        device, options = self.context
        terms = {
            "algo": query.algo,
            "workspace_limit": query.limit,
            "reproducible": options.reproducible,
            "exact": options.exact,
            "allow_tf32": options.allow_tf32,
            "accumulation": options.accumulation,
            "threads": options.threads if device.kind == "cpu" else None,
            "inside": ",".join(sorted(query.inside)) or None,
        }
        written = " ".join(f"{name}={value}" for name, value in terms.items() if value is not None)
        return device.description, self._versions, written, str(query.problem)


@contextmanager
def recording() -> Iterator[list[TuningResult]]:
    """Collects the results that planning measures or looks up in this block, stored or not."""
    results: list[TuningResult] = []
    token = _recorded.set(results)
    try:
        yield results
    finally:
        _recorded.reset(token)


def _record(result: TuningResult) -> TuningResult:
    if (results := _recorded.get()) is not None:
        results.append(result)
    return result
