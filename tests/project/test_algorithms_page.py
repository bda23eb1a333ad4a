import runpy
from pathlib import Path

import pytest

import plugdnn as dnn


def test_the_page_lists_what_is_registered():
    if missing := {"arm", "cuda", "onednn_like"} - {plugin.name for plugin in dnn.plugins()}:
        pytest.skip(f"the page covers plugins that are not installed: {', '.join(missing)}")
    script = runpy.run_path(Path(__file__).parents[2] / "docs" / "list_algorithms.py")
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run `make docs`"
