"""Layers that are unlike ResNet-50's: float16 beside PyTorch's tuned cuDNN, int8 beside its floor.

Ours have a bias and their epilogue. The rival has neither. All tensors have channels last.
"""

import argparse
import math
import multiprocessing
from collections.abc import Callable
from typing import Any, NamedTuple

import timing
import torch

import plugdnn as dnn

_ROTATED_BYTES = 150e6
_INT8_OPERATIONS = 1.56e9  # in a microsecond, on an H100 or H200


class Layer(NamedTuple):
    batch: int
    inputs: int
    size: tuple[int, ...]  # none for an inner product
    outputs: int
    taps: tuple[int, ...] = ()
    activation: str | None = None
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    binary: str = ""  # a key of BINARIES

    @property
    def window(self) -> dict[str, Any]:
        """Windows that overlap are padded."""
        if not self.size:
            return {}
        reaches = ((taps - self.stride) * self.dilation for taps in self.taps)
        padding = tuple(max(reach, 0) // 2 for reach in reaches)
        steps = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        return {"padding": padding, **steps}


# The steps after the activation, each with the axes along which its tensor varies.
BINARIES = {
    "": [],
    "equalised": [("attenuate", "channels")],
    "row scales": [("mul", "pixels"), ("add", "channels")],
    "shortcut": [("add", "all")],
}
LAYERS = {
    "vit qkv": Layer(12608, 768, (), 2304),
    "vit qkv, row scales": Layer(12608, 768, (), 2304, binary="row scales"),
    "vit fc1 relu": Layer(12608, 768, (), 3072, (), "relu"),
    "vit fc1 gelu": Layer(12608, 768, (), 3072, (), "gelu"),
    "vit fc1 gelu, equalised": Layer(12608, 768, (), 3072, (), "gelu", binary="equalised"),
    "vit fc1 silu": Layer(12608, 768, (), 3072, (), "silu"),
    "vit fc2": Layer(12608, 3072, (), 768),
    "convnext fc1 relu": Layer(200704, 96, (), 384, (), "relu"),
    "convnext fc1 gelu": Layer(200704, 96, (), 384, (), "gelu"),
    "convnext fc1 silu": Layer(200704, 96, (), 384, (), "silu"),
    "patches 16x16": Layer(64, 3, (224, 224), 768, (16, 16), stride=16),
    "patches 4x4": Layer(64, 3, (224, 224), 96, (4, 4), stride=4),
    "yolo 1x1 silu": Layer(32, 64, (160, 160), 64, (1, 1), "silu"),
    "yolo 3x3 silu": Layer(32, 128, (40, 40), 128, (3, 3), "silu"),
    "yolo 3x3 silu, shortcut": Layer(32, 128, (40, 40), 128, (3, 3), "silu", binary="shortcut"),
    "yolo head 255": Layer(32, 128, (80, 80), 255, (1, 1)),
    "mbconv expand silu": Layer(64, 24, (56, 56), 144, (1, 1), "silu"),
    "mbconv expand hardswish": Layer(64, 24, (56, 56), 72, (1, 1), "hardswish"),
    "mbconv 5x5 silu": Layer(64, 240, (28, 28), 240, (5, 5), "silu", groups=240),
    "mbconv 5x5 silu, equalised": Layer(
        64, 240, (28, 28), 240, (5, 5), "silu", groups=240, binary="equalised"
    ),
    "mbconv project": Layer(64, 72, (56, 56), 24, (1, 1)),
    "regnet groups of 24": Layer(64, 216, (28, 28), 216, (3, 3), groups=9),
    "regnet groups of 56": Layer(64, 448, (14, 14), 448, (3, 3), groups=8),
    "shufflenet 58": Layer(64, 58, (28, 28), 58, (1, 1)),
    "inception 1x7": Layer(64, 160, (17, 17), 160, (1, 7)),
    "densenet 3x3": Layer(64, 128, (56, 56), 32, (3, 3)),
    "unet stem": Layer(8, 3, (512, 512), 32, (3, 3), "relu"),
    "unet 16": Layer(8, 16, (512, 512), 16, (3, 3), "relu"),
    "unet 32": Layer(8, 32, (512, 512), 32, (3, 3), "relu"),
    "unet head": Layer(8, 32, (512, 512), 2, (1, 1)),
    "vae 128": Layer(4, 128, (512, 512), 128, (3, 3)),
    "vae 512": Layer(4, 512, (128, 128), 512, (3, 3)),
    "vae rgb": Layer(4, 128, (512, 512), 3, (3, 3)),
    "aspp dilation 24": Layer(8, 2048, (65, 65), 256, (3, 3), dilation=24),
    "video 96": Layer(1, 96, (6, 240, 416), 96, (3, 3, 3)),
    "video 384": Layer(1, 384, (4, 60, 104), 384, (3, 3, 3)),
    "nnunet 32": Layer(1, 32, (128, 128, 128), 32, (3, 3, 3)),
    "nnunet stem": Layer(1, 1, (128, 128, 128), 32, (3, 3, 3)),
    "depthwise 3-D": Layer(8, 96, (16, 28, 28), 96, (3, 3, 3), groups=96),
    "vocoder 11 taps": Layer(8, 128, (16384,), 128, (11,), dilation=5),
    "wav2vec stem": Layer(8, 1, (160000,), 512, (10,), stride=5),
    "wav2vec positions": Layer(8, 768, (499,), 768, (128,), groups=16),
    "conformer depthwise": Layer(32, 512, (400,), 512, (31,), groups=512),
    "up 2x2": Layer(8, 128, (128, 128), 64, (2, 2), stride=2, transposed=True),
    "up 4x4": Layer(16, 256, (32, 32), 128, (4, 4), stride=2, transposed=True),
    "vocoder up 16": Layer(8, 256, (2048,), 128, (16,), stride=8, transposed=True),
}


def channels_last(*shape: int) -> torch.Tensor:
    return torch.randn(shape[0], *shape[2:], shape[1], device="cuda").half().movedim(-1, 1)


class Contest:
    """A layer's data and its two plans."""

    def __init__(self, layer: Layer) -> None:
        self.layer, dims = layer, len(layer.size)
        self.x = channels_last(layer.batch, layer.inputs, *layer.size)
        sides = (layer.outputs, layer.inputs // layer.groups)
        self.w = channels_last(*(sides[::-1] if layer.transposed else sides), *layer.taps)
        self.w /= math.sqrt(self.w.numel() / layer.outputs)
        self.bias = torch.randn(layer.outputs, device="cuda")
        name = f"conv{'_transpose' * layer.transposed}{dims}d" if dims else "linear"
        self.native = getattr(torch.nn.functional, name)
        self.shape = self.native(self.x.to("meta"), self.w.to("meta"), **layer.window).shape
        shapes = {
            "channels": (1, layer.outputs, *(1,) * dims),
            "pixels": (layer.batch, 1, *self.shape[2:]),
            "all": self.shape,
        }
        self.binaries = [
            (step, channels_last(*shapes[axes]).clamp(-1, 1))
            for step, axes in BINARIES[layer.binary]
        ]
        self.xq = dnn.relayout(self.x, dtype=dnn.quint8(0.035, 128))
        wq = dnn.relayout(self.w, dtype=dnn.qint8(float(self.w.abs().max()) / 127))
        self.half = self._plan(self.x, self.w, dnn.float16)
        self.int8 = self._plan(self.xq, wq, dnn.quint8(0.05, 128))

    def _plan(self, x: Any, w: Any, dtype: dnn.DType) -> Any:
        layer = self.layer
        operator: Any = dnn.conv_transpose if layer.transposed else dnn.conv
        operator = operator if layer.size else dnn.inner_product
        steps = [dnn.Binary(*step) for step in self.binaries]
        epilogue = {"activation": layer.activation, "post_ops": steps, "out_dtype": dtype}
        layout = ("NC", "NWC", "NHWC", "NDHWC")[len(layer.size)]
        return operator.plan(x, w, self.bias, out_layout=layout, **epilogue, **layer.window)

    def rival(self, x: torch.Tensor) -> Any:
        return self.native(x, self.w, **self.layer.window)

    def check(self) -> None:
        y = self.rival(self.x).float() + self.bias.view(-1, *(1,) * len(self.layer.size))
        y = getattr(torch.nn.functional, self.layer.activation)(y) if self.layer.activation else y
        for step, tensor in self.binaries:
            y = y + tensor if step == "add" else y * tensor
        for result, most in ((self.half(self.x), 0.003), (self.int8(self.xq), 0.08)):
            real: Any = dnn.relayout(result, dtype="float32", out=torch.empty_like(y))
            assert (real - y).norm() < most * y.norm(), self.layer

    def floor(self) -> float:
        """Of int8, in microseconds."""
        inputs, outputs = self.x.numel(), math.prod(self.shape)
        pixels = inputs // self.layer.inputs if self.layer.transposed else outputs // self.shape[1]
        bandwidth = 4.3e6 if "H200" in torch.cuda.get_device_name() else 3e6
        others = self.w.numel() + sum(tensor.nbytes for _, tensor in self.binaries)
        operations = 2 * pixels * self.w.numel()
        return max((inputs + outputs + others) / bandwidth, operations / _INT8_OPERATIONS)

    def microseconds(self, with_rival: bool) -> list[float]:
        """Of int8, float16 and the rival."""
        count = min(
            max(math.ceil(_ROTATED_BYTES / (self.x.numel() + math.prod(self.shape))), 3), 12
        )
        halves = [self.x.clone() for _ in range(count)]
        levels = [dnn.relayout(x, dtype=self.xq.dtype) for x in halves]
        runs: list[Callable[[int], Any]] = [
            lambda i: self.int8(levels[i]),
            lambda i: self.half(halves[i]),
            *[lambda i: self.rival(halves[i])] * with_rival,
        ]
        for run in runs:
            run(0)
        return timing.microseconds([timing.captured(run, count) for run in runs], count)


def compile_kernels(name: str) -> None:
    Contest(LAYERS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the layers whose names have one of these")
    parser.add_argument("--processes", type=int, default=8, help="that compile; 0 if it is done")
    parser.add_argument("--ours-only", action="store_true", help="neither time nor ask the rival")
    args = parser.parse_args()
    names = [name for name in LAYERS if any(word in name for word in args.words or [""])]
    if args.processes:
        with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
            pool.map(compile_kernels, names, 1)
    timing.start(None)
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name()}, microseconds\n")
    print("| Layer | Rival, float16 | float16 | int8 | int8 floor | int8 runs on |\n|-|-|-|-|-|-|")
    for name in names:
        contest = Contest(LAYERS[name])
        if not args.ours_only:
            contest.check()
        int8, half, rival, *_ = *contest.microseconds(not args.ours_only), math.nan
        steps = ", ".join(dict.fromkeys(step.partition(":")[0] for step in contest.int8.steps))
        times = " | ".join(f"{time:.1f}" for time in (rival, half, int8, contest.floor()))
        print(f"| {name} | {times} | {steps} |", flush=True)


if __name__ == "__main__":
    main()
