import os
import zlib

import pytest

import plugdnn as dnn
from plugdnn import testing
from plugdnn_arm import method

# Emulation is slow, so the usual run is short. A soak multiplies the cases and changes the seeds.
SOAK = int(os.environ.get("PLUGDNN_ARM_SOAK", "1"))


@pytest.fixture(autouse=True)
def threads_for_small_problems(monkeypatch):
    monkeypatch.setattr(method, "_GRAIN", 0)


@pytest.fixture
def conforms(request):
    """Holds an algorithm to the reference, with guard pages. Each CPU draws other cases."""

    def check(algo, cases, threads=3, **domain):
        name = algo.partition(":")[0]
        if reason := next(a.unavailable for a in dnn.algos() if a.name == name):
            pytest.skip(reason)
        seed = zlib.crc32(f"{request.node.name} {os.environ.get('QEMU_CPU')} {SOAK}".encode())
        options = {"threads": threads}
        return testing.check(
            algo, cases=cases * SOAK, seed=seed, guard_pages=True, options=options, **domain
        )

    return check
