"""Seeded random ONNX models, which ONNX Runtime runs node by node while they grow."""

import math
import random

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from onnx_support import runtime_nodes  # noqa: F401 (it adds to the draws)
from onnx_support.random_nodes import DRAWS

DTYPES = ["float32"] * 8 + [
    "float16",
    "float64",
    "int64",
    "int64",
    "int32",
    "uint8",
    "int8",
    "bool",
]
_MOST_VALUES = 20_000


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


class Value(str):
    """A name, with its values at the sizes that the model grows at."""

    array: np.ndarray
    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


class RandomModel(random.Random):
    def __init__(self, seed, length, draws=DRAWS):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.choice([11, 12, 13, 17, 18, 19, 20, 21, 22, 23])
        self.nodes, self.constants, self.values = [], [], []
        shape = [self.choice([1, 2, 3, 4, 5, 6, 8]) for _ in range(self.choice([1, 2, 3, 4, 4, 5]))]
        self.x = self._value(self.array(shape, self.choice(DTYPES)), "x")
        share = self.choice([0, 0.5, 1])
        self.dims = [f"d{i}" if self.random() < share else n for i, n in enumerate(shape)]
        self.results = [self.x]
        for _ in range(20 * length):
            if len(self.results) <= length:
                self._grow(self.choice(draws))

    def _grow(self, draw):
        counts = len(self.nodes), len(self.constants)
        try:
            y = draw(self, self.choice(self.results[-2:] + self.results[-1:]))
            if y.rank <= 6 and y.array.size <= _MOST_VALUES:
                self.results.append(y)
                return
        except Exception:  # The draw does not fit this tensor, or this opset.
            pass
        del self.nodes[counts[0] :], self.constants[counts[1] :]

    def _value(self, array, name=None):
        value = Value(name or f"t{len(self.values)}")
        value.array = array
        self.values.append(value)
        return value

    def array(self, shape, dtype):
        """Floats are quarters, so that most sums are exact and ties are common."""
        levels = self.numbers.integers(-12, 13, shape)
        if np.dtype(dtype).kind == "f":
            return np.asarray(levels / 4, dtype)
        return np.asarray(levels > 0 if dtype == "bool" else levels * 9).astype(dtype)

    def constant(self, values, dtype=None):
        value = self._value(np.asarray(values, dtype))
        self.constants.append(numpy_helper.from_array(value.array, value))
        return value

    def ints(self, values):
        return self.constant(values, np.int64)

    def like(self, x, shape):
        return self.constant(self.array(shape, x.dtype))

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank):
        axes = self.sample(range(rank), self.randint(1, rank))
        return [axis - rank * self.randrange(2) for axis in axes]

    def maybe(self, value):
        return self.choice([value, None])

    def node(self, operator, *inputs, outputs=1, **attributes):
        """Gives one of its outputs."""
        made = self.unseen(operator, *inputs, outputs=outputs, **attributes)
        # A node whose result Python cannot hold runs along with its reader.
        nodes = [each.source for each in inputs if each and each.array is None] + self.nodes[-1:]
        read = {name for node in nodes for name in node.input}
        constants = [each for each in self.constants if each.name in read]
        read -= {each.name for each in constants}
        given = {
            each: each.array for each in self.values if each in read and each.array is not None
        }
        fed = [_info(each, each.shape) for each in given]
        results = session_of(self._model(nodes, fed, made, constants)).run(None, given)
        for value, result in zip(made, results, strict=True):
            value.array = result
        return self.choice(made)

    def unseen(self, operator, *inputs, outputs=1, **attributes):
        """Its outputs, without their values."""
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        made = [self._value(None) for _ in range(outputs)]
        domain, _, name = operator.rpartition(".")
        node = helper.make_node(name, [i or "" for i in inputs], made, domain=domain, **attributes)
        self.nodes.append(node)
        made[0].source = node
        return made

    def _model(self, nodes, inputs, outputs, constants):
        outputs = map(helper.make_empty_tensor_value_info, outputs)
        graph = helper.make_graph(nodes, "g", inputs, list(outputs), constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def proto(self) -> onnx.ModelProto:
        read = {name for node in self.nodes for name in node.input}
        read -= {self.results[-1]}
        outputs = [each for each in dict.fromkeys(self.results[1:]) if each not in read]
        return self._model(self.nodes, [_info(self.x, self.dims)], outputs, self.constants)

    def inputs(self, sizes=(1, 2, 3, 7, 9)):
        """The one that it grew with, and others if it has open sizes."""
        yield self.x.array
        for _ in range(3 * any(isinstance(n, str) for n in self.dims)):
            pairs = zip(self.dims, self.x.shape, strict=True)
            shape = [self.choice([n, self.choice(sizes)]) if d != n else n for d, n in pairs]
            if math.prod(shape) <= _MOST_VALUES:
                yield self.array(shape, self.x.dtype)


def _info(value, shape):
    return helper.make_tensor_value_info(value, helper.np_dtype_to_tensor_dtype(value.dtype), shape)
