"""The one way to time calls by the host's clock."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

import numpy as np


def median_seconds(
    calls: Sequence[Callable[[], object]],
    *,
    seconds: float = 0,
    rounds: int = 3,
    most_rounds: int = 10_000,
    repeats: int = 1,
    prepare: Callable[[int], object] = int,
    wait: Callable[[], object] = int,
) -> list[float]:
    """The median time of each call. They take turns, so that a busy moment slows all alike.

    There are at least `rounds`, and more until `seconds` have passed. A turn makes one call
    `repeats` times, and its time includes `wait()`, which may synchronise a device. It does not
    include `prepare(index)`, which comes first. Warming up is left to the caller.
    """
    times: list[list[float]] = [[] for _ in calls]
    deadline = time.perf_counter() + seconds
    for done in range(max(rounds, most_rounds)):
        if done >= rounds and time.perf_counter() >= deadline:
            break
        for index, call in enumerate(calls):
            prepare(index)
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            wait()
            times[index].append((time.perf_counter() - start) / repeats)
    return [float(np.median(each)) for each in times]
