"""Whole networks at batch 1, beside ONNX Runtime and OpenVINO on the same ONNX files.

    python benchmarks/x86/models.py resnet50.onnx minilm.onnx:16 --threads 1 2

A number after the file is the size of every open axis but the batch. In int8, each library
quantises the file itself, on random inputs: this measures speed, and says nothing of accuracy.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import model_rivals
import numpy as np
import onnx
from model_rivals import Feeds, Run
from turns import seconds_in_turns

import plugdnn as dnn

_CALIBRATION_BATCHES = 16


class Network:
    def __init__(self, argument: str, cache: Path) -> None:
        name, _, length = argument.partition(":")
        self.file, self.name = Path(name), Path(name).stem + f"-{length}" * bool(length)
        self._stem = cache / self.name
        graph, random = onnx.load(name).graph, np.random.default_rng(0)
        self._attends = any(node.op_type == "Softmax" for node in graph.node) and any(
            node.op_type == "MatMul" for node in graph.node
        )
        self._samples = [
            {each.name: _sample(each, int(length or 128), random) for each in graph.input}
            for _ in range(_CALIBRATION_BATCHES)
        ]
        self.feeds = self._samples[0]

    def ours(self, dtype: str) -> Path:
        if dtype == "float32":
            return self.file
        if not (saved := self._stem.with_name(f"{self.name}.safetensors")).exists():
            dnn.quantize(dnn.load(self.file), self._samples, tolerance=None).save(saved)
        return saved

    def theirs(self, dtype: str) -> list[Path]:
        if dtype == "float32":
            return [self.file]
        return model_rivals.int8_files(self.file, self._samples, self._stem, self._attends)


def _sample(given: Any, length: int, random: np.random.Generator) -> Any:
    kind = given.type.tensor_type
    shape = [d.dim_value or (length if axis else 1) for axis, d in enumerate(kind.shape.dim)]
    dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if dtype.kind == "f":
        return random.standard_normal(shape).astype(dtype)
    if "mask" in given.name or "type" in given.name:
        return np.full(shape, "mask" in given.name, dtype)
    return random.integers(1000, 20000, shape, dtype)


def _on_plugdnn(file: Path, feeds: Feeds, threads: int) -> Run:
    with dnn.options(threads=threads):
        return partial(dnn.load(file).run, feeds)


def _check(name: str, ours: Run, theirs: Run) -> None:
    for found, expected in zip(ours().values(), theirs(), strict=True):
        if np.linalg.norm(found - expected) > 1e-3 * np.linalg.norm(expected):
            raise SystemExit(f"{name}: the float32 results differ from ONNX Runtime's")


def _race(network: Network, dtype: str, teams: list[int], seconds: float) -> Any:
    """Milliseconds, by number of threads and by library. All of them take turns in one race."""
    runs: list[Run] = []
    for threads in teams:
        runs.append(_on_plugdnn(network.ours(dtype), network.feeds, threads))
        runs += model_rivals.runs(network.theirs(dtype), network.feeds, threads)
    if dtype == "float32":
        _check(network.name, *runs[:2])
    return 1e3 * np.reshape(seconds_in_turns(runs, seconds), (len(teams), -1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", metavar="FILE[:LENGTH]")
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "int8"], default=["float32", "int8"]
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1])
    parser.add_argument(
        "--seconds", type=float, default=5, help="of racing, for each file and dtype"
    )
    parser.add_argument("--cache", type=Path, help="a folder that keeps the quantised models")
    arguments = parser.parse_args()

    print(f"{'':40}{'ours, ms':>10}{'ONNX Runtime':>14}{'OpenVINO':>10}{'ratio':>8}")
    ratios: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        (cache := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for network in (Network(argument, cache) for argument in arguments.files):
            for dtype in arguments.dtypes:
                rows = _race(network, dtype, arguments.threads, arguments.seconds)
                for threads, (ours, first, second) in zip(arguments.threads, rows, strict=True):
                    setting, ratio = f"{dtype} x{threads}", min(first, second) / ours
                    ratios.setdefault(setting, []).append(ratio)
                    times = f"{ours:10.2f}{first:14.2f}{second:10.2f}{ratio:8.2f}"
                    print(f"{network.name:28}{setting:12}{times}", flush=True)
    for setting, each in ratios.items():
        print(f"{'geometric mean':28}{setting:12}{geometric_mean(each):42.2f}")


if __name__ == "__main__":
    main()
