"""Random problems of the kinds that networks have. None is taken from a network."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import plugdnn as dnn
from plugdnn.backend import pose
from plugdnn_cuda.igemm.cost_model import (
    MOST_CLASSIFIER_WEIGHTS,
    MOST_TIMED_BYTES,
    MOST_TIMED_OPERATIONS,
    field_of,
)
from plugdnn_cuda.igemm.descriptors.config import SIZES
from plugdnn_cuda.igemm.gemm import is_loadable
from plugdnn_cuda.igemm.operands import reads_ragged_pixels, wants_patch
from plugdnn_cuda.igemm.task import Task
from plugdnn_cuda.runtime.device import H100, Hardware

_DTYPES = {
    "s8": dnn.qint8(0.01), "u8": dnn.quint8(0.01, 114), "u4": dnn.quint4(0.1), "f16": dnn.float16,
    "tf32": dnn.float32, "f32": dnn.float32, "e4m3": dnn.qfloat8_e4m3(0.01),
}  # fmt: skip
INTEGER_KINDS = {"s8": 0.6, "u8": 0.25, "u4": 0.15}  # They share descriptors, in these shares.
FIELDS = ("classifiers", "others", "language")
_BATCHES = (1, 1, 1, 1, 2, 4, 8, 16, 32, 32, 64, 64, 64, 128, 256)
_SIZES = (7, 8, 10, 14, 16, 19, 20, 28, 32, 38, 40, 56, 64, 75, 112)
_CHANNELS = (*(64, 128, 256, 512) * 4, *(32, 1024, 2048) * 2, 48, 96, 160, 192, 320, 384, 768, 1536)
_WIDE_IMAGE_CHANNELS = (16, 32, 32, 48, 64, 64, 96, 128, 128, 192, 256, 320, 512)
_RAGGED_CHANNELS = (16, 24, 24, 40, 56, 72, 88, 120, 184)
_TOKENS = (1, 1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1500, 2048)
MOST_WEIGHT_BYTES, _MOST_LANGUAGE_OPERATIONS = 192 << 20, 1.3e11
_LENGTHS = (400, 1000, 3000, 8000, 20000, 60000)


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
    dims: int = 2  # axes, each of `size`
    dilation: int = 1

    def task(self, hardware: Hardware = H100) -> Task:
        """Channels last, with constant weights, a bias and ReLU if it is forward."""
        dtype, axes, reach = (
            _DTYPES[self.kind],
            "DHW"[-self.dims :],
            (self.taps - 1) * self.dilation,
        )
        x = dnn.Spec((self.batch, self.inputs, *[self.size] * self.dims), dtype, f"N{axes}C")
        w_shape = (self.outputs, self.inputs // self.groups, *[self.taps] * self.dims)
        window = {"stride": self.stride, "dilation": self.dilation, "groups": self.groups}
        window["padding"] = max(reach + 2 - self.stride, 0) // 2
        steps, rest = divmod(self.size + 2 * window["padding"] - reach - 1, self.stride)
        y = dnn.Spec((self.batch, self.outputs, *[steps + 1] * self.dims), dtype, f"N{axes}C")
        w = dnn.Spec(w_shape, _DTYPES["s8"] if dtype.holds_integers else dtype, f"O{axes}I")
        if self.prop == "bwd_w":
            problem, _ = pose("conv_backward_weights", x, y, w_shape, out=w, **window)
        elif self.prop == "bwd_d":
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


def sample(prop: str, kind: str, rng: random.Random, fields: Collection[str] = FIELDS) -> Shape:
    """One of these fields of the cost model, as the generator takes it with no conversion."""
    while True:
        field = rng.choice(sorted(fields))
        if field == "language" and prop == "fwd":
            return _draw_language(kind, rng)
        is_other = field == "others" and prop != "bwd_w"
        shape = (_draw_other if is_other else _draw)(prop, kind, rng)
        pixels = shape.batch * (shape.size / shape.stride) ** shape.dims
        channels = shape.inputs * shape.stride**shape.dims + shape.outputs
        weights = shape.inputs * shape.outputs * shape.taps**shape.dims / shape.groups
        work = 2 * pixels * weights * (8 if kind == "f32" else 1)
        fits = pixels * channels * SIZES[kind] <= MOST_TIMED_BYTES and work <= MOST_TIMED_OPERATIONS
        # Classifiers trade pixels for channels.
        balanced = is_other or 1500 <= shape.size * max(shape.inputs, shape.outputs) <= 66000
        whole = kind != "u4" or shape.inputs % 32 == shape.outputs % 32 == 0
        if not (fits and weights < MOST_CLASSIFIER_WEIGHTS and balanced and whole):
            continue
        gemm = shape.task().gemm
        is_read = is_loadable(gemm.x) or reads_ragged_pixels(gemm) or wants_patch(gemm, H100)
        if is_read and (not is_other or field_of(gemm) == "others"):
            return shape


def _draw_language(kind: str, rng: random.Random) -> Shape:
    """The projections of a wide transformer, for some tokens."""
    while True:
        width, rows = 256 * rng.randint(6, 32), rng.choice(_TOKENS)
        other = int(width * rng.choice((1, 1, 1.5, 2.7, 3, 3.5, 4, 7))) // 128 * 128
        inputs, outputs = rng.choice(((width, other), (other, width)))
        weights = inputs * outputs
        is_timely = 2 * rows * weights <= _MOST_LANGUAGE_OPERATIONS
        if is_timely and MOST_CLASSIFIER_WEIGHTS <= weights <= MOST_WEIGHT_BYTES // SIZES[kind]:
            return Shape("fwd", kind, rows, 1, inputs, outputs, 1, 1, dims=1)


def _draw_other(prop: str, kind: str, rng: random.Random) -> Shape:
    """Dense prediction, sound, video and mobile networks."""
    inputs = rng.choice(_WIDE_IMAGE_CHANNELS)
    outputs = rng.choice((inputs, inputs, rng.choice(_WIDE_IMAGE_CHANNELS)))
    batch, style = rng.choice((1, 2, 4, 8, 16)), rng.random()
    if prop == "bwd_d":  # upsampling
        dims, stride, sizes = rng.choice(((2, 2, (16, 32, 64, 128, 256)), (1, 4, _LENGTHS)))
        taps = rng.choice((1, 2, 2)) * stride
        return Shape(prop, kind, batch, rng.choice(sizes), inputs, outputs, taps, stride, dims=dims)
    if style < 0.25:
        outputs = rng.choice((outputs,) * 9 + (4,))
        size, stride = rng.choice((128, 160, 200, 256, 320, 512)), rng.choice((1, 1, 1, 1, 2))
        return Shape(prop, kind, batch, size, inputs, outputs, 3, stride)
    if style < 0.37:
        size = rng.choice((12, 16, 24, 32, 48, 64, 96, 128))
        return Shape(prop, kind, rng.choice((1, 1, 2, 4)), size, inputs, outputs, 3, 1, dims=3)
    if style < 0.5:
        taps, groups = rng.choice((3, 5, 7, 11)), 1
        if style < 0.41:
            taps, groups = rng.choice((19, 41, 95)), rng.choice((4, 16))
            inputs = outputs = groups * rng.choice((16, 32, 48, 64))
        sound = Shape(prop, kind, batch, rng.choice(_LENGTHS), inputs, outputs, taps, 1, groups)
        return sound._replace(dims=1, dilation=rng.choice((1, 1, 3, 5)) if groups == 1 else 1)
    batch, size = rng.choice(_BATCHES[3:]), rng.choice(_SIZES)
    if style < 0.78:
        groups, stride = rng.randint(2, 16), rng.choice((1, 1, 1, 1, 2))
        channels = groups * rng.choice((24, 24, 24, 40, 48, 56, 56, 104, 112, 120, 168))
        return Shape(prop, kind, batch, size, channels, channels, 3, stride, groups)
    inputs, outputs = rng.choice(_RAGGED_CHANNELS), rng.choice((*_RAGGED_CHANNELS, 96, 144, 240))
    if style > 0.93:
        inputs = outputs = rng.choice((58, 116, 122))
    return Shape(prop, kind, batch, max(size, 14), inputs, outputs, 1, 1)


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
    if style < 0.5:
        outputs = inputs if rng.random() < 0.6 else outputs
        taps, residual = rng.choice((3,) * 9 + (5,)), prop == "fwd" and rng.random() < 0.12
        return Shape(prop, kind, batch, size, inputs, outputs, taps, stride, 1, residual)
    residual = prop == "fwd" and stride == 1 and outputs > inputs and rng.random() < 0.5
    return Shape(prop, kind, batch, size, inputs, outputs, 1, stride, 1, residual)
