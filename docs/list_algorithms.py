"""Writes algorithms.md from the registry. `make docs` installs every plugin, and runs this."""

from collections import defaultdict
from pathlib import Path

import plugdnn as dnn

PAGE = Path(__file__).with_name("algorithms.md")
HEAD = """\
# Algorithms

<!-- `make docs` writes this page from the registry. -->

A name is `<plugin>.<operator>.<technique>`. Pass one, or a glob, as `algo=`. `plugdnn algos` lists
those that are installed and says which this machine cannot run; `plugdnn explain` ranks them for a
layer.

*Inexact* marks an algorithm whose integer results may be a level off, and *not reproducible* one
whose bits may differ between runs. Neither is chosen unless it is named or the
[options](api.md#options) admit it.
"""
SECTIONS = {
    "cuda": "NVIDIA GPUs, from plugins/cuda.",
    "arm": "ARMv8-A CPUs, from plugins/arm.",
    "onednn_like": "x86-64 CPUs, and inner product on any device, from plugins/onednn_like.",
    "generic": "Wrappers in the core, which turn a problem into others on any device.",
    "reference": "The core's definitions, on the CPU.",
}


def section(prefix: str) -> str:
    """The core repeats each technique for most operators, so those share a row."""
    operators = defaultdict(list)
    for algorithm in dnn.algos():
        plugin, operator, technique = algorithm.name.split(".", 2)
        notes = ["inexact"] * (not algorithm.exact)
        notes += ["not reproducible"] * (not algorithm.reproducible)
        summary = algorithm.summary.replace("|", r"\|") + f" (*{', '.join(notes)}*)" * bool(notes)
        if plugin == prefix:
            operators[technique, summary].append(operator)
    rows = []
    for (technique, summary), names in operators.items():
        if len(names) == 1 or prefix not in ("generic", "reference"):
            rows += [f"| `{prefix}.{name}.{technique}` | {summary} |" for name in names]
        else:
            rows.append(f"| `{prefix}.*.{technique}` | {summary}. For {', '.join(names)} |")
    lines = [f"## {prefix}", "", SECTIONS[prefix], "", "| Algorithm | What it does |", "|-|-|"]
    return "\n".join([*lines, *sorted(rows), ""])


def page() -> str:
    return "\n".join([HEAD, *map(section, SECTIONS)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
