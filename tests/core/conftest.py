from types import SimpleNamespace

import numpy as np
import pytest

from core.toys import PLAIN_CALL_TABLES
from plugdnn import builtin
from plugdnn.backend import hookimpl
from plugdnn.builtin import cpu
from plugdnn.extension import registry, timing
from plugdnn.selection import fallback_warning


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def normal(rng):
    return lambda *shape, dtype=np.float32: rng.standard_normal(shape).astype(dtype)


def forget_plain_calls():
    for table in PLAIN_CALL_TABLES:
        table.clear()


@pytest.fixture
def install(monkeypatch, cache_dir):
    """Leaves only the built-in plugin, and gives a function that adds one with these algorithms."""
    registry.registry()
    fresh = registry.Registry()
    fresh.load("builtin", "1", lambda: builtin)
    monkeypatch.setattr(registry, "_registry", fresh)
    forget_plain_calls()
    monkeypatch.setattr(fallback_warning, "_warned", set())

    def add(*algorithms, name="toy", version="1"):
        plugin = SimpleNamespace(plugdnn_algos=hookimpl(lambda: algorithms))
        fresh.load(name, version, lambda: plugin)
        assert fresh.plugins[-1].error is None
        return algorithms[0]

    yield add
    forget_plain_calls()


@pytest.fixture
def toy_clock(monkeypatch):
    """A toy's delay advances the clock and nothing else does, so no test depends on speed."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    clock = type("Clock", (), {"perf_counter": lambda: now[0], "sleep": sleep})
    monkeypatch.setattr(timing, "time", clock)
    monkeypatch.setattr("core.toys.time", clock)
    monkeypatch.setattr(cpu, "_TIMING_SECONDS", 0)
