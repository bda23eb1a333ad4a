"""The time to plan a layer on a GPU: with a kernel to compile, and with it in the cache on disk."""

import multiprocessing
import os
import tempfile
import time

import numpy as np

import plugdnn as dnn


def planning_seconds() -> float:
    """In a process that has already opened the GPU and planned another layer."""
    for channels, size in ((64, 8), (256, 28)):
        x = dnn.Spec((32, channels, size, size), dnn.float16, "NHWC", "cuda")
        w = dnn.Tensor(np.ones((channels, channels, 3, 3), np.float16)).to("cuda")
        start = time.perf_counter()
        dnn.conv.plan(x, w, padding=1, activation="relu")
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"PLUGDNN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        for kernel in ("new", "cached"):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"with a {kernel} kernel: {1e3 * pool.apply(planning_seconds):.0f} ms")
