"""The tracer's symbolic sizes as open sizes, and its guards as requirements."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from math import ceil, floor
from typing import Any

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.graph.ir import Node, Requirement
from plugdnn.graph.sizes import Shape, Size, at_least, evaluate, symbol, symbols
from plugdnn.torch.capture.tracing import Ranges
from plugdnn.torch.importer import scalars
from plugdnn.torch.importer.converter import Unsupported, require
from plugdnn.torch.internals import deferred_guards

_BRANCH = "the model or PyTorch would take another branch than the captured one, which needs"


class TracedSizes:
    def __init__(self, inputs: Mapping[str, Tensor], ranges: Ranges) -> None:
        self._sizes: dict[Any, Size] = {
            s: int(low) for s, (low, high) in ranges.items() if low == high
        }
        self._example: dict[str, int] = {}  # the inputs' open sizes, as they were traced
        self._requirements: dict[Size, str] = {}
        self._name_symbols(inputs)
        for expression, (low, high) in ranges.items():
            if expression.free_symbols <= self._sizes.keys():
                size = scalars.from_sympy(expression, self._sizes)
                for comparison, bound in ("ge", low), ("le", high):
                    if 0 < bound < 2**62:
                        self.require(scalars.apply(comparison, [size, int(bound)]))
        sizes = (n for each in inputs.values() for n in each.shape if isinstance(n, torch.SymInt))
        if (size_of_input := next(sizes, None)) is not None:
            self._require_rounded(deferred_guards(size_of_input))

    def _require_rounded(self, guards: Iterable[Any]) -> None:
        """PyTorch leaves guards that go through floats, as int(n / 2) does, out of its graph."""
        for guard in guards:
            has_floats = re.search("ToFloat|TruncToInt|CeilToInt", str(guard))
            if has_floats and guard.free_symbols <= self._sizes.keys():
                try:
                    # A float such as 0.7 lies between two fractions, and both must agree.
                    both = [scalars.from_guard(guard, self._sizes, way) for way in (floor, ceil)]
                    condition = scalars.apply("and_", both) if both[0] != both[1] else both[0]
                    require(evaluate(scalars.as_condition(condition).margin, self._example) >= 0)
                    self.require(condition)
                except (Unsupported, dnn.Error):
                    self._fix(guard.free_symbols)

    def _name_symbols(self, inputs: Mapping[str, Any]) -> None:
        """The tracer may write an input's size in terms of another symbol, as in 4 * s."""
        axes = [
            (name, axis, size.node)
            for name, tensor in inputs.items()
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        ]
        values = dict(self._sizes)
        for name, axis, size in sorted(axes, key=lambda each: not each[2].expr.is_Symbol):
            expression = size.expr.xreplace(values)
            for each in getattr(expression, "free_symbols", ()):
                label = re.sub(r"\W+", "_", f"{name}_{axis}") if axis or self._example else "batch"
                while label in self._example:
                    label += "_"
                self._sizes[each] = symbol(label)
                base, step = (int(expression.xreplace({each: n})) for n in (0, 1))
                self._example[label] = values[each] = (size.hint - base) // (step - base)

    @property
    def count(self) -> int:
        """Of the symbols so far."""
        return len(self._sizes)

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return tuple(Requirement(*each) for each in self._requirements.items())

    def size(self, size: Any) -> Size:
        return size if isinstance(size, int) else scalars.from_sympy(size.node.expr, self._sizes)

    def shape(self, tensor: Tensor) -> Shape:
        """A size that depends on data, or that plugdnn cannot write, becomes a new symbol."""
        shape: list[Size] = []
        sizes: Any = tensor.shape
        for size in sizes:
            try:
                shape.append(self.size(size))
            except Unsupported:
                self._sizes[size.node.expr] = symbol(f"size_{self.count}")
                shape.append(self._sizes[size.node.expr])
        return (*shape, *(2,) * tensor.is_complex())

    def follows_from_inputs(self, size: Size) -> bool:
        return symbols(size) <= self._example.keys()

    def agree(self, ours: Node, theirs: Tensor) -> bool:
        """Whether a node has the shape that PyTorch gave for the example."""
        sizes: Any = theirs.shape
        hints = [size if isinstance(size, int) else size.node.hint for size in sizes]
        return ours.rank == len(hints) and all(
            evaluate(size, self._example) == hint
            for size, hint in zip(ours.shape, hints, strict=True)
            if hint is not None and self.follows_from_inputs(size)
        )

    def require(self, condition: Any) -> None:
        margin, text = scalars.as_condition(condition)
        if not at_least(margin, 0) and self.follows_from_inputs(margin):
            self._requirements.setdefault(margin, f"{_BRANCH} {text}")

    def require_as_traced(self, condition: Any) -> None:
        """A condition that plugdnn cannot write holds at least for the example's sizes."""
        is_symbolic = isinstance(condition, torch.SymBool)
        found = condition.node.expr.free_symbols if is_symbolic else self._sizes
        if all(each in self._sizes for each in found):
            self._fix(found)

    def _fix(self, traced_symbols: Iterable[Any]) -> None:
        names = symbols(tuple(self._sizes[each] for each in traced_symbols))
        for name in sorted(names & self._example.keys()):
            self.require(scalars.apply("eq", [symbol(name), self._example[name]]))
