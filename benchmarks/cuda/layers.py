"""Convolution layers on a GPU, beside the best cuDNN plan for each. Needs nvidia-cudnn-frontend.

    python benchmarks/cuda/layers.py RESULTS.jsonl [SUITE ...]

A suite is LAYERS:DTYPE:BATCH, then any of backward_data, backward_weights, residual, variants
(time all that plugdnn offers) and alone (no rival). report.py makes tables of the results.
"""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import rivals
import torch
from timing import TORCH, captured, ceilings, microseconds, start, turn
from torch import Tensor

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.workloads import Layer

SUITES = (
    *(
        f"resnet50:{dtype}:{batch}"
        for dtype in ("int8", "float16", "bfloat16")
        for batch in (64, 1)
    ),
    *(f"{layers}:{dtype}:64" for layers in ("stem", "resnext") for dtype in ("int8", "float16")),
    *("resnet50:tf32:64", "resnet50:float32:64"),
    *("resnet50:float16:64:backward_data", "resnet50:float16:64:backward_weights"),
    *("resnet50:uint8:64:alone", "resnet50:int4:64:alone", "resnet50:int8:64:residual:alone"),
    *("resnet50:float8:64", "vae:float8:0", "vae:int8:0"),
    *("others:int8:0:variants", "others:float16:0:variants"),
)
# Shapes of other networks, with batches and channels that the offline autotuner does not sample.
OTHERS = (
    "mb24ic64oc128ih112kh3ph1", "mb12ic256oc256ih52kh3ph1", "mb6ic512oc512ih26kh3ph1",
    "mb48ic288oc384ih35kh3sh2", "mb40ic768oc192ih17kh1", "mb40ic160oc192ih17iw17kh1kw7ph0pw3",
    "mb50ic80oc192ih73kh3", "mb33ic448oc384ih9kh3ph1", "mb3ic128oc256ih80kh3sh2ph1",
    "mb5ic640oc320ih24kh3ph1", "mb96ic576oc160ih13kh1", "mb72ic144oc48ih30kh1",
    "mb20ic384oc1536ih18kh1", "mb7ic1280oc640ih12kh1", "mb1ic224oc224ih60kh3ph1",
    "mb10ic256oc256ih33kh3dh1ph2",
)  # fmt: skip
# The 3x3 layers of Stable Diffusion's VAE decoder, to 512x512.
VAE = (
    "mb4ic512oc512ih64kh3ph1", "mb4ic512oc512ih128kh3ph1", "mb4ic512oc256ih256kh3ph1",
    "mb4ic256oc256ih256kh3ph1", "mb4ic256oc128ih512kh3ph1", "mb4ic128oc128ih512kh3ph1",
)  # fmt: skip
_TYPES = {"tf32": torch.float32, "float32": torch.float32, "float16": torch.float16}
_TYPES |= {"bfloat16": torch.bfloat16, "int8": torch.int8, "uint8": torch.uint8, "int4": torch.int8}
_TYPES["float8"] = torch.float8_e4m3fn
_ERRORS = {"float32": 2e-5, "tf32": 1e-3, "float16": 1e-3, "bfloat16": 8e-3, "float8": 4e-2}
_ROTATED_BYTES, _ZERO_POINT = 150e6, 114


def layers_of(name: str, batch: int) -> list[Layer]:
    if name in ("others", "vae"):
        return workloads.load(OTHERS if name == "others" else VAE)
    stem, *layers, _ = workloads.load("resnet50", batch=batch)
    if name == "resnext":  # 32x4d: ResNet-50's 3x3 layers, twice as wide and in 32 groups
        return [_grouped(layer) for layer in layers if layer.w_shape[2] == 3]
    counts: dict[Layer, int] = {}
    for layer in layers:  # Some differ only in their tail.
        bare = replace(layer, name="", count=1, activation=None, residual=False)
        counts[bare] = counts.get(bare, 0) + layer.count
    return [stem] if name == "stem" else [replace(k, count=n) for k, n in counts.items()]


def _grouped(layer: Layer) -> Layer:
    batch, channels, *space = layer.x_shape
    shapes = (batch, 2 * channels, *space), (2 * channels, channels // 16, 3, 3)
    return replace(layer, x_shape=shapes[0], w_shape=shapes[1], groups=32)


class Bench:
    """One layer's data on the GPU, in enough copies to outgrow the cache."""

    def __init__(self, layer: Layer, dtype: str, flags: list[str]) -> None:
        self.layer, self.dtype, self.kind = layer, dtype, _TYPES[dtype]
        self.direction = next((f for f in flags if f.startswith("backward")), "forward")
        self.has_z = "residual" in flags
        x, w, y = layer.x_shape, layer.w_shape, layer.out_shape
        shapes = {"backward_data": (y, w, x), "backward_weights": (x, y, w)}.get(
            self.direction, (x, w, y)
        )
        self.nbytes = (
            sum(map(math.prod, shapes)) * self.kind.itemsize // (2 if dtype == "int4" else 1)
        )
        copies = min(max(math.ceil(_ROTATED_BYTES / self.nbytes), 2), 20)
        if self.direction != "backward_data" and math.prod(w[2:]) == 1:  # A stride skips pixels.
            self.nbytes -= round(
                math.prod(x) * self.kind.itemsize * (1 - 1 / math.prod(layer.stride))
            )
        self.firsts, self.outs = ([self._random(shapes[i]) for _ in range(copies)] for i in (0, 2))
        moves = self.has_z or self.direction == "backward_weights"
        self.others = [self._random(y) for _ in range(copies * moves)]
        self.w = self._random(w, signed=True)
        terms, levels = math.prod(w[1:]), 8 if dtype == "int4" else 128
        self.scale = (torch.rand(w[0], device="cuda") + 0.5) / (levels * terms**0.5)
        self.bias = self._random((w[0], 1, 1, 1), signed=True).flatten()
        if dtype == "float8":
            self.scale, self.bias = self.scale * levels, self.bias.float()
        elif self.kind.is_floating_point:
            self.w /= terms**0.5
        else:
            self.bias = self.bias.int() * levels

    def _random(self, shape: tuple[int, ...], signed: bool = False) -> Tensor:
        stored = (shape[0], *shape[2:], shape[1])
        if self.kind.is_floating_point:
            return torch.randn(stored, device="cuda").to(self.kind).movedim(-1, 1)
        low, high = (-8, 8) if self.dtype == "int4" else (-128, 128)
        values = torch.randint(low, high, stored, dtype=torch.int8, device="cuda")
        return values.view(torch.int8 if signed else self.kind).movedim(-1, 1)

    def arguments(self, i: int) -> tuple[Tensor, Tensor, Tensor]:
        i %= len(self.firsts)
        second = self.others[i] if self.direction == "backward_weights" else self.w
        return self.firsts[i], second, self.outs[i]

    def expected(self) -> Any:
        """In float64 and without cuDNN. But for the weight gradient, only for the last image."""
        layer, (first, second, out) = self.layer, self.arguments(0)
        window = layer.stride, [before for before, _ in layer.padding], layer.dilation, layer.groups
        zero, grad = _ZERO_POINT * (self.dtype == "uint8"), TORCH.nn.grad
        with torch.backends.cudnn.flags(enabled=False):
            if self.direction == "backward_weights":
                return grad.conv2d_weight(first.double(), out.shape, second.double(), *window)
            first, second = first[-1:].double() - zero, second.double()
            if self.direction == "backward_data":
                return grad.conv2d_input(out[-1:].shape, second, first, *window)
            if self.dtype == "float8":
                second = second * self.scale[:, None, None, None]
            sums = torch.conv2d(first, second, self.bias.double(), *window)
        z = self.others[0][-1:].float() - zero if self.has_z else 0
        if self.kind.is_floating_point:
            return (sums + z).relu()
        highest = {"int4": 7, "int8": 127, "uint8": 255}[self.dtype]
        return ((sums.float() * self.scale[:, None, None] + z).relu().round() + zero).clamp(
            max=highest
        )

    def _tensor(self, values: Tensor, scale: Any = 1.0) -> Any:
        if self.dtype == "float8":
            return dnn.Tensor(values, dtype=dnn.qfloat8_e4m3(scale))
        if self.kind.is_floating_point:
            return values
        if values.dtype == torch.uint8:
            return dnn.Tensor(values, dtype=dnn.quint8(scale, _ZERO_POINT))
        wide = dnn.Tensor(values, dtype=dnn.qint8(scale))
        return dnn.relayout(wide, "NHWC", dtype=dnn.qint4(scale)) if self.dtype == "int4" else wide

    def ours(self, every_variant: bool) -> Iterator[tuple[str, Callable[[int], Any]]]:
        """The default plan first."""
        layer, scale = self.layer, np.array(self.scale.tolist(), np.float32)
        firsts, others, outs = (
            [*map(self._tensor, each)] for each in (self.firsts, self.others, self.outs)
        )
        options = {**layer.parameters, "allow_tf32": self.dtype == "tf32"}
        function, name = (
            dnn.operator("conv" + f"_{self.direction}" * (self.direction != "forward")),
            "z",
        )
        arguments: tuple[Any, ...] = firsts[0], self.w, layer.x_shape
        if self.direction == "backward_weights":
            specs = (
                dnn.Spec(t[0].shape, self.dtype.replace("tf", "float"), "NHWC", "cuda")
                for t in (firsts, others)
            )
            arguments, name = (*specs, layer.w_shape), "dy"
        elif self.direction == "forward":
            arguments = firsts[0], self._tensor(self.w, scale), self.bias
            options |= {"activation": "relu", "z": others[0] if others else None}
        options["out"] = outs[0]
        plans = [function.plan(*arguments, **options)]
        for algo in (
            function.explain(*arguments, **options).ranking[0].variants[1:] if every_variant else ()
        ):
            plans.append(function.plan(*arguments, **options, algo=algo))
        for plan in plans:

            def run(i: int, plan: dnn.Plan = plan) -> Any:
                i %= len(firsts)
                return plan(firsts[i], **({name: others[i]} if others else {}), out=outs[i])

            yield plan.steps[-1] if self.direction == "backward_data" else plan.algo, run

    def theirs(self) -> Iterator[tuple[str, Callable[[int], Any]]]:
        is_int8 = self.dtype == "int8"
        bias = self.bias * self.scale if is_int8 else self.bias
        job = rivals.Job(
            self.layer, self.direction, *self.arguments(0), self.scale, bias, self.dtype == "tf32"
        )
        others = rivals.direct_int8(job) if is_int8 else rivals.pytorch(job)
        for name, run in chain(rivals.graph_plans(job), () if self.dtype == "float8" else others):
            yield f"cudnn {name}", lambda i, run=run: run(*self.arguments(i))  # type: ignore[misc]

    def is_right(self, name: str, run: Callable[[int], Any], expected: Tensor) -> bool:
        self.outs[0].fill_(77)
        result, is_rival = run(0), name.startswith("cudnn")
        got = result if name == "cudnn pytorch" else self.outs[0]
        if self.dtype == "int4":
            got = dnn.relayout(result, "NCHW", dtype=dnn.qint8(1.0)).array
        got = got[-len(expected) :].double()
        if name == "cudnn pytorch" and self.direction == "forward":
            got = (got + self.bias[:, None, None]).relu()
        if not self.kind.is_floating_point:
            return name == "cudnn direct" or bool((got - expected).abs().max() <= is_rival)
        return bool(
            (got - expected).norm() / expected.norm() <= _ERRORS[self.dtype] * (1 + 4 * is_rival)
        )


def measure(task: tuple[str, Layer]) -> dict[str, Any]:
    """Plans are built side by side, but only one process at a time has work on the GPU."""
    suite, layer = task
    _, dtype, _, *flags = suite.split(":")
    with turn():
        bench = Bench(layer, dtype, flags)
        expected = bench.expected()
        torch.cuda.synchronize()
    runs = list(chain(bench.ours("variants" in flags), () if "alone" in flags else bench.theirs()))
    count, graphs, dropped = len(bench.firsts) * math.ceil(10 / len(bench.firsts)), {}, []
    with turn():
        for name, run in runs:
            try:
                if not bench.is_right(name, run, expected):
                    raise RuntimeError("its result is wrong")
                graphs[name] = captured(run, 2)
            except RuntimeError as error:
                if not name.startswith("cudnn"):
                    raise RuntimeError(f"{suite} {layer} {name}") from error
                dropped.append(f"{name}: {error}"[:120])
        # A first look leaves out those of cuDNN's plans that are far behind its best.
        rough = dict(zip(graphs, microseconds(list(graphs.values()), 2), strict=True))
        limit = 1.3 * min((t for name, t in rough.items() if name.startswith("cudnn")), default=0)
        kept = [
            (n, run)
            for n, run in runs
            if n in rough and (rough[n] < limit or not n.startswith("cudnn"))
        ]
        times = microseconds([captured(run, count) for _, run in kept], count)
        graphs.clear()
        row = {
            "suite": suite,
            "gpu": torch.cuda.get_device_name(),
            "cudnn": TORCH.backends.cudnn.version(),
        }
    return row | {
        "x": layer.x_shape, "w": layer.w_shape, "stride": layer.stride, "count": layer.count,
        "bytes": bench.nbytes, "operations": 2 * math.prod(layer.out_shape + layer.w_shape[1:]),
        "times": {name: round(t, 2) for (name, _), t in zip(kept, times, strict=True)},
        "dropped": dropped,
    }  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=argparse.FileType("a"))
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--processes", type=int, default=min(multiprocessing.cpu_count(), 14))
    given, context = parser.parse_args(), multiprocessing.get_context("spawn")
    tasks = [
        (suite, layer)
        for suite in given.suites
        for layer in layers_of(suite.split(":")[0], int(suite.split(":")[2]))
    ]
    start(lock := context.Lock())
    peaks = ceilings()
    with context.Pool(given.processes, start, (lock,)) as pool:
        for row in pool.imap_unordered(measure, tasks):
            print(json.dumps(row | peaks), file=given.results, flush=True)


if __name__ == "__main__":
    main()
