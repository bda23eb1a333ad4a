"""The algorithm that runs an operator's own NumPy definition."""

from collections.abc import Mapping

import numpy as np

from plugdnn.extension.algorithm import Algorithm, Context, Kernel, Setup
from plugdnn.extension.registry import registry
from plugdnn.operators.base import Problem
from plugdnn.tensors import storage
from plugdnn.tensors.arrays import Launch


class Reference(Algorithm):
    """Register `Reference(name)` beside a new operator, and it runs on the CPU in any layout."""

    summary = "The definition, in NumPy with float64 sums: slow, and right for every problem"
    priority = 0
    last_resort = True
    takes_float8 = True

    def __init__(self, operator: str) -> None:
        self.name = f"reference.{operator}.numpy"
        self.takes_group_scales = operator in ("inner_product", "relayout")

    def native(self, problem: Problem, context: Context) -> None:
        return None

    def build(self, setup: Setup) -> Kernel:
        return _ReferenceKernel()


class _ReferenceKernel(Kernel):
    def bind(self, problem: Problem) -> Launch:
        reference = registry().operators[problem.operator].reference

        def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
            values = {
                name: storage.values_at(pointers[name], operand) for name, operand in problem.inputs
            }
            with np.errstate(all="ignore"):
                results = reference(problem, values)
            for name, operand in problem.outputs:
                storage.array_at(pointers[name], operand)[...] = storage.pack(
                    results[name], operand
                )

        return launch
