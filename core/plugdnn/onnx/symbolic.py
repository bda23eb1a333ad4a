"""Shape arithmetic, evaluated once for all input sizes.

A small tensor that depends only on sizes has known values: ints, open sizes or, for a float, ratios
of them. Its nodes stay valid, in case it also meets data.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plugdnn.backend import Expression
from plugdnn.graph import folding, ops, sizes
from plugdnn.graph.ir import Node, Requirement
from plugdnn.graph.sizes import OpenSize, Size

_MOST_VALUES = 256
# With no more significant bits than these, a float times any usual size is exact in float32.
_EXACT_FACTOR = 1 << 10


class _Unknown(Exception):
    """A value cannot be written in terms of the sizes."""


class Ratio:
    """A float. Unless `under` is a power of two it has been rounded, and may only be truncated."""

    def __init__(self, over: Size, under: Size = 1) -> None:
        if (quotient := sizes.exact_quotient(over, under)) is not None:
            over, under = quotient, 1
        self.over, self.under = over, under

    @property
    def is_exact(self) -> bool:
        return isinstance(self.under, int) and self.under.bit_count() == 1


class _Pair(NamedTuple):
    """Two numbers over one denominator."""

    a: Size
    b: Size
    under: Size


def as_ratio(value: Any) -> Ratio | None:
    """None for a float whose products with sizes would be rounded."""
    if not isinstance(value, float):
        return value if isinstance(value, Ratio) else Ratio(value)
    if not math.isfinite(value):
        return None
    over, under = value.as_integer_ratio()
    return Ratio(over, under) if under == 1 or max(abs(over), under) <= _EXACT_FACTOR else None


class SizeArithmetic:
    def __init__(self) -> None:
        self.requirements: list[Requirement] = []
        self._settled: dict[Node, Node] = {}
        self._known: dict[Node, NDArray[Any]] = {}

    def settle(self, node: Node) -> Node:
        """The node, with whatever depends only on constants and sizes worked out."""
        if (settled := self._settled.get(node)) is None:
            inputs = {role: self.settle(each) for role, each in node.inputs.items()}
            settled = self._evaluated(folding.folded(node.with_inputs(**inputs)))
            self._settled[node] = self._settled[settled] = settled
            if node.op == "elementwise":
                self._require_broadcast(node)
        return settled

    def values(self, node: Node) -> NDArray[Any] | None:
        """A settled node's values, as an array of objects."""
        if node.is_constant and node.data.size <= _MOST_VALUES and not node.dtype.is_quantised:
            plain = np.float64 if node.dtype.is_float else np.int64
            return node.data.astype(plain).astype(object)
        return self._known.get(node)

    def require(self, margin: Size, reason: str) -> None:
        if isinstance(margin, OpenSize):
            self.requirements.append(Requirement(margin, reason))

    def _require_broadcast(self, node: Node) -> None:
        """Open sizes that meet are taken to be equal. That matters even if just a shape is used."""
        for each in node.inputs.values():
            for size, result in zip(reversed(each.shape), reversed(node.shape), strict=False):
                if size not in (1, result):
                    reason = f"in {node.name}, the size {size} must be 1 or equal {result}"
                    self.require((size - 1) * (size - result), reason)
                    self.require((size - 1) * (result - size), reason)

    def _evaluated(self, node: Node) -> Node:
        if node.is_constant or node.dtype.is_quantised or sizes.symbols(node.shape):
            return node
        if math.prod(map(int, node.shape)) > _MOST_VALUES:  # type: ignore[arg-type]
            return node
        inputs = [self.values(each) for each in node.inputs.values()]
        if any(each is None for each in inputs):
            return node
        try:
            values = np.asarray(self._compute(node, inputs), object)
        except (_Unknown, sizes.InvolvedSizeError):
            return node
        if node.dtype.is_float:
            if node.dtype.bits < 32:
                return node
            values = _each(lambda v: v if isinstance(v, float | Ratio) else Ratio(v), values)
        elif node.dtype.name in ("int64", "int32", "bool"):
            values = _each(self._truth if node.dtype == "bool" else self._truncated, values)
            tensor = ops.size_tensor(values.reshape(-1).tolist(), values.shape)
            node = folding.folded(ops.convert(tensor, node.dtype))
        else:
            return node
        self._known[node] = values
        return node

    def _compute(self, node: Node, inputs: list[Any]) -> Any:
        match node.op:
            case "sizes":
                return np.array(node["values"], object).reshape(node["shape"])
            case "reshape":
                return inputs[0].reshape(node["shape"])
            case "permute":
                return inputs[0].transpose(node["axes"])
            case "broadcast":
                return np.broadcast_to(inputs[0], node["shape"])
            case "concat":
                return np.concatenate(inputs, node["axis"])
            case "slice" if isinstance(node["start"], int):
                chosen = node["start"] + node["step"] * np.arange(node["count"])
                return inputs[0].take(chosen, node["axis"])
            case "gather" if node.x.is_constant:
                return inputs[1].take(node.x.data, node["axis"])
            case "reduce" if node["kind"] in ("sum", "min", "max"):
                op = "add" if node["kind"] == "sum" else node["kind"]
                combine = np.frompyfunc(lambda a, b: self._apply(op, a, b), 2, 1)
                return reduce(
                    lambda x, axis: combine.reduce(x, axis, keepdims=True), node["axes"], inputs[0]
                )
            case "elementwise":
                is_whole = not node.dtype.is_float
                return _each(lambda *x: self._run(node["expression"], x, is_whole), *inputs)
        raise _Unknown

    def _run(self, expression: Expression, inputs: tuple[Any, ...], is_whole: bool) -> Any:
        results: list[Any] = []
        for op, args, parameters in expression.instructions:
            if op == "input":
                results.append(inputs[int(parameters[0])])
            elif not args:
                results.append(parameters[0])
            elif op == "clip" or (op == "relu" and not any(parameters)):
                results.append(self._clipped(results[args[0]], *parameters))
            else:
                results.append(self._apply(op, *(results[arg] for arg in args)))
        if is_whole and isinstance(results[-1], float):
            raise _Unknown
        return results[-1]

    def _clipped(self, value: Any, low: float, high: float = math.inf) -> Any:
        value = value if low == -math.inf else self._apply("max", value, float(low))
        return value if high == math.inf else self._apply("min", value, float(high))

    def _apply(self, op: str, *args: Any) -> Any:
        if op == "where":
            return self._choose(self._truth(args[0]), *args[1:])
        ratios = [ratio for arg in args if (ratio := as_ratio(arg))]
        if len(ratios) < len(args):
            raise _Unknown
        is_float = any(isinstance(arg, float | Ratio) for arg in args)
        x = ratios[0]
        if op in ("floor", "ceil"):
            whole = x.over // x.under if op == "floor" else -(-x.over // x.under)
            return Ratio(whole) if is_float else whole
        if not all(ratio.is_exact for ratio in ratios):
            raise _Unknown
        if op == "logical_not":
            return 1 - self._truth(x.over)
        if op in ("neg", "abs"):
            over = -x.over if op == "neg" else self.larger(x.over, -x.over)
            return Ratio(over, x.under) if is_float else over
        if len(ratios) != 2:
            raise _Unknown
        y = ratios[1]
        return self._binary(
            op, _Pair(x.over * y.under, y.over * x.under, x.under * y.under), is_float
        )

    def _binary(self, op: str, pair: _Pair, is_float: bool) -> Any:
        a, b, under = pair
        if op == "div" and sizes.at_least(b, 1):
            return Ratio(a, b)
        if op in ("lt", "gt", "le", "ge"):
            low, high = (a, b) if op in ("lt", "le") else (b, a)
            return self._is_at_least(high - int(op in ("lt", "gt")), low)
        if op in ("eq", "ne"):
            differs = self._truth(a - b)
            return differs if op == "ne" else 1 - differs
        results: dict[str, Callable[[], Size]] = {
            "add": lambda: a + b,
            "sub": lambda: a - b,
            "mul": lambda: a * b,
            "max": lambda: self.larger(a, b),
            "min": lambda: self.smaller(a, b),
        }
        if b != 0:
            results |= {"mod": lambda: a % b, "floor_div": lambda: a // b * under}
        if op not in results:
            raise _Unknown
        return (
            Ratio(results[op](), under * (under if op == "mul" else 1))
            if is_float
            else results[op]()
        )

    def _choose(self, condition: Size, a: Any, b: Any) -> Any:
        if isinstance(condition, int):
            return a if condition else b
        if isinstance(a, float | Ratio) or isinstance(b, float | Ratio):
            raise _Unknown
        return b + condition * (a - b)

    def _truncated(self, value: Any) -> Any:
        if not isinstance(value, Ratio):
            return value
        if value.under == 1 or sizes.at_least(value.over, 0):
            return value.over // value.under
        above, below = sizes.maximum(value.over, 0), sizes.maximum(-value.over, 0)
        return above // value.under - below // value.under

    def _truth(self, value: Any) -> Size:
        """1 or 0."""
        if isinstance(value, int | float):
            return int(value != 0)
        size = value.over if isinstance(value, Ratio) else value
        if self._is_certain(size, 1) or self._is_certain(-1, size):
            return 1
        return sizes.minimum(sizes.maximum(size, -size), 1)

    def _is_at_least(self, a: Size, b: Size) -> Size:
        if self._is_certain(a, b):
            return 1
        return 0 if self._is_certain(b - 1, a) else sizes.minimum(sizes.maximum(a - b + 1, 0), 1)

    def larger(self, a: Size, b: Size) -> Size:
        return a if self._is_certain(a, b) else b if self._is_certain(b, a) else sizes.maximum(a, b)

    def smaller(self, a: Size, b: Size) -> Size:
        return b if self._is_certain(a, b) else a if self._is_certain(b, a) else sizes.minimum(a, b)

    def _is_certain(self, a: Size, b: Size) -> bool:
        """Whether a >= b. That takes open sizes to be at least 1, so an empty input may not fit."""
        if not sizes.at_least(a, b):
            return False
        names = sizes.symbols(a - b)
        if any(sizes.evaluate(a - b, {n: int(n != empty) for n in names}) < 0 for empty in names):
            self.require(a - b, "its shape arithmetic needs inputs that are not empty")
        return True


def _each(function: Callable[..., Any], *arrays: Any) -> NDArray[Any]:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)
