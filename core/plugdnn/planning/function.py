"""An operator as users call it: `dnn.conv(...)`, with its `.plan`, `.algos` and `.explain`."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from plugdnn.errors import ArgumentError
from plugdnn.operators.base import Operator
from plugdnn.operators.post_ops import Binary
from plugdnn.planning import listing, planner
from plugdnn.planning.binding import Binding
from plugdnn.planning.lookup import get_operator
from plugdnn.planning.options import current_options
from plugdnn.planning.plan import Plan
from plugdnn.planning.request import Request, parse_call, signature_of
from plugdnn.planning.selection import Selector
from plugdnn.tensors.tensor import GLANCES, Spec, find_glance

MOST_CALLS = 2048
_COMMON_HELP = (
    "It also takes out=, out_dtype=, out_layout=, workspace= and the options of dnn.options.\n"
    ".plan, .explain and .algos take the same arguments."
)
_SCALARS = frozenset({int, float, bool, str, type(None)})


class _Call(NamedTuple):
    names: list[str]  # of the tensors, in the order in which `_fingerprint` meets them
    binding: Binding
    profiled: bool


# Plain calls that look alike share a binding. It holds no data: weights are read on every call.
_calls: dict[Hashable, _Call] = {}


def _fingerprint(values: Iterable[Any], addresses: list[int]) -> tuple[Any, ...]:
    """A key for arguments, less their data. Adds the address of each tensor to `addresses`."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _SCALARS:
            key.append(value if kind is int or kind is str else (kind, value))  # 1 == 1.0 == True
        elif kind is tuple or kind is list:
            key.append((list, _fingerprint(value, addresses)))
        elif glance := GLANCES.get(kind) or find_glance(value):
            seen, address = glance(value)
            key.append(seen)
            addresses.append(address)
        elif kind is Binary:
            key.append((kind, value.name, _fingerprint((value.tensor,), addresses)))
        else:
            key.append((kind, value))
    return tuple(key)


class Function:
    def __init__(self, name: str) -> None:
        self.name = self.__name__ = name

    @cached_property
    def _operator(self) -> Operator:
        return get_operator(self.name)

    @property
    def __doc__(self) -> str:  # type: ignore[override]
        return f"{self.name}{self.__signature__}\n\n{self._operator.__doc__}\n\n{_COMMON_HELP}"

    @property
    def __signature__(self) -> inspect.Signature:
        signature = signature_of(self._operator)
        own = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return inspect.Signature(
            [*own, inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)]
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        addresses: list[int] = []
        out = kwargs.get("out")
        key: Hashable = (
            self.name,
            current_options.get().key,
            _fingerprint((*args, *kwargs.values()), addresses),
            out is kwargs.get("z"),
            *kwargs,
        )
        try:
            call = _calls.get(key)
        except TypeError:  # An argument that cannot be hashed is most likely an error to report.
            call = key = None
        if call is None:
            call = self._prepare(key, args, kwargs)
        names, binding, _ = call
        at = dict(zip(names, addresses))  # noqa: B905 (strict=True takes 0.2 us)
        at.pop("", None)
        return binding.run(at, out, kwargs.get("workspace"))

    def _prepare(self, key: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        request = self._request(args, kwargs)
        tensors = dict(request.tensors)
        if specs := [name for name, value in tensors.items() if isinstance(value, Spec)]:
            raise ArgumentError(
                f"{specs[0]} is a Spec, which has no data. Use {self.name}.plan(...)."
            )
        problem = request.problem(request.operands(tensors))
        if kwargs.get("workspace") is not None:
            tensors["workspace"] = kwargs["workspace"]
        step, _ = planner.build(request, problem)
        binding = Binding(step, problem, tensors, request.out_layout is not None)

        names: list[str] = []
        binaries = (name for name in request.tensors if name not in (*self._operator.inputs, "out"))
        positional = zip(signature_of(self._operator).parameters, args, strict=False)
        for name, value in (*positional, *kwargs.items()):
            found: list[int] = []
            _fingerprint((value,), found)
            if name == "post_ops":
                names += (next(binaries) for _ in found)
                continue
            names += [name if name in tensors else ""] * len(found)
            # The key leaves out an array's values, so it cannot stand for a stride or a shape.
            if (
                found
                and name not in tensors
                and not hasattr(request.parameters.get(name), "layout")
            ):
                key = None
        call = _Call(names, binding, request.context.options.strategy == "profile")
        if key is not None:
            if len(_calls) >= MOST_CALLS:
                _calls.clear()
            _calls[key] = call
        return call

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        request = parse_call(self._operator, args, kwargs)
        planner.refuse_during_capture(request)
        if request.context.options.strategy == "profile":  # It may outdate untuned choices.
            for key, call in list(_calls.items()):
                if not call.profiled:
                    _calls.pop(key, None)
        return request

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Choose, compile and pack once. Weights and bias given as data are copied."""
        return Plan(self._request(args, kwargs))

    def explain(self, *args: Any, **kwargs: Any) -> listing.Explanation:
        """How `plan` would rank the algorithms for these arguments, and every objection."""
        request, operands = planner.plan_operands(parse_call(self._operator, args, kwargs))
        selector = Selector(request.context)
        return listing.explain(
            selector, selector.query(planner.nonempty(request.problem(operands)))
        )

    def algos(self, *args: Any, **kwargs: Any) -> list[listing.AlgorithmInfo]:
        """The algorithms that apply to these arguments, best first."""
        return [candidate.info for candidate in self.explain(*args, **kwargs).ranking]

    def __reduce__(self) -> tuple[type[Function], tuple[str]]:
        return Function, (self.name,)

    def __repr__(self) -> str:
        return f"<plugdnn operator {self.name}>"


def operator(name: str) -> Function:
    """The operator of this name, built in or from a plugin."""
    return Function(get_operator(name).name)
