"""A step at new sizes, from what was selected for it at typical ones."""

from __future__ import annotations

from operator import itemgetter

from plugdnn.backend import Selection
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.execution.schedule import ScheduledStep
from plugdnn.graph.sizes import OpenSize, symbols


class OpenOperands:
    """The operands of a step whose shapes or strides are open."""

    def __init__(self, step: ScheduledStep) -> None:
        regions = {n: r for n, r in step.operands.items() if symbols((r.shape, r.strides))}
        shapes = [region.shape for region in step.operands.values()]
        shapes += [node.shape for node in step.constants.values()]
        lengths = dict.fromkeys([1, *(size for shape in shapes for size in shape)])
        strides = dict.fromkeys(stride for region in regions.values() for stride in region.strides)
        # Each is worked out once. The lengths of the axes come first.
        self._sizes, self._lengths = tuple(lengths | strides), len(lengths)
        self._pickers = {
            name: (len(r.shape), itemgetter(*map(self._sizes.index, (*r.shape, *r.strides))))
            for name, r in regions.items()
        }
        offsets = tuple(region.offset for region in step.operands.values())
        self.are_all_that_is_open = not symbols((offsets, *step.parameters.values()))
        self._needs_only_equal_lengths = _needs_only_equal_lengths(step)

    def lengths(self, sizes: Sizes) -> tuple[int, ...]:
        lengths: tuple[int, ...] = sizes.of(self._sizes[: self._lengths])
        return lengths

    def resized(
        self, typical: Selection, before: tuple[int, ...], sizes: Sizes
    ) -> Selection | None:
        """`before` has the `lengths` at the typical sizes. None if the step must be posed."""
        values, extents = sizes.of(self._sizes), {}
        for name, (rank, pick) in self._pickers.items():
            picked = pick(values)
            extents[name] = picked[:rank], picked[rank:]
        if min(lengths := values[: self._lengths]) < 1:
            return None
        # The typical problem is valid. So is this one, if lengths that were equal still are.
        still_agree = len(set(zip(before, lengths, strict=True))) == len(set(before))
        if self._needs_only_equal_lengths and still_agree:
            return typical.resized(extents) or typical.at_batch(extents)
        return typical.at_batch(extents)


def _needs_only_equal_lengths(step: ScheduledStep) -> bool:
    """Whether its problem is valid, and keeps its parameters, wherever its operands' axes agree."""
    if step.operator == "attention":  # The groups must divide the heads.
        return not any(isinstance(step.operands[name].shape[1], OpenSize) for name in "qk")
    if step.operator == "normalize" and step.parameters["kind"] not in ("layer", "rms"):
        return not isinstance(step.operands["x"].shape[1], OpenSize)
    return step.operator in ("elementwise", "reduce", "normalize", "softmax", "gather")
