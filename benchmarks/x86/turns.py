"""Timing libraries in turns, each with the caches as they would be if it ran alone."""

from collections.abc import Callable, Sequence

from plugdnn.backend import median_seconds

_TURN_SECONDS = 0.03


def seconds_in_turns(
    runs: Sequence[Callable[[], object]], seconds: float, before_turn: Callable[[int], object] = int
) -> list[float]:
    """The median time of each run. A turn repeats a short one, and first warms up for as long."""
    for run in runs:
        run()
    repeats = int(_TURN_SECONDS / max(median_seconds(runs, rounds=1)))

    def warm_up(index: int) -> None:
        before_turn(index)
        for _ in range(repeats):
            runs[index]()

    return median_seconds(runs, seconds=seconds, repeats=max(repeats, 1), prepare=warm_up)
