"""Inner products with 4-bit weights in groups on a GPU, beside float ones and PyTorch's.

    python benchmarks/cuda/weight_only.py [--variants] [--group-size 128] [--rows 1 16 ...]

The float rivals are cuBLASLt, through torch.mm, and plugdnn's own plan. _weight_int4pack_mm takes
only bfloat16, so that is the default type. Weights rotate, so that each run reads them from memory.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import timing
import torch
from timing import TORCH

import plugdnn as dnn

SHAPES = ((4096, 4096), (14336, 4096), (4096, 14336))  # outputs and inputs
ROWS = (1, 16, 32, 64, 128, 256, 512, 2048, 8192)
_ROTATED_BYTES = 120e6
Run = Callable[[int], Any]


class Weights:
    """One matrix in every contender's form."""

    def __init__(self, outputs: int, inputs: int, group_size: int, kind: Any) -> None:
        self.group_size, groups = group_size, (outputs, inputs // group_size)
        levels = torch.randint(0, 16, (outputs, inputs), device="cuda", dtype=torch.uint8)
        scales = ((torch.rand(groups, device="cuda") + 1) / (8 * inputs**0.5)).to(kind).float()
        zeros = torch.randint(7, 10, groups, device="cuda")
        centred = levels.view(*groups, group_size) - zeros[..., None]
        self.exact = (centred * scales[..., None]).view(outputs, inputs)
        stored = dnn.quint4(scales.cpu().numpy(), zeros.cpu().numpy(), group_size=group_size)
        nibbles = levels[:, ::2] | levels[:, 1::2] << 4
        copies = range(math.ceil(_ROTATED_BYTES / nibbles.nbytes))
        self.ours = [
            dnn.Tensor(nibbles.clone(), dtype=stored, shape=(outputs, inputs)) for _ in copies
        ]
        # PyTorch has the first of a pair in the high nibble, and means (level - 8) * scale + zero.
        swapped = levels[:, ::2] << 4 | levels[:, 1::2]
        self.theirs = [TORCH._convert_weight_to_int4pack(swapped, 8) for _ in copies]
        self.table = torch.stack([scales.T, ((8 - zeros) * scales).T], -1).bfloat16().contiguous()
        self.floats = [self.exact.to(kind) for _ in copies[:4]]


def contenders(w: Weights, x: Any, variants: bool) -> dict[str, Run]:
    out = x.new_empty(len(x), len(w.exact))

    def ours(weights: list[Any], **options: Any) -> Run:
        plans = [dnn.inner_product.plan(x, each, out=out, **options) for each in weights]
        return lambda i: (plans[i % len(plans)](x, out=out), out)[1]

    runs = {
        "int4": ours(w.ours),
        "our float": ours(w.floats),
        "cuBLASLt": lambda i: torch.mm(x, w.floats[i % len(w.floats)].T, out=out),
    }
    if x.dtype == torch.bfloat16 and len(x) <= 128:
        runs["int4pack"] = lambda i: TORCH._weight_int4pack_mm(
            x, w.theirs[i % len(w.theirs)], w.group_size, w.table
        )
    if len(x) <= 128:
        runs["streaming"] = ours(w.ours, algo="cuda.*.streaming")
    if variants:
        ranking = dnn.inner_product.explain(x, w.ours[0]).ranking
        for label in (label for each in ranking[:3] for label in each.variants[:4]):
            runs[label.removeprefix("cuda.inner_product.")] = ours(w.ours, algo=label)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--group-size", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--variants", action="store_true", help="also time other kernels by name")
    given = parser.parse_args()
    kind = getattr(torch, given.dtype)
    timing.start(None)
    print(f"{torch.cuda.get_device_name()}: microseconds, and in brackets over those of int4")
    for outputs, inputs in SHAPES:
        w = Weights(outputs, inputs, given.group_size, kind)
        for rows in given.rows:
            x = torch.randn(rows, inputs, device="cuda", dtype=kind)
            runs, expected = contenders(w, x, given.variants), x.float() @ w.exact.T
            for name, run in runs.items():
                assert (run(0) - expected).norm() <= 1e-2 * expected.norm(), name
            count = 4 * len(w.ours) if rows <= 512 else 4
            graphs = [timing.captured(run, count) for run in runs.values()]
            times = dict(zip(runs, timing.microseconds(graphs, count), strict=True))
            said = (f"{name} {t:.1f} ({t / times['int4']:.2f})" for name, t in times.items())
            print(f"{outputs}x{inputs}, {rows} rows: {', '.join(said)}", flush=True)


if __name__ == "__main__":
    main()
