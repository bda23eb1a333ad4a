"""Data that shows whether a float output depends only on its own window, and whom it reaches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import Fused, Problem, get_operator

Values = NDArray[Any]
_HUGE = (1e5, 1e8, -1e20, -3.4e38)  # The last is a usual mark for missing data.
_LARGEST_FLOAT16 = 65504
_LEAST_OUTLIER = 1e4  # All other values are about 1 in size.
_EXACT_STEPS = ("relu", "clip")


def spoilt(x: Values, kind: str, problem: Problem, rng: np.random.Generator) -> Values:
    """The first input, with one "huge" or "infinite" value, or with "zeros" over whole windows."""
    x = np.array(x)
    if kind == "zeros" and hasattr(problem, "window"):
        lengths = [n - rng.integers(n // 3 + 1) for n in x.shape[2:]]
        starts = [rng.integers(n - k + 1) for n, k in zip(x.shape[2:], lengths, strict=True)]
        x[:, :, *(slice(i, i + k) for i, k in zip(starts, lengths, strict=True))] = 0
    elif kind == "zeros" and x.ndim:
        x[::2] = 0
    elif kind in ("huge", "infinite") and x.size:
        limit = _LARGEST_FLOAT16 if x.dtype == np.float16 else 3.38e38  # bfloat16's largest
        huge = np.clip(rng.choice(_HUGE), -limit, limit)
        x.flat[rng.integers(x.size)] = huge if kind == "huge" else rng.choice((np.inf, -np.inf))
    return x


def holding_outliers(problem: Problem, values: Mapping[str, Values]) -> Values:
    """Which outputs have a huge or infinite value in their windows."""
    x = values[problem.inputs[0][0]]
    return _holding(np.abs(x.astype(np.float64)) > _LEAST_OUTLIER, problem, values)


def exactly_the_bias(problem: Problem, values: Mapping[str, Values]) -> Values:
    """Which outputs have only zeros or padding in their windows, and no rounded step after."""
    if isinstance(problem, Fused) and (
        problem.z or any(step.name not in _EXACT_STEPS for step in problem.post_ops)
    ):
        return np.zeros(problem.out.shape, bool)
    return ~_holding(values[problem.inputs[0][0]] != 0, problem, values)


def _holding(marked: Values, problem: Problem, values: Mapping[str, Values]) -> Values:
    """In the reference, a NaN reaches just the outputs whose windows hold it."""
    first = problem.inputs[0][0]
    given = {name: values[name].reshape(operand.shape) for name, operand in problem.inputs}
    given[first] = np.where(marked, np.nan, 0).astype(given[first].dtype)
    problem = problem.with_operands(out=replace(problem.out, dtype=dnn.float32))
    if isinstance(problem, Fused):
        problem = replace(problem, post_ops=())
    with np.errstate(all="ignore"):
        return np.asarray(np.isnan(get_operator(problem.operator).reference(problem, given)["out"]))
