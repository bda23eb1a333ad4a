"""Drawing cases for the operators between the layers."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from plugdnn.testing.cases import Array
from plugdnn.testing.expressions import random_expression

OPERATORS = (
    "elementwise", "pool", "reduce", "resize", "normalize", "softmax", "attention", "gather"
)  # fmt: skip
# Their usual Domain. The longer axes span several vectors, or several tiles of attention.
DEFAULTS: dict[str, Any] = {
    "views": (
        *("dense",) * 4,
        "sliced",
        "sliced",
        "misaligned",
        "strided",
        "reversed",
        "broadcast",
    ),
    "values": (*("random",) * 8, "extremes", "lowest", "highest", "nan"),
    "rows": (1, 2, 3, 5, 8, 13, 16, 17, 33, 64, 70, 130, 300),
    "in_channels": (*range(1, 10), 12, 16, 16, 17, 24, 32, 32, 33, 48, 64, 64, 67, 96, 128),
    "kernels": (1, 2, 2, 3, 3, 3, 4, 5),
    "paddings": (0, 0, 0, 1, 1, 1, 2, "same"),
}
REALS = (
    *("float32",) * 8, *("qint8", "quint8") * 3, *("float16", "bfloat16") * 2,
    "float64", "qint32", "quint4", "qfloat8_e4m3", "qfloat8_e5m2",
)  # fmt: skip
_FLOATS = ("float32", "float32", "float16", "bfloat16")
_INTEGERS = ("int64", "int64", "int32", "int8", "uint8", "bool", "bool")
_COORDINATES = ("half_pixel_symmetric", "pytorch_half_pixel", "align_corners")
_ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
_LONG = (200, 384, 768, 1031, 4100)


class Drawing(Protocol):
    """What these draws use of domain.py's Draw, which imports this file."""

    domain: Any
    rng: random.Random
    x_type: str

    @property
    def pick(self) -> Callable[[Sequence[Any]], Any]: ...
    def array(
        self, role: str, shape: Sequence[int], dtype: str, axis: int | None = ...
    ) -> Array: ...
    def axes(self, choices: Sequence[Any], dims: int) -> tuple[Any, ...]: ...
    def space(self, dims: int, largest: Sequence[int]) -> tuple[int, ...]: ...
    def padding(self, dims: int) -> Any: ...
    def image(self) -> tuple[int, ...]: ...


class AuxiliaryDraw:
    """Each public method gives the arguments of the operator that it is named after."""

    def __init__(self, draw: Drawing) -> None:
        self._draw, self._domain, self._pick = draw, draw.domain, draw.pick
        self._rng = draw.rng
        self._type = draw.x_type

    def elementwise(self) -> dict[str, Any]:
        shape, first = self._shape(), self._type
        if not self._domain.dtypes and self._chance(0.2):
            first = self._pick(_INTEGERS)
        inputs = [self._array("x", shape if self._chance(0.9) else self._broadcast(shape), first)]
        for _ in range(self._pick((0, 0, 1, 1, 1, 2, 2, 4))):
            dtype = self._pick((first,) * 3 + ("float32", *self._others(*_INTEGERS[-3:])[:2]))
            size = self._pick((shape, self._broadcast(shape), self._broadcast(shape)))
            if not dtype.endswith("int4") and self._chance(0.15):
                size = self._pick((shape[-1:], ()))  # Leading axes may be left out.
            inputs.append(self._array("x", size, dtype))
        expression, is_exact = random_expression([array.dtype for array in inputs], self._rng)
        out = self._out()
        if (
            is_exact
            and not self._domain.out_dtypes
            and self._chance(0.1 + (first in _INTEGERS) / 2)
        ):
            out = Array(dtype=self._pick(_INTEGERS))
        named = {f"x{index}": array for index, array in enumerate(inputs)}
        return {**named, "expression": expression, "out": out}

    def pool(self) -> dict[str, Any]:
        draw, domain, x = self._draw, self._domain, self._image()
        dims = len(x.shape) - 2
        arguments = {"x": x, "kind": self._pick(("max", "average")), "out": self._out()}
        if self._chance(0.35):
            sizes = draw.axes((1, 2, 3, 7), dims)
            return arguments | {"output_size": self._pick((None, sizes))}
        return arguments | {
            "size": draw.axes(domain.kernels, dims),
            "stride": draw.axes(domain.strides, dims),
            "padding": draw.padding(dims),
            "dilation": draw.axes(domain.dilations, dims),
            "ceil_mode": self._chance(0.3),
            "count_padding": self._chance(0.5),
        }

    def reduce(self) -> dict[str, Any]:
        shape, dtype, out = self._shape(), self._type, self._out()
        kind = self._pick(("sum", "mean", "mean", "max", "min", "max_abs"))
        if not self._domain.dtypes and self._chance(0.2):
            dtype = self._pick(_INTEGERS)
        if dtype in _INTEGERS and kind != "mean":
            out = Array(dtype=self._pick(("int64", "int32", dtype)))
        axes = range(len(shape))
        some = tuple(axis for axis in axes if self._chance(0.5))
        return {
            "x": self._array("x", shape, dtype),
            "kind": kind,
            "axes": self._pick((None, -1, -1, tuple(axes[2:]) or 0, some, some)),
            "keepdims": self._chance(0.5),
            "out": out,
        }

    def resize(self) -> dict[str, Any]:
        x, mode = self._image(), self._pick(("nearest", "linear"))
        dims = len(x.shape) - 2
        arguments = {"x": x, "mode": mode, "out": self._out()}
        if self._chance(0.5):
            arguments["scale"] = self._draw.axes((2, 2, 2, 3, 1, 0.5, 1.5, 0.7), dims)
        else:
            arguments["size"] = self._draw.space(dims, (70, 25, 9))
        if self._chance(0.5):
            arguments["coordinates"] = self._pick(("half_pixel", "asymmetric", *_COORDINATES))
            arguments["rounding"] = self._pick(_ROUNDINGS)
        return arguments

    def normalize(self) -> dict[str, Any]:
        kind = self._pick(("layer", "layer", "layer", "rms", "group", "group", "instance"))
        shape = self._shape() if kind in ("layer", "rms") else self._draw.image()
        arguments: dict[str, Any] = {"x": self._array("x", shape, self._type), "kind": kind}
        if kind in ("layer", "rms"):
            arguments["axis"] = axis = self._pick((-1, -1, self._rng.randrange(len(shape))))
            affine = shape[axis:]
        else:
            affine = shape[1:2]
        if kind == "group":
            arguments["groups"] = self._pick([n for n in range(1, 33) if shape[1] % n == 0])
        for name in ("weight", "bias"):
            if self._chance(0.75):
                own = self._type if self._type in _FLOATS else "float32"
                arguments[name] = Array(affine, self._pick((own, own, *_FLOATS)))
        out, z = self._out(), self._pick(self._domain.residuals)
        # Rounding and its kin turn the statistics' rounding error into a large one.
        activation = self._pick(self._domain.activations)
        return arguments | {
            "z": self._array("z", shape, self._like()) if z == "z" else z,
            "epsilon": self._pick((1e-5, 1e-5, 1e-3, 0.5)),
            "activation": None if activation in ("round", "sqrt", "log", "exp") else activation,
            "out": out,
        }

    def softmax(self) -> dict[str, Any]:
        shape = self._shape()
        return {
            "x": self._array("x", shape, self._type),
            "axis": self._pick((-1, self._rng.randrange(len(shape)))),
            "log": self._chance(0.3),
            "out": self._out(),
        }

    def attention(self) -> dict[str, Any]:
        domain, pick = self._domain, self._pick
        batch, groups = min(pick(domain.batches), 3), pick((1, 2, 3))
        heads, queries = groups * pick((1, 1, 2)), pick(domain.rows)
        keys = pick((queries, pick(domain.rows)))
        size = pick([*domain.in_channels, *[n for n in (32, 64) if n in domain.in_channels] * 6])
        value_size = size if self._chance(0.8) else pick(domain.in_channels)
        mask = None
        if self._chance(0.5):
            full = (batch, heads, queries, keys)
            shape = pick((full, (batch, 1, 1, keys), (1, 1, queries, keys), self._broadcast(full)))
            own = self._type if self._type in _FLOATS else "float32"
            mask = Array(shape, pick(("bool", "bool", "float32", own)))
        return {
            "q": self._array("x", (batch, heads, queries, size), self._type),
            "k": self._array("x", (batch, groups, keys, size), self._like(0.95)),
            "v": self._array("x", (batch, groups, keys, value_size), self._like(0.95)),
            "mask": mask,
            "scale": pick((None, None, None, 0.3, -0.1)),
            "causal": self._chance(0.3),
            "out": self._out(),
        }

    def gather(self) -> dict[str, Any]:
        domain, pick = self._domain, self._pick
        entry = pick(((), (pick(domain.in_channels),), (pick(domain.in_channels),), (3, 5), (384,)))
        before = pick(((), (), (), (pick(domain.batches),)))
        batch = pick(domain.batches)
        indices = pick(((), (batch,), (batch, pick(domain.rows)), (batch, 2, 3)))
        dtype, out = self._type, self._out()
        if not domain.dtypes and self._chance(0.15):
            out = Array(dtype=(dtype := pick(_INTEGERS)))
        shape = (*before, pick(domain.rows), *entry)
        return {
            "indices": Array(indices, pick(("int32", "int64"))),
            "table": self._draw.array("x", shape, dtype, len(before)),
            "axis": len(before),
            "out": out,
        }

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability

    def _array(self, role: str, shape: Sequence[int], dtype: str) -> Array:
        return self._draw.array(role, shape, dtype)

    def _others(self, *more: str) -> list[str]:
        """The domain's dtypes, shuffled."""
        names = list(self._domain.dtypes or (*REALS, *more))
        return self._rng.sample(names, len(names))

    def _like(self, probability: float = 0.7) -> str:
        """Mostly the first input's dtype."""
        return self._type if self._chance(probability) else self._others()[0]

    def _out(self) -> Array:
        usual = (*(self._type,) * 8, *_FLOATS, "qint8", "qint8", "quint8")
        return self._array("out", (), self._pick(self._domain.out_dtypes or usual))

    def _image(self) -> Array:
        domain = self._domain
        space = self._draw.space(self._pick([n for n in domain.dims if n]), (45, 15, 7))
        shape = (self._pick(domain.batches), self._pick(domain.in_channels), *space)
        return self._array("x", shape, self._type)

    def _shape(self) -> tuple[int, ...]:
        """An image, or now and then a few long rows."""
        if self._domain.sizes or self._chance(0.8):
            return self._draw.image()
        return (*self._pick(((), (3,), (2, 5))), self._pick(_LONG))

    def _broadcast(self, shape: Sequence[int]) -> tuple[int, ...]:
        """One value for each channel, each (image, channel) or each row; or any other pattern."""
        axes = range(len(shape))
        kept = self._pick(([1], [1], [0, 1], axes[:-1], axes[-1:], *[None] * 3))
        if kept is None:
            kept = [axis for axis in axes if self._chance(0.5)]
        return tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
