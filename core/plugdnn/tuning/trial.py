"""Random data for a problem, on its device, to check and time candidates against the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import numpy as np

from plugdnn.extension.algorithm import Context
from plugdnn.extension.device import Buffer
from plugdnn.extension.registry import registry
from plugdnn.operators.accuracy import mismatch
from plugdnn.operators.auxiliary.elementwise import ElementwiseProblem
from plugdnn.operators.auxiliary.gather import GatherProblem
from plugdnn.operators.base import Problem
from plugdnn.operators.fused import Fused
from plugdnn.selection.selector import Choice
from plugdnn.tensors import storage
from plugdnn.tensors.arrays import NUMPY, Launch
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.operand import ALIGNMENT, Operand

_POOL = 1_000_003  # Random values are repeated with this period, a prime, to fill large buffers.
_CHECKED_WHOLE = 1e7  # operations; beyond this only the first and last of the batch are checked
_MOST_COPIES = 16
_POISON = 0x7B
_ABRUPT = ("round", "sqrt", "log", "pow", "div", "ge", "gt", "le", "lt", "eq", "ne")


class Built(Protocol):
    def bind(self, problem: Problem) -> tuple[Launch, int]:
        """The launch, and its workspace in bytes."""


# build(choice, problem, the constants' addresses, context). The runtime passes its Step.
Builder = Callable[[Choice, Problem, Mapping[str, int], Context], Built]


def _random_values(dtype: DType, count: int, size: float, rng: np.random.Generator) -> Values:
    """Normal floats of this size, or integers up to it that fit the dtype."""
    drawn = min(count, _POOL)
    pool: Values
    if dtype.is_float:
        pool = rng.standard_normal(drawn, np.float32) * size
    elif dtype.is_float8:  # About the size of random int8 values, which the sample scales suit.
        pool = np.clip(rng.standard_normal(drawn, np.float32) * 64, dtype.lowest, dtype.highest)
    elif dtype.name == "bool":
        pool = rng.random(drawn) < 0.8
    else:
        info = np.iinfo(dtype.storage)
        most = int(size)
        pool = rng.integers(max(info.min, -most), min(info.max, most), drawn, endpoint=True)
    return np.resize(pool.astype(dtype.storage), count)


class Trial:
    """Owns every buffer that it uses, so that tuning never touches a caller's arrays."""

    def __init__(self, form: Problem, context: Context, build: Builder) -> None:
        self._build = build
        rng = np.random.default_rng(0)
        self.operator, self.context = registry().operators[form.operator], context
        self.problem = problem = self.operator.with_sample_scales(form, rng)
        # Sums of about unit size, as in a real layer: exp would magnify the error of larger ones.
        sizes = {name: 1.0 if o.dtype.is_float else 1 << 13 for name, o in problem.inputs}
        if isinstance(problem, Fused) and problem.terms > 1 and problem.inputs[1][1].dtype.is_float:
            sizes[problem.inputs[1][0]] = problem.terms**-0.5
        if isinstance(problem, GatherProblem):
            sizes["indices"] = problem.table.shape[problem.axis] - 1
        self._host = {name: _random_bytes(o, sizes[name], rng) for name, o in problem.inputs}
        self._host |= {n: np.full(_room(out), _POISON, np.uint8) for n, out in problem.outputs}
        self._first = {name: self._upload(name) for name in problem.operands}
        moving = [name for name, operand in problem.operands.items() if not operand.constant]
        total = sum(self._host[name].size for name in moving)
        copies = min(_MOST_COPIES, -(-3 * context.device.cache_bytes // total))
        others = ({name: self._duplicate(name) for name in moving} for _ in range(1, copies))
        self._sets = [self._first, *(self._first | other for other in others)]
        self._expected = [
            (part, offsets, self._reference(part, offsets)) for part, offsets in self._parts()
        ]

    def seconds(self, choice: Choice) -> float:
        """The time of one run. Raises ArithmeticError if the result is wrong."""
        try:
            return self._seconds(choice)
        except Exception:
            self._restore_inputs()  # What it spoilt must not count against the next candidate.
            raise

    def _seconds(self, choice: Choice) -> float:
        device, problem = self.context.device, self.problem
        pointers = [self._addresses(buffers) for buffers in self._sets]
        constants = {
            name: pointers[0][name] for name, operand in problem.inputs if operand.constant
        }
        device.synchronize()
        step = self._build(choice, problem, constants, self.context)
        launch, workspace_bytes = step.bind(problem)
        workspace = device.allocate(workspace_bytes)
        runs = [partial(launch, each, workspace.address) for each in pointers]
        for written in (workspace, *(self._first[name] for name, _ in problem.outputs)):
            written.array.fill(_POISON)
        device.synchronize()
        runs[0](0)
        self._check(choice)
        seconds = device.seconds(runs)
        self._check(choice)  # It may be right only once, as if it spoilt an input or its weights.
        return seconds

    def _restore_inputs(self) -> None:
        device = self.context.device
        for name, _ in self.problem.inputs:
            fresh = self._upload(name)
            device.copy(self._first[name].address, fresh.address, self._host[name].size)
            device.synchronize()

    def _check(self, choice: Choice) -> None:
        self.context.device.synchronize()
        levels = max(
            self.operator.allowed_levels(self.problem), not choice.innermost.algorithm.exact
        )
        tf32, error = self.context.options.allow_tf32, self.operator.allowed_error(self.problem)
        for part, offsets, expected in self._expected:
            for name, operand in part.outputs:
                start = _origin(self.problem.operands[name]) + offsets[name] + operand.span[0]
                stored = self._first[name].array[start : start + operand.nbytes]
                actual = _values(
                    self.context.device.library.to_numpy(stored), -operand.span[0], operand
                )
                actual, wanted = part.wanted(name, actual), part.wanted(name, expected[name])
                if _magnifies_errors(part):
                    actual = _without_outliers(actual, wanted)
                if wrong := mismatch(actual, wanted, operand.dtype, levels, error, allow_tf32=tf32):
                    raise ArithmeticError(f"{name} is wrong: {wrong}")

    def _parts(self) -> list[tuple[Problem, dict[str, int]]]:
        problem = self.problem
        if problem.operations > _CHECKED_WHOLE and problem.x.batched and problem.x.shape[0] > 2:
            first, last = problem.batch_slice(0, 1), problem.batch_slice(problem.x.shape[0] - 1, 1)
            if first and last:
                return [first, last]
        return [(problem, dict.fromkeys(problem.operands, 0))]

    def _reference(self, part: Problem, offsets: Mapping[str, int]) -> Mapping[str, Values]:
        values = {
            name: _values(
                self._host[name], _origin(self.problem.operands[name]) + offsets[name], operand
            )
            for name, operand in part.inputs
        }
        with np.errstate(all="ignore"):
            return self.operator.reference(part, values)

    def _upload(self, name: str) -> Buffer:
        array = self.context.device.upload(self._host[name])
        return Buffer(array, self.context.device.library.address(array))

    def _duplicate(self, name: str) -> Buffer:
        device, nbytes = self.context.device, self._host[name].size
        buffer = device.allocate(nbytes)
        device.copy(buffer.address, self._first[name].address, nbytes)
        return buffer

    def _addresses(self, buffers: Mapping[str, Buffer]) -> dict[str, int]:
        return {n: buffers[n].address + _origin(o) for n, o in self.problem.operands.items()}


def _magnifies_errors(problem: Problem) -> bool:
    """Whether a float sum's rounding may change a few results by much, as at a comparison."""
    if isinstance(problem, ElementwiseProblem):
        return bool(registry().operators[problem.operator].allowed_levels(problem))
    is_float = isinstance(problem, Fused) and not problem.is_integer
    return is_float and any(step.name in _ABRUPT for step in getattr(problem, "post_ops", ()))


def _without_outliers(actual: Values, expected: Values) -> Values:
    """With the worst hundredth put right."""
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(invalid="ignore"):
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        gaps = np.where(same, 0, np.abs(got - wanted))
    worst = np.argsort(gaps, axis=None)[-1 - gaps.size // 100 :]  # NaN sorts last
    got.flat[worst] = wanted.flat[worst]
    return got


def _origin(operand: Operand) -> int:
    """Where an operand's first element lies in its buffer, with the alignment that it states."""
    before = -operand.span[0]
    return before + -before % ALIGNMENT + operand.alignment % ALIGNMENT


def _room(operand: Operand) -> int:
    return _origin(operand) + operand.span[1]


def _random_bytes(operand: Operand, size: float, rng: np.random.Generator) -> Values:
    raw = np.zeros(_room(operand), np.uint8)
    count = int(np.prod(operand.array_shape))
    values = _random_values(operand.dtype, count, size, rng).reshape(operand.array_shape)
    storage.array_at(NUMPY.address(raw) + _origin(operand), operand)[...] = values
    return raw


def _values(raw: Values, offset: int, operand: Operand) -> Values:
    return storage.values_at(NUMPY.address(raw) + offset, operand).copy()
