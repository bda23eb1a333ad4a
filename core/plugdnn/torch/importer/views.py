"""Operators that only move values: views, concatenations, padding and repeats."""

from __future__ import annotations

from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import broadcast_shapes
from plugdnn.graph.sizes import OpenSize, Size, at_least, maximum, minimum, product, symbols
from plugdnn.torch.capture.squeezes import squeezed_axes
from plugdnn.torch.importer.converter import (
    AtenCall,
    Unsupported,
    axis_in,
    converts,
    fixed,
    replaced,
    require,
)

_END = 2**62  # PyTorch writes an open end as the largest int64.
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@converts(
    "clone alias detach contiguous lift_fresh_copy lift_fresh resolve_conj resolve_neg positive"
)
def _identity(call: AtenCall, x: Node, *_: Any) -> Node:
    return x


@converts("sym_size.int")
def _size(call: AtenCall, x: Node, axis: int) -> Size:
    rank: int = call.source.all_input_nodes[0].meta["val"].dim()  # A complex x has one more.
    return x.shape[axis % rank]


@converts("sym_numel")
def _count(call: AtenCall, x: Node) -> Size:
    return x.size


@converts("item _local_scalar_dense")
def _item(call: AtenCall, x: Node) -> Node:
    """As an operand, the number can stay on its device."""
    return ops.reshape(x, ())


@converts("reshape view.default _unsafe_view view_copy.default")
def _reshape(call: AtenCall, x: Node, shape: list[Size]) -> Node:
    return ops.reshape(x, shape)


@converts("view_as reshape_as")
def _reshape_as(call: AtenCall, x: Node, other: Node) -> Node:
    return ops.reshape(x, other.shape)


@converts("flatten.using_ints ravel")
def _flatten(call: AtenCall, x: Node, first: int = 0, last: int = -1) -> Node:
    x = ops.with_rank(x, 1)
    first, end = axis_in(x, first), axis_in(x, last) + 1
    return ops.reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


@converts("unflatten.int")
def _unflatten(call: AtenCall, x: Node, axis: int, sizes: list[Size]) -> Node:
    return ops.reshape(x, replaced(x.shape, axis_in(x, axis), *sizes))


@converts("unsqueeze")
def _unsqueeze(call: AtenCall, x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@converts("squeeze")
def _squeeze(call: AtenCall, x: Node, *_: Any) -> Node:
    """Guards keep each open size 1 or not 1, as it is in the trace."""
    dropped = squeezed_axes(call.source)
    return ops.reshape(x, (size for axis, size in enumerate(x.shape) if axis not in dropped))


@converts("permute")
def _permute(call: AtenCall, x: Node, axes: list[int]) -> Node:
    return ops.permute(x, axes)


@converts("transpose.int swapaxes swapdims t mT")
def _transpose(call: AtenCall, x: Node, first: int = -2, second: int = -1) -> Node:
    return ops.transpose(x, first, second) if x.rank > 1 else x


@converts("numpy_T")
def _reverse_axes(call: AtenCall, x: Node) -> Node:
    return ops.permute(x, reversed(range(x.rank)))


@converts("movedim moveaxis")
def _move_axes(call: AtenCall, x: Node, sources: Any, targets: Any) -> Node:
    sources, targets = (
        [axis_in(x, a) for a in ([each] if isinstance(each, int) else each)]
        for each in (sources, targets)
    )
    axes = [axis for axis in range(x.rank) if axis not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        axes.insert(target, source)
    return ops.permute(x, axes)


@converts("expand broadcast_to")
def _expand(call: AtenCall, x: Node, shape: list[Size], _: Any = None) -> Node:
    own = ops.with_rank(x, len(shape)).shape
    return ops.broadcast(x, (a if b == -1 else b for a, b in zip(own, shape, strict=True)))


@converts("expand_as")
def _expand_as(call: AtenCall, x: Node, other: Node) -> Node:
    return ops.broadcast(x, other.shape)


@converts("broadcast_tensors")
def _broadcast_all(call: AtenCall, parts: list[Node]) -> list[Node]:
    shape = broadcast_shapes(*(part.shape for part in parts))
    return [ops.broadcast(part, shape) for part in parts]


@converts("meshgrid")
def _meshgrid(call: AtenCall, parts: list[Node], indexing: str = "ij") -> list[Node]:
    axes = list(range(len(parts)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shapes = (
        replaced((1,) * len(parts), a, part.size) for a, part in zip(axes, parts, strict=True)
    )
    return _broadcast_all(call, list(map(ops.reshape, parts, shapes)))


@converts("copy")
def _copy(call: AtenCall, target: Node, source: Node, _: Any) -> Node:
    return ops.broadcast(ops.convert(source, target.dtype), target.shape)


def _from_start(index: Any, length: Size) -> Size:
    """A negative index counts from the end. An open one may be of either sign."""
    if not isinstance(index, int | OpenSize):
        raise Unsupported
    if at_least(index, 0):
        return index
    return index - length * maximum(minimum(index, 0), -1)


def _span(length: Size, start: Any, end: Any) -> tuple[Size, Size]:
    def clamped(index: Any) -> Size:
        if isinstance(index, int) and index >= _END:
            return length
        return minimum(maximum(_from_start(index, length), 0), length)

    first = clamped(start or 0)
    return first, maximum(clamped(_END if end is None else end), first)


@converts("slice.Tensor")
def _slice(call: AtenCall, x: Node, axis: int, start: Any, end: Any, step: int) -> Node:
    first, last = _span(x.shape[axis], start, end)
    count = (last - first + fixed(step) - 1) // step
    if symbols(count):  # The tracer's guards let it drop the clamping.
        with suppress(Unsupported):
            count = call.traced_size(axis)
    return ops.sliced(x, axis, first, count, step)


@converts("narrow.default")
def _narrow(call: AtenCall, x: Node, axis: int, start: Any, count: Size) -> Node:
    return ops.sliced(x, axis, _from_start(start, x.shape[axis]), count)


@converts("select.int")
def _select(call: AtenCall, x: Node, axis: int, index: Any) -> Node:
    axis = axis_in(x, axis)
    one = ops.sliced(x, axis, _from_start(index, x.shape[axis]), 1)
    return ops.reshape(one, replaced(x.shape, axis))


@converts("unbind.int")
def _unbind(call: AtenCall, x: Node, axis: int) -> list[Node]:
    return [_select(call, x, axis, index) for index in range(len(call.source.meta["val"]))]


def _cut(x: Node, axis: int, starts: list[Size]) -> list[Node]:
    return [ops.sliced(x, axis, a, b - a) for a, b in pairwise([*starts, x.shape[axis]])]


@converts("split unsafe_split split_with_sizes")
def _split(call: AtenCall, x: Node, sizes: Any, axis: int) -> list[Node]:
    if not isinstance(sizes, list | tuple):
        sizes = [sizes] * len(call.source.meta["val"])
    require(not any(isinstance(size, Node) for size in sizes))
    return _cut(x, axis, [0, *accumulate(sizes[:-1])])


@converts("chunk unsafe_chunk")
def _chunk(call: AtenCall, x: Node, count: int, axis: int) -> list[Node]:
    return _split(call, x, (x.shape[axis] + fixed(count) - 1) // count, axis)


@converts("tensor_split.sections")
def _split_evenly(call: AtenCall, x: Node, count: int, axis: int) -> list[Node]:
    size, longer = x.shape[axis] // fixed(count), x.shape[axis] % count
    return _cut(x, axis, [part * size + minimum(part, longer) for part in range(count)])


@converts("slice_scatter")
def _into_slice(
    call: AtenCall, x: Node, new: Node, axis: int, start: Any, end: Any, step: int
) -> Node:
    require(step == 1)
    before, _, after = _cut(x, axis, [0, *_span(x.shape[axis], start, end)])
    return _concat(call, [before, new, after], axis)


@converts("select_scatter")
def _into_selection(call: AtenCall, x: Node, new: Node, axis: int, index: Any) -> Node:
    start = _from_start(index, x.shape[axis])
    return _into_slice(call, x, _unsqueeze(call, new, axis), axis, start, start + 1, 1)


@converts("cat.default concat.default concatenate.default")
def _concat(call: AtenCall, parts: list[Node], axis: int) -> Node:
    """An empty vector may join tensors of any rank."""
    parts = [part for part in parts if part.shape != (0,)] or parts
    return ops.concat([ops.convert(part, call.dtype) for part in parts], axis, call.name)


@converts("stack")
def _stack(call: AtenCall, parts: list[Node], axis: int) -> Node:
    return _concat(call, [_unsqueeze(call, part, axis) for part in parts], axis)


@converts("flip")
def _flip(call: AtenCall, x: Node, axes: list[int]) -> Node:
    for axis in axes:
        x = ops.sliced(x, axis_in(x, axis), x.shape[axis] - 1, x.shape[axis], -1)
    return x


@converts("roll")
def _roll(call: AtenCall, x: Node, shifts: list[Size], axes: list[int]) -> Node:
    if not axes:
        return ops.reshape(_roll(call, _flatten(call, x), shifts, [0]), x.shape)
    require(x.size != 0 and len({axis_in(x, axis) for axis in axes}) == len(axes))
    # Nested concatenations are written in place, so any number of axes takes one pass.
    parts = _cut(x, axes[0], [0, -shifts[0] % x.shape[axes[0]]])[::-1]
    if len(axes) > 1:
        parts = [_roll(call, part, shifts[1:], axes[1:]) for part in parts if part.size != 0]
    return _concat(call, parts, axes[0])


def _repeated(x: Node, axis: int, count: Size, in_runs: bool) -> Node:
    size = x.shape[axis]
    if count == 1 or size == 1:
        return ops.broadcast(x, replaced(x.shape, axis, size * count))
    single, many = ((size, 1), (size, count)) if in_runs else ((1, size), (count, size))
    spread = ops.broadcast(
        ops.reshape(x, replaced(x.shape, axis, *single)), replaced(x.shape, axis, *many)
    )
    return ops.reshape(spread, replaced(x.shape, axis, size * count))


@converts("repeat tile")
def _repeat(call: AtenCall, x: Node, counts: list[Size]) -> Node:
    x = ops.with_rank(x, len(counts))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = _repeated(x, axis, count, False)
    return x


@converts("repeat_interleave.self_int")
def _repeat_each(call: AtenCall, x: Node, count: Size, axis: int | None, _: Any) -> Node:
    x = _flatten(call, x) if axis is None else x
    return _repeated(x, axis_in(x, axis or 0), count, True)


@converts("pad")
def _pad(call: AtenCall, x: Node, sizes: list[Size], mode: str, value: Any) -> Node:
    """The sizes start from the last axis."""
    pairs = [*zip(sizes[::2], sizes[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank]
    # PyTorch reflects the whole input even where it also crops it.
    require(mode == "constant" or not any(isinstance(n, int) and n < 0 for n in sizes))
    return call.make(
        "pad", x=x, padding=pairs[::-1], mode=_PAD_MODES[mode], value=fixed(value or 0)
    )


@converts("constant_pad_nd")
def _pad_with_constant(call: AtenCall, x: Node, sizes: list[Size], value: Any) -> Node:
    return _pad(call, x, sizes, "constant", value)


@converts(*(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)))
def _pad_with_border(call: AtenCall, x: Node, sizes: list[Size]) -> Node:
    return _pad(call, x, sizes, "reflect" if "reflect" in call.operator else "replicate", 0)


@converts("pixel_shuffle")
def _pixel_shuffle(call: AtenCall, x: Node, factor: int) -> Node:
    *outer, channels, height, width = x.shape
    channels //= factor * factor
    split = ops.reshape(x, (product(outer), channels, factor, factor, height, width))
    moved = ops.permute(split, (0, 1, 4, 2, 5, 3))
    return ops.reshape(moved, (*outer, channels, height * factor, width * factor))


@converts("pixel_unshuffle")
def _pixel_unshuffle(call: AtenCall, x: Node, factor: int) -> Node:
    *outer, channels, height, width = x.shape
    height, width = height // factor, width // factor
    split = ops.reshape(x, (product(outer), channels, height, factor, width, factor))
    moved = ops.permute(split, (0, 1, 3, 5, 2, 4))
    return ops.reshape(moved, (*outer, channels * factor * factor, height, width))


@converts("channel_shuffle")
def _channel_shuffle(call: AtenCall, x: Node, groups: int) -> Node:
    split = ops.reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    return ops.reshape(ops.transpose(split, 1, 2), x.shape)
