"""The CUDA plugin's other families beside their rivals, at batch 64, as Markdown tables.

    python benchmarks/cuda/families.py [depthwise] [relayout] [families] [gradients] [imma]

Times are in microseconds. Each algorithm runs its first variant, as it does without tuning.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby, permutations, product
from typing import Any, NamedTuple

import layers
import timing
import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.workloads import Layer

BATCH = 64
SUITES = ("depthwise", "relayout", "families", "gradients", "imma")
# Channels, input size, stride, and how often the layer occurs.
MOBILENET_V2 = (
    (32, 112, 1, 1), (96, 112, 2, 1), (144, 56, 1, 1), (144, 56, 2, 1), (192, 28, 1, 2),
    (192, 28, 2, 1), (384, 14, 1, 4), (576, 14, 1, 2), (576, 14, 2, 1), (960, 7, 1, 3),
)  # fmt: skip
# Channels, input size and taps: ConvNeXt's four layers, then RepLKNet's.
LARGE_FILTERS = ((96, 56, 7), (192, 28, 7), (384, 14, 7), (768, 7, 7), (512, 14, 27), (128, 56, 31))
LAYOUTS = ("NCHW", "NHWC", "NCHW4", "NCHW32", "CHWN4")
THREE_LAYERS = ("mb64ic64oc256ih56kh1", "mb64ic1024oc256ih14kh1", "mb64ic256oc256ih14kh3ph1")
THREE_DEPTHWISE = (
    "g384mb64ic384oc384ih14kh3ph1", "g96mb64ic96oc96ih56kh7ph3", "g512mb64ic512oc512ih14kh27ph13"
)  # fmt: skip
CONVERTED = "generic.conv.relayout:cuda.conv.jit"
# A dtype, the layouts of the data and the weights, and what runs on them.
FAMILIES = (
    ("int8", "NCHW4", "OIHW", ("dp4a_nchw4", "imma_nchw4", CONVERTED)),
    ("int8", "CHWN4", "IHWO4i", ("dp4a_chwn4", "imma_chwn4", CONVERTED)),
    ("int8", "CHWN4", "OIHW", ("imma_chwn4_reorder_filter", "imma_chwn4_unroll_width")),
    ("int8", "NCHW32", "OIHW", ("imma_nchw32", CONVERTED)),
    ("int8", "NHWC", "OHWI", ("im2col_matmul_int8", "cudnn_fused", "jit")),
    ("int4", "NCHW8", "OIHW", ("wmma_uint4", CONVERTED)),
    *(
        (dtype, "NCHW", "OIHW", (*own, "batched_matmul", "im2col_matmul", "cudnn_fused", CONVERTED))
        for dtype, own in (("float32", ("inplace_matmul", "cudnn_fft")), ("float16", ()))
    ),
    ("float16", "NHWC", "OHWI", ("cudnn", "cudnn_fused", "jit")),
)
DEPTHWISE_FAMILIES = (
    ("float16", "NCHW", "OIHW", ("chanwise", "chanwise_small", "chanwise_large")),
    ("float16", "NHWC", "OIHW", ("chanwise", "chanwise_large", "chanwise_diagonal")),
    ("bfloat16", "NCHW", "OIHW", ("chanwise_small", "chanwise_large")),
    ("bfloat16", "NHWC", "OIHW", ("chanwise_diagonal",)),
    ("float32", "NCHW", "OIHW", ("chanwise", "chanwise_small", "chanwise_large")),
    ("float32", "NHWC", "OIHW", ("chanwise", "chanwise_large")),
    *(("int8", layout, "OIHW", ("chanwise_int8",)) for layout in ("NCHW", "NHWC")),
)
_ERRORS = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_ROTATED_BYTES = 150e6
_turn: Any = None
_everyone: Any = None


class Contender(NamedTuple):
    row: str
    column: str
    run: Callable[[int], Any]  # on that copy of the data
    is_right: bool


class Heat(NamedTuple):
    """Contenders that are timed together. A cell of the table has the fastest of its own."""

    table: str
    contenders: list[Contender]
    copies: int
    repeats: int = 1  # in the table's total


class Time(NamedTuple):
    table: str
    row: str
    column: str
    microseconds: float
    repeats: int


def _close(got: Tensor, expected: Tensor, levels: int = 0) -> bool:
    """`expected` may be only the end of the batch."""
    gaps = got[-len(expected) :].double() - expected.double()
    if not got.is_floating_point():
        return bool(gaps.abs().max() <= levels)
    return bool(gaps.norm() <= _ERRORS[got.dtype] * expected.double().norm())


def _ours(row: str, column: str, plan: dnn.Plan, xs: list[Any], expected: Tensor) -> Contender:
    outs = [plan(x) for x in xs]
    dtype = outs[0].dtype.stored_as(outs[0].dtype.name.replace("int4", "int8"))
    values = dnn.relayout(outs[0], "NCHW", dtype=dtype).array
    if not _close(values, expected, levels="cudnn" in plan.algo):
        raise ArithmeticError(f"{plan.algo} is wrong for {row}, {column}")
    return Contender(row, column, lambda i: plan(xs[i % len(xs)], out=outs[i % len(xs)]), True)


def _placed(values: list[Any], layout: str, dtype: Any = None) -> list[Any]:
    return [dnn.relayout(dnn.Tensor(each, dtype=dtype), layout) for each in values]


def _random(shape: tuple[int, ...], dtype: torch.dtype, copies: int) -> list[Tensor]:
    values = torch.empty((copies, *shape), dtype=dtype, device="cuda")
    return list(values.normal_() if dtype.is_floating_point else values.random_(-128, 128))


def depthwise(table: str, channels: int, size: int, taps: int, stride: int, repeats: int) -> Heat:
    """float16 with no bias or activation, which PyTorch would run as further kernels."""
    shape, w_shape = (BATCH, channels, size, size), (channels, 1, taps, taps)
    window: dict[str, Any] = {"stride": stride, "padding": taps // 2, "groups": channels}
    row = f"{taps}x{taps}, {channels} channels, {size}x{size}" + ", stride 2" * (stride == 2)
    copies, contenders = min(max(math.ceil(_ROTATED_BYTES / (2 * math.prod(shape))), 2), 16), []

    def exactly(x: Tensor, w: Tensor) -> Tensor:
        return torch.conv2d(x[-1:].double(), w.double(), **window)

    def rival(tensors: list[Tensor], i: int) -> Tensor:
        return torch.conv2d(tensors[i % copies], tensors[-1], **window)

    xs, (w,) = _random(shape, torch.float16, copies), _random(w_shape, torch.float16, 1)
    expected = exactly(xs[0], w)
    for layout, order in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
        run = partial(rival, [each.contiguous(memory_format=order) for each in (*xs, w)])
        with _turn:  # PyTorch times its candidates now.
            contenders.append(Contender(row, "PyTorch", run, _close(run(0), expected)))
            torch.cuda.synchronize()
        placed = _placed(xs, layout)
        plan = dnn.conv.plan(placed[0], w, **window)
        contenders.append(_ours(row, layout, plan, placed, expected))
    if taps <= 7:
        xs, (w,) = _random(shape, torch.int8, copies), _random(w_shape, torch.int8, 1)
        placed, weights = _placed(xs, "NHWC", dnn.qint8(1)), dnn.Tensor(w, dtype=dnn.qint8(1))
        plan = dnn.conv.plan(placed[0], weights, **window, out_dtype=dnn.qint8(128))
        expected = (exactly(xs[0], w) / 128).round().clamp(-128, 127)
        contenders.append(_ours(row, "int8 NHWC", plan, placed, expected))
    return Heat(table, contenders, copies, repeats)


def relayouts(dtype: torch.dtype, source: str) -> Heat:
    xs, column = _random((BATCH, 256, 56, 56), dtype, 4), f"{dtype.itemsize} B"
    placed = _placed(xs[:2], source)
    copy = dnn.relayout.plan(placed[0], source, algo="cuda.relayout.copy")
    contenders = [
        Contender("copy", f"{column} PyTorch", lambda i: xs[2 + i % 2].copy_(xs[i % 2]), True),
        _ours("copy", f"{column} copy", copy, placed, xs[0][-1:]),
    ]
    for target in (second for first, second in permutations(LAYOUTS, 2) if first == source):
        for technique in ("tiled", "strided"):
            plan = dnn.relayout.plan(placed[0], target, algo=f"cuda.relayout.{technique}")
            row = f"{source} to {target}"
            contenders.append(_ours(row, f"{column} {technique}", plan, placed, xs[0][-1:]))
    return Heat("64x256x56x56", contenders, 2, repeats=0)


def _label(layer: Layer) -> str:
    outputs, inputs, height, width = layer.w_shape
    space = "{}x{}".format(*layer.x_shape[2:]) + ", stride 2" * (max(layer.stride) == 2)
    channels = f"{inputs} to {outputs}" if layer.groups == 1 else f"{outputs} channels"
    return f"{height}x{width}, {channels}, {space}"


def _dense(
    bench: layers.Bench, layout: str, w_layout: str, names: tuple[str, ...]
) -> Iterator[Contender]:
    """With bias and ReLU."""
    xs, expected = _placed([*map(bench._tensor, bench.firsts)], layout), bench.expected()
    (w,) = _placed([bench._tensor(bench.w, bench.scale.tolist())], w_layout)
    options = {"activation": "relu", "out_dtype": xs[0].dtype, "out_layout": layout}
    for name in names:
        algo, shown = (name, "converted") if name == CONVERTED else (f"cuda.conv.{name}", name)
        try:
            plan = dnn.conv.plan(
                xs[0], w, bench.bias, **bench.layer.parameters, **options, algo=algo
            )
        except dnn.NoAlgorithmError:
            continue
        yield _ours(f"{bench.dtype} {layout} {shown}", _label(bench.layer), plan, xs, expected)


def family(layer: Layer, dtype: str, layout: str, w_layout: str, names: tuple[str, ...]) -> Heat:
    bench = layers.Bench(layer, dtype, [])
    table = "Dense families" if layer.groups == 1 else "Depthwise families"
    return Heat(table, list(_dense(bench, layout, w_layout, names)), len(bench.firsts), 0)


def gradient(layer: Layer, direction: str) -> Heat:
    """float16 with channels last: the default, and cuDNN's first engine as our algorithm."""
    bench, contenders = layers.Bench(layer, "float16", [direction]), []
    for shown, algo in (("default", None), ("cudnn", f"cuda.conv_{direction}.cudnn")):
        with dnn.options(algo=algo):
            ((name, run),) = bench.ours(every_variant=False)
        if not bench.is_right(name, run, bench.expected()):
            raise ArithmeticError(f"{name} is wrong for {_label(layer)}")
        contenders.append(Contender(_label(layer), f"{direction} {shown}", run, True))
    return Heat("Gradients", contenders, len(bench.firsts), 0)


def imma(layer: Layer) -> Heat:
    bench, row = layers.Bench(layer, "int8", []), _label(layer)
    (ours,) = _dense(bench, "NCHW32", "OIHW", ("imma_nchw32",))
    contenders, expected = [ours._replace(row=row, column="imma_nchw32")], bench.expected()
    for name, run in bench.theirs():
        contenders.append(Contender(row, "best cuDNN", run, bench.is_right(name, run, expected)))
    return Heat("ResNet-50", contenders, len(bench.firsts), layer.count)


def tasks(suite: str) -> Iterator[Callable[[], Heat]]:
    if suite == "depthwise":
        for channels, size, stride, repeats in MOBILENET_V2:
            yield partial(depthwise, "MobileNetV2", channels, size, 3, stride, repeats)
        yield from (partial(depthwise, "Large filters", *shape, 1, 0) for shape in LARGE_FILTERS)
    elif suite == "relayout":
        for dtype in (torch.int8, torch.float16, torch.float32):
            yield from (partial(relayouts, dtype, source) for source in LAYOUTS)
    elif suite == "families":
        for group, kinds in ((THREE_LAYERS, FAMILIES), (THREE_DEPTHWISE, DEPTHWISE_FAMILIES)):
            yield from (
                partial(family, each, *k) for each, k in product(workloads.load(group), kinds)
            )
    elif suite == "gradients":
        for layer in workloads.load(THREE_LAYERS[1:] + THREE_DEPTHWISE[:2]):
            yield from (partial(gradient, layer, f"backward_{of}") for of in ("data", "weights"))
    else:
        yield from (partial(imma, layer) for layer in layers.layers_of("resnet50", BATCH))


def _start(turn: Any, everyone: Any) -> None:
    global _turn, _everyone
    _turn, _everyone = turn, everyone
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]


def _measure(task: Callable[[], Heat] | None) -> list[Time]:
    """Processes prepare side by side, and then take turns on an idle GPU."""
    try:
        heat = task() if task else Heat("", [], 0)
        kept, count = [each for each in heat.contenders if each.is_right], max(heat.copies, 4)
        graphs = [timing.captured(each.run, count) for each in kept]
        torch.cuda.synchronize()
    except Exception:
        _everyone.wait(), _everyone.wait()
        raise
    _everyone.wait()
    with _turn:
        times = timing.microseconds(graphs, count)
    _everyone.wait()
    return [
        Time(heat.table, each.row, each.column, time, heat.repeats)
        for each, time in zip(kept, times, strict=True)
    ]


def print_table(title: str, times: list[Time]) -> None:
    columns = list(dict.fromkeys(time.column for time in times))
    cells: dict[str, dict[str, float]] = {}
    for time in times:
        row = cells.setdefault(time.row, {})
        row[time.column] = min(time.microseconds, row.get(time.column, math.inf))
    if repeats := {time.row: time.repeats for time in times if time.repeats}:
        cells["all"] = {c: sum(n * cells[row][c] for row, n in repeats.items()) for c in columns}
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'-|' * (len(columns) + 1)}")
    for label, row in cells.items():
        shown = (f"{row[column]:.1f}" if column in row else "" for column in columns)
        print(f"| {label} | {' | '.join(shown)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", choices=[*SUITES, []])
    parser.add_argument("--processes", type=int, default=min(multiprocessing.cpu_count(), 15))
    given, context = parser.parse_args(), multiprocessing.get_context("spawn")
    shared = context.Lock(), context.Barrier(given.processes)
    with context.Pool(given.processes, _start, shared) as pool:
        print(pool.apply(torch.cuda.get_device_name))
        for suite in given.suites or SUITES:
            work = list(tasks(suite))
            idle = [None] * (-len(work) % given.processes)  # Every process must reach the barrier.
            times = [time for heat in pool.map(_measure, [*work, *idle], 1) for time in heat]
            for title, rows in groupby(times, lambda time: time.table):
                print_table(title, list(rows))


if __name__ == "__main__":
    main()
