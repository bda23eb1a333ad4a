"""Values and scales for the operators between the layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import GatherProblem, Problem, get_operator
from plugdnn.testing.cases import Case

Values = NDArray[Any]


def adapt(
    case: Case, dtypes: dict[str, dnn.DType], values: dict[str, Values], rng: np.random.Generator
) -> None:
    """Give scales to the dtypes of plain random values, and make the values suit the operator."""
    problem, _ = case.posed()
    for name, given in values.items():
        dtype = dtypes[name]
        if dtype.is_quantised:
            typical = 8 / _span(dtype, 14)
            dtypes[name] = _scaled(dtype, typical, case, rng)
        elif dtype.is_float:
            values[name] = _floats(case, name, given, rng).astype(dtype.unpacked)
        elif dtype.name == "bool":
            values[name] = np.asarray(rng.random(given.shape) < 0.7)
        elif dtype.name == "int64" and case.values == "extremes":
            values[name] = np.asarray(given * 0x1_0000_0001)  # Both halves matter.
    if isinstance(problem, GatherProblem):
        entries, indices = problem.table.shape[problem.axis], values["indices"]
        values["indices"] = rng.integers(-entries, entries, indices.shape).astype(indices.dtype)
    if "mask" in values:
        values["mask"] = _mask(values["mask"], rng)
    if dtypes["out"].is_quantised:
        dtypes["out"] = _output_dtype(case, problem, dtypes, values, rng)
    if case.in_place:
        dtypes["z"] = dtypes["out"]


def _span(dtype: dnn.DType, most_bits: int) -> int:
    """The width of the range that a quantised dtype's values are to fill."""
    return 2 * dtype.highest if dtype.is_float8 else 1 << min(dtype.bits, most_bits)


def _scaled(dtype: dnn.DType, typical: float, case: Case, rng: np.random.Generator) -> dnn.DType:
    scale = typical * rng.uniform(0.7, 1.4, np.shape(dtype.scale))
    if case.seed % 4 == 3:  # With powers of two, some results fall exactly between two levels.
        scale = 2 ** np.rint(np.log2(scale))
    return replace(dtype, scale=np.asarray(scale, np.float32)[()])


def _floats(case: Case, name: str, given: Values, rng: np.random.Generator) -> Values:
    real = np.asarray(rng.standard_normal(given.shape))
    is_first = name == next(iter(case.arrays))
    if case.values == "nan" and case.operator == "attention":
        # Whether a NaN that is masked out shows is left open.
        if is_first and "mask" not in case.arrays:
            real.flat[rng.integers(real.size)] = np.nan
    elif case.values == "nan" and name not in ("weight", "bias"):
        for special in rng.choice([np.nan, np.inf, -np.inf], rng.integers(1, 4)):
            real.flat[rng.integers(real.size)] = special
    elif is_first and case.values == "extremes" and case.operator in ("softmax", "attention"):
        real *= 30 if case.operator == "softmax" else 4  # exp overflows without the shift.
    elif is_first and case.values == "highest" and case.operator == "normalize":
        real += 20 * (real.shape[-1] >= 16)  # The mean of squares would lose the variance.
    elif case.values == "lowest" and case.operator in ("pool", "reduce"):
        real = -1 - np.abs(real)  # Neither padding nor an empty lane may win a maximum.
    return np.asarray(real)


def _mask(mask: Values, rng: np.random.Generator) -> Values:
    """Some keys are hidden, and from some queries all of them, or all of the first tiles."""
    hidden = rng.random(mask.shape) < 0.2
    keys = np.arange(mask.shape[-1])
    hidden |= keys < rng.choice([0, 0, 0, len(keys) - 1, len(keys)], (*mask.shape[:-1], 1))
    return ~hidden if mask.dtype == bool else np.where(hidden, -np.inf, mask).astype(mask.dtype)


def _output_dtype(
    case: Case,
    problem: Problem,
    dtypes: dict[str, dnn.DType],
    values: dict[str, Values],
    rng: np.random.Generator,
) -> dnn.DType:
    """The input's own, where values could then be moved as they are, or one that fits."""
    out, source = dtypes["out"], dtypes.get("table") or dtypes[problem.inputs[0][0]]
    moves_values = case.operator in ("elementwise", "pool", "reduce", "resize", "gather")
    if moves_values and case.seed % 2 and source.name == out.name and not source.per_channel:
        return source
    in_floats = problem.with_operands(
        out=replace(problem.out, dtype=dnn.float32),
        **{name: replace(operand, dtype=dtypes[name]) for name, operand in problem.inputs},
    )
    shaped = {name: values[name].reshape(operand.shape) for name, operand in problem.inputs}
    with np.errstate(all="ignore"):
        sizes = np.abs(get_operator(case.operator).reference(in_floats, shaped)["out"])
    largest = np.quantile(np.append(sizes[np.isfinite(sizes)].astype(np.float64), 0), 0.9)
    typical = 4 * np.clip(largest, 0.05, 1e6) / _span(out, 10)
    return _scaled(out, typical, case, rng)
