"""Inner products on a GPU: float16 beside cuBLASLt, and fused int8 beside torch._int_mm.

The rivals are PyTorch's addmm, with the bias in cuBLASLt's epilogue, and its bare int32 product.
"""

import math
import multiprocessing
from collections.abc import Callable
from typing import Any

import timing
import torch

import plugdnn as dnn
from plugdnn import workloads

KINDS = ("float16", "float16 by cuda.matmul.jit", "int8")
ROWS = (1, 16, 128, 1024, 4096)
_ROTATED_BYTES = 150e6


def measure(task: tuple[str, int, int, int]) -> tuple[float, float, str]:
    """Our microseconds, the rival's (NaN where it does not run), and our algorithm."""
    name, rows, outputs, inputs = task
    dtype, _, matmul = name.partition(" by ")
    kind = getattr(torch, dtype)
    copies = min(math.ceil(_ROTATED_BYTES / (rows * (inputs + outputs) * kind.itemsize)), 20)
    with timing.turn():
        xs, ws = (
            torch.randn(n, size, inputs, device="cuda")
            for n, size in ((copies, rows), (1, outputs))
        )
        xs, (w,) = (
            (t * 40).clamp(-128, 127).to(kind) if dtype == "int8" else t.to(kind) for t in (xs, ws)
        )
        bias = torch.randn(outputs, device="cuda").to(torch.int32 if dtype == "int8" else kind)
        ys, theirs = (
            torch.empty(copies, rows, outputs, device="cuda", dtype=t) for t in (kind, bias.dtype)
        )
        expected = xs[0].double() @ w.double().T + bias
        torch.cuda.synchronize()
    scale = 2 ** -round(math.log2(40 * inputs**0.5))

    def ours(array: Any, scale: float = 1) -> Any:
        return dnn.Tensor(array, dtype=dnn.qint8(scale)) if dtype == "int8" else array

    if matmul:
        plan = dnn.matmul.plan(xs[0], w.T, bias, out=ys[0], algo=matmul)
    else:
        plan = dnn.inner_product.plan(ours(xs[0]), ours(w, scale), bias, out=ours(ys[0]))
    runs: list[Callable[[int], Any]] = [lambda i: plan(ours(xs[i]), out=ours(ys[i]))]
    if dtype == "float16":
        runs.append(lambda i: torch.addmm(bias, xs[i], w.T, out=theirs[i]))
    elif rows > 16:
        runs.append(lambda i: torch._int_mm(xs[i], w.T, out=theirs[i]))
    with timing.turn():
        for run in runs:
            run(0)
        if dtype == "int8":
            assert torch.equal(ys[0].float(), (expected.float() * scale).round().clamp(-128, 127))
        results = (ys[0], theirs[0]) if dtype == "float16" else [theirs[0] + bias] * (rows > 16)
        assert all((each - expected).norm() <= 1e-3 * expected.norm() for each in results)
        times = timing.microseconds([timing.captured(run, copies) for run in runs], copies)
    return times[0], (*times, math.nan)[1], plan.steps[-1].partition(":")[0]


def main() -> None:
    layers = workloads.load(["bert_base", "resnet50"])
    shapes = sorted({layer.w_shape for layer in layers if layer.operator == "inner_product"})
    context = multiprocessing.get_context("spawn")
    with context.Pool(min(context.cpu_count(), 10), timing.start, (context.Lock(),)) as pool:
        tasks = [(d, rows, *shape) for d in KINDS for rows in ROWS for shape in shapes]
        results = dict(zip(tasks, pool.map(measure, tasks, 1), strict=True))  # type: ignore[arg-type]
    for (dtype, *sizes), (ours, theirs, algo) in results.items():
        print(f"{dtype:27}{sizes!s:20}{ours:7.1f} us vs {theirs:6.1f} {theirs / ours:.2f}x  {algo}")
    for dtype in KINDS:
        pairs = [r[:2] for task, r in results.items() if task[0] == dtype and not math.isnan(r[1])]
        ours, theirs = map(sum, zip(*pairs, strict=True))
        print(f"{dtype}: {theirs / ours:.2f}x in all, at worst {min(b / a for a, b in pairs):.2f}x")


if __name__ == "__main__":
    main()
