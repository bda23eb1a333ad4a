"""What a converter is, and what they share.

A converter gets the call, then all of the operator's arguments in its schema's order. Tensors come
as nodes, and integers may be open sizes. If it raises Unsupported, PyTorch runs the operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import fx

from plugdnn import DType
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import OpenSize, Size

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


class Unsupported(Exception):
    """plugdnn has no node that gives PyTorch's result for these arguments."""


class AtenCall(NamedTuple):
    source: fx.Node
    operator: str  # such as "add"
    name: str  # the path of the module that makes the call
    dtype: DType  # of the first result, by PyTorch's rules of promotion
    traced_size: Callable[[int], Size]  # the result's along an axis, as the tracer writes it

    def make(self, op: str, **given: Any) -> Node:
        return ops.make(op, self.dtype, self.name, **given)

    def compute(self, expression: str, *operands: Any, dtype: DType | None = None) -> Node:
        terms = (as_node(each) if isinstance(each, OpenSize) else each for each in operands)
        return ops.elementwise(expression, *terms, dtype=dtype or self.dtype, name=self.name)


def converts(*operators: str, library: str = "aten") -> Callable[[Converter], Converter]:
    """An operator's name stands for all its overloads but those that have their own converter."""

    def register(converter: Converter) -> Converter:
        for names in operators:
            CONVERTERS.update({f"{library}.{name}": converter for name in names.split()})
        return converter

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def fixed(value: Any) -> Any:
    """A number, or a list of them, that depends on no input."""
    for each in value if isinstance(value, list | tuple) else [value]:
        require(isinstance(each, int | float))
    return value


def as_node(value: Any, dtype: DType | None = None) -> Node:
    if isinstance(value, OpenSize):
        value = ops.size_tensor([value], ())
    elif not isinstance(value, Node):
        with np.errstate(over="ignore"):
            value = ops.constant(np.array(fixed(value)).astype(dtype.unpacked) if dtype else value)
    return ops.convert(value, dtype or value.dtype)


def axis_in(x: Node, axis: int) -> int:
    """PyTorch lets a tensor with no axes have the axis 0, which is left to it."""
    require(x.rank)
    return axis % x.rank


def replaced(shape: Sequence[Size], axis: int, *sizes: Size) -> tuple[Size, ...]:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def per_axis(values: Any, rank: int) -> tuple[Any, ...]:
    """PyTorch repeats a single value."""
    items = tuple(values) if isinstance(values, list | tuple) else (values,)
    return items * rank if len(items) == 1 else items


def positions(count: Size, axis: int, rank: int) -> Node:
    """0, 1, ... along one axis of a tensor whose other sizes are 1."""
    return ops.reshape(ops.arange(count), replaced((1,) * rank, axis, count))


def batched(x: Node, spatial_rank: int, layer: Callable[[Node], Node]) -> Node:
    """A layer of (N, C, space...) on an input that may lack the batch axis."""
    require(x.dtype.is_float and x.size != 0)
    if x.rank == spatial_rank + 2:
        return layer(x)
    result = layer(ops.with_rank(x, spatial_rank + 2))
    return ops.reshape(result, result.shape[1:])
