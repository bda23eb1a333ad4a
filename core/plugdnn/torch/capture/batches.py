"""Calibration batches, as data loaders give them, turned into the arguments of `forward`."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import IO, Any

import torch
from torch import Tensor, nn

import plugdnn as dnn
from plugdnn.torch.capture.parameters import defaults_of, unread_parameters
from plugdnn.torch.capture.signature import by_path, without_defaults
from plugdnn.torch.internals import tree_leaves, tree_map_only

_Parameter = inspect.Parameter


class Forward:
    """The parameters of a model's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        parameters = inspect.signature(model.forward).parameters.values()
        kinds = _Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD
        positional = [parameter for parameter in parameters if parameter.kind in kinds]
        self.positional = [parameter.name for parameter in positional]
        self.defaults, self.ignored = defaults_of(model), unread_parameters(model)
        self._required = [p.name for p in positional if p.default is p.empty]
        self._named = {p.name for p in parameters if p.kind is not _Parameter.VAR_POSITIONAL}
        self._takes_any = any(p.kind is _Parameter.VAR_KEYWORD for p in parameters)

    def batches(self, given: Any) -> Iterator[dict[str, Any]]:
        """Copies: a generator may reuse its buffer, and a model may change its input in place."""
        is_one = isinstance(given, Tensor | Mapping)
        if not is_one and not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
            raise dnn.ArgumentError(
                f"calibration_batches must be a list of batches or a data loader; got {given!r}."
            )
        is_empty = True
        for arguments in map(self._arguments, [given] if is_one else given):
            if any(leaf.numel() for leaf in _tensors_in(arguments)):
                is_empty = False
                yield tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), arguments)
        if is_empty:
            raise dnn.ArgumentError(
                "calibration_batches is empty. Give at least one batch of inputs."
            )

    def _arguments(self, batch: Any) -> dict[str, Any]:
        arguments = self._of_dict(batch) if isinstance(batch, Mapping) else self._of_values(batch)
        if missing := [name for name in self._required if name not in arguments]:
            raise dnn.ArgumentError(
                f"a calibration batch has no value for {', '.join(missing)}. Give a list of "
                f"batches, each a tuple ({', '.join(self._required)}) or a dict."
            )
        if not _tensors_in(arguments):
            raise dnn.ArgumentError(
                f"a calibration batch holds no PyTorch tensor; got {type(batch).__name__}. "
                "Convert it with torch.as_tensor."
            )
        # A graph takes its inputs in the order of a call.
        ordered = {name: arguments[name] for name in self.positional if name in arguments}
        read = {name: v for name, v in (ordered | arguments).items() if name not in self.ignored}
        return without_defaults(read, self.defaults)

    def split(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """By position where possible, since a model's hooks see no others."""
        rest = dict(arguments)
        return tuple(map(rest.pop, takewhile(rest.__contains__, self.positional))), rest

    def _of_dict(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Labels and file names are left out. A model may also take the dict whole."""
        if len(self._required) == 1 and self._named.isdisjoint(batch):
            return {self._required[0]: dict(batch)}
        return {key: value for key, value in batch.items() if self._takes_any or key in self._named}

    def _of_values(self, batch: Any) -> dict[str, Any]:
        if not self.positional:
            raise dnn.ArgumentError(
                "the model's forward names no positional parameter. Give each batch as a dict, or "
                "quantise the module that this one wraps."
            )
        # A data loader gives a list, whose labels must not land in an optional parameter.
        names = self._required if isinstance(batch, list) and self._required else self.positional
        values = batch if isinstance(batch, list | tuple) else [batch]
        return dict(zip(names, values, strict=False))


class SpooledBatches:
    """Batches whose tensors wait in a file. All their sizes must be known before the capture."""

    def __init__(
        self, batches: Iterable[dict[str, Any]], file: IO[bytes], device: torch.device | None
    ) -> None:
        self._file, self._device = file, device
        self._batches, sizes = [], set()
        for batch in batches:
            tensors = ((p, t) for p, t in by_path(batch).items() if isinstance(t, Tensor))
            sizes.add(frozenset((path, tensor.shape[1:]) for path, tensor in tensors))
            self._batches.append(tree_map_only(Tensor, self._write, batch))
        self.differ_in_size = len(sizes) > 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (tree_map_only(_Offset, self._read, batch) for batch in self._batches)

    def _write(self, tensor: Tensor) -> _Offset:
        offset = _Offset(self._file.tell())
        pickle.dump(tensor, self._file)
        return offset

    def _read(self, offset: _Offset) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file).to(self._device)


class _Offset(int):
    """Where a tensor lies in the file."""


def _tensors_in(arguments: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
