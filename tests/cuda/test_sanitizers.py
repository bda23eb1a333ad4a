"""Every family of kernels, under compute-sanitizer. Run with -m slow, and -n 16 for a minute."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import plugdnn as dnn
from cuda_support import family_cases, sanitized

OUR_PARTS = 7
PARTS = {f"ours{i}": sanitized.our_samples()[i::OUR_PARTS] for i in range(OUR_PARTS)}
PARTS["vendor"] = [*family_cases.CUDNN, *family_cases.CUBLASLT]
PARTS["turing"] = sanitized.TURING
# racecheck reports hazards inside cuDNN 9.19's own attention kernel.
NOT_OURS_TO_MEND = "racecheck", "attention.cudnn"
MOST_SECONDS = 600  # A kernel that deadlocks must fail the test.


def test_every_algorithm_has_a_sample():
    sampled = {sample for part in PARTS.values() for sample in part}
    sampled |= {f"{feature[0]}.jit" for feature in sanitized.FEATURES}
    sampled.add("im2col.gather")  # a step of im2col_matmul
    names = {algo.name for algo in dnn.algos() if algo.name.startswith("cuda.")}
    assert names <= {f"cuda.{sample}" for sample in sampled}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_clean(tool, part, seed):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    if part == "vendor" and not (find_spec("cudnn") and find_spec("nvmath")):
        pytest.skip("needs the cudnn and cublaslt extras")
    # API errors are expected: cuda-python probes the driver, and a launch probes the context.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
    samples = [name for name in PARTS[part] if (tool, name) != NOT_OURS_TO_MEND]
    program = [sys.executable, "-m", sanitized.__name__, str(seed), *samples]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if part == "turing":
        environment["PLUGDNN_MAX_CAPABILITY"] = "7.5"
    result = subprocess.run(
        [*sanitizer, "--error-exitcode", "1", *program],
        env=environment,
        capture_output=True,
        text=True,
        timeout=MOST_SECONDS,
    )
    print(result.stdout[:6000], result.stderr[-2000:])
    assert result.returncode == 0
    assert result.stdout.count(" took ") == len(samples)
    assert re.search(r"SUMMARY: 0 (errors|hazards)", result.stdout)
