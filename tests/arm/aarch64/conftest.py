import os
import zlib

import pytest

import plugdnn as dnn
from plugdnn import testing
from plugdnn_arm import algorithm
from plugdnn_arm.common.operators import base

# Emulation is slow, so the usual run is short. A soak multiplies the cases and changes the seeds.
SOAK = int(os.environ.get("PLUGDNN_ARM_SOAK", "1"))


def skip_if_unavailable(algo):
    if reason := next(a.unavailable for a in dnn.algos() if a.name == algo.partition(":")[0]):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def threads_for_small_problems(monkeypatch):
    monkeypatch.setattr(algorithm, "_GRAIN", 1)
    monkeypatch.setattr(base, "_GRAIN", 1)


@pytest.fixture
def conforms(request):
    """Holds an algorithm to the reference, with guard pages. Each CPU draws other cases."""

    def check(algo, cases, threads=3, **domain):
        skip_if_unavailable(algo)
        seed = zlib.crc32(f"{request.node.name} {os.environ.get('QEMU_CPU')} {SOAK}".encode())
        options = {"threads": threads}
        return testing.check(
            algo, cases=cases * SOAK, seed=seed, guard_pages=True, options=options, **domain
        )

    return check


@pytest.fixture
def holds():
    """Holds all of an algorithm's variants to the reference on one case, with guard pages."""

    def check(algo, case):
        skip_if_unavailable(algo)
        testing.check_case(algo, case, guard_pages=True, options={"threads": 3})

    return check


@pytest.fixture
def labels_of():
    """Every variant that an algorithm offers for a convolution, as `algo=` takes it."""

    def labels(algo, *operands, **arguments):
        skip_if_unavailable(algo)
        return dnn.conv.explain(*operands, **arguments, algo=algo).ranking[0].variants

    return labels
