"""An operator as users call it: `dnn.conv(...)`, with its `.plan`, `.algos` and `.explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import Any

from plugdnn.caching import cached_property
from plugdnn.errors import ArgumentError
from plugdnn.extension.lookup import get_operator
from plugdnn.extension.options import get_options
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Operator
from plugdnn.runtime import traced
from plugdnn.runtime.call_cache import by_call_key, call_key, handle_miss, prepare, request_to_plan
from plugdnn.runtime.open_layouts import plan_operands
from plugdnn.runtime.plan import Plan
from plugdnn.runtime.request import parse_call, pose, signature_of
from plugdnn.selection import explanation
from plugdnn.selection.selector import nonempty
from plugdnn.tensors.arrays.jax import TracedError
from plugdnn.tuning.stored_choices import TunedSelector

_COMMON_HELP = (
    "It also takes out=, out_dtype=, out_layout=, workspace= and the options of dnn.options.\n"
    ".plan, .explain and .algos take the same arguments."
)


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
        # Most calls are like the latest one of their call key. That path is written out for speed.
        arrays: list[Any] = []
        out = workspace = None
        key: Hashable
        try:
            if kwargs:
                out, workspace = kwargs.get("out"), kwargs.get("workspace")
                seen = call_key((*args, *kwargs.values()), arrays)
                key = self, get_options().key, seen, out is kwargs.get("z"), *kwargs
            else:
                key = self, get_options().key, call_key(args, arrays)
            call = by_call_key.get(key)
        except (TypeError, RuntimeError):  # No hash or no shape: most likely an error to report.
            key = call = None
        if call is not None:
            pointers = {}
            for place, name, guard in call.guards:
                if not (address := guard(arrays[place])):
                    break
                if name:
                    pointers[name] = address
            else:
                return call.binding.run(pointers, out, workspace)
        try:
            call, pointers = handle_miss(self._operator, key, arrays, args, kwargs)
        except TracedError:
            return traced.plain_call(self._operator, args, kwargs)
        return call.binding.run(pointers, out, workspace)

    @delaying_fork()
    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """Choose, compile and pack once. Weights and bias given as data are copied."""
        return Plan(request_to_plan(self._operator, args, kwargs).within(kwargs.get("workspace")))

    @delaying_fork()
    def explain(self, *args: Any, **kwargs: Any) -> explanation.Explanation:
        """How `plan` would rank the algorithms for these arguments, and every objection."""
        request = parse_call(self._operator, args, kwargs).within(kwargs.get("workspace"))
        request, operands = plan_operands(request)
        selector = TunedSelector(request.context)
        return explanation.explain(selector, selector.query(nonempty(request.problem(operands))))

    def algos(self, *args: Any, **kwargs: Any) -> list[explanation.AlgorithmInfo]:
        """The algorithms that apply to these arguments, best first."""
        return [candidate.info for candidate in self.explain(*args, **kwargs).ranking]

    def __reduce__(self) -> tuple[Callable[[str], Function], tuple[str]]:
        return operator, (self.name,)

    def __repr__(self) -> str:
        return f"<plugdnn operator {self.name}>"


function_named = cache(Function)  # It loads no plugin until it is used.


def operator(name: str) -> Function:
    """The operator of this name, built in or from a plugin."""
    return function_named(get_operator(name).name)


def bind(operator: str, /, *args: Any, **kwargs: Any) -> Callable[[Mapping[str, int]], None]:
    """A plain call, settled but not run, for a front end that keeps track of its tensors itself.

    The result takes the address of each operand by name, "out" among them, and checks nothing.
    They must not overlap, and must have these arrays' shapes, strides, dtypes, device and
    addresses modulo 16. The stream and the workspace come from the first array's library.
    """
    if kwargs.get("out") is None or kwargs.get("workspace") is not None:
        raise ArgumentError("bind needs out=, and takes no workspace=.")
    return prepare(get_operator(operator), args, kwargs)[0].binding.launch


@delaying_fork()
def last_resort(operator: str, /, *args: Any, **kwargs: Any) -> str | None:
    """The slow last-resort kernel that would run this plain call, by name, or None if none would.

    It takes Specs too, and builds nothing. A front end can then leave the call to its framework.
    """
    problem, context = pose(operator, *args, **kwargs)
    selector = TunedSelector(context)
    algorithm = selector.require(selector.query(nonempty(problem))).innermost.algorithm
    return algorithm.name if algorithm.last_resort else None
