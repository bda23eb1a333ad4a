"""The arguments that a captured graph is right for, and the form of what it returns."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch.internals import keystr, tree_leaves_with_path

CURE = "Quantise it with batches like these, or with any_size=True if only sizes differ."
OTHER_KEYWORDS = "**"  # In `defaults`, it stands for all that **kwargs takes.


def by_path(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each leaf under a name such as x['image'], so that the order of a dict does not matter."""
    if all(isinstance(value, Tensor) for value in arguments.values()):
        return arguments
    return {
        name + keystr(path): leaf
        for name, value in arguments.items()
        for path, leaf in tree_leaves_with_path(value)
    }


def key_orders(arguments: Mapping[str, Any], named: Collection[str]) -> dict[str, list[str]]:
    """The keys of each dict that has several, by its path. **kwargs is such a dict too."""
    keys: dict[str, dict[str, None]] = {}
    for name, value in arguments.items():
        if name not in named:
            keys.setdefault("the keyword arguments", {})[name] = None
        for path, _ in tree_leaves_with_path(value):
            for depth, step in enumerate(path):
                if hasattr(step, "key"):
                    keys.setdefault(name + keystr(path[:depth]), {})[str(step.key)] = None
    return {path: list(own) for path, own in keys.items() if len(own) > 1}


def without_defaults(
    arguments: Mapping[str, Any], defaults: Mapping[str, Sequence[Any]]
) -> dict[str, Any]:
    """`defaults` has, for each name, the values that mean the same as leaving it out."""
    others = defaults.get(OTHER_KEYWORDS, ())
    return {
        name: value
        for name, value in arguments.items()
        if not any(_is_same(value, default) for default in defaults.get(name, others))
    }


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return type(a) is type(b) and a == b


class Signature(NamedTuple):
    """A pickle of a quantised model holds these fields by name."""

    positional: list[str]  # the parameters that take arguments by position
    defaults: dict[str, list[Any]]
    ignored: list[str]  # the parameters that `forward` never reads
    tensors: dict[str, torch.dtype]  # by path, in the order of the graph's inputs
    fixed: dict[str, Any]  # the other leaves, by path
    returned: Any  # what the model returns, with each leaf's place instead of the leaf
    # For each leaf: "tensor", "contiguous" or "squeezed" (it loses a first axis of size 1) with its
    # dtype, "number", or "fixed" with its value
    results: list[tuple[str, Any]]
    orders: dict[str, list[str]] | None = None  # the `key_orders` that the model depends on

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise dnn.ArgumentError(
                f"the model takes {', '.join(self.positional)}; got {len(args)} arguments."
            )
        # Unlike a union of dicts, a call refuses an argument that is given twice.
        return dict(**dict(zip(self.positional, args, strict=False)), **kwargs)

    def leaves(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        """By path, once they are seen to be the captured ones."""
        read = {name: value for name, value in arguments.items() if name not in self.ignored}
        found = by_path(given := without_defaults(read, self.defaults))
        if found.keys() != {*self.tensors, *self.fixed}:
            raise dnn.ArgumentError(
                f"the model was quantised with the arguments "
                f"{', '.join([*self.tensors, *self.fixed])}; got {', '.join(found) or 'none'}. "
                "Pass the same ones."
            )
        for path, leaf in found.items():
            if not isinstance(leaf, Tensor if path in self.tensors else Hashable):
                raise dnn.DTypeError(
                    f"a quantised model takes PyTorch tensors and plain values; got "
                    f"{type(leaf).__name__} for {path}. Convert it with torch.as_tensor."
                )
        for path, value in self.fixed.items():
            if isinstance(found[path], Tensor) or found[path] != value:
                raise dnn.ShapeError(
                    f"the model was quantised for {path} = {value!r}; got {found[path]!r}. Only "
                    "tensors may change between batches. If the model ignores it, leave it out."
                )
        for path, wanted in (self.orders or {}).items():
            if (keys := key_orders(given, self.defaults)[path]) != wanted:
                raise dnn.ArgumentError(
                    f"the model depends on the order of {path}, and was quantised for "
                    f"{', '.join(wanted)}; got {', '.join(keys)}. Keep that order."
                )
        return found

    def inputs(self, arguments: Mapping[str, Any], converted: torch.dtype | None) -> list[Tensor]:
        """The graph's inputs, once all but their sizes fit it. Floats may also be `converted`."""
        found = self.leaves(arguments)
        for path, dtype in self.tensors.items():
            if found[path].dtype != dtype:
                _check_conversion(path, found[path], dtype, converted)
        return [found[path] for path in self.tensors]


def _check_conversion(
    path: str, given: Tensor, traced: torch.dtype, converted: torch.dtype | None
) -> None:
    """The model may branch on a dtype. Only .half() and its like, and autocast, may change one."""
    kind = given.device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if not traced.is_floating_point or given.dtype not in (converted, autocast):
        raise dnn.DTypeError(
            f"the model was quantised for {path} of {traced}; got {given.dtype}. Convert {path}, "
            "or quantise the model with batches like this one."
        )
