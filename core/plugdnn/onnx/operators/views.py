"""Operators that only move data."""

from __future__ import annotations

from collections.abc import Sequence

from plugdnn import ArgumentError, ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import axis_of
from plugdnn.graph.sizes import OpenSize, Size, at_least, maximum, minimum, product
from plugdnn.onnx.call import Call, Unsupported, filled, imports

_ENDLESS = (1 << 31) - 1  # Exporters write "to the end" as the limit of int32 or of int64.


@imports("Reshape")
def _reshape(call: Call) -> Node:
    x, shape = call.x, call.sizes(1)
    if not call.get("allowzero"):
        shape = [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
        _require_no_copied_size(call, shape)
    return ops.reshape(x, shape)


def _require_no_copied_size(call: Call, shape: Sequence[Size]) -> None:
    """An open size that comes to 0 also stands for the input's size, which no formula says.

    That gives another empty shape if a -1 or a second 0 keeps the result empty. Otherwise ONNX has
    no result, and an empty batch may pass.
    """
    pairs = [(a, b) for a, b in zip(shape, call.x.shape, strict=False) if isinstance(a, OpenSize)]
    for place, (size, copied) in enumerate(pairs):
        others = [0] if -1 in shape else [a + b for a, b in pairs[:place] + pairs[place + 1 :]]
        for other in others if size != copied else ():
            call.arithmetic.require(
                copied * (size + other - 1),
                f"in {call.name}, the size {size} is 0, which ONNX takes to mean the input's "
                f"{copied}. Export it with allowzero=1",
            )


@imports("Flatten")
def _flatten(call: Call) -> Node:
    x = call.x
    axis = x.rank if call["axis"] == x.rank else call.axis(x.rank)
    return ops.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@imports("Squeeze")
def _squeeze(call: Call) -> Node:
    x = call.x
    axes = call.axes(1, x.rank)
    if not axes and not call.has(1):
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not isinstance(size, int):  # The rank must not depend on the input sizes.
                call.require((size - 1) * (size - 1) - 1, "a Squeeze of no axes drops an open one")
    for axis in axes:
        call.require_equal(x.shape[axis], 1, "a squeezed size and 1")
    return ops.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in axes))


@imports("Unsqueeze")
def _unsqueeze(call: Call) -> Node:
    shape = list(call.x.shape)
    for axis in sorted(call.axes(1, len(shape) + len(call.ints(1, "axes")))):
        shape.insert(axis, 1)
    return ops.reshape(call.x, shape)


@imports("Transpose")
def _transpose(call: Call) -> Node:
    return ops.permute(call.x, call.get("perm", reversed(range(call.x.rank))))


@imports("Expand")
def _expand(call: Call) -> Node:
    wanted = call.sizes(1)
    x = ops.with_rank(call.x, len(wanted))
    shape = []
    for size, other in zip(x.shape, [*[1] * (x.rank - len(wanted)), *wanted], strict=True):
        stays = other == 1 or (size != 1 and isinstance(size, int))
        if stays:
            call.require_equal(
                (other - 1) * (other - size), 0, f"to expand {size} to {other}, these"
            )
        shape.append(size if stays else other)
    return ops.broadcast(x, shape)


@imports("Tile")
def _tile(call: Call) -> Node:
    x, repeats = call.x, call.sizes(1)
    if len(repeats) != x.rank:
        raise ShapeError(f"it has {len(repeats)} repeats for the shape {x.shape}.")
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = ops.broadcast(x, (*before, count, *after))
        elif count != 1:
            x = ops.reshape(x, (*before, 1, size, *after))
            x = ops.broadcast(x, (*before, count, size, *after))
            x = ops.reshape(x, (*before, count * size, *after))
    return x


@imports("Concat")
def _concat(call: Call) -> Node:
    return ops.concat(call.inputs, call.axis(call.x.rank), call.name)


@imports("Split")
def _split(call: Call) -> tuple[Node, ...]:
    x, count = call.x, call.output_count
    axis = call.axis(x.rank)
    if not (sizes := call.sizes(1, "split")):
        each = (x.shape[axis] + count - 1) // count
        sizes = [*[each] * (count - 1), x.shape[axis] - each * (count - 1)]
    if len(sizes) != count or call.get("num_outputs", count) != count:
        raise ArgumentError(f"it has {count} outputs, and splits into another number of parts.")
    return tuple(split(call, x, axis, sizes))


def split(call: Call, x: Node, axis: int, sizes: Sequence[Size]) -> list[Node]:
    parts = []
    start: Size = 0
    for size in sizes:
        parts.append(ops.sliced(x, axis, start, size))
        start = start + size
    call.require_equal(start, x.shape[axis], "the parts' total and the size of the axis")
    return parts


@imports("Slice")
def _slice(call: Call) -> Node:
    x, starts, ends = call.x, call.sizes(1, "starts"), call.sizes(2, "ends")
    axes = call.axes(3, x.rank) or range(len(starts))
    steps = call.ints(4) or [1] * len(starts)
    if 0 in steps or not len(starts) == len(ends) == len(axes) == len(steps):
        raise ArgumentError("its starts, ends, axes and steps differ in length, or a step is 0.")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis_of(axis, x.rank)]
        larger, smaller = call.arithmetic.larger, call.arithmetic.smaller
        start, end = _from_start(start, size), _from_start(end, size)
        # A bound is clamped only on the sides that matter unless the slice is empty. The length
        # then names `size` once, and its formula does not double with each slice of a slice.
        if step > 0:
            first = size - smaller(size - start, size)
            span = smaller(end, size) - first
        else:
            first = smaller(larger(start, 0), size - 1)
            span = smaller(first - end, first + 1)
        if abs(step) >= _ENDLESS:
            span, step = minimum(span, 1), 1
        x = ops.sliced(x, axis, first, larger((span + abs(step) - 1) // abs(step), 0), step)
    return x


def _from_start(index: Size, size: Size) -> Size:
    """An index that may count from the end."""
    if isinstance(index, int) and abs(index) >= _ENDLESS and not isinstance(size, int):
        return size if index > 0 else -1
    return index if at_least(index, 0) else index + size * minimum(maximum(-index, 0), 1)


@imports("Pad")
def _pad(call: Call) -> Node:
    x, pads = call.x, call.sizes(1, "pads")
    mode = call.choice("mode", "constant", "reflect", "edge", "wrap")
    axes = call.axes(3, x.rank) or range(x.rank)
    if len(pads) != 2 * len(axes):
        raise ShapeError(f"it has {len(pads)} pads for {len(axes)} axes.")
    pairs = dict(zip(axes, zip(pads[: len(axes)], pads[len(axes) :], strict=True), strict=True))
    padding = [pairs.get(axis, (0, 0)) for axis in range(x.rank)]
    if mode == "constant":
        if not call.has(2) or call.input(2).size == 0:
            return padded_with(x, padding, filled(call.get("value", 0), x.dtype, ()), call.name)
        return padded_with(x, padding, call.input(2), call.name)
    for size, pair in zip(x.shape, padding, strict=True):
        most = size - (mode == "reflect") + sum(minimum(side, 0) for side in pair)
        if mode != "edge" and any(side != 0 and at_least(side - 1, most) for side in pair):
            raise Unsupported("the padding is longer than the input")
    return call.make("pad", x=x, padding=padding, mode=mode)


def padded_with(x: Node, padding: Sequence[Sequence[Size]], value: Node, name: str) -> Node:
    """Negative padding crops, and may reach into what the other side adds."""
    added = [(maximum(before, 0), maximum(after, 0)) for before, after in padding]
    if value.is_constant:
        x = ops.make("pad", None, name, x=x, padding=added, value=value.data.item())
    for axis, (before, after) in enumerate(padding):
        if not value.is_constant and added[axis] != (0, 0):
            first, last = (
                ops.broadcast(ops.reshape(value, ()), (*x.shape[:axis], n, *x.shape[axis + 1 :]))
                for n in added[axis]
            )
            x = ops.concat([first, x, last], axis, name)
        start, cut = added[axis][0] - before, added[axis][1] - after
        x = ops.sliced(x, axis, start, x.shape[axis] - start - cut)
    return x


def _blocks(call: Call) -> tuple[int, bool]:
    if call.x.rank != 4 or (block := call["blocksize"]) < 1:
        raise ShapeError(f"it needs 4 axes and a positive blocksize; got the shape {call.x.shape}.")
    return block, call.choice("mode", "DCR", "CRD") == "DCR"


@imports("DepthToSpace")
def _depth_to_space(call: Call) -> Node:
    block, is_depth_first = _blocks(call)
    n, c, h, w = call.x.shape
    c = c // (block * block)
    if is_depth_first:
        x = ops.permute(ops.reshape(call.x, (n, block, block, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = ops.permute(ops.reshape(call.x, (n, c, block, block, h, w)), (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, (n, c, h * block, w * block))


@imports("SpaceToDepth")
def _space_to_depth(call: Call) -> Node:
    block, is_depth_first = _blocks(call)
    n, c, h, w = call.x.shape
    x = ops.reshape(call.x, (n, c, h // block, block, w // block, block))
    x = ops.permute(x, (0, 3, 5, 1, 2, 4) if is_depth_first else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, (n, c * block * block, h // block, w // block))
