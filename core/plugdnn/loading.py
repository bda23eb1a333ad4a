"""dnn.load, which is above both the model file and the ONNX importer."""

from __future__ import annotations

import os
from pathlib import Path

from plugdnn import ArgumentError
from plugdnn.backend import printable
from plugdnn.graph import file
from plugdnn.graph.model import Model


def load(path: str | os.PathLike[str], device: object = "cpu", dtype: object = None) -> Model:
    """A model from a file that `Model.save` wrote. `dtype` is that of its float parts."""
    source = Path(path).expanduser()
    if not source.is_file():
        raise ArgumentError(f"there is no model file {printable(str(source))}.")
    try:
        model = Model.decode(file.read(source))
    except ArgumentError as error:
        raise ArgumentError(f"{printable(str(source))} cannot be loaded: {error}") from None
    return model.to(device, dtype)
