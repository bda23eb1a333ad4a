"""The picture that `plugdnn bench --plot` draws."""

from __future__ import annotations

from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any

import plugdnn as dnn
from plugdnn.backend import printable, replacing
from plugdnn.extras import require

require("matplotlib", "--plot")
import matplotlib
from matplotlib.figure import Figure

_FORMATS = (".png", ".svg", ".pdf")
_BAR_INCHES = 0.17
_GAP = 0.6  # between layers, in bars
_MOST_INCHES = 200
_LONGEST_LABEL = 80
# Layer names are the user's text, in which $ is no formula.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}


def check_writable(path: Path) -> None:
    """Called before the timing, so that a slip of the pen does not waste it."""
    if path.suffix.lower() not in _FORMATS:
        raise dnn.ArgumentError(f"--plot writes {', '.join(_FORMATS)} files; got {str(path)!r}.")
    if not path.parent.is_dir():
        raise dnn.ArgumentError(f"--plot: there is no folder {path.parent}. Create it first.")


def draw(records: list[dict[str, Any]], hardware: str, path: Path) -> None:
    """A group of bars for each layer, one for each dtype and algorithm, labelled with its time."""
    series = defaultdict(list)
    ticks, names, position = [], [], 0.0
    timed = (record for record in records if record["status"] == "ok")
    for (name, _), group in groupby(timed, lambda record: (record["layer"], record["problem"])):
        first = position
        for record in group:
            series[f"{record['dtype']} {record['series']}"].append((position, record))
            position += 1
        ticks.append((first + position - 1) / 2)
        names.append(_label(name))
        position += _GAP

    with matplotlib.rc_context(_PLAIN_TEXT):
        height = min(1.8 + (position + len(series) / 2) * _BAR_INCHES, _MOST_INCHES)
        figure = Figure(figsize=(10, height), layout="constrained")
        axes = figure.subplots()
        palette = "tab10" if len(series) <= 10 else "tab20"
        axes.set_prop_cycle(color=matplotlib.color_sequences[palette])
        for label, bars in series.items():
            rates = [r["operations"] / r["seconds"] / 1e9 for _, r in bars]
            drawn = axes.barh([at for at, _ in bars], rates, 0.9, label=printable(label))
            times = [f"{1e6 * r['seconds']:.1f} us" for _, r in bars]
            axes.bar_label(drawn, times, padding=3, fontsize=7)
        axes.set_yticks(ticks, names, fontsize=8)
        axes.set(xlabel="GOP/s (longer is faster)", title=hardware, ylim=(position - _GAP, -1))
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        with replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower())


def _label(name: str) -> str:
    """A long name would leave no room for the bars. Its end tells layers apart."""
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else f"...{text[-_LONGEST_LABEL:]}"
