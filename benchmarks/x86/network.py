"""The whole ResNet of examples/resnet.py, pooling included, beside ONNX Runtime on one photo.

    python benchmarks/x86/network.py --model resnet18

In int8, ONNX Runtime runs with unsigned weights, which are exact. It runs with signed ones too if
they give the same logits, as they do with VNNI.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from layers import race
from rivals import Contestant, Graph, onnx_session, window

example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "resnet.py"))
ResNet: Any = example["ResNet"]
_CONTRIB = {"domain": "com.microsoft"}


class FloatGraph(ResNet):  # type: ignore[misc]
    """Walks the example's network, and writes each step as ONNX nodes."""

    def written(self, images: Any) -> Graph:
        self.graph = Graph()
        self(self.graph.input("x", images))
        return self.graph

    def quantise(self, x: Any) -> Any:
        return x

    def operands(self, name: str, stride: int) -> tuple[Any, Any, dict[str, Any]]:
        w, bias = self.model[f"{name}.weight"], self.model[f"{name}.bias"]
        return w, bias, window([stride] * 2, [[w.shape[-1] // 2] * 2] * 2)

    def layer(
        self, name: str, x: Any, stride: int = 1, z: Any = None, activation: Any = "relu"
    ) -> Any:
        w, bias, geometry = self.operands(name, stride)
        if name == "fc":
            return self.graph.add("Gemm", x, w, bias, transB=1)
        y = self.graph.add("Conv", x, w, bias, **geometry)
        y = self.graph.add("Add", y, z) if z else y
        return self.graph.add("Relu", y) if activation else y

    def max_pool(self, x: Any) -> Any:
        return self.graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def average_pool(self, x: Any) -> Any:
        return self.graph.add("Flatten", self.graph.add("GlobalAveragePool", x))


class Int8Graph(FloatGraph):
    """Each tensor is a name, a scale and a zero point. With zero point 0, saturation is ReLU."""

    def weights(self, w: Any, scales: Any) -> tuple[Any, Any, Any]:
        return w.view(np.uint8) ^ 128, scales, np.full(len(w), 128, np.uint8)

    def levels(self, name: str) -> tuple[Any, Any]:
        scale, zero_point = (self.model[f"{name}.{part}"] for part in ("scale", "zero_point"))
        return np.array(scale, np.float32), np.array(zero_point, np.uint8)

    def quantise(self, x: Any) -> Any:
        return self.graph.add("QuantizeLinear", x, *self.levels("input")), *self.levels("input")

    def layer(
        self, name: str, x: Any, stride: int = 1, z: Any = None, activation: Any = "relu"
    ) -> Any:
        w, bias, geometry = self.operands(name, stride)
        scales = self.model[f"{name}.weight_scale"].astype(np.float32)
        weights = self.weights(w, scales)
        if name == "fc":
            bias = np.rint(bias / (x[1] * scales)).astype(np.int32)
            return self.graph.add("QGemm", *x, *weights, bias, transB=1, **_CONTRIB)
        out = self.levels(name)
        own = (np.array(3 * out[0]), np.array(128, np.uint8)) if z else out
        y = self.graph.add("QLinearConv", *x, *weights, *own, bias, **geometry)
        return self.graph.add("QLinearAdd", y, *own, *z, *out, **_CONTRIB) if z else y, *out

    def max_pool(self, x: Any) -> Any:
        return super().max_pool(x[0]), *x[1:]

    def average_pool(self, x: Any) -> Any:
        y = self.graph.add("QLinearGlobalAveragePool", *x, *self.levels("pool"), **_CONTRIB)
        return self.graph.add("Flatten", y), *self.levels("pool")


class SignedInt8Graph(Int8Graph):
    def weights(self, w: Any, scales: Any) -> tuple[Any, Any, Any]:
        return w, scales, np.zeros(len(w), np.int8)


def on_onnx_runtime(graph: Graph, threads: int) -> Contestant:
    return Contestant("ONNX Runtime", partial(onnx_session(graph, threads).run, None, graph.feed))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=4, help="of racing, for each dtype")
    arguments = parser.parse_args()

    images = example["normalise"](example["load_photos"](example["sample_photos"]()[0]), "cpu")
    floats = example["load_float"](arguments.model)
    int8 = example["Calibration"](floats).quantised(images)
    heats = {"float32": (floats, [FloatGraph]), "int8": (int8, [Int8Graph, SignedInt8Graph])}
    for dtype, (model, writers) in heats.items():
        graphs = [writer(model).written(images.numpy()) for writer in writers]
        rivals = [on_onnx_runtime(graph, arguments.threads) for graph in graphs]
        logits = rivals[0].run()[0]
        rivals = [rival for rival in rivals if np.array_equal(rival.run()[0], logits)]
        ours = Contestant("ours", partial(ResNet(model, threads=arguments.threads), images))
        if (found := int(ours.run().numpy().argmax())) != logits.argmax():
            raise SystemExit(f"{dtype}: ONNX Runtime does not find class {found}")
        race([[ours, *rivals]], arguments.seconds)
        own, other = 1e3 * ours.best, 1e3 * min(rival.best for rival in rivals)
        print(f"{dtype}: ours {own:.1f} ms, ONNX Runtime {other:.1f} ms, {other / own:.2f}x")


if __name__ == "__main__":
    main()
