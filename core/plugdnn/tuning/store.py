"""Tuning results that outlive the process. A cache that fails costs time, never a result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from plugdnn.extension.registry import registry
from plugdnn.forking import delaying_fork

FORMAT_VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS results (
    device TEXT NOT NULL, versions TEXT NOT NULL, options TEXT NOT NULL, problem TEXT NOT NULL,
    algo TEXT NOT NULL, seconds REAL NOT NULL,
    PRIMARY KEY (device, versions, options, problem)
)"""
_KEY = "device = ? AND versions = ? AND options = ? AND problem = ?"
_SELECT = "SELECT device, versions, options, problem, algo, seconds FROM results"
_TYPES = (str, str, str, str, str, float)
_DAMAGE = ("SQLITE_NOTADB", "SQLITE_CORRUPT", "SQLITE_CORRUPT_INDEX", "SQLITE_ERROR")
_LOCK_WAIT_SECONDS = 20
# Each is called when results are stored, since those may outdate a choice that it remembers.
listeners: list[Callable[[], None]] = []


class TuningResult(NamedTuple):
    device: str
    versions: str
    options: str
    problem: str
    algo: str
    seconds: float


def cache_directory() -> Path:
    """Where tuning results and compiled kernels are kept. It may not exist, or be writable."""
    if chosen := os.environ.get("PLUGDNN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return _usual_directory(os.environ.get("XDG_CACHE_HOME"), os.environ.get("HOME"))


@lru_cache(maxsize=1)  # A model asks for each new set of sizes.
def _usual_directory(*variables: str | None) -> Path:
    import platformdirs

    try:
        return platformdirs.user_cache_path("plugdnn")
    except RuntimeError:  # A container's user may have no home. Nothing can be made in here.
        return Path(os.devnull, "plugdnn")


def tuning_file() -> Path:
    return _file_in(cache_directory())


@lru_cache(maxsize=1)
def _file_in(directory: Path) -> Path:
    return directory / f"tuning-v{FORMAT_VERSION}.sqlite"


def tuning_versions() -> str:
    """The core's and the plugins' versions, as the results that apply here state them."""
    return " ".join(sorted(f"{p.name}={p.version}" for p in registry().plugins if not p.error))


def results_for(key: tuple[str, str, str, str]) -> list[TuningResult] | None:
    """The result with this device, versions, options and problem, if the file can be read."""
    return _read(f"WHERE {_KEY}", key)


def tuned_operators(device: str, versions: str) -> set[str] | None:
    """Those that have any result with this device and these versions, if the file can be read."""
    one_each = "WHERE device = ? AND versions = ? GROUP BY substr(problem, 1, instr(problem, '('))"
    found = _read(one_each, (device, versions))
    return None if found is None else {each.problem.partition("(")[0] for each in found}


@delaying_fork()
def _read(clause: str, parameters: tuple[str, ...] = ()) -> list[TuningResult] | None:
    """None if there is no file, or it is damaged or stays locked."""
    path = tuning_file()
    if not os.path.exists(path):
        return None
    import sqlite3

    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS)) as database:
            rows = database.execute(f"{_SELECT} {clause}", parameters).fetchall()
    except (sqlite3.Error, UnicodeError):  # A message about damage may quote damaged bytes.
        return None
    # SQLite keeps no checksums, so damage may also show as a value of another type.
    return [TuningResult(*row) for row in rows if tuple(map(type, row)) == _TYPES]


def tuning_results() -> list[TuningResult]:
    """All that is stored, for every device."""
    return _read("ORDER BY 1, 2, 4, 3") or []


@delaying_fork()
def store_tuning_results(results: list[TuningResult]) -> bool:
    """Add results, all or none, replacing any with the same key. Returns whether that worked."""
    import sqlite3

    path = tuning_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not _write(path, results):
            with exclusively(path.parent):  # Another writer may have mended it in the meantime.
                if not _write(path, results):
                    path.replace(path.with_suffix(".damaged"))
                    return _write(path, results)
    except (OSError, sqlite3.Error):  # read-only, full or locked
        return False
    finally:
        for listener in listeners:
            listener()
    return True


def _write(path: Path, results: list[TuningResult]) -> bool:
    """False if the file is damaged, or holds a table that is not ours."""
    import sqlite3

    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_WAIT_SECONDS)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            database.execute(_SCHEMA)
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            database.executemany("REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?)", results)
    except UnicodeDecodeError:  # A message about damage may quote damaged bytes.
        return False
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "") not in _DAMAGE:
            raise
        return False
    return True


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Wait until no other thread or process holds this file or folder. Death releases it."""
    import fcntl

    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        os.close(descriptor)
