"""Whole networks as plain calls, beside torch.compile in float16 replayed as a CUDA graph.

    python benchmarks/cuda/models.py results.jsonl [NAME[@BATCH][:KIND] ...]
    python benchmarks/cuda/models_report.py results.jsonl [--plot FILE]

The weights are random, so this measures speed alone. Each network and kind is built in a process of
its own, and when all are ready they take turns to be timed. A KIND is int8, float16 or rival, and
without one all three run. Needs torch, timm and transformers.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.append(str(Path(__file__).parents[1]))

NINE = [
    "resnet50", "mobilenetv3_large_100", "efficientnet_b0", "convnext_tiny", "densenet121",
    "vit_base_patch16_224", "bert", "unet", "vae",
]  # fmt: skip
KINDS = ("int8", "float16", "rival")


def build(name: str, batch: int, kind: str, row: dict[str, Any]) -> Callable[[], Any]:
    """The call to time. Its error against float32 goes into `row`."""
    import networks
    import torch

    import plugdnn.torch

    torch.set_grad_enabled(False)
    model, x = networks.network(name, batch)
    model, x = model.cuda(), x.cuda()
    if order := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim()):
        any_model: Any = model
        model, x = any_model.to(memory_format=order), x.contiguous(memory_format=order)
    expected, half = model(x), x.half() if x.is_floating_point() else x
    torch.cuda.empty_cache()  # Many processes share the GPU.
    run: Any
    if kind == "int8":
        # With random weights, errors say nothing about which layers should stay in float.
        run = plugdnn.torch.quantize(model, [x[:4]], tolerance=None).half()
    elif kind == "float16":
        run = torch.compile(model.half(), backend="plugdnn")
    else:
        torch.backends.cudnn.benchmark = True
        run = torch.compile(model.half())
    row["error"] = float((run(half).float() - expected).norm() / expected.norm())
    row["batch"] = len(x)
    if kind != "rival":
        return lambda: run(half)
    with torch.cuda.stream(stream := torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        run(half), run(half)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        run(half)
    # The graph reads the weights and the input, so the call keeps both alive.
    return lambda: (graph.replay(), run, half)  # type: ignore[func-returns-value]


def measure(spec: str, kind: str, results: Path, ready: Any, turn: Any, deadline: float) -> None:
    import torch

    from plugdnn.backend import median_seconds

    name, _, batch = spec.partition("@")
    row: dict[str, Any] = {"name": spec, "kind": kind, "gpu": torch.cuda.get_device_name()}
    start, call = time.time(), None
    try:
        call = build(name, int(batch or 64), kind, row)
    except Exception:
        row["failed"] = traceback.format_exc()[-1500:]
    torch.cuda.empty_cache()
    row["seconds to build"] = time.time() - start
    with suppress(BrokenBarrierError):
        ready.wait(max(1, deadline - time.time()))
    with turn:
        if call is not None:
            for _ in range(3):
                call()
            wait = torch.cuda.synchronize
            wait()
            row["ms"] = 1e3 * median_seconds([call], rounds=5, repeats=20, wait=wait)[0]
        with results.open("a") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole networks on a GPU.")
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", default=[*NINE, "resnet50@1"])
    parser.add_argument("--seconds", type=int, default=600, help="to wait for the last to be built")
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    given = (each.partition(":") for each in args.names)
    jobs = [(name, kind) for name, _, only in given for kind in KINDS if only in ("", kind)]
    shared = args.results, context.Barrier(len(jobs)), context.Lock(), time.time() + args.seconds
    workers = [context.Process(target=measure, args=(*job, *shared)) for job in jobs]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


if __name__ == "__main__":
    main()
