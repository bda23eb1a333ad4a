"""cuDNN's ways to run a layer: its graph API, its older direct call, and PyTorch's tuned choice."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import cudnn
import torch
from torch import Tensor

from plugdnn.workloads import Layer

MOST_PLANS = 12
Run = Callable[[Tensor, Tensor, Tensor], object]  # on the first input, the second, and the output


class Job(NamedTuple):
    """Tensors are in logical order, with the channels last in memory."""

    layer: Layer
    direction: str
    first: Tensor
    second: Tensor
    out: Tensor
    scale: Tensor  # float32, by channel: for int8 and FP8
    bias: Tensor
    allow_tf32: bool


@cache
def _handle() -> Any:
    handle = cudnn.create_handle()
    cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
    return handle


def graph_plans(job: Job) -> Iterator[tuple[str, Run]]:
    """The first plans that cuDNN's heuristics offer. Forward, they have bias and ReLU fused."""
    kinds, layer, is_int8 = cudnn.data_type, job.layer, job.first.dtype == torch.int8
    floats = {"intermediate_data_type": kinds.FLOAT, "compute_data_type": kinds.FLOAT}
    graph = cudnn.pygraph(**floats, handle=_handle())
    # tensor_like goes through DLPack, and does not know its FP8 types.
    first, second = (
        graph.tensor(dim=list(each.shape), stride=list(each.stride()), data_type=each.dtype)
        for each in (job.first, job.second)
    )
    fixed = {}
    padding = [before for before, _ in layer.padding]
    window = {"padding": padding, "stride": list(layer.stride), "dilation": list(layer.dilation)}

    def by_channel(values: Tensor) -> Any:
        count = len(values)
        shape = {"dim": [1, count, 1, 1], "stride": [count, 1, count, count]}
        fixed[made := graph.tensor(**shape, data_type=values.dtype)] = values
        return made

    if job.direction == "backward_data":
        out = graph.conv_dgrad(loss=first, filter=second, **window)
    elif job.direction == "backward_weights":
        out = graph.conv_wgrad(image=first, loss=second, **window)
    else:
        sums = kinds.INT32 if is_int8 else kinds.FLOAT
        out = graph.conv_fprop(image=first, weight=second, **window, compute_data_type=sums)
        if job.first.itemsize == 1:
            out = graph.mul(out.set_data_type(sums), by_channel(job.scale))
        out = graph.relu(graph.bias(out, by_channel(job.bias)))
    out.set_output(True).set_data_type(job.out.dtype)
    out.set_dim(list(job.out.shape)).set_stride(list(job.out.stride()))
    try:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        if job.first.dtype == torch.float32 and not job.allow_tf32:
            graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
        graph.check_support()
    except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
        return
    for index in range(min(MOST_PLANS, graph.get_execution_plan_count())):
        with suppress(cudnn.cudnnGraphNotSupportedError, RuntimeError):
            graph.build_plan_at_index(index)
            space = _scratch(graph.get_workspace_size_plan_at_index(index))

            def run(
                a: Tensor, b: Tensor, c: Tensor, index: int = index, space: Any = space
            ) -> None:
                tensors = {first: a, second: b, out: c, **fixed}
                graph.execute_plan_at_index(tensors, space, index, handle=_handle())

            yield f"graph {graph.get_plan_name_at_index(index)}", run


def _scratch(nbytes: int) -> Tensor:
    return torch.empty(max(nbytes, 1), dtype=torch.uint8, device="cuda")


def direct_int8(job: Job) -> Iterator[tuple[str, Run]]:
    """cudnnConvolutionBiasActivationForward, which has one scale for all channels."""
    library, layer = ctypes.CDLL("libcudnn.so.9"), job.layer
    nhwc, int8, float32, int32, precomputed_gemm = 1, 3, 0, 4, 1

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, f"cudnn{name}")(*arguments):
            raise RuntimeError(f"cudnn{name} gave status {status}")

    def new(name: str, *settings: object, setter: str = "") -> ctypes.c_void_p:
        call(f"Create{name}Descriptor", ctypes.byref(made := ctypes.c_void_p()))
        call(f"Set{name}{setter}Descriptor", made, *settings)
        return made

    handle, size = ctypes.c_void_p(_handle()), ctypes.c_size_t()
    padding = [before for before, _ in layer.padding]
    try:
        x, y = (new("Tensor", nhwc, int8, *t.shape, setter="4d") for t in (job.first, job.out))
        bias = new("Tensor", nhwc, float32, 1, len(job.bias), 1, 1, setter="4d")
        w = new("Filter", int8, nhwc, *job.second.shape, setter="4d")
        conv = new("Convolution", *padding, *layer.stride, *layer.dilation, 1, int32, setter="2d")
        relu = new("Activation", 1, 0, ctypes.c_double(0))
        call("SetConvolutionMathType", conv, 1)
        call("SetConvolutionGroupCount", conv, layer.groups)
        arguments = handle, x, w, conv, y, precomputed_gemm, ctypes.byref(size)
        call("GetConvolutionForwardWorkspaceSize", *arguments)
    except RuntimeError:
        return
    space = _scratch(size.value)
    scale, zero = (ctypes.byref(ctypes.c_float(v)) for v in (float(job.scale[0]), 0))

    def run(a: Tensor, b: Tensor, c: Tensor) -> None:
        at_x, at_w, at_y, at_bias, at_space = (
            ctypes.c_void_p(tensor.data_ptr()) for tensor in (a, b, c, job.bias, space)
        )
        call(
            "ConvolutionBiasActivationForward", handle, scale, x, at_x, w, at_w, conv,
            precomputed_gemm, at_space, size, zero, y, at_y, bias, at_bias, relu, y, at_y,
        )  # fmt: skip

    yield "direct", run


def pytorch(job: Job) -> Iterator[tuple[str, Run]]:
    """The convolution alone, with no bias or ReLU, after PyTorch has timed cuDNN's engines."""
    layer, padding = job.layer, [before for before, _ in job.layer.padding]
    window = layer.stride, padding, layer.dilation, False, (0, 0), layer.groups
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, job.allow_tf32
    backward = torch.ops.aten.convolution_backward
    runs: dict[str, Run] = {
        "forward": lambda x, w, _: torch.ops.aten.convolution(x, w, None, *window),
        "backward_data": lambda dy, w, x: backward(dy, x, w, None, *window, (True, False, False))[
            0
        ],
        "backward_weights": lambda x, dy, w: backward(
            dy, x, w, None, *window, (False, True, False)
        )[1],
    }
    yield "pytorch", runs[job.direction]
