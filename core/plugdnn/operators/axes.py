"""A convolution one spatial axis at a time, as kernels see it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from plugdnn.operators.convolution import Convolution
from plugdnn.operators.window import Window


class Axis(NamedTuple):
    """Output o and tap k read input o * stride - before + k * dilation, which is below `size`.

    Tap k is the weights' index first_tap + k * tap_step, and o is the output tensor's index
    first_out + o * out_step. The default is an axis of size 1, to fill up a kernel's dimensions.
    """

    size: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    first_tap: int = 0
    tap_step: int = 1
    first_out: int = 0
    out_step: int = 1

    @property
    def reach(self) -> int:
        """How far the last tap lies beyond the first."""
        return max(self.taps - 1, 0) * self.dilation

    def span(self, outputs: int) -> int:
        """The inputs from the first to the last that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride + self.reach + 1

    @property
    def after(self) -> int:
        """The padding that the last output reads, negative if it leaves input unread."""
        return self.span(self.outputs) - self.before - self.size

    @property
    def inner(self) -> tuple[int, int]:
        """The half-open range of outputs that read no padding."""
        begin = min(max(-(-self.before // self.stride), 0), self.outputs)
        end = (self.size - 1 + self.before - self.reach) // self.stride + 1
        return begin, min(max(end, begin), self.outputs)

    @property
    def is_pointwise(self) -> bool:
        return (self.taps, self.stride, self.before, self.size) == (1, 1, 0, self.outputs)

    def in_weight_order(self) -> Axis:
        """The same sum with rising weight indices. A flipped filter gets a negative dilation."""
        if self.tap_step > 0:
            return self
        last = self.taps - 1
        return self._replace(
            dilation=-self.dilation,
            before=self.before - last * self.dilation,
            first_tap=self.first_tap + last * self.tap_step,
            tap_step=-self.tap_step,
        )


def spatial_axes(window: Window, inputs: Sequence[int], outputs: Sequence[int]) -> tuple[Axis, ...]:
    """The axes of a forward convolution with these spatial sizes, outermost first."""
    befores = (before for before, _ in window.padding)
    axes = map(Axis, inputs, outputs, window.kernel, window.stride, window.dilation, befores)
    if window.flip:
        return tuple(axis._replace(first_tap=axis.taps - 1, tap_step=-1) for axis in axes)
    return tuple(axes)


def phases(problem: Convolution) -> list[tuple[Axis, ...]]:
    """The forward convolutions that make up a problem, each with its axes outermost first.

    A forward one is its own only phase. A transposed one has a phase of stride 1 for each remainder
    of an output's coordinates by the stride, since those outputs meet the same taps. Some may have
    no tap: their outputs are still to be written.
    """
    axes = spatial_axes(problem.window, problem.x.shape[2:], problem.out.shape[2:])
    return list(product(*map(_transposed, axes))) if problem.is_transposed else [axes]


def _transposed(axis: Axis) -> Iterator[Axis]:
    stride, dilation = axis.stride, axis.dilation
    shared = math.gcd(stride, dilation)
    for phase in range(min(stride, axis.outputs)):
        shift = phase + axis.before
        taps = [k for k in range(axis.taps) if (shift - k * dilation) % stride == 0]
        last = taps[-1] if taps else 0  # It reads the earliest input, so it goes first.
        yield Axis(
            size=axis.size,
            outputs=len(range(phase, axis.outputs, stride)),
            taps=len(taps),
            dilation=dilation // shared if len(taps) > 1 else 1,
            before=(last * dilation - shift) // stride,
            first_tap=axis.first_tap + last * axis.tap_step,
            tap_step=-axis.tap_step * (stride // shared),
            first_out=phase,
            out_step=stride,
        )
