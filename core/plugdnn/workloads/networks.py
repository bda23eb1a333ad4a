"""The built-in workloads: every convolution and product of a network, at batch 1."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from plugdnn.workloads.layers import Layer

IMAGE_SIZE = 224
CLASSES = 1000


def _conv(
    name: str, size: int, ins: int, outs: int, kernel: int = 1, stride: int = 1, **rest: Any
) -> Layer:
    """A square convolution. An odd filter is padded to keep the size; an even one cuts patches."""
    pad = kernel // 2 * (kernel % 2)
    weights = (outs, ins // rest.get("groups", 1), kernel, kernel)
    window = (stride, stride), ((pad, pad), (pad, pad)), (1, 1)
    return Layer(name, "conv", (1, ins, size, size), weights, *window, **rest)


def _linear(name: str, ins: int, outs: int, rows: int = 1, **rest: Any) -> Layer:
    return Layer(name, "inner_product", (rows, ins), (outs, ins), rows=rows, **rest)


def resnet50() -> Iterator[Layer]:
    """Version 1.5, which strides in the 3x3 convolution of a block."""
    yield _conv("conv1", IMAGE_SIZE, 3, 64, 7, 2, activation="relu")
    size, ins = IMAGE_SIZE // 4, 64
    for stage, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
            yield _conv(f"{name}.conv1", size, ins, width, activation="relu")
            yield _conv(f"{name}.conv2", size, width, width, 3, stride, activation="relu")
            if block == 0:
                yield _conv(f"{name}.downsample", size, ins, 4 * width, 1, stride)
            size, ins = size // stride, 4 * width
            yield _conv(f"{name}.conv3", size, width, ins, residual=True, activation="relu")
    yield _linear("fc", ins, CLASSES)


def mobilenet_v2() -> Iterator[Layer]:
    yield _conv("stem", IMAGE_SIZE, 3, 32, 3, 2, activation="relu6")
    size, ins = IMAGE_SIZE // 2, 32
    # expansion, output channels, blocks, the first block's stride
    stages = [
        (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
        (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
    ]  # fmt: skip
    for stage, (expansion, outs, blocks, first_stride) in enumerate(stages):
        for block in range(blocks):
            name, stride, wide = f"blocks.{stage}.{block}", 1 if block else first_stride, ins
            if expansion > 1:
                wide *= expansion
                yield _conv(f"{name}.expand", size, ins, wide, activation="relu6")
            yield _conv(
                f"{name}.depthwise", size, wide, wide, 3, stride, groups=wide, activation="relu6"
            )
            size, ins = size // stride, outs
            yield _conv(f"{name}.project", size, wide, outs, residual=block > 0)
    yield _conv("head", size, ins, 1280, activation="relu6")
    yield _linear("classifier", 1280, CLASSES)


def convnext_tiny() -> Iterator[Layer]:
    """The two linear layers of a block, which act on each pixel, are 1x1 convolutions here."""
    size, ins = IMAGE_SIZE, 3
    for stage, (width, blocks) in enumerate([(96, 3), (192, 3), (384, 9), (768, 3)]):
        name, patch = f"stages.{stage}", 2 if stage else 4
        yield _conv(f"{name}.downsample" if stage else "stem", size, ins, width, patch, patch)
        size, ins = size // patch, width
        yield _conv(f"{name}.depthwise", size, width, width, 7, groups=width, count=blocks)
        yield _conv(f"{name}.expand", size, width, 4 * width, activation="gelu", count=blocks)
        yield _conv(f"{name}.project", size, 4 * width, width, residual=True, count=blocks)
    yield _linear("head", ins, CLASSES)


def bert_base() -> Iterator[Layer]:
    """One sequence of 128 tokens."""
    blocks, tokens, width, heads = 12, 128, 768, 12
    values, scores = (1, heads, tokens, width // heads), (1, heads, tokens, tokens)
    keys = (1, heads, width // heads, tokens)
    yield _linear("attention.query_key_value", width, width, tokens, count=3 * blocks)
    yield Layer("attention.scores", "matmul", values, keys, bias=False, count=blocks)
    yield Layer("attention.context", "matmul", scores, values, bias=False, count=blocks)
    yield _linear("attention.output", width, width, tokens, residual=True, count=blocks)
    yield _linear("intermediate", width, 4 * width, tokens, activation="gelu", count=blocks)
    yield _linear("output", 4 * width, width, tokens, residual=True, count=blocks)
    yield _linear("pooler", width, width, activation="tanh")


NETWORKS: dict[str, Callable[[], Iterator[Layer]]] = {
    network.__name__: network for network in (resnet50, mobilenet_v2, convnext_tiny, bert_base)
}
