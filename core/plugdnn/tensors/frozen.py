"""The base of Operand and Problem, which planning copies and hashes many times for each layer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter
from typing import Any, Self

from plugdnn.caching import cached_property


class Frozen:
    """A frozen dataclass that hashes itself once, and is quick to copy."""

    def __init_subclass__(cls) -> None:
        cls.__hash__ = Frozen.__hash__  # type: ignore[method-assign]  # or @dataclass writes one

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(_compared(type(self))(self))  # type: ignore[arg-type]

    def replace(self, **changes: Any) -> Self:
        """As `dataclasses.replace`, but it calls no `__init__` or `__post_init__`."""
        other, own = object.__new__(type(self)), self.__dict__
        state = other.__dict__
        for name in _names(type(self)):  # type: ignore[arg-type]
            state[name] = own[name]
        state.update(changes)
        return other

    def __getstate__(self) -> dict[str, Any]:
        """The fields, without what was cached: a hash differs between processes."""
        state = self.__dict__
        return {name: state[name] for name in _names(type(self))}  # type: ignore[arg-type]


@cache
def _names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


@cache
def _compared(kind: Any) -> Callable[[Frozen], object]:
    return attrgetter(*(field.name for field in fields(kind) if field.compare))
