"""The operators between the layers beside PyTorch's and ONNX Runtime's, at the sizes of networks.

    python benchmarks/x86/operators.py [--threads 1] [WORD...]

All run in one process, in turns, and ours is checked against PyTorch's result. Images are channels
last for us and for PyTorch. ONNX Runtime gets the nodes that a file would hold, with its outputs
bound. A ratio is the faster rival's time over ours. "int8" is ours with quantised data, and "bind"
the time to bind a built kernel to a problem.
"""

import argparse
import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
import torch
from torch.nn import functional

import plugdnn as dnn
from plugdnn.backend import Setup, get_algorithm, median_seconds, mismatch, pose

TURN_SECONDS = 0.003  # long enough that nearly all its runs are warm
LEVELS = dnn.qint8(1 / 32)


class Contest(NamedTuple):
    name: str
    operator: str
    inputs: list[torch.Tensor]  # a, b and c to ONNX
    arguments: dict[str, Any]
    pytorch: Callable[..., torch.Tensor]
    nodes: str = ""  # in ONNX's text format, giving y


def image(channels: int, side: int) -> torch.Tensor:
    return torch.randn(1, side, side, channels).permute(0, 3, 1, 2)


def heads(length: int, count: int, size: int) -> list[torch.Tensor]:
    """q, k and v, as slices of one projection."""
    return list(torch.randn(1, length, 3, count, size).permute(2, 0, 3, 1, 4))


def elementwise_contests() -> Iterator[Contest]:
    def contest(name: str, text: str, inputs: list[torch.Tensor], *rivals: Any) -> Contest:
        return Contest(name, "elementwise", inputs, {"expression": text}, *rivals)

    yield contest(
        "add 64x56x56", "x0 + x1", [image(64, 56), image(64, 56)], torch.add, "y=Add(a,b)"
    )
    yield contest(
        "batch norm and ReLU, a slice of 256x28x28",
        "relu(x0 * x1 + x2)",
        [image(512, 28)[:, :256], image(256, 1), image(256, 1)],
        lambda x, scale, shift: torch.addcmul(shift, x, scale).relu_(),
        "m=Mul(a,b) s=Add(m,c) y=Relu(s)",
    )
    yield contest(
        "gate 144x28x28", "x0 * x1", [image(144, 28), image(144, 1)], torch.mul, "y=Mul(a,b)"
    )
    yield contest(
        "gate 16x56x56", "x0 * x1", [image(16, 56), image(16, 1)], torch.mul, "y=Mul(a,b)"
    )
    yield contest(
        "GELU 128x1536", "gelu(x0)", [torch.randn(128, 1536)], functional.gelu, "y=Gelu(a)"
    )
    planar = Contest(
        "NCHW to NHWC 3x224x224", "elementwise", [torch.randn(1, 3, 224, 224)], {}, torch.neg
    )
    yield planar._replace(
        arguments={"expression": "x0", "out_layout": "NHWC"},
        pytorch=lambda x: x.contiguous(memory_format=torch.channels_last),
    )


def image_contests() -> Iterator[Contest]:
    yield Contest(
        "max pool 3x3/2 64x112x112",
        "pool",
        [image(64, 112)],
        {"size": 3, "stride": 2, "padding": 1},
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        "y=MaxPool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1]>(a)",
    )
    for name, x in (("", image(128, 56)), (" NCHW", image(128, 56).contiguous())):
        yield Contest(
            f"average pool 2x2 128x56x56{name}",
            "pool",
            [x],
            {"kind": "average", "size": 2},
            lambda x: functional.avg_pool2d(x, 2),
            "y=AveragePool<kernel_shape=[2,2],strides=[2,2]>(a)",
        )
    for channels, side in ((2048, 7), (96, 56)):
        yield Contest(
            f"global pool {channels}x{side}x{side}",
            "pool",
            [image(channels, side)],
            {"kind": "average"},
            lambda x: functional.adaptive_avg_pool2d(x, 1),
            "y=GlobalAveragePool(a)",
        )
    for mode, theirs in (("nearest", "nearest"), ("linear", "bilinear")):
        yield Contest(
            f"{mode} x2 64x40x40",
            "resize",
            [image(64, 40)],
            {"scale": 2, "mode": mode},
            partial(functional.interpolate, scale_factor=2, mode=theirs),
            f's=Constant<value_floats=[1.0,1.0,2.0,2.0]>() y=Resize<mode="{mode}">(a,,s)',
        )
    yield Contest(
        "group norm and SiLU 256x64x64",
        "normalize",
        [image(256, 64), torch.randn(256), torch.randn(256)],
        {"kind": "group", "groups": 32, "activation": "silu"},
        lambda x, w, b: functional.silu(functional.group_norm(x, 32, w, b), inplace=True),
    )


def transformer_contests() -> Iterator[Contest]:
    for rows, width in ((3136, 96), (128, 384), (197, 768), (64, 4096)):
        yield Contest(
            f"layer norm {rows}x{width}",
            "normalize",
            [torch.randn(rows, width), torch.randn(width), torch.randn(width)],
            {},
            lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
            "y=LayerNormalization(a,b,c)",
        )
    x = [torch.randn(197, 768)]
    yield Contest(
        "max_abs 197x768", "reduce", x, {"kind": "max_abs", "axes": 1}, lambda x: x.abs().amax(1)
    )
    yield Contest("softmax 197x768", "softmax", x, {}, lambda x: x.softmax(1), "y=Softmax(a)")
    for length, count, size in ((16, 12, 32), (128, 12, 32), (197, 12, 64), (1500, 6, 64)):
        yield Contest(
            f"attention {count}x{length}x{size}",
            "attention",
            heads(length, count, size),
            {},
            functional.scaled_dot_product_attention,
            f"r=Constant<value_float={size**-0.5}>() q=Mul(a,r) k=Transpose<perm=[0,1,3,2]>(b) "
            "s=MatMul(q,k) p=Softmax(s) y=MatMul(p,c)",
        )
    inputs = [torch.randint(8000, (128,)), torch.randn(8000, 384)]
    yield Contest("embedding 128x384", "gather", inputs, {}, functional.embedding, "y=Gather(b,a)")


def onnx_runtime(contest: Contest, threads: int) -> Callable[[], object]:
    arrays = {name: x.contiguous().numpy() for name, x in zip("abc", contest.inputs, strict=False)}
    inputs = ", ".join(
        f"{'int64' if x.dtype == np.int64 else 'float'}{list(x.shape)} {name}"
        for name, x in arrays.items()
    )
    result = np.empty(contest.pytorch(*contest.inputs).shape, np.float32)
    header = '<ir_version: 9, opset_import: ["": 20]>'
    text = f"{header} g ({inputs}) => (float{list(result.shape)} y) {{ {contest.nodes} }}"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        onnx.parser.parse_model(text).SerializeToString(), options
    )
    binding = session.io_binding()
    for name, x in arrays.items():
        binding.bind_cpu_input(name, x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(result))
    return lambda kept=(arrays, result): session.run_with_iobinding(binding)  # type: ignore[misc]


def ours(contest: Contest, inputs: list[Any], **options: Any) -> Callable[[], Any]:
    call = partial(dnn.operator(contest.operator), *inputs, **contest.arguments, **options)
    return partial(call, out=call())


def quantised(contest: Contest) -> list[Any]:
    """With the largest inputs in int8."""
    most = max(x.numel() for x in contest.inputs)
    return [
        dnn.Tensor((32 * x).round().clamp(-127, 127).to(torch.int8), dtype=LEVELS)
        if x.numel() == most
        else x
        for x in contest.inputs
    ]


def binding(contest: Contest) -> Callable[[], object]:
    problem, context = pose(contest.operator, *contest.inputs, **contest.arguments)
    kernel = get_algorithm(f"onednn_like.{contest.operator}.tiles").build(
        Setup(problem, "", context, {})
    )
    return partial(kernel.bind, problem)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "words", nargs="*", help="run only the contests whose name has one of these"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contest")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    columns = ("float32", "int8", "bind", "PyTorch", "ORT")
    print(f"{'microseconds':42}" + "".join(f"{name:>9}" for name in (*columns, "ratio")))
    for contest in (*elementwise_contests(), *image_contests(), *transformer_contests()):
        if args.words and not any(word in contest.name for word in args.words):
            continue
        calls: list[Callable[[], Any]] = [
            ours(contest, contest.inputs, threads=args.threads),
            ours(contest, quantised(contest), threads=args.threads, out_dtype=LEVELS),
            binding(contest),
            partial(contest.pytorch, *contest.inputs),
            *([onnx_runtime(contest, args.threads)] if contest.nodes else []),
        ]
        result, expected = dnn.Tensor(calls[0]()).numpy(), contest.pytorch(*contest.inputs).numpy()
        if wrong := mismatch(result, expected, dnn.float32):
            raise SystemExit(f"{contest.name} is wrong: {wrong}")
        repeats = math.ceil(TURN_SECONDS / median_seconds(calls[:1])[0])
        times = median_seconds(calls, seconds=args.seconds, repeats=repeats)
        shown = "".join(f"{1e6 * each:9.1f}" for each in times)
        print(f"{contest.name:42}{shown:45}{min(times[3:]) / times[0]:9.2f}", flush=True)


if __name__ == "__main__":
    main()
