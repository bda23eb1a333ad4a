"""A table and a plot of what models.py measured.

python benchmarks/cuda/models_report.py results.jsonl [--plot FILE]
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path

from models import NINE  # It puts the folder above on the path.
from ratio_plot import plot_ratios

OURS = ("int8", "float16")
Times = dict[str, dict[str, float]]  # by network, and then by kind


def ratios(times: Times, kind: str) -> dict[str, float]:
    return {
        n: each["rival"] / each[kind] for n, each in times.items() if {"rival", kind} <= each.keys()
    }


def print_table(times: Times) -> None:
    print("| Network | torch.compile, ms | int8, ms | Ratio | float16, ms | Ratio |\n|-|-|-|-|-|-|")
    for name, each in times.items():
        cells = [f"{each['rival']:.2f}" if "rival" in each else ""]
        for kind in OURS:
            ratio = ratios(times, kind).get(name)
            cells += [f"{each[kind]:.2f}" if kind in each else "", f"{ratio:.2f}" if ratio else ""]
        print(f"| {name} | {' | '.join(cells)} |")
    for kind in OURS:
        if nine := [ratio for name, ratio in ratios(times, kind).items() if name in NINE]:
            mean = statistics.geometric_mean(nine)
            print(f"{kind}, over {len(nine)} of the nine: mean {mean:.2f}, worst {min(nine):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Report on whole networks.")
    parser.add_argument("results", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.results.read_text("utf-8").splitlines()]
    times: Times = defaultdict(dict)
    for row in sorted(rows, key=lambda row: (row["name"] not in NINE, row["name"])):
        if "ms" in row:
            times[row["name"]][row["kind"]] = row["ms"]
    print_table(times)
    if args.plot:
        title = f"Speed over torch.compile in float16, {rows[0]['gpu']}"
        plot_ratios({kind: ratios(times, kind) for kind in OURS}, title, args.plot)


if __name__ == "__main__":
    main()
