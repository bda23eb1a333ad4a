"""The manual's Python examples run, a page's blocks in order, and its links lead somewhere."""

import re

import pytest

from core.manual import PAGES, blocks

NEEDS_GPU = "needs a GPU"


def runs():
    for page in PAGES:
        marks = {block.mark for block in blocks(page) if block.language == "python"}
        if "" in marks:
            yield pytest.param(page, {""}, id=page.name)
        if NEEDS_GPU in marks:
            yield pytest.param(page, {"", NEEDS_GPU}, id=f"{page.name}-gpu", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("page", "marks"), list(runs()))
def test_the_examples_run(page, marks, tmp_path, monkeypatch, cache_dir):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if block.language == "python" and block.mark in marks:
            exec(compile("\n" * block.line + block.code, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
    targets = re.findall(r"\]\((?!\w+://)([^)#]+)", prose)
    assert not [target for target in targets if not (page.parent / target).exists()]
