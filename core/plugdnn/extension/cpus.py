"""The CPUs that this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import re
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_OPENMP_RUNTIME = re.compile(rb"/.*/lib(?:gomp|omp|iomp5)\b[^/\n]*$", re.MULTILINE)


def usable_cpus() -> frozenset[int]:
    """This thread's CPUs or, if OpenMP has bound it to one of its places, those of all places.

    A new thread inherits that binding, so a plugin's workers should be given these CPUs.
    """
    if not hasattr(os, "sched_getaffinity"):
        return frozenset(range(os.cpu_count() or 1))
    own = frozenset(os.sched_getaffinity(0))
    return _before_binding(own) if any(map(os.environ.get, _BINDING_VARIABLES)) else own


@lru_cache(maxsize=64)
def _before_binding(own: frozenset[int]) -> frozenset[int]:
    """A runtime binds the thread that loads it. Only its places still show what was allowed."""
    cpus = own
    with suppress(OSError):
        for path in set(_OPENMP_RUNTIME.findall(Path("/proc/self/maps").read_bytes())):
            if own in (places := _places(os.fsdecode(path))):
                cpus = cpus.union(*places)
        os.sched_setaffinity(0, own)  # LLVM's runtime binds the thread that first asks.
    return cpus


def _places(path: str) -> list[frozenset[int]]:
    places = []
    with suppress(OSError, AttributeError):  # It has been deleted, or is older than OpenMP 4.5.
        runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(runtime.omp_get_num_places()):
            cpus = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
            runtime.omp_get_place_proc_ids(place, cpus)
            places.append(frozenset(cpus))
    return places


@cache
def cpu_quota() -> int | None:
    """A container's share of CPU time, in CPUs. More threads spend it waiting for one another."""
    try:
        microseconds, period = map(int, _QUOTA_FILE.read_text().split())
    except (OSError, ValueError):  # It is not in a container, or the quota is "max".
        return None
    return math.ceil(microseconds / period)
