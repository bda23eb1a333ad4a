"""A node that keeps its plans for as long as its weights stay the same.

The evaluator does not say which inputs are constants, and a feed may replace an initialiser. So
weights are recognised by their contents or, at no cost, by lying in memory that cannot be written.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

import plugdnn as dnn

Array = Any
MOST_PLANS = 16
_DTYPES = {"float16", "bfloat16", "float32", "float64", "int8", "uint8"}
_MOST_AXES = 5


class PlannedNode(OpRun):
    """`plans` has one for each shape of input seen, and is empty once weights have changed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.plans: dict[Hashable, dnn.Plan] = {}
        self._first_weights: list[Array] | None = None
        self.weights_vary = False

    def compute(
        self,
        function: dnn.Function,
        x: dnn.Tensor,
        weights: Sequence[Array],
        arguments: Callable[[], dict[str, Any]],
        traits: Hashable = None,
    ) -> Array:
        """`arguments` gives all but x, and may depend only on `weights`, `traits` and x's shape."""
        if not self._are_constant(weights):
            return _logical(function(x, **arguments()))
        # A plan takes any batch, but its tiles suit only batches of about the planned size.
        batch = x.shape[0] if function is dnn.matmul else x.shape[0].bit_length()
        key = batch, x.shape[1:], x.dtype.name, traits
        if (plan := self.plans.get(key)) is None:
            if len(self.plans) >= MOST_PLANS:
                self.plans = {}
            given = arguments()
            spec = dnn.Spec(x.shape, x.dtype, given.get("out_layout", x.layout))
            plan = self.plans[key] = function.plan(spec, **given)
        return _logical(plan(x))

    def _are_constant(self, weights: Sequence[Array]) -> bool:
        if self._first_weights is None:
            self._first_weights = [
                w if w is None or _is_frozen(w) else np.array(w) for w in weights
            ]
        elif not self.weights_vary and not all(map(_is_same, self._first_weights, weights)):
            self.weights_vary, self._first_weights, self.plans = True, [], {}
        return not self.weights_vary

    def leave_to_onnx(self, *inputs: Array, **attributes: Any) -> Any:
        own = load_op("", self.op_type, self.run_params["opsets"][""])
        node = own(self.onnx_node, self.run_params)
        return node._run(*inputs, **{name: attributes[name] for name in node.attributes_names_})


def is_supported(x: Array, w: Array) -> bool:
    """ONNX also allows wide integers, float8, sums of no terms and any number of axes."""
    is_sized = w.size and 0 not in x.shape[1:] and max(x.ndim, w.ndim) <= _MOST_AXES
    return bool(is_sized) and {x.dtype.name, w.dtype.name} <= _DTYPES


def _is_frozen(array: Array) -> bool:
    """An initialiser is usually a view of the bytes that were read from the file."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return isinstance(array, bytes)


def _is_same(a: Array, b: Array) -> bool:
    if a is b or a is None or b is None:
        return a is b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):  # another view of frozen bytes
        return True
    return np.array_equal(a.view(bits := f"u{a.itemsize}"), b.view(bits))


def _logical(y: dnn.Tensor) -> Array:
    """A view, so that channels stay last in memory on their way to the next convolution."""
    return y.array.transpose(np.argsort(y.layout.order))
