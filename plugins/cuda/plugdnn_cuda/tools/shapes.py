"""Random problems of the kinds that networks have. None is taken from a network."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import NamedTuple

import plugdnn as dnn
from plugdnn.backend import pose
from plugdnn_cuda.igemm.descriptors.config import SIZES
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.device import H100, Hardware

_DTYPES = {
    "s8": dnn.qint8(0.01), "u8": dnn.quint8(0.01, 114), "u4": dnn.quint4(0.1), "f16": dnn.float16,
    "tf32": dnn.float32, "f32": dnn.float32, "e4m3": dnn.qfloat8_e4m3(0.01),
}  # fmt: skip
INTEGER_KINDS = {"s8": 0.6, "u8": 0.25, "u4": 0.15}  # They share descriptors, in these shares.
_BATCHES = (1, 1, 1, 1, 2, 4, 8, 16, 32, 32, 64, 64, 64, 128, 256)
_SIZES = (7, 8, 10, 14, 16, 19, 20, 28, 32, 38, 40, 56, 64, 75, 112)
_CHANNELS = (*(64, 128, 256, 512) * 4, *(32, 1024, 2048) * 2, 48, 96, 160, 192, 320, 384, 768, 1536)
_FEW_CHANNELS = (16, 32, 32, 48, 64, 96, 128)
_MOST_BYTES, _MOST_OPERATIONS = 260e6, 6e10


class Shape(NamedTuple):
    prop: str
    kind: str  # src's type; u8 has zero points
    batch: int
    size: int
    inputs: int
    outputs: int
    taps: int
    stride: int
    groups: int = 1
    residual: bool = False

    def task(self, hardware: Hardware = H100) -> Task:
        """Channels last, with constant weights, a bias and ReLU if it is forward."""
        dtype, size = _DTYPES[self.kind], self.size
        x = dnn.Spec((self.batch, self.inputs, size, size), dtype, "NHWC")
        w_shape = (self.outputs, self.inputs // self.groups, self.taps, self.taps)
        window = {"stride": self.stride, "padding": (self.taps - 1) // 2, "groups": self.groups}
        side = (size + 2 * window["padding"] - self.taps) // self.stride + 1
        y = dnn.Spec((self.batch, self.outputs, side, side), dtype, "NHWC")
        w = dnn.Spec(w_shape, _DTYPES["s8"] if dtype.holds_integers else dtype, "OHWI")
        if self.prop == "bwd_w":
            problem, _ = pose("conv_backward_weights", x, y, w_shape, out=w, **window)
        elif self.prop == "bwd_d":
            rest = (size + 2 * window["padding"] - self.taps) % self.stride
            problem, _ = pose("conv_transpose", y, w, out=x, output_padding=rest, **window)
            problem = problem.with_operands(w=replace(problem.operands["w"], constant=True))
        else:
            bias = dnn.Spec(
                (self.outputs,),
                dtype if dtype.is_float else dnn.int32 if dtype.holds_integers else dnn.float32,
            )
            z = y if self.residual else None
            problem, _ = pose("conv", x, w, bias, z=z, out=y, activation="relu", **window)
            fixed = {n: replace(problem.operands[n], constant=True) for n in ("w", "bias")}
            problem = problem.with_operands(**fixed)
        return Task(problem, hardware, self.kind == "tf32")


def sample(prop: str, kind: str, rng: random.Random) -> Shape:
    while True:
        shape = _draw(prop, kind, rng)
        pixels = shape.batch * (shape.size / shape.stride) ** 2
        nbytes = pixels * (shape.inputs * shape.stride**2 + shape.outputs) * SIZES[kind]
        weights = shape.inputs * shape.outputs * shape.taps**2 / shape.groups
        work = 2 * pixels * weights * (8 if kind == "f32" else 1)
        # Networks trade pixels for channels.
        balanced = 1500 <= shape.size * max(shape.inputs, shape.outputs) <= 66000
        whole = kind != "u4" or shape.inputs % 32 == shape.outputs % 32 == 0
        if (
            nbytes <= _MOST_BYTES
            and work <= _MOST_OPERATIONS
            and weights < 1e7
            and balanced
            and whole
        ):
            return shape


def _draw(prop: str, kind: str, rng: random.Random) -> Shape:
    batch, size, style = rng.choice(_BATCHES), rng.choice(_SIZES), rng.random()
    inputs, outputs = rng.choice(_CHANNELS), rng.choice(_CHANNELS)
    stride = rng.choice((1, 1, 1, 2))
    if style < 0.08 and prop != "bwd_d" and kind != "u4":
        taps, stride = rng.choice(((7, 2), (7, 2), (3, 2), (3, 1), (4, 4), (5, 1)))
        inputs = 16 // SIZES[kind] if prop == "bwd_w" else rng.choice((1, 3, 3, 4))
        size, outputs = rng.choice((64, 128, 192, 256, 320)), rng.choice((16, 32, 64, 64, 96))
        return Shape(prop, kind, batch, size, inputs, outputs, taps, stride)
    if style < 0.15:
        groups = inputs // rng.choice((1, 4, 8, 16, 32) if inputs % 32 == 0 else (1, 4, 8))
        return Shape(prop, kind, batch, size, inputs, inputs, 3, stride, groups)
    if style < 0.25:  # the narrow layers of a large image, which have few images in a batch
        inputs, outputs = rng.choice(_FEW_CHANNELS), rng.choice(_FEW_CHANNELS)
        batch, size = rng.choice((1, 2, 4, 8)), rng.choice((128, 160, 256, 320, 512))
        return Shape(prop, kind, batch, size, inputs, outputs, rng.choice((1, 3, 3)), 1)
    if style < 0.55:
        outputs = inputs if rng.random() < 0.6 else outputs
        taps, residual = rng.choice((3,) * 9 + (5,)), prop == "fwd" and rng.random() < 0.12
        return Shape(prop, kind, batch, size, inputs, outputs, taps, stride, 1, residual)
    residual = prop == "fwd" and stride == 1 and outputs > inputs and rng.random() < 0.5
    return Shape(prop, kind, batch, size, inputs, outputs, 1, stride, 1, residual)
