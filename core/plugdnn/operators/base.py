"""Problem, which says what is to be computed, and Operator, which gives it its meaning."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from operator import is_
from typing import Any, Self

import numpy as np

from plugdnn.caching import cached_property
from plugdnn.errors import ArgumentError
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.frozen import Frozen
from plugdnn.tensors.operand import Operand


@dataclass(frozen=True, kw_only=True)
class Problem(Frozen):
    """An operator's operands and parameters, with no data. Subclasses add the parameters.

    Selection and tuning see only its `form`, in which scales and zero points are stand-ins.
    """

    operator: str
    inputs: tuple[tuple[str, Operand], ...]
    outputs: tuple[tuple[str, Operand], ...]  # the first is named "out"
    device: str = "cpu"

    @cached_property
    def operands(self) -> Mapping[str, Operand]:
        return dict(self.inputs + self.outputs)

    @property
    def x(self) -> Operand:
        """The first input, whatever its name."""
        return self.inputs[0][1]

    @property
    def out(self) -> Operand:
        return self.outputs[0][1]

    @property
    def operations(self) -> int:
        """Arithmetic operations, a multiply-add counting as two."""
        return self.out.size

    @property
    def channels(self) -> tuple[int, int]:
        """The input and output channels that `padded_channels` pads."""
        return (*self.x.shape, 1, 1)[1], (*self.out.shape, 1, 1)[1]

    @property
    def weight_groups(self) -> int | None:
        """The groups into which a layout with G splits the weights, if the problem says."""
        return None

    @cached_property
    def has_group_scales(self) -> bool:
        return any(operand.dtype.per_group for operand in self.operands.values())

    @property
    def has_outermost_batch(self) -> bool:
        """Whether it has a batch of at least 2 that can take another size, and keep all strides."""
        batched = (operand for operand in self.operands.values() if operand.batched)
        return self.x.batched and all(operand.has_outermost_batch for operand in batched)

    @property
    def is_empty(self) -> bool:
        return any(0 in operand.shape for operand in self.operands.values())

    @property
    def has_float8(self) -> bool:
        return any(operand.dtype.is_float8 for operand in self.operands.values())

    def with_operands(self, **changed: Operand) -> Self:
        old, count = self.operands, len(self.inputs)
        new = {name: changed.get(name, operand) for name, operand in old.items()}
        if all(map(is_, new.values(), old.values())):
            return self
        pairs = tuple(new.items())
        return self.replace(inputs=pairs[:count], outputs=pairs[count:], operands=new)

    def map(self, change: Callable[[Operand], Operand]) -> Self:
        return self.with_operands(**{name: change(old) for name, old in self.operands.items()})

    def form(self) -> Self:
        return self._form or self

    @cached_property
    def _form(self) -> Self | None:
        """None if that is itself, which would be a cycle for the garbage collector to find."""
        form = self.map(Operand.form)
        return None if form is self else form

    def rescaled(self, dtypes: Mapping[str, DType]) -> Self:
        """With these dtypes for some operands. Each must have the form of the one it replaces."""
        operands = self.operands
        other = self.with_operands(**{n: operands[n].rescaled(dtypes[n]) for n in dtypes})
        if other is not self:
            other.__dict__["_form"] = self.form()
        return other

    def at_batch(self, batch: int) -> Self:
        """With another batch size. Operands that are not dense keep their strides."""
        return self.with_operands(
            **{name: each.at_batch(batch) for name, each in self.operands.items() if each.batched}
        )

    def batch_slice(self, start: int, count: int) -> tuple[Self, dict[str, int]] | None:
        """Part of the batch, with each operand's byte offset, if it can be computed by itself."""
        if not all(operand.batched for _, operand in self.outputs):
            return None
        parts, offsets = {}, dict.fromkeys(self.operands, 0)
        for name, operand in self.operands.items():
            if operand.batched:
                if (part := operand.sliced(0, start, count)) is None:
                    return None
                parts[name], offsets[name] = part
        return self.with_operands(**parts), offsets

    def wanted(self, name: str, values: Values) -> Values:
        """The part of an output's logical values that an algorithm must write."""
        return values

    def padded_channels(self, in_multiple: int, out_multiple: int) -> Self | None:
        """The same problem on channels padded with real zeros, if it has such a form."""
        return self if in_multiple == out_multiple == 1 else None

    def __str__(self) -> str:
        """All of its form, in a text that stays the same between runs."""
        operands = (f"{name}: {operand}" for name, operand in self.operands.items())
        own = fields(self)[len(fields(Problem)) :]
        parameters = (f"{f.name}={getattr(self, f.name)}" for f in own if f.repr)
        return f"{self.operator}({'; '.join([*operands, *parameters])})"


class Operator(ABC):
    """What an operator means. Users call it through `dnn.operator(name)`."""

    name: str
    inputs: tuple[str, ...]  # the parameters of `describe` that are tensors
    constants: tuple[str, ...] = ()  # the inputs that a plan copies, when they are given as data
    weights: tuple[str, ...] = ()  # the operands whose axes are O and I, not N and C
    templates: tuple[str, ...] = ()  # parameters that take a shape, or a tensor of that shape
    aliases: Mapping[str, str] = {}  # other names for out_dtype and out_layout
    outputs_share_dtype = True  # whether further outputs, such as a bias gradient, follow the first
    takes_indices = False  # whether its operands may be int64 or bool
    # Whether its kernels can be bound to any sizes. They must then read constants only as they run.
    any_shape = False

    # describe(x, ..., **parameters) -> Problem. Its signature is the one that users call, with an
    # Operand for each tensor. It checks shapes and gives outputs their default dtype and layout.
    # With describe(*x, ...), it takes any number of tensors, which get the names in `inputs`.
    describe: Callable[..., Problem]

    def validate(self, problem: Any) -> None:
        """Check dtypes, once the user's choices for the output are in."""
        return

    def at_batch(self, parameters: Mapping[str, Any], batch: int) -> Mapping[str, Any]:
        """A plan's parameters for a call with this batch size."""
        return parameters

    def output_dtype(self, problem: Any, wanted: DType) -> DType:
        """How a dtype that the user asks for applies to the output."""
        return wanted

    @abstractmethod
    def reference(self, problem: Any, values: Mapping[str, Values]) -> Mapping[str, Values]:
        """The outputs for these inputs: all stored values, unpacked, in logical order."""

    def with_sample_scales(self, problem: Any, rng: np.random.Generator) -> Problem:
        """A problem of this form whose scales suit random data, for checking and timing."""
        result: Problem = problem.map(lambda operand: sample_scales(operand, rng, 0.03))
        return result

    def allowed_levels(self, problem: Any) -> int:
        """By how much an exact algorithm's integer outputs may differ from the reference's."""
        return 0

    def allowed_error(self, problem: Any) -> float:
        """The relative error that its results may have, if that is more than their dtype's."""
        return 0.0


def sample_scales(operand: Operand, rng: np.random.Generator, typical: float) -> Operand:
    dtype = operand.dtype
    if not dtype.is_quantised:
        return operand
    shape: tuple[int, ...] = () if dtype.axis is None else (operand.shape[dtype.axis],)
    if dtype.group_size is not None:
        shape = (operand.shape[0], -(-operand.shape[1] // dtype.group_size))
    scale = (typical * rng.uniform(0.7, 1.4, shape)).astype(np.float32)[()]
    kind = dtype.unpacked if dtype.per_group else np.dtype(np.int32)
    middle = (dtype.lowest + dtype.highest + 1) // 2
    zero_point = ((middle + rng.integers(1, 4, shape)) * dtype.has_zero_point).astype(kind)
    return replace(
        operand,
        dtype=replace(dtype, scale=scale, zero_point=zero_point if shape else int(zero_point)),
    )


def batched(operand: Operand) -> Operand:
    return operand if operand.batched else operand.replace(batched=True)


def named(**operands: Operand | None) -> tuple[tuple[str, Operand], ...]:
    """A Problem's inputs or outputs, less those that are absent."""
    return tuple((name, operand) for name, operand in operands.items() if operand is not None)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def by(sizes: Iterable[int]) -> str:
    """Sizes as people write them: 3x3."""
    return "x".join(map(str, sizes))
