"""One layer's plans for every size, for a front end that keeps track of its tensors itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plugdnn.caching import LruCache
from plugdnn.extension.algorithm import Context
from plugdnn.extension.cpus import usable_cpus
from plugdnn.extension.device import Buffer, Device
from plugdnn.extension.lookup import get_operator
from plugdnn.operators.base import Operator, Problem
from plugdnn.runtime.planner import selector_for
from plugdnn.runtime.request import Request
from plugdnn.runtime.steps import Step
from plugdnn.selection.fallback_warning import warn_if_slow
from plugdnn.selection.selector import Choice
from plugdnn.tensors import storage
from plugdnn.tensors.arrays import Launch
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand

T = TypeVar("T")
_MOST_STEPS = 32


class BoundPlan(NamedTuple):
    """Run it as launch({**constants, other addresses}, workspace address, stream).

    It owns the memory that its launch reads, so keep it as long as the launch is in use.
    """

    launch: Launch
    workspace: int
    constants: Mapping[str, int]
    problem: Problem
    steps: list[str]  # all that it runs, as for a Plan
    owner: object


class _Built(NamedTuple):
    step: Step
    unpacked: Mapping[str, Buffer]  # the constants that it reads as they are


class Planning:
    """One round of binding a network's layers. Those that are alike are posed and chosen once."""

    def __init__(self, context: Context) -> None:
        self.context, self._selector = context, selector_for(context)
        self._problems: dict[Hashable, Problem] = {}
        self._choices: dict[Problem, Choice] = {}
        self._choosing = threading.Lock()

    def problem(
        self, operator: Operator, operands: Mapping[str, Operand], parameters: Mapping[str, Any]
    ) -> Problem:
        key = operator, *operands.items(), repr(parameters)
        if (problem := self._problems.get(key)) is None:
            request = Request(operator, parameters, {}, None, None, self.context)
            problem = self._problems[key] = request.problem(operands)
        return problem

    def choice(self, problem: Problem) -> Choice:
        query = self._selector.query(problem)
        with self._choosing:
            if (choice := self._choices.get(query.problem)) is None:
                choice = self._choices[query.problem] = self._selector.require(query)
                warn_if_slow(choice, query, self._selector)
        return choice

    def in_parallel(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Do tasks that build plans, side by side where that means waiting for a compiler."""
        device, options = self.context
        if not device.compiles or options.strategy == "profile" or len(tasks) < 2:
            return [task() for task in tasks]
        with ThreadPoolExecutor(min(len(tasks), len(usable_cpus()))) as pool:
            return list(pool.map(lambda task: task(), tasks))


class PlanFamily:
    """Builds a layer's kernels as new sizes need them. All share one copy of its packed weights.

    `constants` has each constant's logical values, on the host, and its dtype. They are not
    copied, and must never change.
    """

    def __init__(
        self, operator: str, constants: Mapping[str, tuple[Values, DType]], device: Device
    ) -> None:
        self._operator, self._values, self._device = get_operator(operator), constants, device
        self._operands = {
            name: Operand(values.shape, dtype, Layout.logical(values.ndim), constant=True)
            for name, (values, dtype) in constants.items()
        }
        self._steps: LruCache[Hashable, _Built] = LruCache(_MOST_STEPS)
        self._unpacked: dict[str, Buffer] = {}
        self._packed: list[weakref.ref[Any]] = []

    def pose(
        self, operands: Mapping[str, Operand], parameters: Mapping[str, Any], planning: Planning
    ) -> Problem:
        """The checked problem. `operands` has "out", and all the inputs that are not constant."""
        return planning.problem(self._operator, {**self._operands, **operands}, parameters)

    def bind(self, problem: Problem, planning: Planning) -> BoundPlan:
        """It may compile and pack, and so wait for the device.

        Each size gets the kernel that a plan for it would, so results never depend on which sizes
        came before.
        """
        choice, context = planning.choice(problem), planning.context
        key = context.options.key, choice.signature, self._fixed_sizes(problem)
        if built := self._steps.get(key):
            built = built._replace(step=built.step.for_choice(choice))
        else:
            built = self._steps.put(key, self._build(choice, problem, context))
        launch, workspace = built.step.bind(problem)
        constants = {name: buffer.address for name, buffer in built.unpacked.items()}
        return BoundPlan(launch, workspace, constants, problem, built.step.labels, built)

    def _fixed_sizes(self, problem: Problem) -> Hashable:
        """What a kernel may have built in."""
        if self._operator.any_shape:
            return None
        shapes = tuple(operand.shape[operand.batched :] for operand in problem.operands.values())
        return shapes, getattr(problem, "window", None)

    def _build(self, choice: Choice, problem: Problem, context: Context) -> _Built:
        buffers = {name: self._unpacked.get(name) or self._upload(name) for name in self._values}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        step = Step(choice, problem, addresses, context, self._shared)
        self._device.synchronize()
        unpacked = {name: buffer for name, buffer in buffers.items() if name not in step.packed}
        self._unpacked |= unpacked
        return _Built(step, unpacked)

    def _upload(self, name: str) -> Buffer:
        return self._device.table(storage.pack(self._values[name][0], self._operands[name]))

    def _shared(self, packed: Buffer) -> Buffer:
        """An earlier buffer with the same bytes, if there is one. Comparing cannot be mistaken."""
        library = self._device.library
        alive = [array for array in (each() for each in self._packed) if array is not None]
        for earlier in alive:
            if earlier.shape == packed.array.shape:
                self._device.synchronize()
                if np.array_equal(library.to_numpy(earlier), library.to_numpy(packed.array)):
                    return Buffer(earlier, library.address(earlier))
        self._packed = [weakref.ref(array) for array in (*alive, packed.array)]
        return packed
