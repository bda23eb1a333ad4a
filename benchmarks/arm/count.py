"""The emulated half of instructions.py: one warm call from Python, on one thread, of each library.

For a layer, both get the same int8 NHWC data, per-channel weights, an int32 bias and zero points in
and out. For a model, both get the same weights and float32 NHWC input, and give float32 logits.
"""

import argparse
import ctypes
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from litert_model import interpreter_for, output_of

import plugdnn as dnn
from plugdnn import workloads
from plugdnn.graph import ops
from plugdnn.graph.ir import Graph, Node, transform

MARK = -4242  # See icount.c.
WINDOW = ("stride", "padding", "dilation", "groups")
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


def with_same_padding(_: Node, node: Node) -> Node:
    """LiteRT has no other, and would need a PAD operator. At stride 2 it shifts the windows."""
    if not any(map(any, node.attributes.get("padding", ()))):
        return node
    kernel = node["size"] if node.op == "pool" else node.inputs["w"].shape[2:]
    axes = zip(node.x.shape[2:], kernel, node["stride"], node["dilation"], strict=True)
    totals = [max((n - 1) // step * step + (k - 1) * gap + 1 - n, 0) for n, k, step, gap in axes]
    return ops.remake(node, padding=[(total // 2, total - total // 2) for total in totals])


def quantised(layer: workloads.Layer, rng: np.random.Generator) -> Node:
    channels, terms = layer.w_shape[0], math.prod(layer.w_shape[1:])
    scales = rng.uniform(0.007, 0.014, channels) / math.sqrt(terms)
    weights = rng.integers(-127, 128, layer.w_shape, np.int8)  # LiteRT's avoid -128.
    node = ops.make(
        "conv",
        dnn.qint8(0.03, -5),
        x=ops.graph_input("x", layer.x_shape, dnn.qint8(0.02, 3)),
        w=ops.constant(weights, dnn.qint8(scales)),
        bias=ops.constant(rng.integers(-5000, 5000, channels, np.int32)),
        **{name: getattr(layer, name) for name in WINDOW},
    )
    return with_same_padding(node, node)


def count_layer(layer: workloads.Layer, algo: str | None) -> tuple[int, int, str]:
    conv = quantised(layer, rng := np.random.default_rng(0))
    stored = rng.integers(-128, 128, (1, *layer.x_shape[2:], layer.x_shape[1]), np.int8)
    x, w = dnn.Tensor(stored, "NHWC", conv.x.dtype), conv.inputs["w"]
    options = {"algo": algo, "out_dtype": conv.dtype, **{name: conv[name] for name in WINDOW}}
    plan = dnn.conv.plan(x, dnn.Tensor(w.data, dtype=w.dtype), conv.inputs["bias"].data, **options)
    rival = interpreter_for(Graph((conv.x,), {"y": conv}), stored, 1)
    rival.invoke()
    # LiteRT folds the scales in another order, so it may round a tie the other way.
    gap = np.abs(output_of(rival).astype(int) - (out := plan(x)).array).max()
    assert gap <= 1, f"the results for {layer} differ by {gap} levels"
    for _ in range(3):  # A plan makes its quickest way for a call only once that repeats.
        plan(x, out=out)  # LiteRT too writes into memory that it already has.
    return instructions(lambda: plan(x, out=out)), instructions(rival.invoke), plan.algo


def count_layers(layers: list[workloads.Layer], algo: str | None) -> None:
    print(f"{'plugdnn':>8} {'LiteRT':>7}  instructions for each product; layer, algorithm")
    totals = np.zeros(3)
    for layer in (each for each in layers if each.operator == "conv"):
        ours, theirs, chosen = count_layer(layer, algo)
        products = layer.operations / 2
        totals += layer.count * np.array([ours, theirs, products])
        print(f"{ours / products:8.4f} {theirs / products:7.4f}  {layer}, {chosen}", flush=True)
    print(f"{totals[0] / totals[2]:8.4f} {totals[1] / totals[2]:7.4f}  all")


def count_model(file: str) -> None:
    graph = transform(dnn.load(file).graph, with_same_padding)
    model = dnn.Model(graph)
    channels, rows, columns = map(int, model.inputs[graph.inputs[0].name].shape[1:])
    stored = np.random.default_rng(0).standard_normal((1, rows, columns, channels), np.float32)
    x = stored.transpose(0, 3, 1, 2)
    logits = model(x)
    rival = interpreter_for(graph, stored, np.abs(logits).max())
    rival.invoke()
    ours, theirs = instructions(lambda: model(x)), instructions(rival.invoke)
    # LiteRT rounds each residual's other term by itself, so the two are only close.
    agreement = np.corrcoef(logits[0], output_of(rival)[0])[0, 1]
    print(
        f"{Path(file).stem}: plugdnn {ours / 1e6:.1f} M, LiteRT {theirs / 1e6:.1f} M, "
        f"ratio {theirs / ours:.2f}; the logits' correlation is {agreement:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="+")
    parser.add_argument("--algo", help="for layers")
    arguments = parser.parse_args()
    models = [each for each in arguments.work if each.endswith(".safetensors")]
    with dnn.options(threads=1):
        if layers := [each for each in arguments.work if each not in models]:
            count_layers(workloads.load(layers, batch=1), arguments.algo)
        for file in models:
            count_model(file)


if __name__ == "__main__":
    main()
