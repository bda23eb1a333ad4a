"""Tables and a plot of what models.py measured. Each figure is the median over its races.

python benchmarks/x86/models_report.py results.jsonl [--plot FILE]
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from ratio_plot import plot_ratios

RIVALS = ("ONNX Runtime", "OpenVINO")
Figures = dict[str, float]


def figures_of(race: dict[str, Any]) -> Figures:
    """Times on the fewest threads of the race, and what the most threads gain over those."""
    ours, control = race["ours"], race["control"]
    rival = np.min([race[name] for name in RIVALS], axis=0)
    figures = {"Ours": ours[0], **{name: race[name][0] for name in RIVALS}}
    figures["Ratio"] = rival[0] / ours[0]
    if len(ours) > 1:
        figures[f"Ratio on {race['threads'][-1]} threads"] = rival[-1] / ours[-1]
        for name, times in ("Our", ours), ("The rival's", rival), ("The control's", control):
            figures[f"{name} gain"] = times[0] / times[-1]
    return figures


def medians(races: list[Figures]) -> Figures:
    return {name: float(np.median([race[name] for race in races])) for name in races[0]}


def print_table(dtype: str, networks: dict[str, Figures]) -> None:
    columns = list(next(iter(networks.values())))
    times, ratios = columns[: 1 + len(RIVALS)], columns[1 + len(RIVALS) :]
    print(f"\n| In {dtype} | {' | '.join(columns)} |\n|-|{'-|' * len(columns)}")
    for name, figures in networks.items():
        cells = [f"{figures[c]:#.3g}".rstrip(".") for c in times]
        cells += [f"{figures[c]:.2f}" for c in ratios]
        print(f"| {name} | {' | '.join(cells)} |")
    means = [f"{geometric_mean(each[c] for each in networks.values()):.2f}" for c in ratios]
    print(f"| Geometric mean |{' |' * len(times)} {' | '.join(means)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Report on whole networks.")
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    races: dict[str, dict[str, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for race in map(json.loads, args.results.read_text("utf-8").splitlines()):
        races[race["dtype"]][race["name"]].append(figures_of(race))
    series = {}
    for dtype, networks in sorted(races.items(), reverse=True):
        print_table(dtype, table := {name: medians(each) for name, each in networks.items()})
        series[dtype] = {name: figures["Ratio"] for name, figures in table.items()}
    if args.plot:
        plot_ratios(series, "Speed over the faster of ONNX Runtime and OpenVINO", args.plot)


if __name__ == "__main__":
    main()
