"""Relayout: a copy into another layout or dtype."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plugdnn.errors import DTypeError
from plugdnn.operators import arithmetic
from plugdnn.operators.base import Operator, Problem, batched, named
from plugdnn.operators.window import whole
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
        are_integers = self.x.dtype.holds_integers and self.out.dtype.holds_integers
        return are_integers and self._agree("scale")

    @property
    def keeps_bits(self) -> bool:
        """Whether elements only move."""
        same_type = self.x.dtype.name == self.out.dtype.name
        return same_type and self._agree("scale") and self._agree("zero_point")

    def _agree(self, parameter: str) -> bool:
        old, new = self.x.dtype, self.out.dtype
        if new.axis is not None:
            new = new.channels(0, self.x.shape[new.axis])
        return (old.axis, old.group_size) == (new.axis, new.group_size) and np.array_equal(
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
    takes_indices = True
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
        if old.name != new.name and {old.name, new.name} & {"int64", "bool"}:
            raise DTypeError(
                f"relayout moves int64 and bool unchanged, so it cannot turn {old.name} into "
                f"{new.name}. Convert x with your array library first, or keep its dtype."
            )
        if problem.has_group_scales and 1 in (old.axis, new.axis):
            raise DTypeError(
                f"relayout cannot turn {old} into {new}: one has scales for groups, and the other "
                "for columns. Convert to float32 first."
            )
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
