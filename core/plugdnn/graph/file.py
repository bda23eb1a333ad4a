"""The model file: safetensors, with the graph as JSON in its metadata."""

from __future__ import annotations

import zlib
from pathlib import Path

import safetensors
import safetensors.numpy

import plugdnn as dnn
from plugdnn.backend import printable, replacing
from plugdnn.graph import document
from plugdnn.graph.document import Document


def write(content: Document, path: Path) -> None:
    """The file is written whole or not at all."""
    metadata = {"plugdnn": content.text, "crc32": _checksum(content)}
    data = safetensors.numpy.save(content.tensors, metadata)
    with replacing(path) as file:
        file.write(data)


def read(path: Path) -> Document:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "plugdnn" not in metadata:
                raise dnn.ArgumentError(
                    "it holds weights but no graph. Use a file that Model.save wrote."
                )
            document.check_version(metadata["plugdnn"])
            names = file.keys()
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                _ = dnn.bfloat16.unpacked  # NumPy knows it only after an import, which is slow.
            content = Document(metadata["plugdnn"], {name: file.get_tensor(name) for name in names})
    except dnn.Error:
        raise
    except (safetensors.SafetensorError, OSError, TypeError, ValueError, AttributeError) as error:
        raise dnn.ArgumentError(
            printable(f"it is truncated, or is no safetensors file: {error}.")
        ) from None
    if metadata.get("crc32") != _checksum(content):
        raise dnn.ArgumentError("its checksum does not match, so it is damaged. Get it again.")
    return content


def _checksum(content: Document) -> str:
    total = zlib.crc32(content.text.encode())
    for name in sorted(content.tensors):
        total = zlib.crc32(content.tensors[name].reshape(-1).view("u1").data, total)
    return f"{total:08x}"
