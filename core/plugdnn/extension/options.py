"""Options that steer selection, given as keywords or for a block."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from numbers import Integral
from typing import Any

from plugdnn.caching import cached_property
from plugdnn.errors import ArgumentError
from plugdnn.extension.cpus import cpu_quota, usable_cpus
from plugdnn.operators.base import flag

MAX_THREADS = 1024
_CHOICES = {"strategy": ("heuristic", "profile"), "accumulation": ("strict", "relaxed")}
_FLAGS = ("reproducible", "exact", "allow_tf32")
_RANGES = {"workspace_limit": (0, 1 << 62), "threads": (1, MAX_THREADS)}


@dataclass(frozen=True)
class Options:
    algo: str | None = None
    strategy: str = "heuristic"
    workspace_limit: int | None = None
    reproducible: bool = True
    exact: bool = True
    allow_tf32: bool = False
    accumulation: str = "strict"
    threads: int = 0  # 0 until `resolved`; algorithms always see a positive number

    @cached_property
    def key(self) -> str:
        """Equal for equal options, and quick to hash."""
        return repr(self)

    def updated(self, changes: Mapping[str, Any]) -> Options:
        return replace(self, **{name: _checked(name, value) for name, value in changes.items()})

    def resolved(self) -> Options:
        return self if self.threads else _with_threads(self, _default_threads())


@lru_cache(maxsize=16)  # The result remembers its key.
def _with_threads(options: Options, threads: int) -> Options:
    return replace(options, threads=threads)


OPTION_NAMES = tuple(field.name for field in fields(Options))
current_options: ContextVar[Options] = ContextVar("plugdnn_options", default=Options())  # noqa: B039
# Those of the enclosing `options` blocks. A function around it would cost each call 50 ns.
get_options: Callable[[], Options] = current_options.get


@contextmanager
def options(**changes: Any) -> Iterator[Options]:
    """Set options for the calls and plans made in this block, in this thread or task."""
    token = current_options.set(current_options.get().updated(changes))
    try:
        yield current_options.get()
    finally:
        current_options.reset(token)


def _checked(name: str, value: Any) -> Any:
    if name in _FLAGS:
        return flag(name, value)
    if name in _CHOICES:
        if not isinstance(value, str) or value.strip().lower() not in _CHOICES[name]:
            raise ArgumentError(f"{name} must be one of {_CHOICES[name]}; got {value!r}.")
        return value.strip().lower()
    if name in _RANGES:
        if value is None:
            return getattr(Options(), name)
        lowest, highest = _RANGES[name]
        whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if not whole or not lowest <= int(value) <= highest:
            raise ArgumentError(
                f"{name} must be a whole number from {lowest} to {highest}; got {value!r}."
            )
        return int(value)
    if name == "algo":
        if value is not None and not isinstance(value, str):
            raise ArgumentError(
                f"algo must be a name or glob, as dnn.algos() lists; got {value!r}."
            )
        return (value.strip() or None) if value else None
    raise ArgumentError(f"there is no option {name!r}. The options are: {', '.join(OPTION_NAMES)}.")


def _default_threads() -> int:
    for variable in ("PLUGDNN_NUM_THREADS", "OMP_NUM_THREADS"):
        # OpenMP allows a list, one number for each level of nesting.
        text = os.environ.get(variable, "").partition(",")[0].strip()
        if text.isdecimal() and int(text) > 0:
            return min(int(text), MAX_THREADS)
        if text and variable.startswith("PLUGDNN"):
            raise ArgumentError(f"{variable} must be a positive whole number; got {text!r}.")
    return min(len(usable_cpus()), cpu_quota() or MAX_THREADS, MAX_THREADS)
