"""What the operators between the layers share: dtype rules, and reading and writing values."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from operator import index
from typing import Any

import numpy as np

from plugdnn.errors import ArgumentError, DTypeError, LayoutError, ShapeError
from plugdnn.operators import arithmetic
from plugdnn.operators.base import Operator, Problem, sample_scales
from plugdnn.tensors import dtypes
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.operand import Operand


class AuxiliaryOperator(Operator):
    """Reads and writes floats or quantised values with one scale, in any strides."""

    any_shape = takes_indices = True
    integer_operands: Collection[str] = ()  # those that may be plain integers or bools

    def validate(self, problem: Any) -> None:
        for name, operand in problem.operands.items():
            dtype = operand.dtype
            if dtype.per_channel:
                raise DTypeError(f"{name} has a scale per channel, but {self.name} takes only one.")
            if dtype.kind == "integer" and name not in self.integer_operands:
                raise DTypeError(
                    f"{name} is plain {dtype.name}, but {self.name} takes floats or quantised "
                    "values. Convert it, or give it a scale with dnn.Tensor(..., dtype=...)."
                )

    def with_sample_scales(self, problem: Any, rng: np.random.Generator) -> Problem:
        sampled: Problem = problem.map(
            lambda o: sample_scales(o, rng, 4 / 2 ** min(o.dtype.bits, 14))
        )
        return sampled


def real_type(problem: Problem) -> Any:
    """The type in which a problem is computed."""
    return np.float64 if problem.out.dtype.name == "float64" else np.float32


def real_dtype(dtype: DType) -> DType:
    """The default dtype of a result that is computed in floats."""
    return dtype if dtype.is_float else dtypes.float32


def summands(values: Values, dtype: DType) -> Values:
    """In float64: integers less their zero point, so that sums are exact, or else real values."""
    if dtype.holds_integers:
        return arithmetic.centred(values, dtype)
    return arithmetic.dequantise(values, dtype, np.float64)


def stored(real: Values, dtype: DType) -> Values:
    """Real values in a float or quantised dtype."""
    real = np.asarray(real)
    return real.astype(dtype.unpacked) if dtype.is_float else arithmetic.quantise(real, dtype)


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.strip().lower() not in choices:
        raise ArgumentError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    return value.strip().lower()


def number(name: str, value: Any) -> float:
    """A finite parameter, rounded to float32."""
    if (
        not isinstance(value, int | float | np.integer | np.floating)
        or not abs(float(value)) < 3.4e38
    ):
        raise ArgumentError(f"{name} must be a finite number; got {value!r}.")
    return float(np.float32(value))


def axis_of(axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    try:
        if -rank <= index(axis) < rank:
            return index(axis) % rank
    except TypeError:
        pass
    raise ShapeError(f"there is no axis {axis!r} in a tensor of {rank} axes.")


def spatial_rank(x: Operand, operator: str) -> int:
    if not 3 <= x.rank <= 5 or 0 in x.shape[1:]:
        raise ShapeError(
            f"x has shape {x.shape}, but {operator} needs (N, C, space...) with 1 to 3 spatial "
            "axes, and only the batch may be empty. For one image, pass x[None]."
        )
    return x.rank - 2


def with_rank(operand: Operand, name: str, shape: Sequence[int]) -> Operand:
    """An operand that broadcasts to `shape`, with leading axes of size 1 to give it that rank."""
    missing = len(shape) - operand.rank
    if missing < 0 or any(
        n not in (1, to) for n, to in zip(operand.shape, shape[missing:], strict=True)
    ):
        raise ShapeError(
            f"{name} has shape {operand.shape}, which does not broadcast to {tuple(shape)}."
        )
    if missing and not operand.is_plain:
        raise LayoutError(f"{name} is blocked or 4-bit, so give it all {len(shape)} axes.")
    return operand.with_unit_axes(0, missing) if missing else operand


def batched_if(operand: Operand, is_batched: bool) -> Operand:
    return operand if operand.batched == is_batched else operand.replace(batched=is_batched)
