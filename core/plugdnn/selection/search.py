"""Best-first search, so that an algorithm that cannot win is asked nothing costly.

A search is a generator. Before each piece of work it yields the highest rank that its result can
still have, and in the end it returns that result, or None.
"""

from collections.abc import Generator, Iterable
from heapq import heappop, heappush
from math import inf
from typing import Protocol, TypeAlias, TypeVar


class Ranked(Protocol):
    @property
    def rank(self) -> float: ...


T = TypeVar("T")
R = TypeVar("R", bound=Ranked)
Search: TypeAlias = Generator[float, None, T]


def best_of(searches: Iterable[Search[R | None]]) -> Search[R | None]:
    """Always advances the search that may yet rank highest. The earlier one wins a tie."""
    going = list(searches)
    found: dict[int, R] = {}
    queue = [(-inf, index) for index in range(len(going))]
    while queue:
        cost, index = heappop(queue)
        if cost > -inf:
            yield -cost
        if index in found:
            return found[index]
        try:
            heappush(queue, (-next(going[index]), index))
        except StopIteration as end:
            if end.value is not None:
                found[index] = end.value
                heappush(queue, (-end.value.rank, index))
    return None


def lowered(search: Search[T], penalty: float) -> Search[T]:
    while True:
        try:
            bound = next(search)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        yield bound - penalty


def outcome(search: Search[T]) -> T:
    while True:
        try:
            next(search)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
