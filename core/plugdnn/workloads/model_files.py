"""A model file as a workload names it, with values for its open sizes."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from plugdnn import ArgumentError, ShapeError
from plugdnn.backend import printable

_SUFFIXES = (".onnx", ".safetensors")


class NoLayersError(ArgumentError):
    """A model has no convolution or matrix product."""


class ModelFile(NamedTuple):
    path: Path
    sizes: str = ""  # as in "height=224,width=224"

    @classmethod
    def named(cls, text: str) -> ModelFile | None:
        """From a path, or from one with sizes after it, as in bert.onnx:length=128."""
        name, sizes = os.path.expanduser(text.strip()), ""
        sized = re.fullmatch(rf"(.*?(?:{'|'.join(map(re.escape, _SUFFIXES))})):(.*)", name, re.I)
        if sized and not os.path.exists(name):
            name, sizes = sized.groups()
        is_model = name.lower().endswith(_SUFFIXES) and os.path.exists(name)
        return cls(Path(name), sizes) if is_model else None

    def values(
        self, open_sizes: Sequence[Iterable[Iterable[str]]], batch: int | None = None
    ) -> dict[str, int]:
        """`open_sizes` has the names in each axis of each input. A first axis is the batch."""
        axes = [
            (name, axis)
            for shape in open_sizes
            for axis, names in enumerate(shape)
            for name in names
        ]
        names, given = list(dict.fromkeys(name for name, _ in axes)), self._given()
        if strange := [name for name in given if name not in names]:
            raise ArgumentError(
                printable(
                    f"{self.path} has no open size {strange[0]!r}. It has: "
                    f"{', '.join(names) or 'none'}."
                )
            )
        batches = [name for name, axis in axes if axis == 0]
        values = dict.fromkeys(batches, 1) | given
        values |= dict.fromkeys(batches, batch) if batch is not None else {}
        if missing := [name for name in names if name not in values]:
            example = ",".join(f"{name}={given.get(name, 128)}" for name in (*given, *missing))
            raise ShapeError(
                printable(
                    f"{self.path} leaves {', '.join(missing)} open. Give sizes after its name, as "
                    f"in {shlex.quote(f'{self.path}:{example}')}"
                )
            )
        return values

    def _given(self) -> dict[str, int]:
        pairs = [part.rpartition("=") for part in self.sizes.split(",") if part.strip()]
        if not all(name.strip() and size.strip().isdecimal() for name, _, size in pairs):
            raise ArgumentError(
                f"{self.sizes!r} does not give sizes. Write them as in "
                "model.onnx:height=224,width=224."
            )
        return {name.strip(): int(size) for name, _, size in pairs}
