"""An integer convolution and a pointwise one that reads its result, as one operator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plugdnn.caching import cached_property
from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators.base import Operator, Problem, named
from plugdnn.operators.convolution import Conv, Convolution
from plugdnn.operators.post_ops import PostOp
from plugdnn.operators.window import Window
from plugdnn.tensors.dtypes import Values, as_dtype
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand

_CONV = Conv()


@contextmanager
def _in_second_layer() -> Iterator[None]:
    """Its errors are a convolution's, which name the operands as the first layer does."""
    try:
        yield
    except (DTypeError, ShapeError) as error:
        raise type(error)(f"in the second layer (w2, bias2, z2, out2): {error}") from None


@dataclass(frozen=True, kw_only=True)
class ConvolutionPair(Problem):
    """`first` writes out. `second` reads that and writes out2, which is dense and channels-last."""

    operator: str = "conv_pair"
    window: Window
    post_ops: tuple[PostOp, ...]
    post_ops2: tuple[PostOp, ...]

    @cached_property
    def first(self) -> Convolution:
        inputs = tuple(pair for pair in self.inputs if pair[0] not in ("w2", "bias2", "z2"))
        return self._layer(inputs, self.out, self.window, self.post_ops)

    @cached_property
    def second(self) -> Convolution:
        own = {name: self.operands.get(f"{name}2") for name in ("w", "bias", "z")}
        ones = (1,) * (self.out.rank - 2)
        window = Window(ones, ones, ((0, 0),) * len(ones), ones)
        return self._layer(named(x=self.out, **own), self.operands["out2"], window, self.post_ops2)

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
        return self.first.operations + self.second.operations

    @staticmethod
    def operand_of_second(name: str) -> str:
        """What the pair calls an operand of `second`."""
        return "out" if name == "x" else f"{name}2"


class ConvPair(Operator):
    """Convolve integers as conv does, and the result with w2 (OC2, OC, 1...). It gives both."""

    name = "conv_pair"
    inputs = ("x", "w", "bias", "z", "w2", "bias2", "z2")
    constants = ("w", "bias", "w2", "bias2")
    weights = ("w", "w2")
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
        if set(w2.shape[2:]) != {1}:
            raise ShapeError(f"w2 has shape {w2.shape}, but must be (OC2, OC, 1...).")
        out = replace(first.out, dtype=x.dtype)
        with _in_second_layer():
            second = _CONV.describe(out, w2, bias2, z=z2, activation=activation2)
        out2 = replace(
            second.out.dense(Layout.channels_last(x.rank)), dtype=as_dtype(out2_dtype).along(1)
        )
        return ConvolutionPair(
            inputs=(*first.inputs, *((f"{name}2", each) for name, each in second.inputs[1:])),
            outputs=named(out=out, out2=out2),
            window=first.window,
            post_ops=first.post_ops,
            post_ops2=second.post_ops,
        )

    def validate(self, problem: ConvolutionPair) -> None:
        if not (problem.first.is_integer and problem.second.is_integer):
            raise DTypeError(
                f"conv_pair multiplies integers; got x in {problem.x.dtype.name} and out in "
                f"{problem.out.dtype.name}. Call conv twice."
            )
        _CONV.validate(problem.first)
        with _in_second_layer():
            _CONV.validate(problem.second)

    def reference(
        self, problem: ConvolutionPair, values: Mapping[str, Values]
    ) -> Mapping[str, Values]:
        values = {**values, **_CONV.reference(problem.first, values)}
        own = {name: values[problem.operand_of_second(name)] for name, _ in problem.second.inputs}
        return {"out": values["out"], "out2": _CONV.reference(problem.second, own)["out"]}

    def with_sample_scales(self, problem: ConvolutionPair, rng: np.random.Generator) -> Problem:
        first, second = (_CONV.with_sample_scales(c, rng) for c in (problem.first, problem.second))
        renamed = {problem.operand_of_second(n): each for n, each in second.operands.items()}
        return problem.with_operands(**{**first.operands, **renamed})

    def allowed_levels(self, problem: ConvolutionPair) -> int:
        return max(map(_CONV.allowed_levels, (problem.first, problem.second)))
