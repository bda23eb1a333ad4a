"""The tests in aarch64/, on a CPU of each kind."""

from concurrent.futures import ThreadPoolExecutor

import pytest

CPUS = ["cortex-a53", "neoverse-n1", "max"]


@pytest.fixture(scope="module")
def suites(request, emulate):
    """The selected CPUs run side by side, since emulation keeps to one core."""
    selected = [item for item in request.session.items if item.module is request.module]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/arm"]
    with ThreadPoolExecutor(len(CPUS)) as pool:
        cpus = [item.callspec.params["cpu"] for item in selected]
        yield {cpu: pool.submit(emulate, cpu, *arguments) for cpu in cpus}


@pytest.mark.parametrize("cpu", CPUS)
def test_under_qemu(suites, cpu):
    result = suites[cpu].result()
    if result.returncode:
        pytest.fail(f"exit status {result.returncode}:\n{result.stdout}", pytrace=False)
