"""The files that the command writes, and the names in those that it reads."""

import json
import os
import resource
import subprocess
import sys
import xml.dom.minidom
from contextlib import contextmanager

import pytest

from plugdnn.cli import cache, output

LAYER = "mb1ic8oc8ih8kh1"
NAME = "a\x1b[2J\x07\x9b[red]$\\frac$<b>&"
SHOWN = r"a\x1b[2J\x07\x9b[red]$\frac$<b>&"


@contextmanager
def full_disk():
    """Python ignores SIGXFSZ, so a write past this limit raises."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (256, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def exported(plugdnn, tmp_path):
    plugdnn("tune", LAYER)
    plugdnn("cache", "export", path := tmp_path / "tuned.json")
    return path


@pytest.fixture
def named(tmp_path):
    (path := tmp_path / "shapes").write_text(f'{LAYER}n"{NAME}"', encoding="utf-8")
    return path


def test_a_failed_export_leaves_the_earlier_one(plugdnn, exported):
    before = exported.read_bytes()
    with full_disk():
        outcome = plugdnn("cache", "export", exported)
    assert outcome.status == 2 and exported.name in outcome.err
    assert exported.read_bytes() == before


@pytest.mark.parametrize("suffix", ["png", "SVG", "pdf"])
def test_a_failed_plot_leaves_the_earlier_one(plugdnn, tmp_path, suffix):
    plot = tmp_path / f"times.{suffix}"
    assert plugdnn("bench", LAYER, "--plot", plot).status == 0
    before = plot.read_bytes()
    assert suffix.lower().encode() in before[:200].lower()
    with full_disk():
        assert plugdnn("bench", LAYER, "--plot", plot).status == 2
    assert plot.read_bytes() == before


@pytest.mark.parametrize("verb", ["explain", "check", "bench", "tune"])
def test_names_stay_text_in_tables_and_progress(plugdnn, named, verb, monkeypatch):
    monkeypatch.setattr(output, "_QUIET_SECONDS", -1)
    outcome = plugdnn(verb, named)
    assert SHOWN in outcome.out and SHOWN in outcome.err
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_a_name_that_the_locale_cannot_show_is_escaped(named):
    named.write_text(f"{LAYER}né", encoding="utf-8")
    command = [sys.executable, "-m", "plugdnn", "explain", named]
    shown = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert shown.startswith(rb"\xe9: ")


def test_names_stay_text_in_errors_and_warnings(plugdnn, named):
    named.write_text(f"--{NAME} {named.read_text('utf-8')}", encoding="utf-8")
    outcome = plugdnn("explain", named, "--layout", "NQ")
    assert outcome.status == 2 and outcome.err.count(SHOWN) == 2


def test_names_stay_text_in_plots_and_whole_in_json(plugdnn, named, tmp_path):
    outcome = plugdnn("bench", named, "--json", "--plot", plot := tmp_path / "times.svg")
    assert outcome.json["results"][0]["layer"] == NAME
    texts = xml.dom.minidom.parse(str(plot)).getElementsByTagName("text")
    assert SHOWN in [text.firstChild.nodeValue for text in texts]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"device": "Another CPU"}, "will not apply here: they are for Another CPU"),
        ({"versions": "builtin=0.0"}, "will not apply here: they are for builtin=0.0"),
        ({"options": "exact=True threads=999"}, "apply only with threads=999"),
    ],
)
def test_an_import_says_which_results_will_not_apply(plugdnn, exported, change, warning):
    document = json.loads(exported.read_text())
    document["results"][0] |= change
    exported.write_text(json.dumps(document))
    outcome = plugdnn("cache", "import", exported)
    assert outcome.status == 0
    expected = f"warning: 1 of {len(document['results'])} results {warning}"
    assert outcome.err.startswith(expected) if warning else not outcome.err


def test_an_import_has_a_size_limit(plugdnn, exported, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 100)
    outcome = plugdnn("cache", "import", exported)
    assert outcome.status == 2 and "is over" in outcome.err
