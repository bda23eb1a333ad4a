"""A whole model's time and memory at ten times the usual batch, image area or length, and depth.

    python benchmarks/model_growth.py [--device cpu|cuda]

Each figure is the larger case's over the usual one's, divided by how much more work it is. So 1.0
is growth in proportion, and less is better. "load" runs from the ONNX file to the first result.
"""

import argparse
import math
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser

import plugdnn as dnn
from plugdnn.backend import get_device

TIMES, DEPTH = 10, 8
TARGET = 1.5


class Network(NamedTuple):
    block: str  # from x# to y#, where # stands for its number
    weights: dict[str, tuple[int, ...]]
    shape: tuple[int, ...]  # the usual one
    space: tuple[int, ...]  # the axes of the image, or of the length


NETWORKS = {
    "convolutional": Network(
        """a# = Conv<pads = [1, 1, 1, 1]>(x#, w#)  b# = InstanceNormalization(a#, v#, v#)
        c# = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b#)  s# = Shape(x#)
        d# = Resize<mode = "linear">(c#, "", "", s#)  e# = GlobalAveragePool(d#)
        f# = Sigmoid(e#)  g# = Mul(d#, f#)  y# = Add(g#, x#)""",
        {"w#": (32, 32, 3, 3), "v#": (32,)}, (1, 32, 56, 56), (2, 3),
    ),
    "transformer": Network(
        """a# = LayerNormalization(x#, v#)  q# = MatMul(a#, w#)
        k# = Transpose<perm = [0, 2, 1]>(a#)  s# = MatMul(q#, k#)  p# = Softmax(s#)
        o# = MatMul(p#, a#)  g# = Gelu(o#)  y# = Add(g#, x#)""",
        {"w#": (64, 64), "v#": (64,)}, (2, 128, 64), (1,),
    ),
}  # fmt: skip


def write(network: Network, depth: int, path: Path) -> None:
    blocks = (network.block.replace("y#", f"x{i + 1}").replace("#", str(i)) for i in range(depth))
    axes = (f"n{a}" if a in (0, *network.space) else str(n) for a, n in enumerate(network.shape))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20]>
        g (float[{", ".join(axes)}] x0) => (x{depth}) {{ {" ".join(blocks)} }}"""
    )
    random = np.random.default_rng(0)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(
            random.standard_normal(shape, np.float32) / 16, name.replace("#", str(i))
        )
        for i in range(depth)
        for name, shape in network.weights.items()
    )
    onnx.save(model, path)


def cost(network: Network, depth: int, shape: tuple[int, ...], device_name: str) -> Any:
    """Seconds to load, seconds for a call, and the arena's bytes."""
    device = get_device(device_name)
    x = dnn.Tensor(np.random.default_rng(0).standard_normal(shape, np.float32)).to(device.name)

    def call() -> None:
        model(x)
        device.synchronize()

    with tempfile.TemporaryDirectory() as folder:
        write(network, depth, path := Path(folder, "model.onnx"))
        start = time.perf_counter()
        model = dnn.load(path, device.name)
        call()
        loading = time.perf_counter() - start
    warm = min(timeit.repeat(call, number=1, repeat=7))
    return np.array([loading, warm, model.explain(x).arena_bytes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{get_device(device).description}\n{'':24}load  call  arena")
    worst = 0.0
    for name, network in NETWORKS.items():
        shape, side = network.shape, TIMES ** (1 / len(network.space))
        larger = tuple(round(n * side) if a in network.space else n for a, n in enumerate(shape))
        cost(network, 1, shape, device)  # This imports and compiles.
        usual = cost(network, DEPTH, shape, device)
        for axis, depth, sizes in [
            ("batch", DEPTH, (TIMES * shape[0], *shape[1:])),
            ("space", DEPTH, larger),
            ("depth", TIMES * DEPTH, shape),
        ]:
            growth = cost(network, depth, sizes, device) / usual
            growth /= depth / DEPTH * math.prod(sizes) / math.prod(shape)
            if (name, axis) == ("transformer", "space"):  # Attention's work is the length squared.
                growth[:2] /= TIMES
            worst = max(worst, *growth)
            print(f"{name:16}{axis:6}" + "".join(f"{each:6.2f}" for each in growth), flush=True)
    print(f"worst {worst:.2f}: {'within' if worst <= TARGET else 'OVER'} {TARGET}")


if __name__ == "__main__":
    main()
