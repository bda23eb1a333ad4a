"""Plan: an operator that is chosen, compiled and packed once, and then run many times."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NoReturn

from plugdnn.caching import LruCache
from plugdnn.errors import ArgumentError, DTypeError, ShapeError
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Problem
from plugdnn.runtime import planner, traced
from plugdnn.runtime.binding import Binding, Shortcut, no_shortcut
from plugdnn.runtime.open_layouts import plan_operands
from plugdnn.runtime.rebinding import Rebinder
from plugdnn.runtime.request import Request
from plugdnn.selection.selector import nonempty
from plugdnn.tensors.arrays.jax import TracedError
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import KEY_FUNCTIONS, Spec, Tensor, metadata_key

MOST_BINDINGS = 256


class Plan:
    """Call it as `plan(x, z=None, out=None, workspace=None)`, with any Spec operands by name.

    It takes any batch size, and activations with other scales or zero points. Tensors that are
    laid out otherwise than `inputs` says are converted on the way, at a cost.
    """

    problem: Problem  # what it was planned for
    algo: str  # `name` or `name:variant`; as algo=, it selects the same kernel again
    steps: list[str]  # all that it runs, wrappers' children included
    workspace_bytes: int  # for the planned shapes
    inputs: Mapping[str, Spec]  # what a call passes, in the layouts that were chosen
    output: Spec

    def __init__(self, request: Request) -> None:
        self._layout_given = request.out_layout is not None
        request, operands = plan_operands(request)
        self.problem = problem = request.problem(operands)
        self._step, self._buffers = planner.build(request, problem)
        self._constants = {name: buffer.address for name, buffer in self._buffers.items()}
        self._fixed = {name: operand for name, operand in operands.items() if operand.constant}
        self._first = request.first
        self._bindings: LruCache[Hashable, tuple[Binding, Shortcut | None]] = LruCache(
            MOST_BINDINGS
        )
        self._shortcut: Shortcut = no_shortcut
        self._rebinder = Rebinder(request.operator, problem, self._step)
        # The plan keeps none of the caller's arrays alive.
        self._request = replace(
            request.without_tensors(),
            out_dtype=problem.out.dtype if "out" in operands else request.out_dtype,
        )
        self.algo, self.steps = self._step.choice.label, self._step.labels
        self.workspace_bytes = self._step.bind(nonempty(problem)).workspace
        passed = {n: o for n, o in operands.items() if not o.constant and n != "out"}
        specs = {
            n: Spec(
                o.shape, o.dtype, o.layout.lettered(n in request.operator.weights), problem.device
            )
            for n, o in passed.items()
        }
        self.inputs = MappingProxyType(specs)
        self.output = Spec(problem.out.shape, problem.out.dtype, problem.out.layout, problem.device)

    def __call__(
        self, x: Any = None, *, z: Any = None, out: Any = None, workspace: Any = None, **named: Any
    ) -> Any:
        if x is None:
            x = named.pop(self._first, None)
        # A GPU launch takes 5 us, so each tenth shows. Most calls are like the one before.
        if workspace is None and not named and (result := self._shortcut(x, z, out)) is not None:
            return result
        tensors = {self._first: x}
        if z is not None:
            tensors["z"] = z
        if named or workspace is not None:
            named["workspace"] = workspace
            tensors |= {name: value for name, value in named.items() if value is not None}
        if out is not None:
            tensors["out"] = out
        pointers = self._constants.copy()
        keys: list[Any] = []
        try:
            for name, value in tensors.items():
                look = KEY_FUNCTIONS.get(type(value))
                seen, pointers[name] = look(value) if look else self._metadata_key(value, name)
                keys.append((name, seen, value is out))
        except TracedError:
            return self._call_traced(tensors)
        known = self._bindings.get(key := tuple(keys))
        if known is None:
            binding = self._rebinder.binding(tensors, keys, self._bind)
            self._bindings.put(key, (binding, None))
        else:
            binding, shortcut = known
            if shortcut is None:  # Guards take time to make, and a size may come only once.
                shortcut = binding.shortcut(tensors, self._constants)
                self._bindings.put(key, (binding, shortcut))
            self._shortcut = shortcut
        return binding.run(pointers, out, workspace)

    def _metadata_key(self, value: Any, name: str) -> tuple[Hashable, int]:
        if name not in (*self.inputs, "z", "out", "workspace"):
            raise ArgumentError(
                f"a plan's call takes {', '.join(self.inputs)}, out and workspace; got {name}. "
                "Give all else to .plan(...)."
            )
        return metadata_key(value, name)

    @delaying_fork()
    def _call_traced(self, tensors: Mapping[str, Any]) -> Any:
        inputs = traced.traced_inputs(tensors)
        problem = self._problem_of(tensors, {name: each.operand for name, each in inputs.items()})
        as_tensors = self._layout_given or isinstance(tensors[self._first], Tensor)
        return traced.launched(self._step, problem, inputs, self._buffers, as_tensors)

    def _bind(self, tensors: Mapping[str, Any]) -> Binding:
        passed = {name: value for name, value in tensors.items() if name != "workspace"}
        return Binding(self._step, self._problem_of(passed), tensors, self._layout_given)

    def _problem_of(
        self, passed: Mapping[str, Any], operands: dict[str, Operand] | None = None
    ) -> Problem:
        if (names := set(passed) - {"out"}) != set(self.inputs):
            raise ArgumentError(
                f"this plan takes {', '.join(self.inputs)}; got {', '.join(sorted(names))}. "
                "To pass an operand at run time, plan with a dnn.Spec for it (for z, an array too)."
            )
        request = self._request
        operands = operands or request.operands(passed)
        for name, spec in self.inputs.items():
            given = operands[name]
            if given.dtype.name != spec.dtype.name:
                raise DTypeError(
                    f"this plan takes {name} in {spec.dtype.name}; got {given.dtype.name}. "
                    "Convert it with dnn.relayout, describe it with dnn.Tensor, or plan again."
                )
            is_bare = not isinstance(passed[name], Tensor) and passed[name] is not passed.get("out")
            if is_bare and given.dtype != spec.dtype:
                raise DTypeError(
                    f"this plan takes {name} in {spec.dtype}, but a bare FP8 array has scale 1. "
                    "Give its scale with dnn.Tensor(array, dtype=...)."
                )
            if given.rank != len(spec.shape) or given.shape[1:] != spec.shape[1:]:
                raise ShapeError(
                    f"this plan takes {name} of shape {spec.shape}, with any batch size; got "
                    f"{given.shape}. Make another plan for that shape."
                )
        if "out" not in operands:
            request = replace(request, out_layout=self.problem.out.layout)
        else:
            request = replace(request, out_layout=None)
        if batch := operands[self._first].shape[:1]:
            request = replace(
                request, parameters=request.operator.at_batch(request.parameters, *batch)
            )
        problem = request.problem(operands | self._fixed)
        self._check_like_planned(problem)
        return problem

    def _check_like_planned(self, problem: Problem) -> None:
        for name, given in problem.operands.items():
            planned = self.problem.operands[name]
            fixed_from = int(planned.batched or given.batched)
            if given.shape[fixed_from:] != planned.shape[fixed_from:]:
                raise ShapeError(
                    f"this plan has {name} of shape {planned.shape}; this call needs "
                    f"{given.shape}. Only the batch size may change, and in matmul only if b has "
                    "no batch: make another plan."
                )
            # Activations may change their scale. Weights' scales may be built into the kernel.
            is_weights = name in self._request.operator.constants and name != "bias"
            same = (
                given.dtype == planned.dtype
                if is_weights
                else given.dtype.name == planned.dtype.name
            )
            same &= given.dtype.group_size == planned.dtype.group_size
            if not same or given.dtype.axis != planned.dtype.axis:
                raise DTypeError(
                    f"this plan has {name} in {planned.dtype}; this call has {given.dtype}. "
                    "Match it, or make another plan."
                )

    def __deepcopy__(self, memo: object = None) -> Plan:
        return self  # Nothing that a caller can see of it ever changes.

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise ArgumentError(
            "a plan holds kernels and packed weights that are valid only in this process, so it "
            "cannot be pickled. Send its arguments, and plan again there with algo=plan.algo."
        )

    def __repr__(self) -> str:
        return f"<Plan {self.algo} for {self.problem}>"
