"""A test case: one call, described so that its repr runs it again."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import Context, Problem, QuantisedFamily, get_dtype, pose

VALUES = ("random", "extremes", "lowest", "highest", "nan", "huge", "infinite", "zeros")
BROADCASTS = ("broadcast", "broadcast_first", "broadcast_last", "constant")
VIEWS = ("dense", "misaligned", "strided", "reversed", "sliced", *BROADCASTS)


@dataclass(frozen=True, repr=False)
class Array:
    """One operand of a Case. The suite makes up its values and scales.

    `shape` is logical; `out` needs none. Without a `layout` it has the algorithm's own.
    `zero_point` is a value, or True for a random one. `axis` has a scale for each index,
    and a matrix with a `group_size` has one for each group.
    A broadcast `view` has stride 0 on its middle, first or last axis, and a "constant" one on all.
    """

    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    layout: str | None = None
    zero_point: bool | int = False
    axis: int | None = None
    view: str = "dense"
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.view not in VIEWS:
            raise ValueError(f"view must be one of {VIEWS}; got {self.view!r}.")

    def unit_dtype(self) -> dnn.DType:
        """A dtype of this form, with scale 1."""
        family = get_dtype(self.dtype)
        if not isinstance(family, QuantisedFamily):
            return family
        if self.group_size:
            groups = np.ones((self.shape[0], -(-self.shape[1] // self.group_size)))
            return family(groups, int(self.zero_point), group_size=self.group_size)
        scales = 1 if self.axis is None else np.ones(self.shape[self.axis])
        return family(scales, int(self.zero_point), self.axis or 0)

    def __repr__(self) -> str:
        given = ((f.name, getattr(self, f.name), f.default) for f in fields(self))
        shown = (f"{name}={value!r}" for name, value, usual in given if repr(value) != repr(usual))
        return f"Array({', '.join(shown)})"


class Case:
    """An operator and its keyword arguments, with an Array for each tensor, `out` included.

    `z="out"` is the sum in place. `values` says how the first two inputs are filled: "random",
    or for integers "extremes" (each the lowest or the highest), all "lowest" or all "highest", or
    for floats with one "nan". A float first input may also have one "huge" or "infinite" value, or
    "zeros" over whole windows.
    """

    def __init__(
        self, operator: str, *, seed: int = 0, values: str = "random", **arguments: Any
    ) -> None:
        if values not in VALUES:
            raise ValueError(f"values must be one of {VALUES}; got {values!r}.")
        self.operator, self.seed, self.values = operator, seed, values
        self.arguments = {name: value for name, value in arguments.items() if value is not None}

    @property
    def in_place(self) -> bool:
        return bool(self.arguments.get("z") == "out")

    @property
    def arrays(self) -> dict[str, Array]:
        """By operand name. In place, z is the same as out."""
        found = {name: value for name, value in self.arguments.items() if isinstance(value, Array)}
        found |= {name: step.tensor for name, step in self._post_ops() if name}
        return found | {"z": found["out"]} if self.in_place else found

    def _post_ops(self) -> Iterator[tuple[str, Any]]:
        """Each with the name of its operand, if it has one."""
        steps = self.arguments.get("post_ops", ())
        names = (f"binary{index}" for index in range(len(steps)))
        return ((next(names) if isinstance(step, dnn.Binary) else "", step) for step in steps)

    def keywords(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments, with these tensors in the places of the Arrays."""
        found = dict(self.arguments)
        found |= {name: tensors[name] for name in (*found, "out") if name in tensors}
        if "post_ops" in found:
            found["post_ops"] = [
                dnn.Binary(step.name, tensors[name]) if name else step
                for name, step in self._post_ops()
            ]
        return found

    def with_arrays(self, arrays: Mapping[str, Array], **changes: Any) -> Case:
        kept = {name: array for name, array in arrays.items() if name != "z" or not self.in_place}
        arguments = self.keywords(self.arrays | kept) | changes
        arguments |= {"z": "out"} if self.in_place else {}
        return Case(self.operator, seed=self.seed, values=self.values, **arguments)

    def completed(self) -> Case:
        """With `out`, and the shape that it has."""
        inputs = {name: array for name, array in self.arrays.items() if name != "out"}
        tail = ("out", "z", "activation", "post_ops")
        bare = {name: value for name, value in self.arguments.items() if name not in tail}
        specs = {
            n: dnn.Spec(a.shape, a.unit_dtype(), "any") for n, a in inputs.items() if n in bare
        }
        out = pose(self.operator, **bare | specs)[0].out
        given = self.arguments.get("out", Array(dtype=out.dtype.name))
        return self.with_arrays({"out": replace(given, shape=out.shape)})

    def posed(
        self, device: str = "cpu", dtypes: Mapping[str, dnn.DType] | None = None, **options: Any
    ) -> tuple[Problem, Context]:
        """The problem of a completed case, in logical layouts."""
        specs = {
            name: dnn.Spec(
                array.shape, dtypes[name] if dtypes else array.unit_dtype(), "any", device
            )
            for name, array in self.arrays.items()
        }
        return pose(self.operator, **self.keywords(specs) | options)

    def __repr__(self) -> str:
        arguments = self.arguments | {"values": self.values, "seed": self.seed}
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        return f"Case({self.operator!r}, {listed})"
