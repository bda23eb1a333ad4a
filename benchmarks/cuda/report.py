"""Tables, in Markdown, and a plot of layers.py's results.

python benchmarks/cuda/report.py RESULTS.jsonl [PLOT.png]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

# Peak rates, as multiples of the measured float16 one.
RATES = {"int8": 2, "uint8": 2, "int4": 2, "float8": 2, "tf32": 0.5, "float32": 1 / 12}
BY_LAYER = ("resnet50:int8:64", "resnet50:float16:64", "resnet50:int8:1", "resnet50:float16:1")


class Row(NamedTuple):
    layer: str
    repeats: int
    ours: float
    our_best: float
    cudnn: float
    floor: float


def row_of(result: dict[str, Any]) -> Row:
    times, (outputs, _, height, width) = result["times"], result["w"]
    ours = [time for name, time in times.items() if not name.startswith("cudnn")]
    cudnn = min((time for name, time in times.items() if name.startswith("cudnn")), default=0)
    peak = result["peak_operations"] * RATES.get(result["suite"].split(":")[1], 1)
    floor = max(result["bytes"] / result["peak_bytes"], result["operations"] / peak)
    stride = "/2" * (result["stride"][0] == 2)
    layer = f"{result['x'][2]}², {result['x'][1]}→{outputs}, {height}x{width}{stride}"
    return Row(layer, result["count"], ours[0], min(ours), cudnn, floor)


def print_totals(suites: dict[str, list[Row]]) -> None:
    print("| Suite | plugdnn | cuDNN | Ratio | Worst layer | Share of the floor | Over the best |")
    print("|-|-|-|-|-|-|-|")
    for suite, rows in sorted(suites.items()):
        ours, best, cudnn, floor = (sum(r.repeats * r[i] for r in rows) for i in range(2, 6))  # type: ignore[misc]
        worst = min(row.cudnn / row.ours for row in rows)
        beside = f"{cudnn:.0f} | {cudnn / ours:.2f} | {worst:.2f}" if cudnn else " | | "
        print(f"| {suite} | {ours:.0f} | {beside} | {floor / ours:.0%} | {ours / best - 1:.1%} |")


def print_layers(suites: dict[str, list[Row]]) -> None:
    print("\n| Layer | Count |", " | ".join(BY_LAYER), "|\n|-|-|" + "-|" * len(BY_LAYER))
    for rows in zip(*(suites[suite] for suite in BY_LAYER), strict=True):
        cells = (f"{row.ours:.1f} / {row.cudnn:.1f}" for row in rows)
        print(f"| {rows[0].layer} | {rows[0].repeats} | {' | '.join(cells)} |")


def plot(suites: dict[str, list[Row]], path: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(10, 6.5), sharey=True, layout="constrained")
    for panel, suite in zip(panels, BY_LAYER, strict=False):
        rows, places = suites[suite], range(len(suites[suite]))
        panel.barh([p - 0.2 for p in places], [row.ours for row in rows], 0.4, label="plugdnn")
        theirs = [row.cudnn for row in rows]
        panel.barh([p + 0.2 for p in places], theirs, 0.4, label="best cuDNN", color="0.7")
        panel.plot([row.floor for row in rows], places, "k|", markersize=13, label="floor")
        panel.set_yticks(places, [row.layer for row in rows])
        panel.set(title=f"ResNet-50, {suite.split(':')[1]}, batch 64", xlabel="microseconds")
    panels[0].invert_yaxis()
    panels[0].legend(loc="lower right")
    figure.savefig(path, facecolor="white")


def main() -> None:
    results = map(json.loads, Path(sys.argv[1]).read_text("utf-8").splitlines())
    suites = defaultdict(list)
    for result in sorted(results, key=lambda each: (-each["x"][2], each["w"], each["stride"])):
        suites[result["suite"]].append(row_of(result))
    print_totals(suites)
    if suites.keys() >= set(BY_LAYER):
        print_layers(suites)
    if sys.argv[2:]:
        plot(suites, sys.argv[2])


if __name__ == "__main__":
    main()
