"""The bar chart in which the reports show each network's speed over a rival's."""

from collections.abc import Mapping
from pathlib import Path

_GROUP_HEIGHT = 0.8


def plot_ratios(series: Mapping[str, Mapping[str, float]], title: str, path: Path) -> None:
    """`series` has the ratios by label, and then by network. A bar that ends before 1 is a loss."""
    from matplotlib import pyplot

    names = list(dict.fromkeys(name for ratios in series.values() for name in ratios))
    height = _GROUP_HEIGHT / len(series)
    figure, panel = pyplot.subplots(figsize=(8, 1.5 + 0.45 * len(names)), layout="constrained")
    for index, (label, ratios) in enumerate(series.items()):
        shift = (index + 0.5) * height - _GROUP_HEIGHT / 2
        places = [names.index(name) + shift for name in ratios]
        bars = panel.barh(places, list(ratios.values()), height, label=label)
        panel.bar_label(bars, fmt="%.2f", padding=2)
    panel.axvline(1, color="k", linewidth=1)
    panel.set_yticks(range(len(names)), names)
    panel.set(title=title)
    panel.margins(x=0.08)
    panel.invert_yaxis()
    panel.legend()
    figure.savefig(path, facecolor="white")
