"""Every family of kernels, under compute-sanitizer. Run with -m slow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
PARTS = 7
# Without CuPy's pool each array is an allocation of its own, whose bounds the sanitizer knows.
PROGRAM = """
import sys, cupy, test_conformance as tests
from cuda_support import family_cases
cupy.cuda.set_allocator(None)
part, parts, seed = map(int, sys.argv[1:])
for feature in tests.FEATURES[part::parts]:
    tests.check_descriptor(*feature, seed, cases=1)
for operator in tests.OPERATORS[part::parts]:
    tests.testing.check(f"cuda.{operator}.direct", cases=1, seed=seed)
for name in family_cases.ALGORITHMS[part::parts]:
    family_cases.check(name)
"""


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool, part, seed):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    here = Path(__file__).parent
    path = os.pathsep.join([str(here), str(here.parent), *sys.path])
    # API errors are expected: cuda-python probes the driver, and a launch probes the context.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
    command = [*sanitizer, "--error-exitcode", "1", sys.executable, "-c", PROGRAM]
    result = subprocess.run(
        [*command, str(part), str(PARTS), str(seed)],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-1000:]
    assert " 0 errors" in result.stdout or "(0 errors" in result.stdout
