"""Nodes for ONNX's reference evaluator, each of which runs as a Model of that one node.

The evaluator does not say which inputs are constants, and a feed may replace an initialiser. So
weights are recognised by their contents or, at no cost, by lying in memory that cannot be written.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import helper
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op

from plugdnn.graph import ops
from plugdnn.graph.sizes import Shape, symbol
from plugdnn.onnx.specialised import Feeds, Specialised, run
from plugdnn.onnx.tensors import CODES, Value, as_value, single_node_model, type_of

Array = Any
MOST_PLANS = 16


class NodePlan(Specialised):
    last_feeds: Feeds

    @property
    def steps(self) -> list[str]:
        """The algorithms of its latest run."""
        model = self.model_for(self.last_feeds)
        found = model.explain(*(self.last_feeds[name] for name in model.inputs))
        return [algorithm for step in found.steps for algorithm in step.algorithms]


class _Layer(OpRun):
    """`plans` has one for each kind of input seen."""

    data_inputs: ClassVar[tuple[int, ...]] = (0,)  # The others are usually constants.
    weight_input: ClassVar[int] = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.plans: dict[Hashable, NodePlan] = {}
        self._first_weights: dict[str, Array] | None = None

    def _run(self, *inputs: Array, **attributes: Any) -> Any:
        arrays = {str(i): np.asarray(each) for i, each in enumerate(inputs) if each is not None}
        if any(array.dtype.name not in CODES for array in arrays.values()):
            return self._leave_to_onnx(inputs, attributes)
        constants = self._constants(
            {n: a for n, a in arrays.items() if int(n) not in self.data_inputs}
        )
        feeds = {name: array for name, array in arrays.items() if name not in constants}
        shapes: dict[str, Shape] = {name: array.shape for name, array in feeds.items()}
        if constants and (inputs[self.weight_input].ndim == 2 or "Conv" in self.op_type):
            shapes["0"] = _with_open_rows(arrays["0"].shape, "Conv" in self.op_type)
        # Inside an ONNX function, attributes may differ from call to call.
        stated = {each.name: attributes[each.name] for each in self.onnx_node.attribute}
        key = *shapes.items(), *(array.dtype for array in feeds.values()), repr(stated)
        if (plan := self.plans.get(key)) is None:
            if len(self.plans) >= MOST_PLANS:
                self.plans = {}
            names = [str(i) * (each is not None) for i, each in enumerate(inputs)]
            node = helper.make_node(self.op_type, names, ["y"], self.onnx_node.name, **stated)
            plan = self.plans[key] = self._plan(node, arrays, shapes, constants)
        plan.last_feeds = feeds
        return (run(plan.model_for(feeds), feeds)["y"],)

    def _leave_to_onnx(self, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> Any:
        own = load_op("", self.op_type, self.run_params["opsets"][""])
        node = own(self.onnx_node, self.run_params)
        return node._run(*inputs, **{name: attributes[name] for name in node.attributes_names_})

    def _plan(
        self, node: Any, arrays: Feeds, shapes: Mapping[str, Shape], constants: Feeds
    ) -> NodePlan:
        given: dict[str, Value] = {name: as_value(array) for name, array in constants.items()}
        given |= {n: ops.graph_input(n, shape, arrays[n].dtype) for n, shape in shapes.items()}
        types = {name: type_of(array) for name, array in arrays.items()}
        return NodePlan(single_node_model(node, types, self.run_params["opsets"]), given=given)

    def _constants(self, weights: dict[str, Array]) -> Feeds:
        """The weights as they first came, or none once they have changed."""
        if self._first_weights is None:
            self._first_weights = {n: w if _is_frozen(w) else w.copy() for n, w in weights.items()}
        elif not all(_is_same(w, weights.get(name)) for name, w in self._first_weights.items()):
            self._first_weights, self.plans = {}, {}
        return self._first_weights


def _with_open_rows(shape: Sequence[int], is_image: bool) -> Shape:
    """So that one plan, and one copy of the packed weights, serves every batch and length."""
    count = 1 if is_image else len(shape) - 1
    return tuple(symbol(f"n{i}") if i < count and n > 1 else n for i, n in enumerate(shape))


def _is_frozen(array: Array) -> bool:
    """An initialiser is usually a view of the bytes that were read from the file."""
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return isinstance(array, bytes)


def _is_same(a: Array, b: Array) -> bool:
    if a is b or b is None:
        return a is b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides):  # another view of frozen bytes
        return True
    return np.array_equal(a.view(bits := f"u{a.itemsize}"), b.view(bits))


# The evaluator finds each by its name.
class Conv(_Layer):
    pass


class ConvTranspose(_Layer):
    pass


class Gemm(_Layer):
    pass


class MatMul(_Layer):
    pass


class ConvInteger(_Layer):
    data_inputs = (0, 2)


class MatMulInteger(ConvInteger):
    pass


class QLinearConv(_Layer):
    data_inputs, weight_input = (0, 1, 2), 3


class QLinearMatMul(QLinearConv):
    pass


OPS = [Conv, ConvInteger, QLinearConv, ConvTranspose, Gemm, MatMul, MatMulInteger, QLinearMatMul]
