"""ONNX's tensors and types as ours, and the values that a name in a graph can stand for."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import plugdnn as dnn
from plugdnn import ArgumentError, DType
from plugdnn.backend import as_dtype, get_options
from plugdnn.graph import ops
from plugdnn.graph.ir import Node

BOOL = as_dtype("bool")
DTYPES: dict[int, DType] = {
    TensorProto.FLOAT: dnn.float32,
    TensorProto.FLOAT16: dnn.float16,
    TensorProto.BFLOAT16: dnn.bfloat16,
    TensorProto.DOUBLE: dnn.float64,
    TensorProto.INT8: dnn.int8,
    TensorProto.UINT8: dnn.uint8,
    TensorProto.INT32: dnn.int32,
    TensorProto.INT64: dnn.int64,
    TensorProto.BOOL: BOOL,
    TensorProto.FLOAT8E4M3FN: dnn.qfloat8_e4m3(1),
    TensorProto.FLOAT8E5M2: dnn.qfloat8_e5m2(1),
}
# By our name and by NumPy's, which differ for FP8.
CODES = {name: code for code, d in DTYPES.items() for name in (d.name, d.storage.name)}
# In a tensor's external data, this key stands in place of a location.
IN_MODEL_FILE = "plugdnn.in_model_file"


class MissingDataError(ArgumentError):
    """A model's external file is not there."""


@dataclass(frozen=True)
class Deferred:
    """A result that no node can hold, such as an int16 tensor or a sequence of unknown length.

    Whatever reads it falls back too, and runs `step` first.
    """

    step: ForeignStep
    output: int
    type: onnx.TypeProto


# A list is a sequence of tensors. An array is a constant whose type no node can hold.
Value: TypeAlias = Node | list[Node] | NDArray[Any] | Deferred


class ForeignStep:
    """A node for ONNX's evaluator, with the values of the names that it reads."""

    def __init__(
        self, node: onnx.NodeProto, opsets: Mapping[str, int], arguments: Mapping[str, Value]
    ) -> None:
        self.node, self.opsets, self.arguments = node, opsets, arguments


def as_value(array: NDArray[Any], name: str = "") -> Node | NDArray[Any]:
    return ops.constant(array, name=name) if array.dtype.name in CODES else array


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else "?"


def type_of(value: Value) -> onnx.TypeProto:
    """An open size is named by its formula."""
    if isinstance(value, Deferred):
        return value.type
    if isinstance(value, list):
        code = CODES[value[0].dtype.name] if value else TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(code, None))
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
        )
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return helper.make_tensor_type_proto(CODES[value.dtype.name], shape)


def single_node_model(
    node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto], opsets: Mapping[str, int]
) -> onnx.ModelProto:
    inputs = [helper.make_value_info(*each) for each in types.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    graph = helper.make_graph([node], "node", inputs, outputs)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid(*o) for o in opsets.items()])


class TensorReader:
    """Gives tensors' values. Their external data must lie in the folder of the model's file."""

    def __init__(self, model_file: Path | None = None) -> None:
        self._model_file = model_file

    def dense(self, tensor: TensorProto) -> NDArray[Any]:
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its shape is {tuple(tensor.dims)}")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self.external(tensor)
            return numpy_helper.to_array(tensor)
        except dnn.Error:
            raise
        except (OSError, ValueError, TypeError, KeyError, OverflowError, MemoryError) as error:
            raise ArgumentError(f"the tensor {tensor.name!r} cannot be read: {error}.") from None

    def all_dense(self, tensors: Sequence[TensorProto]) -> list[NDArray[Any]]:
        """Those that are in files are read side by side."""
        with ThreadPoolExecutor(get_options().resolved().threads) as pool:
            reads = [
                pool.submit(self.dense, each) if each.data_location == each.EXTERNAL else None
                for each in tensors
            ]
            pairs = zip(tensors, reads, strict=True)
            return [read.result() if read else self.dense(each) for each, read in pairs]

    def sparse(self, tensor: onnx.SparseTensorProto) -> NDArray[Any]:
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            array.reshape(-1)[indices] = values
        else:
            array[tuple(indices.T)] = values
        return array

    def external(self, tensor: TensorProto) -> NDArray[Any]:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        own = self._model_file if IN_MODEL_FILE in entries else None
        path = own or self._path(entries.get("location", ""), tensor.name)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        unpacked = math.prod(tensor.dims) * dtype.itemsize
        is_plain = tensor.data_type in DTYPES
        length = int(entries.get("length", unpacked if is_plain else size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ArgumentError(
                f"the tensor {tensor.name!r} takes {length} bytes from offset {offset} of {path}, "
                f"which has {size}. That file is truncated, or belongs to another model."
            )
        data = np.fromfile(path, np.uint8, length, offset=offset)
        if is_plain:
            return data.view(dtype).reshape(tuple(tensor.dims))
        inline = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return numpy_helper.to_array(inline)

    def _path(self, location: str, name: str) -> Path:
        if self._model_file is None:
            raise ArgumentError(
                f"the tensor {name!r} is in the external file {location!r}, which was not loaded. "
                "Give dnn.load the model's path."
            )
        path = self._model_file.parent / location
        # A download cache links a model and its data to files that lie side by side elsewhere.
        real = Path(os.path.realpath(path))
        is_linked_alike = path.is_symlink() and real.parent == self._model_file.resolve().parent
        if not real.is_relative_to(self._model_file.parent.resolve()) and not is_linked_alike:
            raise ArgumentError(
                f"the external data {location!r} of the tensor {name!r} is outside the model's "
                "folder. Save the model with its data beside it."
            )
        if not real.is_file():
            raise MissingDataError(
                f"the external data file {path} is missing. Copy it there, with the model."
            )
        return real
