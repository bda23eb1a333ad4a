"""The emulated half of instructions.py: one warm call from Python, on one thread, of each library.

Both get the same int8 NHWC data, per-channel weights, an int32 bias and zero points in and out.
"""

import argparse
import ctypes
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from litert_conv import QuantisedConv, litert_call

import plugdnn as dnn
from plugdnn import workloads

MARK = -4242  # See icount.c.
_close = ctypes.CDLL(None).close


def _between_marks(function: Callable[[], object]) -> int:
    _close(MARK)
    function()
    _close(MARK)
    before, after = map(int, Path(os.environ["ICOUNT_FILE"]).read_text().split()[-2:])
    return after - before


def instructions(function: Callable[[], object]) -> int:
    """Of a call that has been made before, less what marking its ends costs."""
    idle = min(_between_marks(lambda: None) for _ in range(2))
    return _between_marks(function) - idle


def quantised(layer: workloads.Layer) -> QuantisedConv:
    rng = np.random.default_rng(0)
    channels, terms = layer.w_shape[0], math.prod(layer.w_shape[1:])

    def levels(shape: tuple[int, ...], lowest: int, dtype: dnn.DType, layout: str) -> dnn.Tensor:
        stored = rng.integers(lowest, 128, (shape[0], *shape[2:], shape[1]), np.int8)
        return dnn.Tensor(stored, layout, dtype)

    scales = rng.uniform(0.007, 0.014, channels) / math.sqrt(terms)
    return QuantisedConv(
        layer,
        x=levels(layer.x_shape, -128, dnn.qint8(0.02, 3), "NHWC"),
        w=levels(layer.w_shape, -127, dnn.qint8(scales), "OHWI"),  # LiteRT's weights avoid -128.
        bias=rng.integers(-5000, 5000, channels, np.int32),
        out_dtype=dnn.qint8(0.03, -5),
    )


def count_ours(conv: QuantisedConv, arguments: argparse.Namespace) -> tuple[int, str, Any]:
    x = dnn.relayout(conv.x, arguments.layout)
    options = {"threads": 1, "algo": arguments.algo, "out_dtype": conv.out_dtype}
    parameters = dict(conv.layer.parameters)
    if any(map(any, conv.layer.padding)):
        parameters["padding"] = "same"  # LiteRT has no other padding.
    plan = dnn.conv.plan(x, conv.w, conv.bias, **parameters, **options)
    result = plan(x).numpy()
    return instructions(lambda: plan(x)), plan.algo, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="+")
    parser.add_argument("--algo")
    parser.add_argument("--layout", default="NHWC", help="of plugdnn's input and output")
    arguments = parser.parse_args()
    layers = workloads.load(arguments.layers, batch=1)

    print(f"{'plugdnn':>8} {'LiteRT':>7} {'differ':>7}  layer, algorithm")
    totals = np.zeros(3)
    for layer in (each for each in layers if each.operator == "conv"):
        conv = quantised(layer)
        ours, algo, result = count_ours(conv, arguments)
        invoke, read = litert_call(conv)
        invoke()
        theirs, gaps = instructions(invoke), np.abs(read().astype(int) - result)
        # LiteRT folds the scales in another order, so it may round a tie the other way.
        assert gaps.max() <= 1, f"the results for {layer} differ by {gaps.max()} levels"
        products = layer.operations / 2
        totals += layer.count * np.array([ours, theirs, products])
        counts = f"{ours / products:8.4f} {theirs / products:7.4f} {np.mean(gaps):7.3%}"
        print(f"{counts}  {layer}, {algo}", flush=True)
    print(f"{totals[0] / totals[2]:8.4f} {totals[1] / totals[2]:7.4f} {'':7}  all")


if __name__ == "__main__":
    main()
