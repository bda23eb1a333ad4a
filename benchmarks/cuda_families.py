"""The CUDA plugin's other families beside their rivals, at batch 64, as Markdown tables.

    python benchmarks/cuda_families.py [depthwise] [relayout] [int8] [int4] [float32] [float16]

Times are in microseconds. Each algorithm runs its first variant, as it does without tuning.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import cuda_layers
import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.workloads import Layer

BATCH = 64
# Channels, input size, stride, and how often the layer occurs.
MOBILENET_V2 = (
    (32, 112, 1, 1), (96, 112, 2, 1), (144, 56, 1, 1), (144, 56, 2, 1), (192, 28, 1, 2),
    (192, 28, 2, 1), (384, 14, 1, 4), (576, 14, 1, 2), (576, 14, 2, 1), (960, 7, 1, 3),
)  # fmt: skip
LARGE_FILTERS = ((96, 56, 7), (384, 14, 7), (512, 14, 27), (128, 56, 31))  # channels, size, taps
LAYOUTS = ("NCHW", "NHWC", "NCHW4", "NCHW32", "CHWN4")
# An algorithm, or None for the default choice, and the layouts of its data and weights.
DENSE: dict[str, list[tuple[str | None, str, str]]] = {
    "int8": [
        *((name, "NCHW4", "OIHW") for name in ("dp4a_nchw4", "imma_nchw4", None)),
        *((name, "CHWN4", "IHWO4i") for name in ("dp4a_chwn4", "imma_chwn4", None)),
        *((f"imma_chwn4_{name}", "CHWN4", "OIHW") for name in ("reorder_filter", "unroll_width")),
        *((name, "NCHW32", "OIHW") for name in ("imma_nchw32", None)),
        *((name, "NHWC", "OHWI") for name in ("im2col_matmul_int8", "cudnn_fused", None)),
    ],
    "int4": [(name, "NCHW8", "OIHW") for name in ("wmma_uint4", None)],
    "float32": [
        (name, "NCHW", "OIHW") for name in ("inplace_matmul", "im2col_matmul", "cudnn_fused", None)
    ],
    "float16": [(name, "NCHW", "OIHW") for name in ("im2col_matmul", "cudnn", "cudnn_fused", None)],
}
_ROTATED_BYTES = 150e6
_turn: Any = None


class Contender(NamedTuple):
    name: str
    run: Callable[[int], Any]  # on that copy of the data
    is_right: Callable[[], bool]


class Row(NamedTuple):
    table: str
    label: str
    repeats: int
    times: dict[str, float]


def _copies(nbytes: int) -> int:
    return min(max(math.ceil(_ROTATED_BYTES / nbytes), 2), 12)


def _timed(contenders: list[Contender], copies: int) -> dict[str, float]:
    """A contender's time is that of the fastest with its name. Only a rival may be wrong."""
    with _turn:
        kept = []
        for each in contenders:
            if each.is_right():
                kept.append(each)
            elif not each.name.startswith(("cuDNN", "PyTorch")):
                raise ArithmeticError(f"{each.name} gave a wrong result")
        count = max(copies, 4)
        graphs = [cuda_layers._captured(each.run, count) for each in kept]
        times: dict[str, float] = {}
        for each, time in zip(kept, cuda_layers._microseconds(graphs, count), strict=True):
            times[each.name] = min(time, times.get(each.name, math.inf))
    return times


def _close(got: Tensor, expected: Tensor, levels: int = 0) -> bool:
    gaps = got.double() - expected.double()
    if not got.is_floating_point():
        return bool(gaps.abs().max() <= levels)
    return bool(gaps.norm() <= (1e-3 if got.itemsize == 2 else 2e-5) * expected.double().norm())


def _values(tensor: dnn.Tensor) -> Tensor:
    dtype = tensor.dtype.stored_as(tensor.dtype.name.replace("int4", "int8"))
    values: Tensor = dnn.relayout(tensor, "NCHW", dtype=dtype).array
    return values


def _ours(name: str, plan: dnn.Plan, expected: Tensor, **inputs: list[dnn.Tensor]) -> Contender:
    """`expected` may be only the end of the batch."""
    calls = [dict(zip(inputs, each, strict=True)) for each in zip(*inputs.values(), strict=True)]
    with _turn:
        outs = [plan(**call) for call in calls]
        right = _close(_values(outs[0])[-len(expected) :], expected, levels="cudnn" in plan.algo)
    return Contender(
        name, lambda i: plan(**calls[i % len(calls)], out=outs[i % len(outs)]), lambda: right
    )


def _placed(values: list[Tensor], layout: str, dtype: Any = None) -> list[dnn.Tensor]:
    with _turn:
        return [dnn.relayout(dnn.Tensor(each, dtype=dtype), layout) for each in values]


def _random(shape: tuple[int, ...], dtype: torch.dtype, copies: int) -> list[Tensor]:
    with _turn:
        values = torch.empty((copies, *shape), dtype=dtype, device="cuda")
        return list(values.normal_() if dtype.is_floating_point else values.random_(-128, 128))


def depthwise(table: str, channels: int, size: int, taps: int, stride: int, repeats: int) -> Row:
    """float16 with no bias or activation, which PyTorch would run as further kernels."""
    shape, window = (BATCH, channels, size, size), (stride, taps // 2, 1, channels)
    parameters = {"stride": stride, "padding": taps // 2, "groups": channels}
    copies, contenders = _copies(4 * math.prod(shape)), []
    xs, (w,) = (
        _random(shape, torch.float16, copies),
        _random((channels, 1, taps, taps), torch.float16, 1),
    )
    with _turn, torch.backends.cudnn.flags(enabled=False):
        expected = torch.conv2d(xs[0][-1:].double(), w.double(), None, *window)

    def rival(tensors: list[Tensor], i: int) -> Tensor:
        return torch.conv2d(tensors[i % copies], tensors[-1], None, *window)

    def rival_is_right(tensors: list[Tensor]) -> bool:
        return _close(rival(tensors, 0)[-1:], expected)

    for layout, order in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
        placed = _placed(xs, layout)
        with _turn:
            theirs = [each.contiguous(memory_format=order) for each in (*xs, w)]
        run = partial(rival, theirs)
        contenders.append(Contender("PyTorch", run, partial(rival_is_right, theirs)))
        contenders.append(
            _ours(layout, dnn.conv.plan(placed[0], w, **parameters), expected, x=placed)
        )
    if taps == 3:
        bytes_, (filters,) = _random(shape, torch.int8, copies), _random(w.shape, torch.int8, 1)
        with _turn, torch.backends.cudnn.flags(enabled=False):
            sums = torch.conv2d(bytes_[0][-1:].double(), filters.double(), None, *window)
        placed, weights = (
            _placed(bytes_, "NHWC", dnn.qint8(1)),
            dnn.Tensor(filters, dtype=dnn.qint8(1)),
        )
        plan = dnn.conv.plan(placed[0], weights, **parameters, out_dtype=dnn.qint8(128))
        contenders.append(_ours("int8 NHWC", plan, (sums / 128).round().clamp(-128, 127), x=placed))
    label = f"{taps}x{taps}, {channels} channels, {size}x{size}" + ", stride 2" * (stride == 2)
    return Row(table, label, repeats, _timed(contenders, copies))


def relayout(source: str, target: str) -> Row:
    def copy(tensors: list[Tensor], i: int) -> Tensor:
        return tensors[2 + i % 2].copy_(tensors[i % 2])

    times: dict[str, float] = {}
    for dtype in (torch.int8, torch.float16, torch.float32):
        xs, name = _random((BATCH, 256, 56, 56), dtype, 4), f"{dtype.itemsize} B"
        placed = _placed(xs[:2], source)
        ours = _ours(name, dnn.relayout.plan(placed[0], target), xs[0][-1:], x=placed)
        times |= _timed([ours, Contender(f"copy {name}", partial(copy, xs), lambda: True)], 2)
    return Row("relayout of 64x256x56x56", f"{source} to {target}", 1, times)


def dense(dtype: str, layer: Layer) -> Row:
    """With bias and ReLU. The rival is the best of cuDNN's plans, over NHWC."""
    with _turn:
        bench = cuda_layers.Bench(layer, dtype, [])
        expected = bench.expected()
    contenders = []
    for algo, layout, w_layout in DENSE[dtype]:
        with _turn:
            xs = [dnn.relayout(dnn.Tensor(bench._tensor(x)), layout) for x in bench.firsts]
            w = dnn.relayout(dnn.Tensor(bench._tensor(bench.w, bench.scale.tolist())), w_layout)
        options = {"activation": "relu", "out_dtype": xs[0].dtype, "out_layout": layout}
        with suppress(dnn.NoAlgorithmError):  # Its column is then left empty.
            plan = dnn.conv.plan(
                xs[0],
                w,
                bench.bias,
                **layer.parameters,
                **options,
                algo=algo and f"cuda.conv.{algo}",
            )
            contenders.append(_ours(algo or f"default {layout}", plan, expected, x=xs))
    for name, run in bench.theirs() if dtype == "int8" else ():
        contenders.append(Contender("cuDNN", run, partial(bench.is_right, name, run, expected)))
    label = f"{layer.w_shape[2]}x{layer.w_shape[3]}, {layer.w_shape[1]} to {layer.w_shape[0]}"
    label += f", {layer.x_shape[2]}x{layer.x_shape[3]}" + ", stride 2" * (max(layer.stride) == 2)
    return Row(f"ResNet-50 in {dtype}", label, layer.count, _timed(contenders, len(bench.firsts)))


def tasks(suite: str) -> Iterator[Callable[[], Row]]:
    if suite == "depthwise":
        for channels, size, stride, repeats in MOBILENET_V2:
            yield partial(depthwise, "MobileNetV2", channels, size, 3, stride, repeats)
        yield from (partial(depthwise, "large filters", *shape, 1, 1) for shape in LARGE_FILTERS)
    elif suite == "relayout":
        yield from (partial(relayout, *pair) for pair in permutations(LAYOUTS, 2))
    else:
        yield from (
            partial(dense, suite, layer) for layer in cuda_layers.layers_of("resnet50", BATCH)
        )


def _start(lock: Any) -> None:
    global _turn
    _turn = lock
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


def _run(task: Callable[[], Row]) -> Row:
    return task()


def print_table(rows: list[Row]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row.times))
    print(f"\n| {rows[0].table} | {' | '.join(names)} |\n|{'-|' * (len(names) + 1)}")
    totals = {
        name: sum(row.repeats * row.times.get(name, math.nan) for row in rows) for name in names
    }
    for label, times in (*((row.label, row.times) for row in rows), ("all, with repeats", totals)):
        cells = (f"{times.get(name, math.nan):.1f}".replace("nan", "") for name in names)
        print(f"| {label} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=["depthwise", "relayout", *DENSE])
    parser.add_argument("--processes", type=int, default=min(multiprocessing.cpu_count(), 14))
    given, context = parser.parse_args(), multiprocessing.get_context("spawn")
    # Plans are built side by side, but only one process at a time has work on the GPU.
    with context.Pool(given.processes, _start, (context.Lock(),)) as pool:
        rows = pool.map(_run, [task for suite in given.suites for task in tasks(suite)], 1)
    print(torch.cuda.get_device_name())
    for table in dict.fromkeys(row.table for row in rows):
        print_table([row for row in rows if row.table == table])


if __name__ == "__main__":
    main()
