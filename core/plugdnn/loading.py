"""dnn.load, which is above both the model file and the ONNX importer."""

from __future__ import annotations

import os
from pathlib import Path

from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import file
from plugdnn.graph.model import Model


def load(path: str | os.PathLike[str], device: object = "cpu", dtype: object = None) -> Model:
    """A model from an ONNX file, or one that `Model.save` wrote. `dtype` is its float parts'."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise ArgumentError(f"there is no model file {printable(str(source))}.")
    if not is_saved_model(source):
        from plugdnn.onnx.files import read_graph  # Saved models need no ONNX.

        model = Model.from_graph(read_graph(source), device, dtype)
        model.warn_of_fallbacks("ONNX's evaluator")
        return model
    try:
        model = Model.decode(file.read(source))
    except ArgumentError as error:
        raise ArgumentError(f"{printable(str(source))} cannot be loaded: {error}") from None
    return model.to(device, dtype)


def is_saved_model(path: Path) -> bool:
    """A safetensors file starts with the length of its header, in 8 bytes, and then JSON."""
    try:
        with path.open("rb") as opened:
            start = opened.read(9)
    except OSError as error:
        raise ArgumentError(printable(f"{path} cannot be read: {error.strerror}.")) from None
    return start[5:] == b"\0\0\0{" or (path.suffix == ".safetensors" and start[:1] != b"\x08")
