"""Running one sample as a plain call and as a plan, and judging what comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import (
    Algorithm,
    Conversion,
    ConvolutionPair,
    Device,
    ElementwiseProblem,
    Fused,
    Layout,
    Operand,
    PostOp,
    Problem,
    WeightGradient,
    get_operator,
    mismatch,
)
from plugdnn.testing import auxiliary_draws
from plugdnn.testing.data import Sample
from plugdnn.testing.memory import Placed, operand_of
from plugdnn.testing.windows import Values, exactly_the_bias, holding_outliers

_LEAST_MAGNITUDE = 0.1  # Samples are scaled for results of about 1.


@dataclass(frozen=True)
class Subject:
    """What is tested, and how."""

    algorithm: Algorithm
    device: Device
    guard_pages: bool = False
    may_spread: bool = False  # whether a pixel may change outputs whose window lacks it
    options: Mapping[str, Any] = field(default_factory=dict)


class Harness:
    """A sample in device memory, with its expected results."""

    def __init__(self, sample: Sample, subject: Subject) -> None:
        self._case, self._subject = sample.case, subject
        self._guard = (
            ("after", "after", "before")[sample.case.seed % 3] if subject.guard_pages else None
        )
        groups = sample.case.posed()[0].weight_groups or 1
        self._operands = {
            name: operand_of(array, sample.dtypes[name], groups)
            for name, array in sample.case.arrays.items()
        }
        self._values = dict(sample.values)
        self._placed = {name: self._place(name) for name in self._operands}
        # A broadcast view keeps only some of the values that it is given.
        self._values = {name: self._placed[name].values() for name in sample.values}
        self._problem, self._expected = replace(sample, values=self._values).expected()
        self._unjudged = self._exact = np.zeros((), bool)
        if self._problem.x.dtype.is_float and isinstance(self._problem, Fused | WeightGradient):
            if sample.case.values in ("huge", "infinite"):
                # Sums with an outlier may overflow, and their size would hide all other errors.
                self._unjudged = holding_outliers(self._problem, self._values)
            elif sample.case.values == "zeros" and self._problem.out.dtype.is_float:
                self._exact = exactly_the_bias(self._problem, self._values)
        self.function = dnn.operator(sample.case.operator)

    def _place(self, name: str) -> Placed:
        values = self._values.get("z" if name == "out" and self._case.in_place else name)
        return Placed(self._operands[name], values, self._subject.device, self._guard)

    def keywords(self) -> dict[str, Any]:
        """The call's arguments, with a fresh output."""
        self._placed["out"] = self._place("out")
        if self._case.in_place:
            self._placed["z"] = self._placed["out"]
        tensors = {name: placed.tensor for name, placed in self._placed.items()}
        self._subject.device.synchronize()
        return self._case.keywords(tensors) | dict(self._subject.options)

    def call(self, algo: str) -> None:
        self._judge(self.function(**self.keywords(), algo=algo))

    def plan(self, algo: str) -> dnn.Plan:
        """A plan, whose constants are then erased: it must have its own copies."""
        plan = self.function.plan(**self.keywords(), algo=algo)
        for name, operand in plan.problem.inputs:
            if operand.constant:
                self._placed[name].erase()
                self._placed[name] = self._place(name)
        return plan

    def run(self, plan: dnn.Plan, own_workspace: bool) -> Values:
        given = self.keywords()
        arguments = {name: given[name] for name in (*plan.inputs, "out")}
        if not own_workspace:
            return self._judge(plan(**arguments))
        scratch = Operand((plan.workspace_bytes,), dnn.uint8, Layout.logical(1))
        workspace = Placed(scratch, None, self._subject.device, self._guard)
        result = self._judge(plan(**arguments, workspace=workspace.tensor.array))
        if damage := workspace.damage(written=True):
            raise AssertionError(f"the workspace: {damage}")
        return result

    def _judge(self, result: Any) -> Values:
        results = {"out": self._placed["out"].values()}
        for index, (name, _) in enumerate(self._problem.outputs[1:], 1):
            results[name] = dnn.Tensor(result[index]).numpy()
        for name, actual in results.items():
            if wrong := self._mismatch(name, actual):
                raise AssertionError(f"{name} is wrong: {wrong}")
        for name, placed in self._placed.items():
            if damage := placed.damage(written=placed is self._placed["out"]):
                raise AssertionError(f"{name}: {damage}")
        return self._problem.wanted("out", results["out"])

    def _mismatch(self, name: str, actual: Values) -> str | None:
        problem, subject = self._problem, self._subject
        expected, dtype = np.asarray(self._expected[name]), problem.operands[name].dtype
        operator = get_operator(problem.operator)
        levels = max(operator.allowed_levels(problem), not subject.algorithm.exact)
        got, wanted = (problem.wanted(name, each).astype(np.float64) for each in (actual, expected))
        if subject.may_spread and any(
            np.isnan(v.astype(np.float32)).any() for v in self._values.values()
        ):
            spread = got == dtype.lowest if dtype.holds_integers else np.isnan(got)
            got = np.where(spread, wanted, got)
        if name == "out" and self._unjudged.any():
            got, wanted = np.where(self._unjudged, 0, got), np.where(self._unjudged, 0, wanted)
        tf32 = subject.options.get("allow_tf32", False)
        error = operator.allowed_error(problem)
        wrong = mismatch(got, wanted, dtype, levels, error, _LEAST_MAGNITUDE, tf32)
        same = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
        gaps = np.abs(np.subtract(got, wanted, out=np.zeros_like(got), where=~same))
        if not wrong and not levels and _is_defined_to_the_bit(problem) and gaps.any():
            wrong = f"{np.count_nonzero(gaps)} of {gaps.size} floats lack the defined bits"
        if not wrong and name == "out" and (gaps := gaps * self._exact).any():
            wrong = f"{np.count_nonzero(gaps)} windows of zeros do not give exactly the bias"
        if not wrong:
            return None
        worst = tuple(map(int, np.unravel_index(np.argmax(gaps), gaps.shape)))
        return f"{wrong}; at {worst} it is {got[worst]:.9g}, not {wanted[worst]:.9g}"


def _is_defined_to_the_bit(problem: Problem) -> bool:
    if isinstance(problem, ElementwiseProblem):
        return not any(PostOp(step.op).is_transcendental for step in problem.program)
    if problem.operator in auxiliary_draws.OPERATORS:
        return True  # unless it is allowed a level
    is_integer = isinstance(problem, Fused) and problem.is_integer
    return is_integer or isinstance(problem, Conversion | ConvolutionPair)
