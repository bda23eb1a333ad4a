"""Running a model on real tensors, and noting how it computes each one.

Two runs that compute their results in the same way are alike for all values. Comparing the values
themselves would show that only for one sample, which may be a lucky one.
"""

from __future__ import annotations

from collections.abc import Hashable
from itertools import chain, count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from plugdnn.torch.capture.signature import by_path
from plugdnn.torch.internals import tree_leaves, tree_map_only

_PLAIN_VALUES = int, float, complex, str, torch.dtype, torch.device, torch.memory_format
_ASSIGNMENTS = {"__setitem__", "__set__"} | {
    f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "and", "or")
}
# These take only the sizes, dtype or device of their second tensor.
_SHAPED_BY_ANOTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


class Expression(NamedTuple):
    """Equal expressions have one number."""

    number: int
    reads_input: bool


class Run(NamedTuple):
    results: Any
    expressions: list[Hashable]  # of the results, and of what was written to buffers
    steps: list[list[Any]]  # each function's name and arguments, with tensors by their origin
    written: set[str]  # the parameters and buffers that changed in place, by name


class Recorder(TorchFunctionMode):
    """Parameters and buffers start each run afresh, since a graph can carry their state itself."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model, self._fresh = model, count()
        self._own: dict[str, Tensor] = dict(chain(model.named_parameters(), model.named_buffers()))
        self._numbers: dict[Hashable, int] = {}
        self._values: Any = WeakIdKeyDictionary()
        self._writes: Any = WeakIdKeyDictionary()
        self._outside: list[tuple[Tensor, Expression]] = []

    def run(self, arguments: dict[str, Any]) -> Run:
        arguments = tree_map_only(Tensor, torch.clone, arguments)
        self._start({p: leaf for p, leaf in by_path(arguments).items() if isinstance(leaf, Tensor)})
        same_draws = torch.random.fork_rng(devices=[])
        with torch.no_grad(), same_draws, torch.compiler.set_stance("force_eager"), self:
            results = tree_leaves(self._model(arguments), is_leaf=is_cache)
        writes = {name: self._writes.get(_memory(tensor)) for name, tensor in self._own.items()}
        expressions = [*map(self._described, results), *writes.values()]
        return Run(results, expressions, self._steps, {name for name in writes if writes[name]})

    def _start(self, inputs: dict[str, Tensor]) -> None:
        for known in self._values, self._writes:
            for key, expression in list(known.items()):
                if expression.reads_input:  # It is left over from an earlier call's input.
                    known[key] = Expression(next(self._fresh), False)
        self._steps: list[list[Any]] = []
        self._origins: Any = WeakIdKeyDictionary()
        self._earlier_outside = list(self._outside)
        for name, tensor in self._own.items():
            self._values[tensor], self._origins[tensor] = self._expression(name, False), name
            self._writes.pop(_memory(tensor), None)
        for path, tensor in inputs.items():
            origin = self._origins[tensor] = f"input {path}"
            self._values[tensor] = self._expression(origin, True)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", type(func).__name__)
        changed = _changed_in_place(name, args, kwargs)
        leaves = _leaves((args, kwargs))
        made = [
            each
            for each in tree_leaves(result)
            if isinstance(each, Tensor) and not any(each is leaf for leaf in leaves)
        ]
        if changed or made:
            self._note(name, _read(name, leaves), made, changed)
        return result

    def _note(self, name: str, leaves: list[Any], made: list[Tensor], changed: list[Any]) -> None:
        parts = tuple(map(self._described, leaves))
        reads_input = any(part.reads_input for part in parts if isinstance(part, Expression))
        for tensor in changed:
            self._writes[_memory(tensor)] = self._expression((name, parts), reads_input)
        for place, tensor in enumerate(made):
            self._values[tensor] = self._expression((name, parts, place), reads_input)
            self._origins[tensor] = f"result {place} of step {len(self._steps)}"
        arguments = (self._origins.get(x) if isinstance(x, Tensor) else _plain(x) for x in leaves)
        self._steps.append([name, *arguments])

    def _described(self, value: Any) -> Hashable:
        if not isinstance(value, Tensor):
            return repr(_plain(value))  # Unlike the value, this tells 1 from 1.0, and NaN is NaN.
        if value not in self._values:
            self._values[value] = self._from_outside(value)
        own: Expression = self._values[value]
        if (write := self._writes.get(_memory(value))) is None:
            return own
        return self._expression((own, write), own.reads_input or write.reads_input)

    def _from_outside(self, tensor: Tensor) -> Expression:
        """NumPy, TorchScript and extensions make tensors unseen. Only their values can tell."""
        for earlier, expression in self._earlier_outside:
            if is_close(tensor, earlier):
                return expression
        self._outside.append((tensor, expression := Expression(next(self._fresh), False)))
        return expression

    def _expression(self, key: Hashable, reads_input: bool) -> Expression:
        return Expression(self._numbers.setdefault(key, next(self._fresh)), reads_input)


def is_cache(value: Any) -> bool:
    """Whether it is a transformer's cache of keys and values."""
    return any(kind.__name__.endswith("Cache") for kind in type(value).__mro__)


def is_close(actual: Any, expected: Any) -> bool:
    """As close as two orders of summing would leave them, however small the values are."""
    if not isinstance(actual, Tensor) or not isinstance(expected, Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    if len({(each.shape, each.dtype, each.device) for each in (actual, expected)}) > 1:
        return False
    actual, expected = actual.to_dense(), expected.to_dense()
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    peak = float(expected.nan_to_num(0, 0, 0).abs().max())
    tolerance = max(8 * torch.finfo(expected.dtype).eps, 1e-3) * peak
    return torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def _leaves(value: Any) -> list[Any]:
    found = []
    for leaf in tree_leaves(value):
        found += [leaf.start, leaf.stop, leaf.step] if isinstance(leaf, slice) else [leaf]
    return found


def _read(name: str, leaves: list[Any]) -> list[Any]:
    """The arguments, less a tensor that is there only as a pattern for the result."""
    if name in _SHAPED_BY_ANOTHER:
        return [leaves[0], *(leaf for leaf in leaves[1:] if not isinstance(leaf, Tensor))]
    return leaves[1:] if name.startswith("new_") or name.endswith("_like") else leaves


def _changed_in_place(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    name = name.partition(".")[0]  # An operator's name may end in its overload's.
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    changes_first = is_in_place or name in _ASSIGNMENTS or kwargs.get("inplace")
    targets = tree_leaves(args[:1] if changes_first else kwargs.get("out"))
    return [target for target in targets if isinstance(target, Tensor)]


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        return value.tolist()
    return value if isinstance(value, _PLAIN_VALUES) else type(value).__name__


def _memory(tensor: Tensor) -> Any:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor
