"""Keeping `fork` out of the middle of planning.

A child inherits every lock that another thread holds, but not the thread that would release it.
Planning takes locks that are not ours: SQLite's, those of modules being imported, and plugins'.
So `fork` waits until no other thread is planning. Launches are never waited for.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Both waits end, since each side may hold a lock of someone else's that the other needs.
_MOST_FORK_WAIT_SECONDS = 30
_MOST_ENTRY_WAIT_SECONDS = 1

_changed = threading.Condition()
_busy: set[int] = set()  # the threads inside `delaying_fork`
_forking: set[int] = set()


@contextmanager
def delaying_fork() -> Iterator[None]:
    """Another thread's `fork` waits until this block is over. It also serves as a decorator."""
    if threading.get_ident() in _busy:
        yield
        return
    try:
        _enter()
        yield
    finally:
        _leave()


def allow_fork() -> None:
    """Let a waiting `fork` go first. For long work, at a point where it holds no lock."""
    if _forking and threading.get_ident() in _busy:
        _leave()
        _enter()


def _enter() -> None:
    with _changed:
        _changed.wait_for(lambda: not _forking, _MOST_ENTRY_WAIT_SECONDS)
        _busy.add(threading.get_ident())


def _leave() -> None:
    with _changed:
        _busy.discard(threading.get_ident())
        _changed.notify_all()


def _before_fork() -> None:
    own = threading.get_ident()
    _changed.acquire()
    _forking.add(own)
    _changed.wait_for(lambda: _busy <= {own}, _MOST_FORK_WAIT_SECONDS)


def _in_parent() -> None:
    _forking.discard(threading.get_ident())
    _changed.notify_all()
    _changed.release()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _forking.clear()
    _busy.intersection_update({threading.get_ident()})


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
