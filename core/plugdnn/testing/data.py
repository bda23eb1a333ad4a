"""Values and scales for a case, chosen so that results are about 1 in size and rarely saturate."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

import plugdnn as dnn
from plugdnn.backend import (
    Conversion,
    ConvolutionPair,
    Fused,
    Problem,
    QuantisedFamily,
    Tail,
    WeightGradient,
    get_dtype,
    get_operator,
)
from plugdnn.testing import auxiliary_data, auxiliary_draws
from plugdnn.testing.cases import Array, Case
from plugdnn.testing.windows import Values, spoilt

_LARGEST_INT32 = 1 << 13


@dataclass(frozen=True)
class Sample:
    """A case with its data: logical values for each input, and the real dtype of each operand."""

    case: Case
    dtypes: Mapping[str, dnn.DType]
    values: Mapping[str, Values]

    def expected(self) -> tuple[Problem, Mapping[str, Values]]:
        problem, _ = self.case.posed(dtypes=self.dtypes)
        values = {name: self.values[name].reshape(o.shape) for name, o in problem.inputs}
        with np.errstate(all="ignore"):
            return problem, get_operator(problem.operator).reference(problem, values)

    def at_batch(self, batch: int) -> Sample:
        """For the same plan: the same constants, another batch, and x quantised otherwise."""
        problem, _ = self.case.posed(dtypes=self.dtypes)
        rng, first = np.random.default_rng([self.case.seed, 1]), problem.inputs[0][0]
        operator, arrays = get_operator(problem.operator), self.case.arrays
        moving = {name for name, operand in problem.operands.items() if operand.batched}
        # A plan's constants keep their shape, so one with a batch axis pins the batch.
        may_move = moving if operator.any_shape else {first, "dy", "z", "out"}
        if first not in moving or not moving <= may_move:
            batch, moving = (*problem.x.shape, 0)[0], set()
        resized = {
            name: replace(arrays[name], shape=(batch, *arrays[name].shape[1:])) for name in moving
        }
        changed = operator.at_batch(self.case.arguments, batch)
        case = self.case.with_arrays(
            resized, **{name: changed[name] for name in operator.templates}
        )
        dtypes, values, x = dict(self.dtypes), dict(self.values), self.dtypes[first]
        if "groups" in case.arguments and isinstance(problem, Conversion):
            return self  # Its first axis is not a batch.
        if any(dtypes[name].axis == 0 for name in moving):
            return self
        for name in moving - {"out"}:
            rows = rng.integers(0, arrays[name].shape[0], batch)
            values[name] = (
                rng.permuted(values[name][rows], axis=1)
                if values[name].ndim > 1
                else values[name][rows]
            )
        if x.is_quantised and x.bits < 32 and not x.per_channel:
            is_pinned = any(dtype.name == "qint32" for dtype in dtypes.values())
            zero_point = int(rng.integers(x.lowest, x.highest + 1)) * bool(rng.integers(4))
            zero_point *= x.holds_integers
            dtypes[first] = _rescaled(x, x.scale * (1 if is_pinned else 0.83), zero_point)
        return Sample(case, dtypes, values)


def sample(case: Case) -> Sample:
    """The data of a completed case. It follows from the case alone."""
    problem, _ = case.posed()
    rng, arrays = np.random.default_rng(case.seed), case.arrays
    # With scales that are powers of two, some results fall exactly halfway between two levels.
    near_ties = case.seed % 4 == 1 and _requantises(problem)
    dyadic = case.seed % 4 == 3 or near_ties
    factors = [name for name, _ in problem.inputs[: 1 if isinstance(problem, Tail) else 2]]
    divisors = [s.operand for s in getattr(problem, "post_ops", ()) if s.name == "div"]
    dtypes, values, size, drift = {}, {}, 1.0, 1.0
    for name, array in arrays.items():
        unit = array.unit_dtype()
        zero_point = _zero_point(array, unit, rng, near_middle=name == "out" and case.seed % 3 > 0)
        dtypes[name] = _rescaled(unit, unit.scale, zero_point) if unit.is_quantised else unit
        if name != "out":
            kind = case.values if name in factors else ""
            kind = "" if kind == "nan" and _meets_padding(name, problem) else kind
            values[name] = _values(array.shape, unit, kind, rng)
    if case.operator in auxiliary_draws.OPERATORS:
        auxiliary_data.adapt(case, dtypes, values, rng)
        return Sample(case, dtypes, values)
    for name in [*factors, *(name for name in arrays if name not in factors)]:
        dtype = dtypes[name]
        if name == "out":
            typical = (2 * dtype.highest if dtype.is_float8 else 2.0**dtype.bits) / 6 / size
        else:
            centred = values[name].astype(np.float64) - dtype.parameters(values[name].shape)[1]
            typical = max(math.sqrt(np.nanmean(np.append(centred**2, 1))), 0.5)
        if name in factors:
            drift *= abs(np.nansum(centred)) / max(centred.size, 1) / typical
            if name == factors[-1]:
                typical *= size * math.hypot(math.sqrt(_terms(problem)), drift * _terms(problem))
        elif name == "w0":  # A pair's shortcut gives the residual.
            typical *= math.sqrt(arrays[name].shape[1])
        if dtype.is_quantised:
            scale = rng.uniform(0.7, 1.4, np.shape(dtype.scale)) / typical
            scale = 2 ** np.rint(np.log2(scale)) if dyadic else scale
            dtypes[name] = _rescaled(dtype, scale, dtype.zero_point)
        elif dtype.is_float and name != "out":
            real = centred / typical if name in factors else centred
            real = np.copysign(np.abs(real) + 0.5, real) if name in divisors else real
            real = np.rint(real * 256) / 256 if dyadic and len(factors) == 1 else real
            values[name] = np.asarray(real, dtype.unpacked)
        if name in factors:  # Plain integers cannot be scaled, so what follows makes up for them.
            size = typical if dtype.kind == "integer" else 1
    if near_ties:
        _bring_near_ties(factors, dtypes, values, rng)
    _tie_scales(case, _first_layer(problem), dtypes)
    if dtypes[first := factors[0]].is_float:
        values[first] = spoilt(values[first], case.values, problem, rng)
    return Sample(case, dtypes, values)


def _requantises(problem: Problem) -> bool:
    if not isinstance(problem, Fused) or problem.is_raw or problem.has_float8:
        return False
    factors = problem.inputs[: 1 if isinstance(problem, Tail) else 2]
    return all(operand.dtype.is_quantised for _, operand in (*factors, *problem.outputs))


def _bring_near_ties(
    factors: list[str],
    dtypes: dict[str, dnn.DType],
    values: dict[str, Values],
    rng: np.random.Generator,
) -> None:
    """Make many results ties, but for the rounding of scales that would cancel in real numbers.

    Each then misses its tie by a unit in the last place, on a side that depends on the order of
    operations. With random values, a wrong order shows in one output of 100,000.
    """
    common, split = rng.uniform(0.7, 1.4, 2)
    shares = {factors[0]: split, factors[1]: common / split} if factors[1:] else {}
    shares["out"] = common * 0.75  # Thirds are never exact, so a fused multiply-add shows too.
    for name, dtype in dtypes.items():
        if dtype.is_quantised:
            scale = dtype.scale * shares.get(name, common)
            dtypes[name] = _rescaled(dtype, scale, dtype.zero_point)
    for name, given in values.items():
        dtype, zero_point = dtypes[name], dtypes[name].broadcast(given.ndim)[1]
        if dtype == dnn.float32 and name in ("bias", "z"):
            step = dtypes["out"].scale / 6
            values[name] = np.asarray(np.rint(given / step) * step)
        elif not dtype.is_float and name in (*factors, "bias"):
            step = {4: 1, 8: 16, 32: 256}[dtype.bits]
            coarse = np.trunc((given.astype(np.int64) - zero_point) / step) * step + zero_point
            values[name] = np.asarray(coarse, given.dtype)


def _meets_padding(name: str, problem: Problem) -> bool:
    """A NaN that meets a padding zero may be multiplied by it or skipped: both are right."""
    window = getattr(problem, "window", None)
    if window is None or name == problem.inputs[0][0]:
        return False
    is_transposed = isinstance(problem, Fused) and problem.operator != "conv"
    return is_transposed or any(max(pair) > 0 for pair in window.padding)


def _tie_scales(case: Case, problem: Problem, dtypes: dict[str, dnn.DType]) -> None:
    """Make equal the scales that must be, or that often are."""
    if isinstance(problem, Fused) and not isinstance(problem, Tail):
        factors = {n: replace(o, dtype=dtypes[n]) for n, o in problem.inputs[:2]}
        sums = problem.with_operands(**factors).sum_dtype()
        for name in ("bias", "out"):
            if name in dtypes and dtypes[name].name == "qint32":
                dtypes[name] = sums.along(case.arrays[name].axis or 0)
    if isinstance(problem, Conversion) and case.seed % 2:
        x, out = dtypes["x"], dtypes["out"]
        if (
            x.is_quantised
            and out.is_quantised
            and (x.axis, x.group_size) == (out.axis, out.group_size)
        ):
            zero_point = x.zero_point if x.form() == out.form() else out.zero_point
            dtypes["out"] = _rescaled(out, x.scale, zero_point)
    if case.in_place:
        dtypes["z"] = dtypes["out"]


def _rescaled(dtype: dnn.DType, scale: Any, zero_point: Any) -> dnn.DType:
    family = cast(QuantisedFamily, get_dtype(dtype.name))
    return family(scale, zero_point, dtype.axis or 0, group_size=dtype.group_size)


def _terms(problem: Problem) -> int:
    if isinstance(problem, WeightGradient):
        return max(problem.dy.size // problem.dy.shape[1], 1)
    layer = _first_layer(problem)
    return layer.terms if isinstance(layer, Fused) else 1


def _first_layer(problem: Problem) -> Problem:
    return problem.first if isinstance(problem, ConvolutionPair) else problem


def _zero_point(array: Array, unit: dnn.DType, rng: np.random.Generator, near_middle: bool) -> Any:
    if array.zero_point is not True or not unit.is_quantised:
        return int(array.zero_point)
    levels = np.arange(max(unit.lowest, -_LARGEST_INT32), min(unit.highest, _LARGEST_INT32) + 1)
    if near_middle:
        levels = levels[len(levels) // 3 : -len(levels) // 3]
    elif rng.random() < 0.25:
        levels = levels[[0, -1]]
    return rng.choice(levels[levels != 0], np.shape(unit.scale))


def _values(
    shape: tuple[int, ...], dtype: dnn.DType, kind: str, rng: np.random.Generator
) -> Values:
    if dtype.is_float or (dtype.is_float8 and kind not in ("extremes", "lowest", "highest")):
        real = rng.standard_normal(shape)
        if kind == "nan" and real.size and rng.random() < 0.7:
            real.flat[rng.integers(real.size)] = np.nan
        return real if dtype.is_float else _over_all_exponents(real, dtype, rng)
    most = dtype.highest if dtype.is_float8 else _LARGEST_INT32
    lowest, highest = max(dtype.lowest, -most), min(dtype.highest, most)
    choices = {"extremes": [lowest, highest], "lowest": [lowest], "highest": [highest]}
    return np.asarray(
        rng.choice(choices.get(kind, np.arange(lowest, highest + 1)), shape), dtype.unpacked
    )


def _over_all_exponents(real: Values, dtype: dnn.DType, rng: np.random.Generator) -> Values:
    """Unit-normal values in FP8. Most fill its range, and the rest go down to the subnormals."""
    shifts = rng.integers(0, 2 * dtype.highest.bit_length(), real.shape)
    scaled = np.ldexp(real * dtype.highest / 3, np.where(rng.random(real.shape) < 0.2, -shifts, 0))
    return np.asarray(np.clip(scaled, dtype.lowest, dtype.highest)).astype(dtype.unpacked)
