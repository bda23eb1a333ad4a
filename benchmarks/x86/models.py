"""Whole networks at batch 1, beside ONNX Runtime and OpenVINO on the same ONNX files.

    python benchmarks/x86/models.py resnet50.onnx bert.onnx:16 --threads 1 2 >> results.jsonl

A number after the file is the size of every open axis but the batch. In int8, each library
quantises the file itself, on random inputs: this measures speed, and says nothing of accuracy.
Each line of the output is one race. models_report.py makes a table and a plot of them.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import model_rivals
import numpy as np
import onnx
from model_rivals import Feeds, Run
from probes import multiply_adds
from turns import seconds_in_turns

import plugdnn as dnn

_CALIBRATION_BATCHES = 16
_ENTRANTS = ("ours", "ONNX Runtime", "OpenVINO", "control")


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


def _race(network: Network, dtype: str, teams: list[int], seconds: float) -> dict[str, list[float]]:
    """Each entrant's milliseconds, by number of threads. All of them take turns in one race."""
    runs: list[Run] = []
    for threads in teams:
        runs.append(_on_plugdnn(network.ours(dtype), network.feeds, threads))
        runs += model_rivals.runs(network.theirs(dtype), network.feeds, threads)
        runs.append(multiply_adds(threads))
    if dtype == "float32":
        _check(network.name, *runs[:2])
    times = 1e3 * np.reshape(seconds_in_turns(runs, seconds), (len(teams), -1))
    return dict(zip(_ENTRANTS, times.T.round(3).tolist(), strict=True))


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

    with tempfile.TemporaryDirectory() as scratch:
        (cache := arguments.cache or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for network in (Network(argument, cache) for argument in arguments.files):
            for dtype in arguments.dtypes:
                times = _race(network, dtype, arguments.threads, arguments.seconds)
                race = {"name": network.name, "dtype": dtype, "threads": arguments.threads}
                print(json.dumps(race | times), flush=True)


if __name__ == "__main__":
    main()
