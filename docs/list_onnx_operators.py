"""Writes the table of operators in onnx.md from the importer's own."""

import re
from collections import defaultdict
from pathlib import Path

from plugdnn.onnx.operators import IMPORTERS

PAGE = Path(__file__).with_name("onnx.md")
_TITLES = {"microsoft": "ONNX Runtime's `com.microsoft`"}


def page() -> str:
    families = defaultdict(list)
    for (domain, name), function in sorted(IMPORTERS.items()):
        families["microsoft" if domain else function.__module__.rpartition(".")[2]].append(name)
    rows = [
        f"| {_TITLES.get(family, family.capitalize())} | {', '.join(families[family])} |\n"
        for family in sorted(families, key=lambda family: (family in _TITLES, family))
    ]
    table = "".join(["| Family | Operators |\n|-|-|\n", *rows])
    return re.sub(r"(?s)(?<=<!-- operators -->\n).*(?=<!-- end of)", table, PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
