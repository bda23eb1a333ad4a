"""The arguments that a captured graph is right for. The model may branch on their sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch import Tensor

import plugdnn as dnn
from plugdnn.torch.internals import keystr, tree_leaves_with_path

CURE = "Quantise it with batches like these, or with any_size=True if only sizes differ."
_MOST_REMEMBERED = 1024


def by_path(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each leaf under a name such as x['image'], so that the order of a dict does not matter."""
    if all(isinstance(value, Tensor) for value in arguments.values()):
        return arguments
    return {
        name + keystr(path): leaf
        for name, value in arguments.items()
        for path, leaf in tree_leaves_with_path(value)
    }


def without_defaults(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in arguments.items()
        if not (
            name in defaults and type(value) is type(defaults[name]) and value == defaults[name]
        )
    }


class Signature:
    """Each leaf of an argument is a fixed value, or a tensor's shape in numbers and symbols."""

    _dtypes: Mapping[str, torch.dtype] = {}  # Release 0.1 did not store them.

    def __init__(
        self, traced: Mapping[str, Any], ranges: Mapping[Any, Any], defaults: Mapping[str, Any]
    ) -> None:
        """`traced` is `by_path`, in the order of the graph's inputs."""
        self._patterns = {path: _pattern(leaf) for path, leaf in traced.items()}
        self._ranges = {s: (float(r.lower), float(r.upper)) for s, r in ranges.items()}
        self._dtypes = {path: t.dtype for path, t in traced.items() if isinstance(t, Tensor)}
        self._defaults = dict(defaults)
        self._accepted: set[tuple[Any, ...]] = set()

    @property
    def float_dtype(self) -> torch.dtype:
        return next((d for d in self._dtypes.values() if d.is_floating_point), torch.float32)

    def leaves(
        self, arguments: Mapping[str, Any], converted: torch.dtype | None = None
    ) -> list[Any]:
        """The graph's inputs, once they are seen to fit it. Floats may also be of `converted`."""
        found = by_path(without_defaults(arguments, self._defaults))
        if found.keys() != self._patterns.keys():
            raise dnn.ArgumentError(
                f"the model was quantised with the arguments {', '.join(self._patterns)}; got "
                f"{', '.join(found) or 'none'}. Pass the same ones."
            )
        leaves = [found[path] for path in self._patterns]
        given = tuple(map(_key, leaves))
        if given not in self._accepted:
            self._check(given)
            if len(self._accepted) < _MOST_REMEMBERED:
                self._accepted.add(given)
        for path, dtype in self._dtypes.items():
            if isinstance(leaf := found[path], Tensor) and leaf.dtype != dtype:
                _check_conversion(path, leaf, dtype, converted)
        return leaves

    def needs_two_samples(self) -> bool:
        return any(self._ranges.get(batch, (0, 0))[0] == 2 for batch in self._batch_sizes())

    def _batch_sizes(self) -> list[Any]:
        return [p[0] for p in self._patterns.values() if isinstance(p, tuple) and p]

    def admit_batch_of_one(self) -> None:
        for batch in self._batch_sizes():
            low, high = self._ranges.get(batch, (0, 0))
            if low == 2:
                self._ranges[batch] = 1, high

    def _check(self, given: tuple[Any, ...]) -> None:
        patterns = self._patterns.values()
        for (path, pattern), value in zip(self._patterns.items(), given, strict=True):
            if not isinstance(pattern, tuple) and value != pattern:
                raise dnn.ShapeError(
                    f"the model was quantised for {path} = {pattern!r}; got {value!r}. Only "
                    "tensors may change between batches. If the model ignores it, leave it out."
                )
        if list(map(_rank_or_value, given)) != list(
            map(_rank_or_value, patterns)
        ) or not self._sizes_fit(
            [
                pair
                for shape, pattern in zip(given, patterns, strict=True)
                if isinstance(pattern, tuple)
                for pair in zip(pattern, shape, strict=True)
            ]
        ):
            raise dnn.ShapeError(
                f"the model was quantised for {self}; got {', '.join(map(str, given))}. {CURE}"
            )

    def _sizes_fit(self, pairs: list[tuple[Any, int]]) -> bool:
        known = {wanted: size for wanted, size in pairs if wanted.is_Symbol}
        return all(wanted.xreplace(known) == size for wanted, size in pairs) and all(
            low <= known.get(symbol, low) <= high for symbol, (low, high) in self._ranges.items()
        )

    def __str__(self) -> str:
        shapes = [pattern for pattern in self._patterns.values() if isinstance(pattern, tuple)]
        symbols = dict.fromkeys(s for shape in shapes for n in shape for s in n.free_symbols)
        fixed = {
            s: sympy.Integer(int(low)) for s, (low, high) in self._ranges.items() if low == high
        }
        free = (symbol for symbol in symbols if symbol not in fixed)
        names = {symbol: sympy.Symbol(f"n{number}") for number, symbol in enumerate(free)}

        def written(pattern: Any) -> str:
            is_shape = isinstance(pattern, tuple)
            return str(
                tuple(size.xreplace(names | fixed) for size in pattern) if is_shape else pattern
            )

        parts = [f"{path} = {written(pattern)}" for path, pattern in self._patterns.items()]
        for symbol, name in names.items():
            low, high = self._ranges.get(symbol, (0, math.inf))
            parts += [f"{name} >= {low:.0f}"] * (low > 1)
            parts += [f"{name} <= {high:.0f}"] * (high < math.inf)
        return ", ".join(parts)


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


def _pattern(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    sizes: Any = value.shape
    return tuple(sympy.Integer(n) if isinstance(n, int) else n.node.expr for n in sizes)


def _key(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape)
    if not isinstance(leaf, Hashable):
        raise dnn.DTypeError(
            f"a quantised model takes PyTorch tensors and plain values; got {type(leaf).__name__}. "
            "Convert it with torch.as_tensor."
        )
    return leaf


def _rank_or_value(leaf: Any) -> Any:
    return ("axes", len(leaf)) if isinstance(leaf, tuple) else leaf
