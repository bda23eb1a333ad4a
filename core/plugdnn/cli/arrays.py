"""A model's inputs from .npy and .npz files, and its outputs to them."""

from __future__ import annotations

import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

import plugdnn as dnn
from plugdnn.backend import printable, replacing

Arrays = dict[str, NDArray[Any]]
_DAMAGED = (
    ValueError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def split_argument(argument: str) -> tuple[str, Path]:
    """`name=file`, or a file alone, whose name is then empty."""
    name, equals, file = argument.partition("=")
    if not equals or Path(argument).expanduser().exists():
        name, file = "", argument
    return name, Path(file).expanduser()


def read_feeds(model: dnn.Model, arguments: Sequence[str]) -> Arrays:
    """Each is x.npy for the next input, name=x.npy, or an .npz file of inputs by name."""
    named: list[tuple[str, NDArray[Any]]] = []
    for name, path in map(split_argument, arguments):
        arrays = _read(path)
        if name and len(arrays) != 1:
            raise dnn.ArgumentError(
                printable(f"{path} has {len(arrays)} arrays, and {name} is one.")
            )
        for key, array in arrays.items():
            is_unnamed = re.fullmatch(r"arr_\d+", key) and key not in model.inputs  # by np.savez
            named.append((name or ("" if is_unnamed else key), array))
    rest = (name for name in model.inputs if name not in dict(named))
    names = [name or next(rest, "one more") for name, _ in named]
    if sorted(names) != sorted(model.inputs):
        given = ", ".join(names) or "none"
        raise dnn.ArgumentError(
            printable(f"the model takes the inputs {', '.join(model.inputs)}; got {given}.")
        )
    pairs = zip(names, named, strict=True)
    return {name: _converted(array, model.inputs[name].dtype, name) for name, (_, array) in pairs}


def _read(path: Path) -> Arrays:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return {name: np.asarray(array) for name, array in loaded.items()}
    except _DAMAGED as error:
        cause = "it holds Python objects, or is no such file" if "pickle" in str(error) else error
        raise dnn.ArgumentError(
            printable(f"{path} cannot be read as .npy or .npz: {cause}. Write it with numpy.save.")
        ) from None


def _converted(array: NDArray[Any], dtype: dnn.DType, name: str) -> NDArray[Any]:
    """NumPy saves float64 and int64 unasked. Integers for floats may be pixels yet to be scaled."""
    if array.dtype.kind not in ("f" if dtype.is_float else "biu"):
        return array  # The model names the mismatch.
    with np.errstate(over="ignore"):
        converted = array.astype(dtype.unpacked, copy=False)
    is_kept = np.isinf(converted) == np.isinf(array) if dtype.is_float else converted == array
    if not is_kept.all():
        raise dnn.DTypeError(
            printable(f"the input {name} holds {array[~is_kept][0]}, but the model takes {dtype}.")
        )
    return converted


def write_results(results: Mapping[str, NDArray[Any]], path: Path) -> None:
    """One array to an .npy file, or all by name to any other. They lack bfloat16 and FP8."""
    arrays = {n: a if a.dtype.isbuiltin != 2 else a.astype("f4") for n, a in results.items()}
    with replacing(path) as file:
        if path.suffix.lower() == ".npy":
            (array,) = arrays.values()
            np.save(file, array, allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:  # np.savez would refuse an output named "file".
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
