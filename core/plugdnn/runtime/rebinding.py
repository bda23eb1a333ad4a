"""A plan's binding for a call that differs from an earlier one only in its batch size or scales.

Such calls have one *pattern*. What was checked for the first of them holds for the others, and a
kernel that has a `rebinder` rewrites only what they change. Any other kernel is bound in full.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

from plugdnn.caching import LruCache, cached_property
from plugdnn.extension.algorithm import Rebind
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Operator, Problem
from plugdnn.operators.fused import FusedOperator
from plugdnn.runtime.binding import Binding
from plugdnn.runtime.steps import Step
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.tensor import MAX_ELEMENTS, Tensor

_MOST_PATTERNS = 16
Tensors = Mapping[str, Any]
Keys = Sequence[tuple[str, Any, bool]]  # each tensor's name and metadata key, and whether it is out


class Rebinder:
    """`problem` is the one that `step` was planned for."""

    def __init__(self, operator: Operator, problem: Problem, step: Step) -> None:
        self._operator, self._step = operator, step
        self._templates: LruCache[Hashable, _Template] = LruCache(_MOST_PATTERNS)
        self._by_batch: LruCache[Hashable, Binding] = LruCache(_MOST_PATTERNS)
        # Nothing else in a product's problem follows from its activations' scales.
        is_product = isinstance(operator, FusedOperator)
        self._rescalable = {
            name
            for name, operand in problem.inputs
            if is_product and name not in operator.constants and operand.dtype.is_quantised
        }
        # Only a qint32 operand's scale must agree with those.
        self._ties_scales = any(o.dtype.name == "qint32" for o in problem.operands.values())

    def binding(
        self, tensors: Tensors, keys: Keys, bind_in_full: Callable[[Tensors], Binding]
    ) -> Binding:
        pattern, batch, batched, dtypes = self._pattern(tensors, keys)
        template = self._templates.get(pattern)
        if template is not None:
            if self._ties_scales:
                self._rescaled(template.binding.problem, dtypes)
            if binding := template.rebound(batch, dtypes):
                return binding
        with delaying_fork():
            if dtypes and (earlier := self._by_batch.get((pattern, batch))):
                return earlier.rescaled(self._rescaled(earlier.problem, dtypes))
            binding = bind_in_full(tensors)
        if pattern is not None:
            if dtypes:
                self._by_batch.put((pattern, batch), binding)
            # A kernel that has refused one size may do better from this one.
            if binding.step is self._step and (template is None or template.rebind):
                self._templates.put(pattern, _Template(binding, batch, batched))
        return binding

    def _rescaled(self, problem: Problem, dtypes: Mapping[str, DType]) -> Problem:
        self._operator.validate(problem := problem.rescaled(dtypes))
        return problem

    def _pattern(
        self, tensors: Tensors, keys: Keys
    ) -> tuple[Hashable, int, list[str], dict[str, DType]]:
        """With what it leaves out: the batch size of some tensors, and the dtypes of some.

        A batch below 2 counts as 0, and stays in the pattern, since it has no stride.
        """
        pattern: list[Hashable] = []
        batch, batched, dtypes = None, [], {}
        for name, seen, is_out in keys:
            described = value._described if isinstance(value := tensors[name], Tensor) else None
            if (key := seen if described is None else seen[0]) is None:  # the array's own
                return None, 0, [], {}
            shape = key[0]
            logical = shape if described is None else described.shape
            if batch is None:
                batch = shape[0] if shape and shape[0] > 1 else 0
            if batch and shape and shape[0] == batch == logical[0]:
                shape, logical = (None, *shape[1:]), logical[1:]
                batched.append(name)
            pattern += name, shape, key[1:], is_out
            if described is not None:
                dtype = described.dtype
                if name in self._rescalable:
                    dtypes[name], dtype = dtype, dtype.form()
                pattern += logical, described.layout, described.groups, dtype._key
        return tuple(pattern), batch or 0, batched, dtypes


class _Template:
    """The first binding of a pattern, which left out the batch size of the tensors in `batched`."""

    def __init__(self, binding: Binding, batch: int, batched: Collection[str]) -> None:
        self.binding, self._batch, self._batched = binding, batch, batched

    def rebound(self, batch: int, dtypes: Mapping[str, DType]) -> Binding | None:
        new_batch = None if batch == self._batch else batch
        if self.rebind is None or (new_batch and new_batch > self._largest_batch):
            return None
        operands = self.binding.problem.operands
        changed = {name: dtype for name, dtype in dtypes.items() if dtype != operands[name].dtype}
        bound = self.rebind(new_batch, changed)
        return bound and self.binding.rebound(bound, new_batch)

    @cached_property
    def rebind(self) -> Rebind | None:
        return self.binding.step.rebinder(self.binding.problem)

    @cached_property
    def _largest_batch(self) -> int:
        """0 unless the pattern left out just the batch, and that is outermost in memory."""
        problem = self.binding.problem
        batched = {name: o for name, o in problem.operands.items() if o.batched}
        is_just_the_batch = batched.keys() - self.binding.results == {*self._batched}
        if not (is_just_the_batch and problem.has_outermost_batch):
            return 0
        return MAX_ELEMENTS // max(operand.size // self._batch for operand in batched.values())
