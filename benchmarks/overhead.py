"""Host time: importing plugdnn, calls of tiny layers and models, and a model's new sizes.

    python benchmarks/overhead.py [--device cpu|cuda] [--minilm]

On a GPU the clock stops before the device is waited for, so the calls' times are times to enqueue.
With --minilm it downloads Xenova/all-MiniLM-L6-v2, and times that instead, beside ONNX Runtime.
"""

import argparse
import gc
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

import plugdnn as dnn
from plugdnn.backend import get_device, median_seconds
from plugdnn.graph import ops
from plugdnn.graph.ir import Graph

IMPORT_TARGET_MS = 60
CALLS, ROUNDS = 200, 40  # Few enough calls that a GPU's launch queue never fills.
MODEL_STEPS = 50
BINDING_TARGET = 50
LENGTHS, LOADS, NEW_SIZES_TARGET = range(10, 110), 3, 1.5
IMPORT = (
    "import numpy, time; t = time.perf_counter(); import plugdnn; print(time.perf_counter() - t)"
)


class Row(NamedTuple):
    name: str
    call: Callable[[], object]
    target: float | None = None  # in microseconds
    calls: int = CALLS  # in each round


def import_milliseconds() -> float:
    # An installed package has its bytecode, so the first run may write it.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", IMPORT]
    return 1e3 * min(float(subprocess.check_output(command, env=environment)) for _ in range(7))


def rows(library: str, device: str) -> Iterator[Row]:
    on_cpu = device == "cpu"
    channels, size, real = (8, 4, np.float32) if on_cpu else (64, 8, np.float16)
    planned, plain, anew = (5, 25, BINDING_TARGET) if on_cpu else (9, None, None)
    module, rng = import_module(library), np.random.default_rng(0)

    def array(*shape: int, dtype: Any = real) -> Any:
        """Channels last in memory."""
        host = rng.integers(-3, 4, shape).astype(dtype)
        made = module.from_numpy(host).to(device) if library == "torch" else module.asarray(host)
        return module.moveaxis(made, -1, 1) if len(shape) > 1 else made

    image, filters = (1, size, size, channels), (channels, 1, 1, channels)
    x, y, z, w, bias = array(*image), array(*image), array(*image), array(*filters), array(channels)
    plan = dnn.conv.plan(x, w, bias, activation="relu")
    residual = dnn.conv.plan(x, w, bias, z=z, activation="relu")
    expected = dnn.conv(
        *(dnn.Tensor(a).numpy() for a in (x, w, bias)), activation="relu", algo="reference.*"
    )
    np.testing.assert_array_equal(dnn.Tensor(plan(x, out=y)).numpy(), expected)
    xq, yq, wq = (
        dnn.Tensor(array(*shape, dtype=np.int8), dtype=dnn.qint8(0.1))
        for shape in (image, image, filters)
    )
    quantised = dnn.conv.plan(xq, wq, activation="relu", out=yq)
    print(f"{library}: {channels} channels, {size}x{size}, 1x1 filter, by {plan.algo}")

    yield Row(f"{library}: plan(x, out=y)", lambda: plan(x, out=y), planned)
    yield Row(f"{library}: plan(xq, out=yq), int8", lambda: quantised(xq, out=yq), planned)
    scales = (dnn.qint8(1 + turn / 2**20) for turn in itertools.count())
    yield Row(
        f"{library}: plan(xq, out=yq), a new scale",
        lambda: quantised(dnn.Tensor(xq.array, dtype=next(scales)), out=yq),
        anew,
        calls=20,
    )
    # More sizes than a plan remembers, so each comes as a new one. The kernel's time is included,
    # so the images have one pixel.
    batches = array(2 * CALLS, 1, 1, channels), array(2 * CALLS, 1, 1, channels)
    parts = itertools.cycle([[each[:n] for each in batches] for n in range(2, 2 * CALLS)])
    on_pixels = dnn.conv.plan(batches[0][:1], w, bias, activation="relu")

    def on_the_next_batch() -> None:
        x, y = next(parts)
        on_pixels(x, out=y)

    yield Row(f"{library}: plan(x, out=y), a new batch size", on_the_next_batch, anew, calls=20)
    scale = array(1)
    dynamic = dnn.conv.plan(
        xq, wq, post_ops=[dnn.Binary("mul", dnn.Spec((1,), real, device=device))]
    )
    yield Row(f"{library}: plan(xq, binary0=scale)", lambda: dynamic(xq, binary0=scale))
    yield Row(f"{library}: plan(x, z=z, out=y)", lambda: residual(x, z=z, out=y))
    yield Row(f"{library}: plan(x)", lambda: plan(x))
    yield Row(f"{library}: conv(x, w)", lambda: dnn.conv(x, w), plain)
    yield Row(
        f"{library}: conv(x, w, bias, relu)", lambda: dnn.conv(x, w, bias, activation="relu"), plain
    )
    one, many = (chain_of_convolutions(steps, x, device) for steps in (1, MODEL_STEPS))
    yield Row(f"{library}: a Model of 1 step", lambda: one(x))
    whole = 2 * MODEL_STEPS if on_cpu else 30
    yield Row(f"{library}: a Model of {MODEL_STEPS} steps", lambda: many(x), whole, calls=10)
    if library == "torch":
        yield Row("PyTorch's conv2d(x, w)", lambda: module.conv2d(x, w))
        yield Row("PyTorch's conv2d(x, w, bias).relu_()", lambda: module.conv2d(x, w, bias).relu_())


def chain_of_convolutions(steps: int, x: Any, device: str) -> dnn.Model:
    """Each is 1x1, with ReLU."""
    tensor = dnn.Tensor(x)
    channels = tensor.shape[1]
    identity = np.eye(channels, dtype=tensor.dtype.storage)[:, :, None, None]
    node = first = ops.graph_input("x", tensor.shape, tensor.dtype)
    for _ in range(steps):
        node = ops.elementwise("relu(x0)", ops.make("conv", x=node, w=ops.constant(identity)))
    return dnn.Model.from_graph(Graph((first,), {"y": node}), device)


def new_sizes(file_name: str, device: str) -> None:
    """Two passes over lengths that MiniLM has not seen, on one thread and with host arrays.

    The model is loaded several times, and the passes with the median ratio are reported.
    """
    path = import_module("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", file_name)
    rng = np.random.default_rng(0)

    def sentence(length: int) -> list[Any]:
        words = rng.integers(1000, 30000, (1, length))
        return [words, np.ones_like(words), np.zeros_like(words)]

    def one_pass(model: dnn.Model) -> float:
        start = time.perf_counter()
        for inputs in sentences:
            model(*inputs)
        return 1e3 * (time.perf_counter() - start) / len(sentences)

    sentences, passes = [sentence(length) for length in LENGTHS], []
    for _ in range(LOADS):
        with dnn.options(threads=1):
            model = dnn.load(path, device)
        steps = len(model.explain(*sentence(8)).steps)
        gc.collect()  # Loading leaves a full collection due, which is no cost of a new size.
        passes.append((one_pass(model), one_pass(model)))
    first, second = sorted(passes, key=lambda pair: pair[0] / pair[1])[LOADS // 2]
    print(f"{file_name}: {steps} steps, {LENGTHS[0]} to {LENGTHS[-1]} tokens")
    report("a length's first call", first, "ms", None)
    report("its second call", second, "ms", None)
    report("their ratio", first / second, "x ", NEW_SIZES_TARGET)
    if device == "cpu" and find_spec("onnxruntime"):
        session = onnx_runtime_session(path)
        for length in (16, 128):
            feeds = dict(zip(model.inputs, sentence(length), strict=True))
            runs = partial(model.run, feeds), partial(session.run, None, feeds)
            ours, theirs = median_seconds(runs, rounds=ROUNDS, repeats=2)
            report(f"a warm call of {length} tokens", 1e3 * ours, "ms", None)
            report("the same in ONNX Runtime", 1e3 * theirs, "ms", None)


def onnx_runtime_session(path: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = import_module("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def microseconds(measured: list[Row], wait: Callable[[], None]) -> list[float]:
    """The median over interleaved rounds. Rows that make fewer calls have rounds of their own."""
    taken: dict[Row, float] = {}
    for calls in sorted({row.calls for row in measured}):
        alike = [row for row in measured if row.calls == calls]
        runs = [row.call for row in alike]
        seconds = median_seconds(runs, rounds=ROUNDS, repeats=calls, prepare=lambda _: wait())
        taken |= zip(alike, seconds, strict=True)
    wait()
    return [1e6 * taken[row] for row in measured]


def report(name: str, value: float, unit: str, target: float | None) -> None:
    verdict = "" if target is None else f"{'within' if value <= target else 'OVER'} {target}"
    print(f"{name:44}{value:7.2f} {unit}  {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--minilm", action="store_true")
    arguments = parser.parse_args()
    device = get_device(arguments.device)
    print(device.description)
    if arguments.minilm:
        for file_name in ("onnx/model.onnx", "onnx/model_quantized.onnx"):
            new_sizes(file_name, device.name)
        return
    importing = import_milliseconds()
    libraries = [device.array_module]
    if find_spec("torch") and (device.kind == "cpu" or import_module("torch").cuda.is_available()):
        libraries.append("torch")
    measured = [row for library in libraries for row in rows(library, device.name)]
    report("import plugdnn, after NumPy", importing, "ms", IMPORT_TARGET_MS)
    for row, taken in zip(measured, microseconds(measured, device.synchronize), strict=True):
        report(row.name, taken, "us", row.target)


if __name__ == "__main__":
    main()
