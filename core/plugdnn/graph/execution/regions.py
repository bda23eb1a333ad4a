"""Where a node's elements lie, for all sizes at once: a buffer, an offset and strides."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from plugdnn import DType
from plugdnn.backend import Layout
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Shape, Size, evaluate, exact_quotient, minimum

Order = tuple[int, ...]  # the axes, outermost first


@dataclass(eq=False)
class Storage:
    """A part of the arena, a caller's array, or the values of a leaf in a given order."""

    kind: Literal["arena", "input", "output", "leaf"]
    nbytes: Size = 0
    index: int = 0  # among the inputs and then the outputs
    leaf: tuple[Node, Order] | None = None


class Region(NamedTuple):
    storage: Storage
    offset: Size
    shape: Shape
    strides: Shape  # in bytes
    dtype: DType

    @property
    def order(self) -> Order:
        """Its axes by falling stride. The usual orders win where axes of size 1 leave it open."""
        rank, typical = len(self.shape), defaultdict[str, int](lambda: 4096)
        steps = [abs(evaluate(stride, typical)) for stride in self.strides]
        moving = [axis for axis in range(rank) if steps[axis] and self.shape[axis] != 1]
        moving.sort(key=lambda axis: -steps[axis])
        for usual in logical(rank), channels_last(rank):
            if [axis for axis in usual if axis in moving] == moving:
                return usual
        return (*(axis for axis in range(rank) if axis not in moving), *moving)

    @property
    def innermost(self) -> int | None:
        return next((axis for axis in reversed(self.order) if self.shape[axis] != 1), None)

    def permuted(self, axes: Order) -> Region:
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def sliced(self, axis: int, start: Size, count: Size, step: int = 1) -> Region:
        stride = self.strides[axis]
        return self._replace(
            offset=self.offset + start * stride,
            shape=(*self.shape[:axis], count, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], stride * step, *self.strides[axis + 1 :]),
        )

    def broadcast(self, shape: Shape) -> Region:
        strides: list[Size] = [0] * (len(shape) - len(self.shape))
        for size, stride, wanted in zip(
            self.shape, self.strides, shape[len(strides) :], strict=True
        ):
            # The factor is 0 for a size of 1 and otherwise 1, also where the size is open.
            strides.append(stride if size == wanted else stride * (minimum(size, 2) - 1))
        return self._replace(shape=shape, strides=tuple(strides))

    def reshaped(self, shape: Shape) -> Region | None:
        """None if no strides are certain to do it."""
        runs: list[tuple[Size, Size]] = []  # innermost first
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if runs and size != 1 and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            elif size != 1:
                runs.append((size, stride))
        left, stride = runs.pop(0) if runs else (1, self.dtype.storage.itemsize)
        strides = []
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop(0)
            strides.append(stride)
            stride = stride * size
            # The outermost run holds whatever is left, since both shapes have the same size.
            if runs:
                if (rest := exact_quotient(left, size)) is None:
                    return None
                left = rest
        if runs:
            return None
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def viewed_as(self, view: Node) -> Region | None:
        """The region of a view of this one, or None if it needs a copy."""
        if view.op == "permute":
            return self.permuted(view["axes"])
        if view.op == "slice":
            return self.sliced(view["axis"], view["start"], view["count"], view["step"])
        if view.op == "reinterpret":
            return self._replace(dtype=view.dtype)
        return self.broadcast(view.shape) if view.op == "broadcast" else self.reshaped(view.shape)

    def before_view(self, view: Node) -> Region | None:
        """Where a view's input must lie, for the view to lie here."""
        if view.op == "permute":
            return self.permuted(inverse(view["axes"]))
        if view.op == "reinterpret":
            return self._replace(dtype=view.x.dtype)
        return self.reshaped(view.x.shape) if view.op == "reshape" else None


def dense(storage: Storage, shape: Shape, dtype: DType, order: Order) -> Region:
    """A region that fills its storage, which gets its size here."""
    strides: list[Size] = [0] * len(shape)
    step: Size = dtype.storage.itemsize
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    storage.nbytes = step
    return Region(storage, 0, shape, tuple(strides), dtype)


def logical(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return Layout.channels_last(rank).order


def inverse(axes: Order) -> Order:
    return tuple(axes.index(axis) for axis in range(len(axes)))
