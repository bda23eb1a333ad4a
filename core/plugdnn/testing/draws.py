"""Drawing a case from a domain. The operators between the layers are in auxiliary_draws.py."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import plugdnn as dnn
from plugdnn.backend import get_dtype
from plugdnn.testing import auxiliary_draws
from plugdnn.testing.cases import Array, Case

FLOATS = ("float32", "float16", "bfloat16")
FLOAT8S = ("qfloat8_e4m3", "qfloat8_e5m2")
_BYTES = ("qint8", "quint8")
_NIBBLES = ("qint4", "quint4")
_FACTORS = (
    *("float32", "qint8", "quint8/qint8") * 4,
    *("float16", "bfloat16") * 2,
    *("quint8", "qint8/quint8", "int8", "uint8/int8", "uint8"),
    *("qint4", "quint4", "quint4/qint4", "qint8/qint4", "float32/float16", "float32/bfloat16"),
    *(*FLOAT8S, "qfloat8_e4m3", "qfloat8_e5m2/qfloat8_e4m3"),
)
_GROUPED_FACTORS = tuple(f"{x}/{w}" for x in ("float32", *FLOATS) for w in _BYTES + _NIBBLES)
EXACT = (
    *("relu", "relu", "relu6", "hardswish") * 2,
    *("leaky_relu", "hardsigmoid", "abs", "square"),
    dnn.Eltwise("clip", -0.75, 1.25),
    dnn.Eltwise("linear", 0.75, -0.25),
    dnn.Eltwise("hardswish", 0.25, 0.5),
)
# These turn a float sum's rounding error into a large one, so they go with integer sums only.
JUMPING = ("round", "sqrt", "log", "ge", "gt", "le", "lt", "eq", "ne")
_REPEATABLE = tuple(activation for activation in EXACT if activation != "square")


def _is_float(dtype: str) -> bool:
    found = get_dtype(dtype)
    return found.is_float if isinstance(found, dnn.DType) else dtype in FLOAT8S


class Draw:
    """One case in the making. `domain` is the Domain that asks for it."""

    def __init__(self, domain: Any, operator: str, rng: random.Random) -> None:
        self.domain, self.operator, self.rng, self.pick = domain, operator, rng, rng.choice
        self.group_size = self.pick(domain.group_sizes) if domain.group_sizes else None
        usual: Sequence[str] = _FACTORS
        if "backward" in operator:
            usual = ("float32", *FLOATS)
        elif operator == "inner_product" and self.group_size:
            usual = _GROUPED_FACTORS
        elif operator == "conv_pool":
            usual = [each for each in _FACTORS if not _is_float(each.partition("/")[0])]
        elif operator == "conv_pair":
            usual = ("qint8", "quint8/qint8", "quint8", "quint4/qint4")
        elif operator == "relayout":
            usual = (*FLOATS, *_BYTES, *_NIBBLES, *FLOAT8S, "float32", "int8", "int32")
        elif operator == "epilogue":
            usual = ("float32", "int32", "qint32", "qint32")
        elif operator in auxiliary_draws.OPERATORS:
            usual = auxiliary_draws.REALS
        factors: str = self.pick(domain.dtypes or usual)
        self.x_type, _, w_type = factors.partition("/")
        self.w_type = w_type or self.x_type
        self.is_float = _is_float(self.x_type)
        self.values, self.has_unit_axes = self.pick(domain.values), self.pick(domain.unit_axes)
        # Only with no rounded step after it does a window of zeros give exactly the bias.
        self.has_empty_windows = self.is_float and self.values == "zeros"

    def case(self) -> Case:
        family = self.operator.partition("_")[0]
        drawers = {
            "conv": self.convolution,
            "inner": self.inner_product,
            "matmul": self.matmul,
            "relayout": self.relayout,
            "epilogue": self.epilogue,
        }
        if self.operator in auxiliary_draws.OPERATORS:
            drawers[family] = getattr(auxiliary_draws.AuxiliaryDraw(self), family)
        if family not in drawers:
            raise ValueError(f"only built-in operators are drawn. Give {self.operator} a Case.")
        arguments = drawers[family]()
        seed = self.rng.randrange(1 << 20)
        return Case(self.operator, seed=seed, values=self.values, **arguments).completed()

    def favouring(self, choices: Sequence[Any], favourite: Any, now: bool) -> Any:
        """Any of the choices or, `now`, the favourite if it is among them."""
        return favourite if now and favourite in choices else self.pick(choices)

    def size(self, choices: Sequence[int]) -> int:
        return int(self.favouring(choices, 1, self.has_unit_axes and self.rng.random() < 0.5))

    def array(self, role: str, shape: Sequence[int], dtype: str, axis: int | None = None) -> Array:
        if not dtype.startswith("q"):
            return Array(tuple(shape), dtype)
        chance = 0.25 if role == "w" else 0.6
        shifted = role in self.domain.zero_points and self.rng.random() < chance
        axis = axis if self.pick(self.domain.per_channel) else None
        return Array(tuple(shape), dtype, None, shifted and dtype not in ("qint32", *FLOAT8S), axis)

    def in_groups(self, role: str, matrix: Array, size: int | None) -> Array:
        if size is None or matrix.dtype not in _BYTES + _NIBBLES:
            return matrix
        shifted = role in self.domain.zero_points and self.rng.random() < 0.6
        return replace(matrix, zero_point=shifted, axis=None, group_size=size)

    def axes(self, choices: Sequence[Any], dims: int) -> tuple[Any, ...]:
        """Most layers have the same value on every axis."""
        fitting = [c for c in choices if not isinstance(c, tuple) or len(c) == dims]
        first = self.pick(fitting)
        if isinstance(first, tuple):
            return first
        single = [c for c in fitting if not isinstance(c, tuple)]
        alike = self.rng.random() < 0.7
        return tuple(first if alike else self.pick(single) for _ in range(dims))

    def space(self, dims: int, largest: Sequence[int]) -> tuple[int, ...]:
        sizes = self.domain.sizes or range(1, largest[dims - 1] + 1)
        are_single = not any(isinstance(size, tuple) for size in sizes)
        return tuple(
            self.size(sizes) if self.has_unit_axes and are_single else self.axes(sizes, dims)[axis]
            for axis in range(dims)
        )

    def padding(self, dims: int) -> Any:
        choices = list(self.domain.paddings)
        if self.has_empty_windows:  # so that some windows are all padding
            choices += [n for n in choices if isinstance(n, int) and n > 1] * 4
        before, after = (self.axes(choices, dims) for _ in range(2))
        if words := [item for item in before if isinstance(item, str)]:
            return words[0]
        uneven = self.rng.random() < 0.25 and all(isinstance(n, int) for n in before + after)
        return tuple(zip(before, after, strict=True)) if uneven else before

    def convolution(self) -> dict[str, Any]:
        domain, pick = self.domain, self.pick
        dims = pick([count for count in domain.dims if count])
        groups = pick(domain.groups)
        ins, outs = self.size(domain.in_channels), self.size(domain.out_channels)
        if isinstance(groups, str):
            groups, ins, outs = ins, 1, pick(domain.multipliers)
        window: dict[str, Any] = {
            "stride": self.axes(domain.strides, dims),
            "padding": self.padding(dims),
            "dilation": self.axes(domain.dilations, dims),
            "groups": groups,
            "flip": pick(domain.flips),
        }
        shape = (self.size(domain.batches), groups * ins, *self.space(dims, (45, 15, 7)))
        x, kernel = self.array("x", shape, self.x_type), self.axes(domain.kernels, dims)
        w = self.array("w", (groups * outs, ins, *kernel), self.w_type, 0)
        if self.operator == "conv_transpose":
            w = self.array("w", (groups * ins, outs, *kernel), self.w_type, 1)
            window["output_padding"] = tuple(map(self.rng.randrange, window["stride"]))
        if self.operator == "conv_pair":
            return self.paired({"x": x, "w": w, **window})
        if self.operator == "conv_pool":
            return self.pooled({"x": x, "w": w, **window}, dims)
        if "backward" not in self.operator:
            return self.fused({"x": x, "w": w, **window}, 1)
        dy = replace(x, shape=Case("conv", x=x, w=w, **window).completed().arrays["out"].shape)
        if self.operator == "conv_backward_data":
            return self.gradient({"dy": dy, "w": w, "x_shape": x.shape, **window})
        return self.gradient({"x": x, "dy": dy, "w_shape": w.shape, **window})

    def pooled(self, arguments: dict[str, Any], dims: int) -> dict[str, Any]:
        """Most are pooled as a ResNet's stem is, and half quantise x as they read it."""
        size, stride = self.pick(((3, 2), (3, 2), (3, 2), (2, 2), (3, 1), (2, 3)))
        arguments |= {"pool_size": size, "pool_stride": stride, "ceil_mode": self.pick((0, 1))}
        arguments["pool_padding"] = tuple(self.pick((0, 1, 1, (0, 1))) for _ in range(dims))
        if self.x_type in _BYTES and self.values == "random" and self.pick((0, 1)):
            zero_point = self.rng.randrange(128) if arguments["x"].zero_point else 0
            scale = self.pick((2**-5, self.rng.uniform(0.01, 0.04)))  # The first gives ties.
            arguments["x_dtype"] = getattr(dnn, self.x_type)(scale, zero_point)
            arguments["x"] = Array(arguments["x"].shape, self.pick(FLOATS))
        return self.fused(arguments, 1)

    def paired(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The second layer's weights are about 1 in size, and out2's scale allows for that."""
        batch, middle, *space = Case("conv", **arguments).completed().arrays["out"].shape
        outputs, pick = self.size(self.domain.in_channels), self.pick
        scale, shape = middle**0.5 / 30, (batch, outputs, *space)
        arguments |= {
            "w2": self.array("w", (outputs, middle, *(1 for _ in space)), self.w_type, 0),
            "bias2": pick((None, Array((outputs,), "int32"), Array((outputs,)))),
            "z2": pick((None, None, self.array("z", shape, pick(("qint8", "float16"))))),
            "activation2": pick((None, *EXACT)),
            "out2_dtype": pick((dnn.qint8(scale), dnn.quint8(scale, 100), *FLOATS[:2])),
        }
        arguments["out_stride"] = self.axes((1, 1, 2, 2, 3), len(space))
        arguments = self.fused(arguments, 1, _BYTES)
        if self.x_type in _BYTES and arguments.get("z") != "out" and pick((0, 1)):
            inputs = self.size(self.domain.in_channels)
            arguments |= {
                "x0": self.array("x", (batch, inputs, *space), self.x_type),
                "w0": self.array("w", (middle, inputs, *(1 for _ in space)), self.w_type, 0),
                "bias0": pick((None, Array((middle,), "int32"), Array((middle,)))),
                "z_dtype": pick((dnn.qint8(0.03), dnn.quint8(0.03, 100))),
                "z": None,
            }
        return arguments

    def inner_product(self) -> dict[str, Any]:
        domain, pick = self.domain, self.pick
        features = (pick(domain.in_channels), *self.space(self.dims(), (9, 4, 3)))
        x = self.array("x", (self.size(domain.rows), *features), self.x_type)
        w = self.array("w", (self.size(domain.out_channels), *features), self.w_type, 0)
        dy = replace(x, shape=(x.shape[0], w.shape[0]))
        if self.operator == "inner_product":
            return self.fused({"x": x, "w": self.in_groups("w", w, self.group_size)}, 1)
        return self.gradient({"dy": dy, "w": w} if "data" in self.operator else {"x": x, "dy": dy})

    def matmul(self) -> dict[str, Any]:
        domain, pick = self.domain, self.pick
        rows = self.favouring(domain.rows, 1, self.has_unit_axes and self.rng.random() < 0.8)
        terms, columns = pick(domain.in_channels), self.size(domain.out_channels)
        # Around an axis of size 1, it takes several larger ones to make their order matter.
        tries = range(4 if self.has_unit_axes else 1)
        dims = max(pick(domain.dims) for _ in tries)
        batch = [max(pick(domain.batches) for _ in tries[:2]) for _ in range(dims)]
        a_batch, b_batch = ([pick((n, n, n, 1)) for n in batch] for _ in range(2))
        b_batch = b_batch[pick((0, len(batch), self.rng.randint(0, len(batch)))) :]
        a_batch = a_batch[pick((0, 0, 0, self.rng.randint(0, len(batch)))) :]
        a_shape, b_shape = (*a_batch, rows, terms), (*b_batch, terms, columns)
        a = self.array("x", pick((a_shape,) * 15 + ((terms,),)), self.x_type)
        b = self.array("w", b_shape, self.w_type, len(b_shape) - 1)
        if self.rng.random() < 0.05 and len(a.shape) > 1:
            b = self.array("w", (terms,), self.w_type)
        return self.fused({"a": a, "b": b}, -1)

    def dims(self) -> int:
        """Spatial axes. Only matrices have scales for groups."""
        return 0 if self.group_size else int(self.pick(self.domain.dims))

    def image(self) -> tuple[int, ...]:
        space = self.space(self.dims(), (45, 15, 7))
        return (self.size(self.domain.batches), self.size(self.domain.in_channels), *space)

    def relayout(self) -> dict[str, Any]:
        shape, axis = self.image(), self.pick((None, None, 0, 1))
        groups = self.pick([n if isinstance(n, int) else 1 for n in self.domain.groups])
        named = "".join(layout for choices in self.domain.layouts.values() for layout in choices)
        shape = (groups * shape[0], *shape[1:])
        x = self.array("x", shape, self.x_type, axis)
        others = (*FLOATS, *_BYTES, *_NIBBLES, *FLOAT8S, *(self.x_type,) * 4)
        out = self.array("out", shape, self.pick(self.domain.out_dtypes or others), axis)
        if self.group_size:
            sizes = [self.group_size, self.pick((None, self.group_size, *self.domain.group_sizes))]
            self.rng.shuffle(sizes)
            x, out = self.in_groups("x", x, sizes[0]), self.in_groups("out", out, sizes[1])
        return {"x": x, "out": out, "groups": groups if groups > 1 or "G" in named else None}

    def epilogue(self) -> dict[str, Any]:
        return self.fused({"x": self.array("sums", self.image(), self.x_type, 1)}, 1)

    def gradient(self, arguments: dict[str, Any]) -> dict[str, Any]:
        out_type = self.pick(self.domain.out_dtypes or (self.x_type, self.x_type, "float32"))
        extra = {"with_bias": self.pick(self.domain.biases) is not None} if "x" in arguments else {}
        return {**arguments, **extra, "out": Array(dtype=out_type)}

    def fused(
        self, arguments: dict[str, Any], channel_axis: int, out_dtypes: Sequence[str] = ()
    ) -> dict[str, Any]:
        """Adds the bias, the tail and the output."""
        domain, pick, x_type = self.domain, self.pick, self.x_type
        shape = Case(self.operator, **arguments).completed().arrays["out"].shape
        channel_axis %= len(shape)
        floats = ("float32", x_type) if self.is_float and x_type not in FLOAT8S else ("float32",)
        if self.is_float:
            usual: Sequence[str] = (*(x_type,) * 8, *FLOATS, "qint8", "qfloat8_e4m3")
        else:
            own = x_type if x_type in _BYTES + _NIBBLES else "int8"
            usual = (*(own,) * 4, *_BYTES * 2, *FLOATS, "float32", "int32", "qint32", "quint4")
            usual = (*usual, "qfloat8_e4m3")
        out = self.array("out", shape, pick(domain.out_dtypes or out_dtypes or usual))
        is_raw = out.dtype in ("int32", "qint32")
        w = arguments.get("w", arguments.get("b"))
        scaled = w is not None and w.axis is not None  # Sums then have a scale for each channel.
        out = replace(out, axis=channel_axis if scaled and out.dtype == "qint32" else None)
        has_integer_bias = not self.is_float and w is not None

        bias, kind = None, pick(domain.biases)
        if kind is not None:
            dtype = kind if "int" in kind and has_integer_bias else pick(floats)
            dtype = "int32" if is_raw and "int" not in dtype else dtype
            size = shape if kind == "full" else (shape[channel_axis],)
            if kind == "full" and len(shape) > 1 and pick((True, False)):
                size = tuple(n if i == channel_axis else pick((n, 1)) for i, n in enumerate(shape))
            bias = Array(size, dtype, axis=0 if scaled and dtype == "qint32" else None)
        activation, z, binary = (
            self.favouring(choices, None, self.has_empty_windows)
            for choices in (domain.activations, domain.residuals, domain.binaries)
        )
        if is_raw:
            return {**arguments, "bias": bias, "out": out} | {
                "activation": activation if activation == "relu" else None
            }
        if z == "z":
            z = self.array("z", shape, pick((out.dtype,) * 5 + floats))
        activation = None if self.is_float and activation in JUMPING else activation
        repeats, post_ops = pick(domain.repeats), []
        if binary and not (self.is_float and binary in JUMPING):
            for _ in range(min(repeats, 2)):
                size = self.broadcasting(shape, channel_axis)
                dtype = pick((*floats, "float32", "qint8", *[x_type] * (x_type in FLOAT8S)))
                post_ops.append(dnn.Binary(binary, self.array("z", size, dtype)))
            # The activation goes last, so that nothing magnifies a transcendental one's error.
            post_ops += filter(None, [activation])
            activation = "relu" if "relu" in domain.activations and pick((0, 0, 1)) else None
        elif activation in _REPEATABLE:
            others = [each for each in domain.activations if each in _REPEATABLE]
            post_ops = [pick((activation, activation, pick(others))) for _ in range(repeats - 1)]
        tail = {"bias": bias, "z": z, "activation": activation, "post_ops": post_ops or None}
        return {**arguments, **tail, "out": out}

    def broadcasting(self, shape: tuple[int, ...], channel_axis: int) -> tuple[int, ...]:
        """A shape that broadcasts to this one."""
        per_channel = tuple(n if axis == channel_axis else 1 for axis, n in enumerate(shape))
        some = tuple(self.pick((n, 1)) for n in shape)
        trailing = some[self.rng.randint(0, len(shape)) :]
        return self.pick((shape, per_channel, some, some, trailing))
