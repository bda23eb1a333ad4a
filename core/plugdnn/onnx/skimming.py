"""Parsing a model file without its large initialisers, which become external data in that file.

Protobuf would copy each weight three times on its way to an array. So this follows the wire format
down to the weights' bytes, and has protobuf parse all that lies between them.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from onnx import GraphProto, ModelProto, TensorProto

from plugdnn.onnx.tensors import DTYPES, IN_MODEL_FILE

_LARGE = 1 << 14  # bytes
_MOST_FIELDS = 200_000  # Python is slow, so protobuf gets whatever follows so many.
_VARINT, _DELIMITED = 0, 2  # the wire types of all that a model, a graph or most tensors hold


class _Span(NamedTuple):
    start: int
    stop: int


def parse(path: Path) -> ModelProto:
    model = ModelProto()
    with path.open("rb") as file:
        skimmer, whole = _Skimmer(file), _Span(0, file.seek(0, os.SEEK_END))
        for graph in skimmer.fields(model, whole, ModelProto.GRAPH_FIELD_NUMBER):
            for tensor in skimmer.fields(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
                skimmer.tensor(model.graph.initializer.add(), tensor)
    return model


class _Skimmer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._fields_left = file, _MOST_FIELDS

    def fields(self, message: Any, span: _Span, number: int) -> Iterator[_Span]:
        """The contents of the large fields with this number. The rest is merged in, in order."""
        merged = place = span.start
        while place < span.stop and self._fields_left > 0:
            self._fields_left -= 1
            self._file.seek(place)
            tag, value, start = self._varint(), self._varint(), self._file.tell()
            stop = start + value * (tag & 7 == _DELIMITED)
            if min(tag, value) < 0 or tag & 7 not in (_VARINT, _DELIMITED) or stop > span.stop:
                break  # Protobuf reads it, or says what is wrong.
            if tag >> 3 == number and stop - start >= _LARGE:
                message.MergeFromString(self._read(_Span(merged, place)))
                yield _Span(start, stop)
                merged = stop
            place = stop
        message.MergeFromString(self._read(_Span(merged, span.stop)))

    def tensor(self, tensor: TensorProto, span: _Span) -> None:
        found = list(self.fields(tensor, span, TensorProto.RAW_DATA_FIELD_NUMBER))
        if not found:
            return
        (start, stop), dtype = found[-1], DTYPES.get(tensor.data_type)
        is_plain = not any(map(tensor.HasField, ("raw_data", "segment"))) and (
            tensor.data_location == TensorProto.DEFAULT
        )
        if is_plain and dtype and math.prod(tensor.dims) * dtype.bits == 8 * (stop - start):
            tensor.data_location = TensorProto.EXTERNAL
            del tensor.external_data[:]
            tensor.external_data.add(key=IN_MODEL_FILE)
            tensor.external_data.add(key="offset", value=str(start))
        else:
            tensor.ParseFromString(self._read(span))

    def _varint(self) -> int:
        """-1 if it does not end."""
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return value
        return -1

    def _read(self, span: _Span) -> bytes:
        self._file.seek(span.start)
        return self._file.read(span.stop - span.start)
