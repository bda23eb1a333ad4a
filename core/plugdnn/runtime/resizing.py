"""A route at other sizes than it was found for, with nothing posed, checked or chosen again."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from plugdnn.extension.algorithm import Context, Wrapper
from plugdnn.operators.base import Problem
from plugdnn.runtime.routes import Route
from plugdnn.selection.selector import Choice
from plugdnn.tensors.arrays import Launch
from plugdnn.tensors.operand import Operand

# Some operands' logical shapes and byte strides. Leading axes of size 1 may be left out.
Extents = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]


class Resizer:
    """`route` is that of `choice` for the form `typical`."""

    def __init__(self, typical: Problem, choice: Choice, route: Route, context: Context) -> None:
        self._typical, self._choice, self._route, self._context = typical, choice, route, context
        self.takes_any_sizes = not route.wiring and choice.algorithm.takes_any_sizes
        self._takes_batch = typical.has_outermost_batch and _passes_batch(choice, route)
        self._batched = {name for name, operand in typical.operands.items() if operand.batched}
        # What `Kernel.shortener` gave, by the scales, each with the step that owns its kernel.
        self.shorteners: dict[Hashable, tuple[Callable[[int], Launch] | None, object]] = {}

    def resized(self, extents: Extents) -> Route | None:
        """For a kernel that `takes_any_sizes`. The caller vouches that the problem is valid."""
        choice, operands = self._choice, self._route.form.operands
        form = self._route.form.with_operands(
            **{name: _resized(operands[name], *each) for name, each in extents.items()}
        )
        workspace = choice.algorithm.workspace(form, choice.variant, self._context)
        limit = self._context.options.workspace_limit
        return Route(form, workspace, ()) if limit is None or workspace <= limit else None

    def is_batch(self, axes: Mapping[str, int]) -> bool:
        """Whether these axes, counted from the end, are the batch, for a kernel's `rebinder`."""
        operands = self._typical.operands
        return self._takes_batch and axes == {n: -operands[n].rank for n in self._batched}

    def batch(self, extents: Extents) -> int | None:
        """The new batch size, if nothing else is new and a kernel's `rebinder` may be asked."""
        if not (self._takes_batch and self._batched <= extents.keys()):
            return None
        batch = extents[self._typical.inputs[0][0]][0][0]
        for name, (shape, strides) in extents.items():
            own = self._typical.operands[name]
            if shape != ((batch, *own.shape[1:]) if own.batched else own.shape):
                return None
            if strides != own.logical_strides and _moving(shape, strides) != own.logical_strides:
                return None
        return batch if batch > 1 else None


def _passes_batch(choice: Choice, route: Route) -> bool:
    for key, _ in route.wiring:
        if not (isinstance(choice.algorithm, Wrapper) and choice.algorithm.passes_batch):
            return False
        choice = choice.children[key]
    return True


def _moving(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """As `Operand.logical_strides` has them."""
    return tuple([stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)])


def _resized(operand: Operand, shape: tuple[int, ...], strides: tuple[int, ...]) -> Operand:
    missing = len(operand.shape) - len(shape)
    shape, strides = (1,) * missing + shape, (0,) * missing + _moving(shape, strides)
    stored = tuple([strides[axis] for axis in operand.layout.order])
    return operand.replace(shape=shape, strides=stored, logical_strides=strides)
