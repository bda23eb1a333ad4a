"""Tracing and running a user's model, and leaving it as it was.

A copy would not do: its hooks and closures would go on reading and writing the original.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

_HOLDERS = dict, list, deque, set, CellType
_Items = list[tuple[Any, Any]]


@contextmanager
def preserved(model: nn.Module) -> Iterator[list[Any]]:
    """Meanwhile it is in eval mode, and holds copies of its tensors. Gives what holds its state."""
    modules = {module: module.training for module in model.modules()}
    own = _reached([model], _parts)
    # A hook's or a cache's attributes count too. Objects beyond them may be a whole data set.
    helpers = (each for each in own if not isinstance(each, type | ModuleType | Tensor))
    everything = _reached([*own, *(getattr(each, "__dict__", None) for each in helpers)], _contents)
    holders = [each for each in everything if isinstance(each, _HOLDERS)]
    before = Snapshot(holders)
    try:
        _copy_tensors(each for each in own if isinstance(each, dict | list | CellType))
        model.eval()
        yield holders
    finally:
        for module, training in modules.items():
            module.training = training
        before.restore()


class Snapshot:
    """The objects that some dicts, lists, sets and closure cells hold at one moment."""

    def __init__(self, holders: list[Any]) -> None:
        self._items = [(holder, _items(holder)) for holder in holders]

    def restore(self) -> None:
        for holder, items in self._changed():
            _put_back(holder, items)

    def changed_names(self) -> list[str]:
        """The attributes and keys that have other values now, or whose lists or sets do."""
        keys = {id(value): key for _, items in self._items for key, value in items}
        names = []
        for holder, items in self._changed():
            differences = set(_identities(_items(holder))) - set(_identities(items))
            names += (
                [key for key, _ in differences]
                if isinstance(holder, dict)
                else [keys.get(id(holder))]
            )
        return sorted({name for name in names if isinstance(name, str)})

    def advance_numbers(self, times: int) -> list[str]:
        """Moves each number that has changed as far again, so many times, and names them."""
        names = []
        for holder, items in self._changed():
            before, now = dict(items), dict(_items(holder))
            for key, value in now.items():
                if {type(value), type(before.get(key))} <= {int, float} and value != before[key]:
                    now[key] = value + (value - before[key]) * times
                    names.append(key if isinstance(key, str) else "a counter")
            _put_back(holder, list(now.items()))
        return names

    def _changed(self) -> list[tuple[Any, _Items]]:
        return [
            (holder, items)
            for holder, items in self._items
            if _identities(_items(holder)) != _identities(items)
        ]


def frozen_copy(tensor: Tensor, copies: dict[int, Any] | None = None) -> Tensor:
    # deepcopy refuses computed tensors, as pruning and the older weight_norm leave.
    source = tensor.detach() if tensor.grad_fn else tensor
    return copy.deepcopy(source, copies).requires_grad_(False)


def _copy_tensors(holders: Iterable[Any]) -> None:
    copies: dict[int, Any] = {}
    for holder in holders:
        for key, value in _items(holder):
            if isinstance(value, Tensor) and isinstance(holder, CellType):
                holder.cell_contents = frozen_copy(value, copies)
            elif isinstance(value, Tensor):
                holder[key] = frozen_copy(value, copies)


def _reached(roots: Iterable[Any], within: Callable[[Any], Iterable[Any]]) -> list[Any]:
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        if id(each := pending.pop()) not in seen:
            seen[id(each)] = each
            pending += within(each)
    return list(seen.values())


def _contents(value: Any) -> Iterable[Any]:
    return (each for _, each in _items(value)) if isinstance(value, (*_HOLDERS, tuple)) else ()


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, nn.Module):
        return [vars(value)]
    if isinstance(value, FunctionType):
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    return _contents(value)


def _items(holder: Any) -> _Items:
    if isinstance(holder, CellType):
        return [(0, holder.cell_contents)] if holder != CellType() else []
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _identities(items: _Items) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in items]


def _put_back(holder: Any, items: _Items) -> None:
    values = [value for _, value in items]
    if isinstance(holder, CellType):
        holder.cell_contents = values[0] if values else None
        return
    holder.clear()
    if isinstance(holder, dict):
        for key, value in items:  # Some kinds, such as Counter, give `update` another meaning.
            holder[key] = value
    else:
        (holder.update if isinstance(holder, set) else holder.extend)(values)
