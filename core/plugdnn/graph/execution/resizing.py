"""A step at new sizes, from what was selected for it at typical ones."""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

from plugdnn.backend import Selection
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.execution.schedule import ScheduledStep
from plugdnn.graph.sizes import OpenSize, Size, symbols


class OneAxis(NamedTuple):
    """A step that most sizes change only in one length, as they do a single sentence's."""

    axes: Mapping[str, int]  # of each operand that has it, counted from the end
    stays_valid: bool  # at any length
    typical: int
    formulas: tuple[Size, ...]  # each of which must come to that length
    others: tuple[Size, ...]  # its other open lengths and strides
    values: tuple[int, ...]  # that those must keep

    def length(self, sizes: Sizes) -> int | None:
        """None if these sizes change more."""
        lengths: tuple[int, ...] = sizes.of(self.formulas)
        is_shorter = 1 < min(lengths) == max(lengths) <= self.typical
        return lengths[0] if is_shorter and sizes.of(self.others) == self.values else None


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
        self._regions = regions
        offsets = tuple(region.offset for region in step.operands.values())
        self.are_all_that_is_open = not symbols((offsets, *step.parameters.values()))
        self._needs_only_equal_lengths = _needs_only_equal_lengths(step)

    def lengths(self, sizes: Sizes) -> tuple[int, ...]:
        lengths: tuple[int, ...] = sizes.of(self._sizes[: self._lengths])
        return lengths

    def one_axis(self, sizes: Sizes) -> OneAxis | None:
        """If at these typical sizes the open lengths over 1 are equal, and no operand has two."""
        lengths = self._sizes[: self._lengths]
        long = tuple(size for size in lengths if isinstance(size, OpenSize) and sizes.of(size) > 1)
        # A fixed length that happens to equal them may be why the typical problem is valid.
        if len(set(sizes.of(long))) != 1 or (length := sizes.of(long[0])) in lengths:
            return None
        axes, others = {}, [size for size in lengths if size not in long]
        for name, (_, _, shape, strides, _) in self._regions.items():
            if len(own := [axis for axis, size in enumerate(shape) if size in long]) > 1:
                return None
            if own:
                axes[name] = own[0] - len(shape)
            others += (step for n, step in zip(shape, strides, strict=True) if sizes.of(n) > 1)
        kept = tuple({size: None for size in others if isinstance(size, OpenSize)})
        return OneAxis(axes, self._needs_only_equal_lengths, length, long, kept, sizes.of(kept))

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
