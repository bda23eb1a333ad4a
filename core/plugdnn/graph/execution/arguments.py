"""Checking a call's arrays against the graph's inputs, and reading the open sizes off them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from plugdnn import DTypeError, LayoutError, ShapeError, Tensor, relayout
from plugdnn.backend import Operand, array_operand, as_dtype, library_of, printable
from plugdnn.graph.execution.regions import Order
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import OpenSize, Shape, evaluate, symbols


def check_dtypes(inputs: Sequence[Node], operands: Sequence[Operand]) -> None:
    for node, operand in zip(inputs, operands, strict=True):
        name = printable(node.name)
        if not operand.is_plain:
            raise LayoutError(
                f"the input {name} is blocked or 4-bit. Convert it with dnn.relayout."
            )
        is_stored_levels = node.dtype.is_quantised and operand.dtype == as_dtype(node.dtype.storage)
        if operand.dtype != node.dtype and not is_stored_levels:
            raise DTypeError(
                f"the input {name} is {operand.dtype}, but the model takes {node.dtype}. "
                "Convert it first."
            )


def solve_sizes(
    nodes: Sequence[Node],
    shapes: Sequence[Sequence[int]],
    known: Mapping[str, int],
    role: str = "input",
) -> dict[str, int]:
    """The symbols' values that give these nodes these shapes."""
    values = dict(known)
    pairs = [
        pair
        for node, shape in zip(nodes, shapes, strict=True)
        if len(shape) == node.rank
        for pair in zip(node.shape, shape, strict=True)
        if isinstance(pair[0], OpenSize)
    ]
    for size, given in sorted(pairs, key=lambda pair: len(str(pair[0]))):
        if len(unknown := symbols(size) - values.keys()) == 1:
            (name,) = unknown
            base, one_more = (evaluate(size, values | {name: value}) for value in (0, 1))
            if one_more != base:  # An input's size may be a multiple of a symbol, plus a constant.
                values[name] = max((given - base) // (one_more - base), 0)
    for node, shape in zip(nodes, shapes, strict=True):
        if not _fits(node.shape, shape, values):
            bound = ", ".join(
                f"{n} = {values[n]}" for n in sorted(symbols(node.shape) & values.keys())
            )
            raise ShapeError(
                printable(
                    f"the {role} {node.name} has shape {tuple(shape)}, but the model takes "
                    f"{node.shape}{f', with {bound}' * bool(bound)}."
                )
            )
    return values


def _fits(wanted: Shape, shape: Sequence[int], values: Mapping[str, int]) -> bool:
    try:
        return [evaluate(size, values) for size in wanted] == list(shape)
    except KeyError:  # No input gives one of its symbols.
        return False


def with_shapes(error: ShapeError, inputs: Sequence[Node], arrays: Sequence[Any]) -> ShapeError:
    """Inputs that disagree, as a mask that is too short does, may only fail deep in a model."""
    pairs = zip(inputs, arrays, strict=True)
    shapes = ", ".join(f"{node.name} {array_operand(x, node.name).shape}" for node, x in pairs)
    told = printable(f" The inputs' shapes are: {shapes}.")
    return error if len(inputs) < 2 or told in str(error) else ShapeError(f"{error}{told}")


def dense_order(operand: Operand) -> Order | None:
    return operand.layout.order if operand.strides is None else None


def in_logical_order(array: Any) -> Any:
    """A plain array: of the same library, unless that offers only DLPack."""
    tensor = Tensor(array)
    library = library_of(tensor.array)
    if isinstance(array, Tensor) or library.for_results("cpu") is not library:
        return relayout(tensor, "ABCDEFGH"[: len(tensor.shape)]).array
    return array
