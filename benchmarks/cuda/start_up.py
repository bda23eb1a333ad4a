"""How soon a model file gives its first result on a GPU, and the host's time for each later call.

    python benchmarks/cuda/start_up.py FILE [--dtype float16] [--shape 64 3 224 224]

Each figure comes from a new process, in which CUDA has already started. The first has an empty
kernel cache.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

_CALLS = 20  # So few fit in the driver's queue, and the host never waits for the GPU.


def measure(file: Path, dtype: str | None, shape: list[int]) -> tuple[float, list[float]]:
    """Seconds to the first result, and of host time in a warm call, for each round of calls."""
    import cupy

    import plugdnn as dnn

    x, wait = cupy.zeros(shape, "float32"), cupy.cuda.Device().synchronize
    wait()
    start = time.perf_counter()
    model = dnn.load(file, device="cuda", dtype=dtype)
    model(x), wait()
    first, warm = time.perf_counter() - start, []
    for _ in range(50):
        start = time.perf_counter()
        for _ in range(_CALLS):
            model(x)
        warm.append((time.perf_counter() - start) / _CALLS)
        wait()
    return first, warm


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--dtype", help="of the model's float parts")
    parser.add_argument("--shape", type=int, nargs="+", default=[64, 3, 224, 224])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as os.environ["PLUGDNN_CACHE_DIR"]:
        for cache in "empty", "warm":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                first, host = pool.apply(measure, (args.file, args.dtype, args.shape))
            usual, least = 1e6 * statistics.median(host), 1e6 * min(host)
            print(f"{cache} cache: {first:.2f} s, then {usual:.1f} us a call (at best {least:.1f})")


if __name__ == "__main__":
    main()
