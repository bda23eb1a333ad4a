"""examples/quickstart.py, which `make run` runs, with timm's real weights."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "quickstart.py"


def quickstart(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


def test_an_int8_model_names_the_photos():
    done = quickstart()
    assert done.returncode == 0, done.stderr
    # The error is near the tolerance, so another CPU's rounding may leave the stem in float.
    (share,) = re.findall(r"([\d.]+)% of their multiply-adds are int8", done.stdout)
    assert float(share) > 90
    assert re.findall(r"\.png: (.*) \(", done.stdout) == ["Egyptian cat", "espresso", "moped"]


def test_a_bad_photo_gets_one_line_before_any_download(tmp_path):
    (notes := tmp_path / "notes.jpg").write_text("not a photo")
    done = quickstart(notes)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and str(notes) in line and not done.stdout
