"""The code blocks of the manual.

A comment on the line before a block marks it: `<!-- needs a GPU -->`, `<!-- not run -->`, or
`<!-- file: NAME -->` for the content of a file.
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    mark: str
    language: str
    code: str
    line: int


def blocks(page):
    text = page.read_text()
    return [
        Block(found[1] or "", found[2], found[3], text.count("\n", 0, found.start(3)))
        for found in _BLOCK.finditer(text)
    ]
