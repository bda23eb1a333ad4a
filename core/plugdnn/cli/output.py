"""Results go to standard output, as a table or as JSON. Progress goes to standard error."""

from __future__ import annotations

import json
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer

from plugdnn.backend import printable

T = TypeVar("T")
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_QUIET_SECONDS = 2


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_message(kind: str, message: object) -> None:
    """A warning or an error. Its own lines stay, and whatever it quotes stays text."""
    lines = map(printable, f"{kind}: {message}".split("\n"))
    print(*lines, sep="\n", file=sys.stderr)


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], numeric: Collection[str] = ()
) -> None:
    """Never wraps or cuts a cell, so that names can be copied and searched for."""
    lines = [header, *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(line, widths, header, strict=True)
        print("  ".join(c.rjust(w) if h in numeric else c.ljust(w) for c, w, h in cells).rstrip())


@contextmanager
def working(message: str) -> Iterator[None]:
    """For one long task. On a terminal it shows until that ends; in a log, once it proves long."""
    if sys.stderr.isatty():
        for _ in with_progress([message], "", str):
            yield
        return
    timer = threading.Timer(_QUIET_SECONDS, print, [printable(message)], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def with_progress(items: Sequence[T], verb: str, name: Callable[[T], str]) -> Iterator[T]:
    """A bar on a terminal. In a log, a line for each item once the work proves long."""
    if not sys.stderr.isatty():
        start = time.monotonic()
        for number, item in enumerate(items, 1):
            if time.monotonic() - start > _QUIET_SECONDS:
                print(f"{verb} {number}/{len(items)}: {printable(name(item))}", file=sys.stderr)
            yield item
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A refresh thread would disturb the timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as progress:
        task = progress.add_task(verb, total=len(items))
        for done, item in enumerate(items):
            description = f"{verb} {printable(name(item))}"
            progress.update(task, completed=done, description=description, refresh=True)
            yield item
