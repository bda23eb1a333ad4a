"""Inner products with weights in groups, beside ONNX Runtime's MatMulNBits and our float product.

    python benchmarks/x86/grouped.py [--shapes 4096x4096 4096x14336] [--rows 1 4 16 512]

A shape is inputs x outputs. All run in one process, in turns. As in a large model, each call meets
weights that are not in the cache: it takes the next of several copies. MatMulNBits computes in
float32, as we do; with `--rounded` it is also timed at accuracy level 4, which rounds x to int8.
An error is the relative 2-norm against float64. A ratio is the other's time over ours.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from turns import seconds_in_turns

import plugdnn as dnn

Product = Callable[[Any], Any]


def weights(outputs: int, inputs: int, bits: int, size: int, symmetric: bool) -> dnn.Tensor:
    rng, groups = np.random.default_rng(0), (outputs, inputs // size)
    zero_points = 1 << bits - 1 if symmetric else rng.integers(0, 1 << bits, groups)
    family = dnn.quint4 if bits == 4 else dnn.quint8
    dtype = family(rng.uniform(0.5, 1, groups) / 2**bits, zero_points, group_size=size)
    return dnn.Tensor(rng.integers(0, 256, (outputs, inputs * bits // 8), np.uint8), dtype=dtype)


def matmul_nbits(w: dnn.Tensor, symmetric: bool, level: int, threads: int) -> Product:
    (outputs, inputs), dtype = w.shape, w.dtype
    constants = {"b": w.array.reshape(*dtype.scale.shape, -1), "scales": dtype.scale}
    if not symmetric:
        zeros = dtype.zero_point
        constants["zeros"] = zeros[:, ::2] | zeros[:, 1::2] << 4 if dtype.bits == 4 else zeros
    sizes = {"K": inputs, "N": outputs, "bits": dtype.bits, "block_size": dtype.group_size}
    node = helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft")
    node.attribute.extend(
        helper.make_attribute(*item) for item in (sizes | {"accuracy_level": level}).items()
    )
    x, y = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "xy")
    stored = [numpy_helper.from_array(values, name) for name, values in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], "product", x, y, stored), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda x: session.run(None, {"x": x})[0]


def in_rotation(copies: Sequence[Product]) -> Product:
    turns = cycle(copies)
    return lambda x: next(turns)(x)


def compare(inputs: int, outputs: int, given: argparse.Namespace) -> None:
    w = weights(outputs, inputs, given.bits, given.group_size, given.symmetric)
    real = dnn.relayout(w, dtype="float32").array
    copies = range(-(-(given.megabytes << 20) // w.array.nbytes))
    levels = {"MatMulNBits": 1} | {"level 4": 4} if given.rounded else {"MatMulNBits": 1}
    rivals = {
        name: in_rotation([matmul_nbits(w, given.symmetric, level, given.threads) for _ in copies])
        for name, level in levels.items()
    }
    rng = np.random.default_rng(1)
    for rows in given.rows:
        x = rng.standard_normal((rows, inputs), np.float32)
        plan = partial(dnn.inner_product.plan, x, threads=given.threads)
        products = {"ours": in_rotation([plan(w) for _ in copies]), **rivals}
        products["our float32"] = plan(real)
        wanted = x[:4].astype(np.float64) @ real[:256].T.astype(np.float64)
        times = seconds_in_turns([partial(each, x) for each in products.values()], given.seconds)
        cells = []
        for (name, product), seconds in zip(products.items(), times, strict=True):
            error = np.linalg.norm(product(x)[:4, :256] - wanted) / np.linalg.norm(wanted)
            cells.append(f"{name} {seconds * 1e3:.3f} ms ({seconds / times[0]:.2f}x, {error:.0e})")
        print(f"{inputs}x{outputs}, {rows} rows: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["4096x4096", "4096x14336"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 8, 16, 512])
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group-size", type=int, default=32)
    parser.add_argument("--symmetric", action="store_true", help="with no zero points")
    parser.add_argument("--rounded", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--megabytes", type=int, default=64, help="of all the copies together")
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    given = parser.parse_args()
    for shape in given.shapes:
        inputs, outputs = map(int, shape.split("x"))
        compare(inputs, outputs, given)


if __name__ == "__main__":
    main()
