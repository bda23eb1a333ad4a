"""The int8 ResNet of examples/resnet.py as one CUDA graph, beside PyTorch's float16 graph.

python benchmarks/cuda/network.py MODEL.npz      (from examples/resnet.py --save; needs timm)
"""

import argparse
import runpy
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import timm
import torch
from timing import TORCH

from plugdnn.backend import median_seconds

ROUNDS, REPLAYS = 7, 10


def our_graph(path: str, batch: int, stream: Any) -> Any:
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet.py"))
    network = example["ResNet"](example["load_int8"](path), "cuda")
    photos = np.random.default_rng(0).integers(0, 256, (batch, 224, 224, 3), np.uint8)
    images = example["normalise"](photos, "cuda")
    with stream:
        expected = network(images).numpy()
        stream.begin_capture()
        logits = network(images)
        graph = stream.end_capture()
        graph.launch(stream)
        np.testing.assert_array_equal(logits.numpy(), expected)
    return lambda: (graph.launch(stream), network, images)


@torch.no_grad()
def their_graph(name: str, batch: int) -> Any:
    """Eager, with each batch norm folded into its convolution."""
    from torch.fx.experimental.optimization import fuse

    torch.backends.cudnn.benchmark = True
    model = fuse(timm.create_model(name).eval()).cuda().half()
    model = TORCH.nn.Module.to(model, memory_format=torch.channels_last)
    x = torch.randn(batch, 224, 224, 3, device="cuda").half().movedim(-1, 1)
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(x)
    return lambda: (TORCH.cuda.CUDAGraph.replay(graph), model, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rival", default="resnet50", help="timm's name for the same network")
    parser.add_argument("--batches", type=int, nargs="+", default=(64, 1))
    given = parser.parse_args()
    print(torch.cuda.get_device_name())
    for batch in given.batches:
        ours = our_graph(given.model, batch, cupy.cuda.Stream(non_blocking=True))
        runs = {"plugdnn int8": ours, "PyTorch float16": their_graph(given.rival, batch)}
        calls, wait = list(runs.values()), torch.cuda.synchronize
        wait()
        medians = median_seconds(calls, rounds=ROUNDS, repeats=REPLAYS, wait=wait)
        for name, seconds in zip(runs, medians, strict=True):
            print(f"batch {batch}, {name}: {1e3 * seconds:.3f} ms, {batch / seconds:,.0f} images/s")


if __name__ == "__main__":
    main()
