"""Caches in memory. They hold no lock, so they suit any thread, and a child made by `fork`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")
_tick = count().__next__


class _Entry(Generic[K, V]):
    __slots__ = ("key", "used", "value")

    def __init__(self, key: K, value: V) -> None:
        self.key, self.value, self.used = key, value, _tick()


class LruCache(Generic[K, V]):
    """Holds at most `capacity` values, and drops the least recently used first.

    Each step is one operation on a dict, which is atomic. A hit only stamps its entry, and a full
    cache drops an eighth at once, which spreads the cost of sorting the stamps.
    """

    __slots__ = ("_entries", "capacity")

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._entries: dict[K, _Entry[K, V]] = {}

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.used = _tick()
        return entry.value

    def put(self, key: K, value: V) -> V:
        """Store a value, and give it back."""
        self._entries[key] = _Entry(key, value)
        if len(self._entries) > self.capacity:
            latest_first = sorted(self._entries.values(), key=attrgetter("used"), reverse=True)
            for entry in latest_first[self.capacity - self.capacity // 8 :]:
                self._entries.pop(entry.key, None)
        return value

    def get_or_make(self, key: K, make: Callable[[], V]) -> V:
        """Two threads that miss at once may both call `make`. It must not give None."""
        value = self.get(key)
        return self.put(key, make()) if value is None else value

    def discard_if(self, is_stale: Callable[[V], bool]) -> None:
        for entry in list(self._entries.values()):
            if is_stale(entry.value):
                self._entries.pop(entry.key, None)

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)


if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """As in Python 3.12. In 3.11 all instances share a lock, which `fork` may leave held."""

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
