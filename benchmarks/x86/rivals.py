"""PyTorch, ONNX Runtime and OpenVINO on one layer, each in its best layout with packed weights.

ONNX Runtime and OpenVINO reorder their inputs and outputs into blocked layouts. A network pays for
that only at its ends, so they are charged only for the layer's own nodes, by their own profilers.

Both add a residual in place, into z's own memory, unless a later node still needs z.
"""

import json
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from model_rivals import openvino, openvino_settings, session
from onnx import helper, numpy_helper

from plugdnn.workloads import LayerInstance

warnings.filterwarnings("ignore", message=".*quantiz")
_LAYER_NODES = ("Conv", "Gemm", "MatMul", "FullyConnected", "Add", "Relu", "Clip", "Eltwise")


@dataclass
class Contestant:
    name: str
    run: Callable[[], Any]
    values: Callable[[Any], Any] = np.asarray  # of a run's result, in logical order
    seconds: Callable[[float], float] = float  # of the layer itself, given a run's wall time
    before_turn: Callable[[], object] = int


class Graph:
    """An ONNX graph that grows by one node at a time."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.feed: dict[str, Any] = {}
        self.outputs: list[str] = []  # before the last node's

    def input(self, name: str, values: Any) -> str:
        self.feed[name] = np.ascontiguousarray(values)
        return name

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for item in inputs:
            if not isinstance(item, str):
                self.constants.append(numpy_helper.from_array(item, f"c{len(self.constants)}"))
            names.append(item if isinstance(item, str) else self.constants[-1].name)
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return f"t{len(self.nodes) - 1}"

    def model(self) -> bytes:
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for n, v in self.feed.items()
        ]
        names = [*self.outputs, self.nodes[-1].output[0]]
        outputs = list(map(helper.make_empty_tensor_value_info, names))
        graph = helper.make_graph(self.nodes, "layer", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return bytes(
            helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
        )


def window(stride: Any, padding: Any, dilation: Any = (1, 1), groups: int = 1) -> dict[str, Any]:
    pads = [pair[side] for side in (0, 1) for pair in padding]
    return {"strides": stride, "pads": pads, "dilations": dilation, "group": groups}


def quantisation(dtype: Any) -> tuple[Any, Any]:
    return np.asarray(dtype.scale), np.asarray(dtype.zero_point, dtype.unpacked)


def unsigned(w: Any, dtype: Any) -> tuple[Any, Any, Any]:
    """The same weights as uint8, for which ONNX Runtime has an exact kernel."""
    scale = np.asarray(dtype.scale)
    return w.view(np.uint8) ^ 128, scale, np.full(scale.shape, 128, np.uint8)


def _on_onnx_runtime(name: str, graph: Graph, threads: int) -> Contestant:
    folder = tempfile.TemporaryDirectory()
    profiled = session(graph.model(), threads, f"{folder.name}/profile")

    def seconds(wall: float) -> float:
        nodes: dict[str, list[int]] = {}
        with folder:
            for event in json.loads(Path(profiled.end_profiling()).read_text()):
                if any(kind in event.get("args", {}).get("op_name", "") for kind in _LAYER_NODES):
                    nodes.setdefault(event["name"], []).append(event["dur"])
        return 1e-6 * float(np.median(np.sum(list(nodes.values()), axis=0)))

    return Contestant(name, lambda: profiled.run(None, graph.feed)[0], seconds=seconds)


def _on_openvino(graph: Graph, threads: int) -> Contestant:
    """Its profiler keeps only means, and only a new model starts them afresh."""
    core, settings = openvino.Core(), openvino_settings(threads) | {"PERF_COUNT": True}
    model = core.read_model(graph.model())
    requests: list[Any] = []  # one for each turn
    cold: list[float] = []  # the time of each one's first run
    runs: list[int] = []

    def mean(request: Any) -> float:
        nodes = [n for n in request.profiling_info if any(k in n.node_type for k in _LAYER_NODES)]
        return float(sum(node.real_time.total_seconds() for node in nodes))

    def infer() -> Any:
        runs[-1] += 1
        return requests[-1].infer(graph.feed, share_inputs=True, share_outputs=True)[0]

    def before_turn() -> None:
        requests.append(core.compile_model(model, "CPU", settings).create_infer_request())
        runs.append(0)
        infer()
        cold.append(mean(requests[-1]))

    def seconds(wall: float) -> float:
        turns = zip(requests, cold, runs, strict=True)
        return median((mean(each) * n - first) / (n - 1) for each, first, n in turns if n > 1)

    before_turn()
    return Contestant("OpenVINO", infer, seconds=seconds, before_turn=before_turn)


def _float_graph(case: LayerInstance, data: dict[str, Any], keeps_z: bool) -> Graph:
    graph, layer = Graph(), case.layer
    if layer.operator != "conv":
        graph.add("Gemm", graph.input("x", data["x"]), data["w"], data["bias"], transB=1)
        return graph

    def blocked(name: str) -> str:
        """A pool that changes nothing, so that the residual is in a layout that can be fused."""
        return graph.add("MaxPool", graph.input(name, data[name]), kernel_shape=[1, 1])

    z = blocked("z") if "z" in data else None
    x = graph.input("x", data["x"])
    y = graph.add("Conv", x, data["w"], data["bias"], **window(**layer.parameters))
    y = graph.add("Add", y, z) if z else y
    if layer.activation == "relu":
        y = graph.add("Relu", y)
    elif layer.activation == "relu6":
        y = graph.add("Clip", y, np.array(0, np.float32), np.array(6, np.float32))
    if keeps_z:
        graph.outputs.append(y)
        graph.add("Concat", y, z, axis=1)
    return graph


def _qlinear_graph(case: LayerInstance, data: dict[str, Any], weights: tuple[Any, ...]) -> Graph:
    graph, (x_dtype, _, y_dtype) = Graph(), case.dtypes
    x, y = (graph.input("x", data["x"]), *quantisation(x_dtype)), quantisation(y_dtype)
    if case.layer.operator == "conv":
        graph.add("QLinearConv", *x, *weights, *y, data["bias"], **window(**case.layer.parameters))
    else:
        graph.add("QGemm", *x, *weights, data["bias"], *y, transB=1, domain="com.microsoft")
    return graph


def _dequantising_graph(case: LayerInstance, data: dict[str, Any]) -> Graph:
    graph, (x_dtype, w_dtype, y_dtype) = Graph(), case.dtypes
    x = graph.add("DequantizeLinear", graph.input("x", data["x"]), *quantisation(x_dtype))
    w = graph.add("DequantizeLinear", data["w"], *quantisation(w_dtype), axis=0)
    bias = (data["bias"] * (x_dtype.scale * w_dtype.scale)).astype(np.float32)
    if case.layer.operator == "conv":
        y = graph.add("Conv", x, w, bias, **window(**case.layer.parameters))
    else:
        y = graph.add("Gemm", x, w, bias, transB=1)
    graph.add("QuantizeLinear", y, *quantisation(y_dtype))
    return graph


def _torch_window(case: LayerInstance) -> tuple[list[int], list[int], list[int], int]:
    layer = case.layer
    return [*layer.stride], [before for before, _ in layer.padding], [*layer.dilation], layer.groups


def _channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _torch_float(case: LayerInstance, data: dict[str, Any], keeps_z: bool) -> Iterator[Contestant]:
    x, w, bias = (torch.from_numpy(data[name]) for name in ("x", "w", "bias"))
    mkldnn = torch.ops.mkldnn
    if case.layer.operator != "conv":
        packed = mkldnn._reorder_linear_weight(w, len(x))
        yield Contestant("PyTorch", lambda: torch.nn.functional.linear(x, w, bias))
        yield Contestant(
            "PyTorch", lambda: mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
        )
        return
    stride, padding, dilation, groups = _torch_window(case)
    geometry, x = (padding, stride, dilation, groups), _channels_last(x)
    packed = mkldnn._reorder_convolution_weight(w, *geometry, list(x.shape))
    names = {None: ("none", []), "relu": ("relu", []), "relu6": ("hardtanh", [0.0, 6.0])}
    activation = (*names[case.layer.activation], "")
    fused = mkldnn._convolution_pointwise
    if "z" in data:
        z = _channels_last(torch.from_numpy(data["z"]))
        tail = ("add", 1.0, *activation)
        yield Contestant("PyTorch", lambda: fused.binary(x, z, packed, bias, *geometry, *tail))
        if not keeps_z:
            into, total = mkldnn._convolution_pointwise_.binary, z.clone()
            yield Contestant("PyTorch", lambda: into(total, x, packed, bias, *geometry, *tail))
    else:
        yield Contestant("PyTorch", lambda: fused(x, packed, bias, *geometry, *activation))


def _torch_int8(case: LayerInstance, data: dict[str, Any], engine: str) -> Contestant:
    x_dtype, w_dtype, y_dtype = case.dtypes
    torch.backends.quantized.engine = engine
    levels, scales = _channels_last(torch.from_numpy(data["x"])), torch.tensor(w_dtype.scale)
    x = torch._make_per_tensor_quantized_tensor(levels, float(x_dtype.scale), x_dtype.zero_point)
    zeros = torch.zeros(len(scales), dtype=torch.int64)
    w = torch._make_per_channel_quantized_tensor(torch.tensor(data["w"]), scales.double(), zeros, 0)
    bias = torch.tensor(data["bias"]) * scales * float(x_dtype.scale)
    ops, out = torch.ops.quantized, (float(y_dtype.scale), y_dtype.zero_point)
    if case.layer.operator == "conv":
        apply, packed = ops.conv2d, ops.conv2d_prepack(w, bias, *_torch_window(case))
    else:
        apply, packed = ops.linear, ops.linear_prepack(w, bias)
    return Contestant("PyTorch", lambda: apply(x, packed, *out), lambda y: y.int_repr().numpy())


def _torch_gradient(
    case: LayerInstance, data: dict[str, Any], arrange: Callable[[Any], Any]
) -> Contestant:
    layer, for_data = case.layer, case.direction == "backward_data"
    blanks = {"x": np.zeros(layer.x_shape, np.float32), "w": np.zeros(layer.w_shape, np.float32)}
    tensors = [arrange(torch.from_numpy((blanks | data)[name])) for name in ("dy", "x", "w")]
    stride, padding, dilation, groups = _torch_window(case)
    rest = (None, stride, padding, dilation, False, [0, 0], groups, [for_data, not for_data, False])
    return Contestant(
        "PyTorch", lambda: torch.ops.aten.convolution_backward(*tensors, *rest)[not for_data]
    )


def rivals(
    case: LayerInstance, data: dict[str, Any], threads: int, keeps_z: bool
) -> Iterator[Contestant]:
    """`data` holds each operand's stored values, in logical order."""
    torch.set_num_threads(threads)
    x_dtype, w_dtype, _ = case.dtypes
    if case.direction != "forward":
        yield _torch_gradient(case, data, _channels_last)
        yield _torch_gradient(case, data, torch.Tensor.contiguous)
    elif x_dtype.is_float:
        yield from _torch_float(case, data, keeps_z)
        yield _on_onnx_runtime("ONNX Runtime", _float_graph(case, data, keeps_z), threads)
        yield _on_openvino(_float_graph(case, data, keeps_z), threads)
    else:
        yield from (_torch_int8(case, data, engine) for engine in ("fbgemm", "onednn"))
        for weights in ((data["w"], *quantisation(w_dtype)), unsigned(data["w"], w_dtype)):
            yield _on_onnx_runtime("ONNX Runtime", _qlinear_graph(case, data, weights), threads)
        yield _on_openvino(_dequantising_graph(case, data), threads)
