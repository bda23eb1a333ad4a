"""The tests in aarch64/, on a CPU of each kind."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

CPUS = ["cortex-a53", "neoverse-n1", "max"]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/arm"]


@pytest.fixture(scope="module")
def suites(request, emulate):
    """The selected CPUs run side by side, since emulation keeps to one core."""
    selected = [item for item in request.session.items if "suites" in item.fixturenames]
    with ThreadPoolExecutor(len(CPUS)) as pool:
        cpus = [item.callspec.params["cpu"] for item in selected]
        yield {cpu: pool.submit(emulate, cpu, *PYTEST) for cpu in cpus}


def assert_passed(result):
    if result.returncode:
        pytest.fail(f"exit status {result.returncode}:\n{result.stdout}", pytrace=False)


@pytest.mark.parametrize("cpu", CPUS)
def test_under_qemu(suites, cpu):
    assert_passed(suites[cpu].result())


@pytest.mark.slow
def test_under_address_sanitizer(emulate):
    """This CPU has every instruction set. Capturing by file would swallow the report."""
    assert_passed(emulate("max", *PYTEST, "--capture=sys", PLUGDNN_ARM_ASAN="1"))


@pytest.mark.skipif(not shutil.which("clang"), reason="needs Clang")
@pytest.mark.parametrize(
    "selection",
    [
        "test_families or test_slices or (seams and igemm) or several_blocks",
        pytest.param("", marks=pytest.mark.slow),
    ],
    ids=["each_family", "all"],
)
def test_built_by_clang(emulate, selection):
    """This CPU runs all three instruction sets."""
    compiler = "clang --target=aarch64-linux-gnu"
    assert_passed(emulate("max", *PYTEST, "-k", selection, PLUGDNN_ARM_CC=compiler))


@pytest.mark.slow
def test_the_slow_ones_under_qemu(emulate):
    assert_passed(emulate("max", *PYTEST, "-m", "slow"))
