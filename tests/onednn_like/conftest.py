import platform
from functools import cache

import pytest

from onednn_like import builds
from plugdnn_onednn_like.x86 import machine

collect_ignore_glob = [] if platform.machine() == "x86_64" else ["test_x86_*.py"]


@pytest.fixture(scope="session")
def build_of(tmp_path_factory):
    @cache
    def build(name):
        return builds.native(name) or builds.load(
            name, builds.compile_template(name, tmp_path_factory.mktemp(name))
        )

    return build


@pytest.fixture(scope="module", params=machine.INSTRUCTION_SETS)
def isa(request, build_of):
    """Runs a test on each instruction set's kernels."""
    built = build_of(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "current", lambda: built)
        yield request.param
