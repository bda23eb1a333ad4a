"""What the machine can do at most, as peak.c measures it."""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

_TURNS = 1 << 22  # some milliseconds, so that waking a thread does not count


@cache
def probes() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peak.c"), f"{folder}/peak.so"
        subprocess.run(["cc", "-O2", "-march=native", "-shared", "-o", built, source], check=True)
        library = ctypes.CDLL(built)
    library.spin.argtypes, library.spin.restype = (ctypes.c_int, ctypes.c_long), ctypes.c_double
    return library


def multiply_adds(threads: int) -> Callable[[], None]:
    """A fixed amount of arithmetic in registers, shared evenly: what more threads can gain."""
    spin, helpers = probes().spin, ThreadPoolExecutor(threads)

    def run() -> None:
        others = [helpers.submit(spin, False, _TURNS // threads) for _ in range(threads - 1)]
        spin(False, _TURNS // threads)
        for other in others:
            other.result()

    return run
