"""An integer convolution and a pointwise one that reads its result, as one operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plugdnn.caching import cached_property
from plugdnn.errors import ArgumentError, DTypeError, ShapeError
from plugdnn.operators.base import Operator, Problem, named
from plugdnn.operators.convolution import Conv, Convolution
from plugdnn.operators.post_ops import PostOp
from plugdnn.operators.window import Sizes, Window, per_axis
from plugdnn.tensors.dtypes import DType, Values, as_dtype
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand

_CONV = Conv()
_SECOND, _SHORTCUT = "second layer (w2, bias2, z2, out2)", "shortcut (x0, w0, bias0, z_dtype)"


@contextmanager
def _in(layer: str) -> Iterator[None]:
    """Its errors are a convolution's, which name the operands as the first layer does."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        raise type(error)(f"in the {layer}: {error}") from None


@dataclass(frozen=True, kw_only=True)
class ConvolutionPair(Problem):
    """`first` writes out. `second` reads that and writes out2, which is dense and channels-last.

    With `z_dtype`, the first layer's z is no operand, but the result of `shortcut`.
    """

    operator: str = "conv_pair"
    window: Window
    post_ops: tuple[PostOp, ...]
    post_ops2: tuple[PostOp, ...]
    z_dtype: DType | None
    out_stride: Sizes  # between the pixels of out that are wanted

    @cached_property
    def shortcut(self) -> Convolution | None:
        """Its result is laid out as out is, so it may wait there for the first layer."""
        if self.z_dtype is None:
            return None
        own = {name: self.operands.get(f"{name}0") for name in ("x", "w", "bias")}
        return self._layer(named(**own), replace(self.out, dtype=self.z_dtype), self._pointwise, ())

    @cached_property
    def first(self) -> Convolution:
        others = ("w2", "bias2", "z2", "x0", "w0", "bias0")
        own = {name: self.operands.get(name) for name in ("x", "w", "bias", "z")}
        own |= {name: operand for name, operand in self.inputs if name not in others}
        if self.shortcut:
            own["z"] = self.shortcut.out
        return self._layer(named(**own), self.out, self.window, self.post_ops)

    @cached_property
    def second(self) -> Convolution:
        own = {name: self.operands.get(f"{name}2") for name in ("w", "bias", "z")}
        inputs = named(x=self.out, **own)
        return self._layer(inputs, self.operands["out2"], self._pointwise, self.post_ops2)

    @cached_property
    def layers(self) -> Mapping[str, Convolution]:
        """By the name of their property, in the order in which they run."""
        shortcut = {"shortcut": self.shortcut} if self.shortcut else {}
        return {**shortcut, "first": self.first, "second": self.second}

    def operand_of(self, layer: str, name: str) -> str:
        """What the pair calls an operand of one of its `layers`."""
        if layer == "shortcut":
            return "out" if name == "out" else f"{name}0"
        if layer == "second":
            return "out" if name == "x" else f"{name}2"
        return "out" if name == "z" and self.shortcut else name

    @property
    def _pointwise(self) -> Window:
        ones = (1,) * (self.out.rank - 2)
        return Window(ones, ones, ((0, 0),) * len(ones), ones)

    def _layer(self, inputs: Any, out: Operand, window: Window, post_ops: Any) -> Convolution:
        return Convolution(
            operator="conv",
            inputs=inputs,
            outputs=named(out=out),
            device=self.device,
            window=window,
            post_ops=post_ops,
        )

    @property
    def operations(self) -> int:
        return sum(layer.operations for layer in self.layers.values())

    def wanted(self, name: str, values: Values) -> Values:
        steps = (1, 1, *self.out_stride) if name == "out" else ()
        return values[tuple(slice(None, None, step) for step in steps)]


class ConvPair(Operator):
    """Convolve integers as conv does, and the result with w2 (OC2, OC, 1...). It gives both."""

    name = "conv_pair"
    inputs = ("x", "w", "bias", "z", "w2", "bias2", "z2", "x0", "w0", "bias0")
    constants = ("w", "bias", "w2", "bias2", "w0", "bias0")
    weights = ("w", "w2", "w0")
    outputs_share_dtype = False

    def describe(
        self,
        x: Operand,
        w: Operand,
        bias: Operand | None = None,
        *,
        w2: Operand,
        bias2: Operand | None = None,
        z2: Operand | None = None,
        activation2: Any = None,
        out2_dtype: Any = "float32",
        x0: Operand | None = None,
        w0: Operand | None = None,
        bias0: Operand | None = None,
        z_dtype: Any = None,
        out_stride: Any = 1,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        flip: bool = False,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> ConvolutionPair:
        first = _CONV.describe(
            x, w, bias, stride=stride, padding=padding, dilation=dilation, groups=groups, flip=flip,
            z=z, activation=activation, post_ops=post_ops,
        )  # fmt: skip
        out = replace(first.out, dtype=x.dtype)
        _check_pointwise("w2", w2)
        with _in(_SECOND):
            second = _CONV.describe(out, w2, bias2, z=z2, activation=activation2)
        out2 = replace(
            second.out.dense(Layout.channels_last(x.rank)), dtype=as_dtype(out2_dtype).along(1)
        )
        inputs = [*first.inputs, *((f"{name}2", each) for name, each in second.inputs[1:])]
        if any(each is not None for each in (x0, w0, bias0, z_dtype)):
            if x0 is None or w0 is None or z_dtype is None or z is not None:
                raise ArgumentError("a shortcut needs x0, w0 and z_dtype, and takes z's place.")
            inputs += ((f"{name}0", each) for name, each in _shortcut(x0, w0, bias0, out).inputs)
        return ConvolutionPair(
            inputs=tuple(inputs),
            outputs=named(out=out, out2=out2),
            window=first.window,
            post_ops=first.post_ops,
            post_ops2=second.post_ops,
            z_dtype=None if z_dtype is None else as_dtype(z_dtype),
            out_stride=per_axis("out_stride", out_stride, x.rank - 2, 1),
        )

    def validate(self, problem: ConvolutionPair) -> None:
        if not (problem.first.is_integer and problem.second.is_integer):
            raise DTypeError(
                f"conv_pair multiplies integers; got x in {problem.x.dtype.name} and out in "
                f"{problem.out.dtype.name}. Call conv twice."
            )
        if shortcut := problem.shortcut:
            z, out = shortcut.out.dtype, problem.out.dtype
            if not (shortcut.is_integer and z.holds_integers and z.bits == out.bits):
                raise DTypeError(
                    f"a shortcut multiplies integers, and its z_dtype is an integer type as wide "
                    f"as out's {out.name}; got x0 in {shortcut.x.dtype.name} and z_dtype={z.name}."
                    " Call conv for it, and pass the result as z."
                )
            with _in(_SHORTCUT):
                _CONV.validate(shortcut)
        _CONV.validate(problem.first)
        with _in(_SECOND):
            _CONV.validate(problem.second)

    def reference(
        self, problem: ConvolutionPair, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        known = dict(values)
        for key, layer in problem.layers.items():
            own = {name: known[problem.operand_of(key, name)] for name, _ in layer.inputs}
            known[problem.operand_of(key, "out")] = _CONV.reference(layer, own)["out"]
        return {name: known[name] for name, _ in problem.outputs}

    def with_sample_scales(self, problem: ConvolutionPair, rng: np.random.Generator) -> Problem:
        sampled = {}
        for key, layer in problem.layers.items():
            for name, operand in _CONV.with_sample_scales(layer, rng).operands.items():
                sampled[problem.operand_of(key, name)] = operand
        return problem.with_operands(**sampled)

    def allowed_levels(self, problem: ConvolutionPair) -> int:
        return max(map(_CONV.allowed_levels, problem.layers.values()))


def _check_pointwise(name: str, w: Operand) -> None:
    if set(w.shape[2:]) != {1}:
        raise ShapeError(f"{name} has shape {w.shape}, but must be (outputs, inputs, 1...).")


def _shortcut(x0: Operand, w0: Operand, bias0: Operand | None, out: Operand) -> Convolution:
    _check_pointwise("w0", w0)
    with _in(_SHORTCUT):
        shortcut = _CONV.describe(x0, w0, bias0)
    if shortcut.out.shape != out.shape:
        raise ShapeError(
            f"the shortcut gives shape {shortcut.out.shape}, but the first layer gives "
            f"{out.shape}. Give x0 that batch and image size, and w0 as many outputs as w."
        )
    return shortcut
