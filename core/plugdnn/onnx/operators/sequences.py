"""Sequences of a length that is known on import. They are lists of nodes, and cost nothing."""

from __future__ import annotations

from plugdnn import ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import MAX_NODES, Node
from plugdnn.graph.sizes import Size
from plugdnn.onnx.call import Call, Unsupported, fixed, imports, scalar
from plugdnn.onnx.operators.views import split


def _items(call: Call) -> list[Node]:
    if not isinstance(items := call.values[0], list):
        raise Unsupported("the sequence's length depends on data")
    return list(items)


def _position(call: Call, index: int, count: int, default: int) -> int:
    (position,) = call.ints(index) or [default]
    if not -count <= position <= default:
        raise ShapeError(f"there is no position {position} in a sequence of {count} tensors.")
    return position


@imports("SequenceEmpty", "SequenceConstruct")
def _construct(call: Call) -> list[Node]:
    return call.inputs


@imports("SequenceLength")
def _length(call: Call) -> Node:
    return scalar(len(_items(call)))


@imports("SequenceAt")
def _at(call: Call) -> Node:
    items = _items(call)
    return items[_position(call, 1, len(items), len(items) - 1)]


@imports("SequenceInsert")
def _insert(call: Call) -> list[Node]:
    items = _items(call)
    items.insert(_position(call, 2, len(items), len(items)), call.input(1))
    return items


@imports("SequenceErase")
def _erase(call: Call) -> list[Node]:
    items = _items(call)
    del items[_position(call, 1, len(items), len(items) - 1)]
    return items


@imports("SplitToSequence")
def _split_to_sequence(call: Call) -> list[Node]:
    x, axis = call.x, call.axis(call.x.rank)
    if call.has(1) and call.input(1).rank:
        return split(call, x, axis, call.sizes(1))
    (each,) = call.ints(1) or [1]
    count, rest = divmod(fixed(x.shape[axis], "the sequence's length"), each)
    if not 0 <= count <= MAX_NODES:
        raise ShapeError(f"it cannot split {x.shape[axis]} entries into parts of {each}.")
    sizes: list[Size] = [*[each] * count, *[rest] * bool(rest)]
    parts = split(call, x, axis, sizes)
    if call.has(1) or call["keepdims"]:
        return parts
    return [ops.reshape(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]


@imports("ConcatFromSequence")
def _concat_from_sequence(call: Call) -> Node:
    items = _items(call)
    axis = call.axis(items[0].rank + bool(call["new_axis"]))
    if call["new_axis"]:
        items = [ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items]
    return ops.concat(items, axis, call.name)
