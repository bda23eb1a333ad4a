"""Operators that map one element to one: relayout, and a tail by itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plugdnn.errors import DTypeError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.base import Operator, Problem, batched, named, sample_scales
from plugdnn.operators.fused import Fused, apply_tail, fuse
from plugdnn.operators.window import whole
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import Values
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class Conversion(Problem):
    """The problem of relayout.

    Wrappers may make `out` larger than `x`. The rest is then real zero, that is, out's zero point.
    Padding lanes and nibbles, which lie beyond out's shape, are written as 0.
    """

    operator: str = "relayout"
    groups: int | None = field(default=None, repr=False, compare=False)

    @property
    def weight_groups(self) -> int | None:
        return self.groups

    @property
    def keeps_levels(self) -> bool:
        """Whether both are integers of one scale: out = saturate(x - zx + zy), with no rounding."""
        return self._agree("scale") and not self.x.dtype.is_float and not self.out.dtype.is_float

    @property
    def keeps_bits(self) -> bool:
        """Whether elements only move."""
        same_type = self.x.dtype.name == self.out.dtype.name
        return same_type and self._agree("scale") and self._agree("zero_point")

    def _agree(self, parameter: str) -> bool:
        old, new = self.x.dtype, self.out.dtype
        if new.axis is not None:
            new = new.channels(0, self.x.shape[new.axis])
        return old.axis == new.axis and np.array_equal(
            getattr(old, parameter), getattr(new, parameter)
        )


def conversion(x: Operand, out: Operand, device: str) -> Conversion:
    """The problem of copying x into out."""
    out = replace(out.in_memory_order(), constant=False)
    return Conversion(inputs=named(x=x.in_memory_order()), outputs=named(out=out), device=device)


class Relayout(Operator):
    """Reorder, convert, quantise or dequantise, in one pass. A layout with G needs `groups`."""

    name = "relayout"
    inputs = ("x",)
    aliases = {"layout": "out_layout", "dtype": "out_dtype"}  # noqa: RUF012

    def describe(
        self, x: Operand, layout: Any = None, *, dtype: Any = None, groups: int | None = None
    ) -> Conversion:
        x = batched(x) if x.rank > 1 else x
        own = x.groups if x.layout.grouped else None
        groups = own if groups is None else whole("groups", groups, 1)
        return replace(conversion(x, x.dense(), "cpu"), groups=groups)

    def validate(self, problem: Conversion) -> None:
        old, new = problem.x.dtype, problem.out.dtype
        if old.kind == "integer" and new.is_quantised:
            raise DTypeError(
                f"x holds plain {old.name}, and quantising it would change the numbers. If they "
                f"are already quantised, use dnn.Tensor(x, dtype=dnn.{new.name}(...)); "
                "if they are real values, convert them to float32 first."
            )
        if old.is_quantised and new.kind == "integer":
            raise DTypeError(
                f"x is {old.name}, and plain {new.name} would lose its scale. For the stored "
                "values use x.array or x.numpy(); for the real ones use dtype=dnn.float32."
            )

    def reference(self, problem: Conversion, values: Mapping[str, Values]) -> Mapping[str, Values]:
        x, old, new = values["x"], problem.x.dtype, problem.out.dtype
        if problem.out.shape != x.shape:
            if old.axis is not None:
                old = old.channels(0, problem.out.shape[old.axis])
            grown = np.full(problem.out.shape, old.broadcast(x.ndim)[1], x.dtype)
            grown[tuple(map(slice, x.shape))] = x
            x = grown
        if problem.keeps_bits:
            return {"out": x}
        if problem.keeps_levels:
            return {"out": arithmetic.saturate(arithmetic.centred(x, old), new)}
        real = arithmetic.dequantise(x, old, np.float64 if new.bits == 64 else np.float32)
        return {
            "out": real.astype(new.unpacked) if new.is_float else arithmetic.quantise(real, new)
        }


@dataclass(frozen=True, kw_only=True)
class Tail(Fused):
    """The problem of epilogue. x holds the sums, and its scale is sx * sw. There is no w."""

    operator: str = "epilogue"
    axis: int = 1

    @property
    def channel_axis(self) -> int:
        return self.axis

    @property
    def terms(self) -> int:
        return 1

    @property
    def sum_scales(self) -> Values:
        return self.per_channel(self.x.dtype.scale)


class Epilogue(Operator):
    """Apply a bias and a tail to int32, qint32 or float32 sums, with channels along axis 1."""

    name = "epilogue"
    inputs = ("x", "bias", "z")
    constants = ("bias",)

    def describe(
        self,
        x: Operand,
        bias: Operand | None = None,
        *,
        z: Operand | None = None,
        activation: Any = None,
        post_ops: Any = None,
    ) -> Tail:
        if x.rank < 2:
            raise ShapeError(f"the sums need a batch axis and a channel axis; got shape {x.shape}.")
        out = batched(x.like(x.shape, dtypes.float32))
        return Tail(**fuse({"x": batched(x)}, out, 1, bias, z, activation, post_ops))

    def validate(self, problem: Tail) -> None:
        x = problem.x.dtype
        if x.bits != 32 or x.has_zero_point or x.axis not in (None, 1):
            raise DTypeError(f"the sums must be float32, int32 or qint32(scale, axis=1); got {x}.")
        others = [operand.dtype for name, operand in problem.operands.items() if name != "x"]
        if problem.is_raw or any(dtype.per_channel for dtype in others):
            raise DTypeError(
                "only the sums may be int32 or have a scale per channel. Convert the rest."
            )
        if problem.bias and not problem.bias.dtype.is_float:
            raise DTypeError(f"the bias is {problem.bias.dtype.name}. Use a float bias.")

    def reference(self, problem: Tail, values: Mapping[str, Values]) -> Mapping[str, Values]:
        return {"out": apply_tail(problem, values["x"].astype(np.float64), values)}

    def with_sample_scales(self, problem: Tail, rng: np.random.Generator) -> Problem:
        return problem.map(lambda o: sample_scales(o, rng, 4 / 2 ** min(o.dtype.bits, 14)))

    def allowed_levels(self, problem: Tail) -> int:
        return int(any(step.is_transcendental for step in problem.post_ops))
