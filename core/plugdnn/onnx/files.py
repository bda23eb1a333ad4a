"""From an ONNX file to a graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import plugdnn as dnn
from plugdnn.backend import printable
from plugdnn.graph.ir import Graph
from plugdnn.onnx.importer import Importer
from plugdnn.onnx.reading import read_inlined
from plugdnn.onnx.tensors import TensorReader


def read_graph(path: Path) -> Graph:
    model = read_inlined(path)
    with naming(path):
        return Importer(model, TensorReader(path)).graph()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except dnn.Error as error:
        raise type(error)(f"{printable(str(path))} cannot be loaded: {error}") from None
