"""The operators between the layers on a GPU, beside PyTorch and beside their bandwidth floor.

PyTorch runs eagerly, in float16 where we read int8, and does not quantise. Its attention is the
best of its three kernels. The floor is each operand's bytes at the rate of a large copy.
    operators.py [--variants] [WORD ...]
"""

import argparse
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import timing
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import plugdnn as dnn

_ROTATED_BYTES = 200e6
_SCALE = 1 / 32
I8, U8, F16, F32 = torch.int8, torch.uint8, torch.float16, torch.float32


class Task(NamedTuple):
    name: str
    operator: str
    inputs: Callable[[], list[torch.Tensor]]
    out: torch.dtype
    rival: Callable[..., torch.Tensor]
    parameters: dict[str, Any]


def random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    values = torch.randn(shape, device="cuda")
    return (values / _SCALE).clamp(-128, 127).to(dtype) if dtype == I8 else values.to(dtype)


def image(dtype: torch.dtype, batch: int, channels: int, side: int, pitch: int = 0) -> torch.Tensor:
    return random(dtype, batch, side, side, pitch or channels)[..., :channels].permute(0, 3, 1, 2)


def heads(dtype: torch.dtype, batch: int, count: int, length: int, size: int) -> list[torch.Tensor]:
    return list(random(dtype, batch, length, 3, count, size).permute(2, 0, 3, 1, 4))


# fmt: off
def elementwise_tasks() -> Iterator[Task]:
    def task(name: str, text: str, out: torch.dtype, rival: Any, inputs: Any) -> Task:
        return Task(name, "elementwise", inputs, out, rival, {"expression": text})

    for name, kind in ("int8", I8), ("float16", F16), ("float32", F32):
        yield task(f"add, {name}", "x0 + x1", kind, torch.add,
                   lambda kind=kind: [image(kind, 64, 128, 56) for _ in "ab"])
    yield task("batch norm and ReLU of a slice, int8", "relu(x0 * x1 + x2)", I8,
               lambda x, a, b: torch.addcmul(b, x, a).relu_(),
               lambda: [image(I8, 64, 160, 56, 256), image(F32, 1, 160, 1), image(F32, 1, 160, 1)])
    yield task("the same, to uint8", "relu(x0 * x1 + x2)", U8,
               lambda x, a, b: torch.addcmul(b, x, a).relu_(),
               lambda: [image(I8, 64, 160, 56, 256), image(F32, 1, 160, 1), image(F32, 1, 160, 1)])
    yield task("gate of 72 channels, int8", "x0 * x1", I8, torch.mul,
               lambda: [image(I8, 64, 72, 56), image(F16, 64, 72, 1)])
    yield task("SiLU, int8", "silu(x0)", I8, functional.silu, lambda: [image(I8, 64, 128, 56)])
    yield task("quantise, float16", "x0", I8, torch.clone, lambda: [random(F16, 12608, 3072)])
    for channels, side in (3, 224), (96, 56):
        yield task(f"NCHW float32 to NHWC int8, {channels} channels", "x0", I8,
                   lambda x: x.contiguous(memory_format=torch.channels_last),
                   partial(lambda c, s: [random(F32, 64, c, s, s)], channels, side))


def image_tasks() -> Iterator[Task]:
    def task(name: str, operator: str, x: tuple[Any, ...], rival: Any, **parameters: Any) -> Task:
        return Task(name, operator, lambda: [image(*x)], x[0], rival, parameters)

    for name, kind in ("int8", I8), ("float16", F16):
        yield task(f"max 3x3, {name}", "pool", (kind, 64, 64, 112),
                   lambda x: functional.max_pool2d(x, 3, 2, 1), size=3, stride=2, padding=1)
        yield task(f"average 2x2, {name}", "pool", (kind, 64, 128, 56),
                   lambda x: functional.avg_pool2d(x, 2), kind="average", size=2)
        yield task(f"nearest, {name}", "resize", (kind, 8, 64, 256),
                   partial(functional.interpolate, scale_factor=2.0), scale=2)
        yield task(f"linear, {name}", "resize", (kind, 8, 64, 256),
                   partial(functional.interpolate, scale_factor=2.0, mode="bilinear"),
                   scale=2, mode="linear")
    for shape in (64, 2048, 7), (64, 144, 56), (64, 672, 14), (1, 32, 112), (1, 2048, 7):
        yield task(f"global average {shape}, int8", "pool", (I8, *shape),
                   lambda x: x.mean((2, 3), keepdim=True), kind="average")


def row_tasks() -> Iterator[Task]:
    for rows, length, kind, out in ((200704, 96, F16, I8), (12608, 768, F16, I8),
                                    (12608, 768, F32, F32), (8192, 4096, F16, F16)):
        shapes = (rows, length), (length,), (length,)
        yield Task(f"layer {rows}x{length}, {kind} to {out}".replace("torch.", ""), "normalize",
                   partial(lambda k, s: [random(k, *each) for each in s], kind, shapes), out,
                   lambda x, w, b: functional.layer_norm(x, w.shape, w, b), {})
    for size in (4, 128, 512), (4, 512, 64):
        yield Task(f"group and SiLU {size}, float16 to int8", "normalize",
                   partial(lambda s: [image(F16, *s), random(F32, s[1]), random(F32, s[1])], size),
                   I8, lambda x, w, b: functional.silu(functional.group_norm(x, 32, w, b)),
                   {"kind": "group", "groups": 32, "activation": "silu"})
    yield Task("max_abs of rows, float16", "reduce", lambda: [random(F16, 12608, 3072)], F32,
               lambda x: torch.linalg.vector_norm(x, math.inf, 1), {"kind": "max_abs", "axes": 1})
    yield Task("rows of 1000, float16", "softmax", lambda: [random(F16, 16384, 1000)], F16,
               lambda x: x.softmax(1), {})
    yield Task("30522x768, int8 to float16", "gather",
               lambda: [torch.randperm(30522, device="cuda"), random(I8, 30522, 768)], F16,
               functional.embedding, {})


def attention_tasks() -> Iterator[Task]:
    def task(name: str, inputs: Any, out: torch.dtype = F16, causal: bool = False) -> Task:
        rival = partial(functional.scaled_dot_product_attention, is_causal=causal)
        return Task(name, "attention", inputs, out, rival, {"causal": causal})

    yield task("ViT-B", partial(heads, F16, 64, 12, 197, 64))
    yield task("ViT-B, to int8", partial(heads, F16, 64, 12, 197, 64), I8)
    yield task("ViT-B, float32", partial(heads, F32, 64, 12, 197, 64), F32)
    yield task("BERT-base", partial(heads, F16, 64, 12, 128, 64))
    yield task("BERT-base, masked",
               lambda: [*heads(F16, 64, 12, 128, 64), random(F16, 64, 1, 1, 128) > -1])
    yield task("BERT-base, batch 1", partial(heads, F16, 1, 12, 128, 64))
    yield task("Swin-T", lambda: [*heads(F16, 4096, 3, 49, 32), random(F16, 1, 3, 49, 49)])
    yield task("Whisper-small", partial(heads, F16, 8, 12, 1500, 64))
    yield task("causal, 2048 by 128", partial(heads, F16, 4, 16, 2048, 128), causal=True)
# fmt: on


def ours(array: torch.Tensor) -> Any:
    family = {I8: dnn.qint8, U8: dnn.quint8}.get(array.dtype)
    return dnn.Tensor(array, dtype=family(_SCALE)) if family else array


def real(array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if array.dtype == I8:
        return array.to(dtype) * _SCALE
    return array.to(dtype) if array.is_floating_point() else array


def output_for(task: Task, expected: torch.Tensor) -> torch.Tensor:
    order = {"attention": (0, 2, 1, 3)}.get(task.operator, (0, 2, 3, 1))
    order = order if expected.dim() == 4 else tuple(range(expected.dim()))  # type: ignore[assignment]
    return torch.empty_permuted(expected.shape, order, dtype=task.out, device="cuda")


def check(out: torch.Tensor, expected: torch.Tensor) -> None:
    if not out.is_floating_point():
        limits = torch.iinfo(out.dtype)
        assert (out - (expected / _SCALE).clamp(limits.min, limits.max)).abs().max() <= 1
    else:
        assert (out - expected).norm() <= (1e-3 if out.dtype == F16 else 2e-5) * expected.norm()


def algorithms(task: Task, every_variant: bool) -> list[Any]:
    """The default one first, each compiled."""
    inputs, function = task.inputs(), dnn.operator(task.operator)
    out = output_for(task, task.rival(*(real(each, F32) for each in inputs)))
    arguments, keywords = [ours(each) for each in inputs], {"out": ours(out), **task.parameters}
    if not every_variant:
        function(*arguments, **keywords)
        return [None]
    best = function.explain(*arguments, **keywords).ranking[0]
    labels = list(dict.fromkeys([best.algo, *best.variants]))
    for label in labels:
        function(*arguments, **keywords, algo=label)
    return labels


def rival_graphs(task: Task, sets: list[list[torch.Tensor]]) -> Iterator[Any]:
    kind = F32 if task.out == F32 and sets[0][0].dtype == F32 else F16
    converted = [[real(each, kind) for each in inputs] for inputs in sets]
    kernels = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for kernel in kernels if task.operator == "attention" else kernels[:1]:
        with sdpa_kernel(kernel), suppress(RuntimeError):  # Not every kernel takes every problem.
            task.rival(*converted[0])
            yield timing.captured(lambda i: task.rival(*converted[i]), len(sets)), converted


def measure(task: Task, labels: list[Any], rate: float) -> None:
    sets = [task.inputs()]
    expected = task.rival(*(real(each, F32) for each in sets[0]))
    outs = [output_for(task, expected)]
    nbytes = sum(each.numel() * each.itemsize for each in (*sets[0], *outs))
    count = max(2, min(math.ceil(_ROTATED_BYTES / nbytes), 20))
    sets += [task.inputs() for _ in range(count - 1)]
    outs += [output_for(task, expected) for _ in range(count - 1)]
    function, graphs = dnn.operator(task.operator), []

    def run(label: str | None, i: int) -> None:
        function(*map(ours, sets[i]), out=ours(outs[i]), algo=label, **task.parameters)

    for label in labels:
        outs[0].fill_(77)
        run(label, 0)
        check(outs[0], expected)
        graphs.append(timing.captured(partial(run, label), count))
    rivals = list(rival_graphs(task, sets))
    times = timing.microseconds(graphs + [graph for graph, _ in rivals], count)
    own, theirs, floor = times[0], min(times[len(labels) :]), nbytes / rate
    print(f"{task.operator:12}{task.name:48}{own:8.1f}{theirs:9.1f}{floor:7.1f}{floor / own:6.0%}")
    for label, time in zip(labels[1:], times[1:], strict=False):
        print(f"{'':14}{label:46}{time:8.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rows that hold one of these")
    parser.add_argument("--variants", action="store_true", help="time the other variants too")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="__main__")  # on why a kernel of PyTorch's declines
    tasks = [*elementwise_tasks(), *image_tasks(), *row_tasks(), *attention_tasks()]
    tasks = [t for t in tasks if any(w in f"{t.operator} {t.name}" for w in args.words or [""])]
    with ThreadPoolExecutor(8) as pool:  # NVRTC compiles without the GIL.
        made = list(pool.map(partial(algorithms, every_variant=args.variants), tasks))
    torch.cuda.synchronize()
    timing.start(threading.Lock())
    rate = timing.ceilings()["peak_bytes"]
    print(f"{torch.cuda.get_device_name()}, copying at {rate / 1e6:.2f} TB/s. Microseconds:")
    print(f"{'':60}{'plugdnn':>8}{'PyTorch':>9}{'floor':>7}")
    for task, each in zip(tasks, made, strict=True):
        measure(task, each, rate)


if __name__ == "__main__":
    main()
