"""One ONNX node as its import function sees it, and the table of those functions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn import ArgumentError, DType, ShapeError
from plugdnn.graph import ops
from plugdnn.graph.ir import Node
from plugdnn.graph.shapes import axis_of
from plugdnn.graph.sizes import Size
from plugdnn.onnx.symbolic import SizeArithmetic
from plugdnn.onnx.tensors import DTYPES, Value, type_name

MICROSOFT = "com.microsoft"


class Unsupported(Exception):
    """This form of a node is valid, but is left to ONNX's evaluator. The message says why."""


@dataclass
class Call:
    op_type: str
    name: str
    opset: int
    attributes: Mapping[str, Any]  # with the defaults of its schema
    values: Sequence[Value | None]
    output_count: int
    arithmetic: SizeArithmetic
    # The inputs whose values were asked for, but depend on data.
    wanted: set[Node]
    # For an int32 sum, the same as a float, in a form that fuses into its product.
    float_forms: dict[Node, Node]

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.attributes:
            raise ArgumentError(f"it needs the attribute {attribute}.")
        return self.attributes[attribute]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def choice(self, attribute: str, *allowed: Any) -> Any:
        if (value := self.get(attribute, allowed[0])) not in allowed:
            names = ", ".join(map(str, allowed))
            raise ArgumentError(f"{attribute} must be one of {names}; got {value!r:.80}.")
        return value

    def dtype(self, attribute: str) -> DType:
        if (code := self[attribute]) not in DTYPES:
            raise Unsupported(f"plugdnn has no {type_name(code)}")
        return DTYPES[code]

    def require_saturation(self, dtype: DType) -> None:
        if dtype.is_float8 and not self.get("saturate", 1):
            raise Unsupported("plugdnn always saturates FP8")

    def axis(self, rank: int, default: int = 0) -> int:
        return axis_of(self.get("axis", default), rank)

    def has(self, index: int) -> bool:
        return index < len(self.values) and self.values[index] is not None

    def input(self, index: int) -> Node:
        if not self.has(index):
            raise ArgumentError(f"it needs input {index}.")
        if not isinstance(value := self.values[index], Node):
            raise Unsupported(f"plugdnn has no type for input {index}")
        return value

    def optional(self, index: int) -> Node | None:
        return self.input(index) if self.has(index) else None

    @property
    def x(self) -> Node:
        return self.input(0)

    @property
    def inputs(self) -> list[Node]:
        return [self.input(index) for index in range(len(self.values))]

    def known(self, index: int) -> NDArray[Any] | None:
        """An input's values, if it is a constant."""
        if self.has(index) and isinstance(value := self.values[index], np.ndarray):
            return value
        if (node := self.input(index)).is_constant:
            return node.data
        self.wanted.add(node)
        return None

    def array(self, index: int) -> NDArray[Any]:
        if (values := self.known(index)) is None:
            raise Unsupported(f"input {index} is not a constant")
        return values

    def symbolic(self, index: int) -> list[Any]:
        """The values of an input that depends only on constants and sizes."""
        values = self.arithmetic.values(self.input(index))
        return list((self.array(index) if values is None else values).reshape(-1).tolist())

    def sizes(self, index: int, attribute: str = "") -> list[Size]:
        """From an input or, as in older opsets, an attribute. Empty if there is neither."""
        if not self.has(index):
            return list(self.get(attribute, ()))
        if self.input(index).dtype.is_float:
            raise ArgumentError(f"input {index} must hold integers.")
        return self.symbolic(index)

    def ints(self, index: int, attribute: str = "") -> list[int]:
        sizes = self.sizes(index, attribute)
        if len(fixed := [size for size in sizes if isinstance(size, int)]) < len(sizes):
            raise Unsupported(f"input {index} depends on the input sizes")
        return fixed

    def axes(self, index: int, rank: int) -> list[int]:
        axes = [axis_of(axis, rank) for axis in self.ints(index, "axes")]
        if len(set(axes)) < len(axes):
            raise ShapeError(f"the axes {axes} name one twice.")
        return axes

    def compute(self, expression: str, *inputs: Node | float, dtype: DType | None = None) -> Node:
        return ops.elementwise(expression, *inputs, dtype=dtype, name=self.name)

    def make(self, op: str, dtype: DType | None = None, /, **given: Any) -> Node:
        return ops.make(op, dtype, self.name, **given)

    def require(self, margin: Size, reason: str) -> None:
        """The sizes must make `margin` at least 0."""
        if isinstance(margin, int) and margin < 0:
            raise ShapeError(f"{reason}.")
        self.arithmetic.require(margin, f"in {self.name}, {reason}")

    def require_equal(self, a: Size, b: Size, what: str) -> None:
        for margin in a - b, b - a:
            self.require(margin, f"{what} must be equal, but are {a} and {b}")


# It gives the one output, or a tuple of them. Any that it leaves out fall back.
ImportFunction = Callable[[Call], Value | tuple[Value | None, ...]]
IMPORTERS: dict[tuple[str, str], ImportFunction] = {}
_Function = TypeVar("_Function", bound=ImportFunction)


def imports(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        IMPORTERS.update(dict.fromkeys(((domain, name) for name in op_types), function))
        return function

    return register


def fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise Unsupported(f"{what} depends on the input sizes")
    return size


def wide(x: Node) -> DType:
    """The float type for squares and sums of x, which could overflow 16 bits."""
    return dnn.float64 if x.dtype.bits == 64 else dnn.float32


def scalar(size: Size) -> Node:
    return ops.size_tensor([size], ())


def filled(value: float, dtype: DType, shape: Sequence[Size]) -> Node:
    return ops.broadcast(ops.constant(np.array(value, dtype.unpacked)), shape)


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return ops.reshape(vector, (vector.size, *(1,) * (rank - axis - 1)))


def positions(x: Node, axis: int) -> Node:
    """Each element's index along an axis."""
    return along(ops.arange(x.shape[axis]), axis, x.rank)
