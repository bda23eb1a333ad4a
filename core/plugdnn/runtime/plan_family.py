"""One layer's plans for every size, for a front end that keeps track of its tensors itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from plugdnn.caching import LruCache
from plugdnn.extension.algorithm import Context, Rebind
from plugdnn.extension.cpus import usable_cpus
from plugdnn.extension.device import Buffer, Device
from plugdnn.extension.lookup import get_operator
from plugdnn.operators.base import Problem
from plugdnn.runtime.planner import selector_for
from plugdnn.runtime.request import Request
from plugdnn.runtime.resizing import Extents, Resizer
from plugdnn.runtime.routes import Route, route_of
from plugdnn.runtime.steps import Leaf, Step
from plugdnn.selection.fallback_warning import warn_if_slow
from plugdnn.selection.selector import Choice, Query
from plugdnn.tensors.arrays import Launch
from plugdnn.tensors.dtypes import DType, Values
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand

T = TypeVar("T")
_MOST_STEPS = 32


class BoundPlan(NamedTuple):
    """Run it as launch(pointers, workspace address, stream).

    `pointers` has `constants` and, for each name in `sources`, the address of the operand given
    there. It owns the memory that its launch reads, so keep it as long as the launch is in use.
    """

    launch: Launch
    workspace: int
    constants: Mapping[str, int]
    sources: Mapping[str, str]
    steps: list[str]  # all that it runs, as for a Plan
    owner: object


# Gives a layer's plan for a length of at least 2, or None if it must be bound in full.
Shortener = Callable[[int], BoundPlan | None]


class Selection(NamedTuple):
    """How to run a form. The layers that differ only in their weights and scales share it."""

    choice: Choice
    route: Route | None
    key: str  # equal where the same built kernels serve
    launches: dict[Hashable, tuple[Launch, object]]  # that any such layer may use, by its scales
    resizer: Resizer | None = None  # if it is for typical sizes
    batch: int | None = None  # if it is for another batch size than its route's

    def resized(self, extents: Extents) -> Selection | None:
        """For a valid problem that differs in these operands, if its kernel takes any sizes."""
        if not (self.resizer and self.resizer.takes_any_sizes):
            return None
        route = self.resizer.resized(extents)
        return route and Selection(self.choice, route, self.key, {})

    def at_batch(self, extents: Extents) -> Selection | None:
        """For `PlanFamily.rebind`, if these operands differ only in the batch size."""
        batch = self.resizer and self.resizer.batch(extents)
        return Selection(self.choice, self.route, self.key, {}, None, batch) if batch else None


class _Built(NamedTuple):
    step: Step
    labels: list[str]
    leaf: Leaf | None
    constants: Mapping[str, int]
    sources: Mapping[str, str]
    unpacked: Mapping[str, Buffer]  # the constants that it reads as they are
    rebinders: LruCache[Problem, tuple[Rebind | None]]  # by the form that they start from


class Planning:
    """One round of binding a network's layers. `remembered` keeps choices for later rounds."""

    def __init__(self, context: Context, remembered: LruCache[Hashable, Any] | None = None) -> None:
        self.context, self._selector = context, selector_for(context)
        self._remembered = LruCache(_MOST_STEPS) if remembered is None else remembered

    def typical_size(self, size: int) -> int:
        """Rounded up to a power of two. A GPU's tiles are fitted closer: to within a quarter."""
        bits = 2 if self.context.device.compiles else 0
        unit = 1 << max(size.bit_length() - 1 - bits, 0)
        return size + -size % unit

    def select(self, problem: Problem, typical: Problem | None = None) -> Selection:
        """`typical` is the same layer at nearby sizes, which many sizes share.

        Its choice is taken wherever that can run the problem. So choosing is rare, and yet the
        choice never depends on which sizes came before.
        """
        query, context = self._selector.query(problem), self.context
        form, sizes = query.problem, _fixed_sizes(problem)
        if typical and _fixed_sizes(typical) == sizes and self._may_stand_in(query):
            choice = self._typical_choice(typical)
            route = choice and route_of(choice, form, context)
            if choice and route and (query.limit is None or route.workspace <= query.limit):
                return self._selection(choice, route, sizes)
        choice = self._selector.require(query)
        warn_if_slow(choice, query, self._selector)
        return self._selection(choice, route_of(choice, form, context), sizes)

    def select_typical(self, typical: Problem) -> Selection | None:
        """One that can be resized, in place of `select` for sizes that were not tuned."""
        device, options = context = self.context
        if device.compiles or options.strategy == "profile":
            return None
        choice, form = self._typical_choice(typical), typical.form()
        if not (choice and (route := route_of(choice, form, context))):
            return None
        selection = self._selection(choice, route, _fixed_sizes(typical))
        return selection._replace(resizer=Resizer(form, choice, route, context))

    def was_tuned(self, operator: str, pose: Callable[[], Problem]) -> bool:
        selector = self._selector
        return selector.has_stored(operator) and selector.stored(selector.query(pose())) is not None

    def _may_stand_in(self, query: Query) -> bool:
        """Not for a tuned problem, nor for a kernel whose variant is compiled for its shape."""
        device, options = self.context
        if device.compiles and get_operator(query.problem.operator).any_shape:
            return False
        return options.strategy != "profile" and not self._selector.stored(query)

    def _typical_choice(self, typical: Problem) -> Choice | None:
        key = self.context.options.key, typical.form()
        choice: Choice | None = self._remembered.get(key)
        if choice is None and (choice := self._selector.choose(self._selector.query(typical))):
            self._remembered.put(key, choice)
        return None if choice is None or choice.is_last_resort else choice

    def _selection(self, choice: Choice, route: Route | None, sizes: Hashable) -> Selection:
        key = self.context.options.key, choice.signature, sizes, route and route.wiring
        return Selection(choice, route, repr(key), {})  # A string remembers its hash.

    def in_parallel(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Do tasks that build plans, side by side where that means waiting for a compiler."""
        device, options = self.context
        if not device.compiles or options.strategy == "profile" or len(tasks) < 2:
            return [task() for task in tasks]
        with ThreadPoolExecutor(min(len(tasks), len(usable_cpus()))) as pool:
            return list(pool.map(lambda task: task(), tasks))


class PlanFamily:
    """Builds a layer's kernels as new sizes need them. All share one copy of its packed weights.

    `constants` has each constant's stored array, on the host and in logical order, its dtype and
    its shape. They are not copied, and must never change.
    """

    def __init__(
        self,
        operator: str,
        constants: Mapping[str, tuple[Values, DType, tuple[Any, ...]]],
        device: Device,
    ) -> None:
        self._operator, self._values, self._device = get_operator(operator), constants, device
        self._operands = {
            name: Operand(shape, dtype, Layout.logical(len(shape)), constant=True)
            for name, (_, dtype, shape) in constants.items()
        }
        self._steps: LruCache[Hashable, _Built] = LruCache(_MOST_STEPS)
        self._unpacked: dict[str, Buffer] = {}
        self._packed: list[weakref.ref[Any]] = []

    def pose(
        self, operands: Mapping[str, Operand], parameters: Mapping[str, Any], context: Context
    ) -> Problem:
        """The checked problem. `operands` has "out", and all the inputs that are not constant."""
        request = Request(self._operator, parameters, {}, None, None, context)
        return request.problem({**self._operands, **operands})

    def bind(
        self, selection: Selection, pose: Callable[[], Problem], context: Context
    ) -> BoundPlan:
        """It may compile and pack, and so wait for the device.

        `pose` gives this layer's own problem, whose scales must be the same at every size.
        """
        built = self._built(selection, pose, context)
        choice, route, _, launches, _, _ = selection
        step, labels, leaf, constants, sources, _, _ = built
        owner: object = built
        if leaf is None or route is None:
            launch, workspace = step.for_choice(choice).bind(pose())
        elif self._operator.any_shape and not step.packed:
            if (scales := tuple(leaf.scaled.values())) not in launches:
                form = route.form.rescaled(leaf.scaled) if scales else route.form
                launches[scales] = leaf.kernel.bind(form), step
            (launch, lender), workspace = launches[scales], route.workspace
            owner = built, lender
        else:
            launch, workspace = leaf.kernel.bind(route.form.rescaled(leaf.scaled)), route.workspace
        return BoundPlan(launch, workspace, constants, sources, labels, owner)

    def rebind(
        self, selection: Selection, pose: Callable[[], Problem], context: Context
    ) -> BoundPlan | None:
        """`bind`, for a selection from `at_batch`. None if the kernel must be bound in full."""
        rebound = self._rebinder(selection, pose, context)
        return rebound(selection.batch) if rebound and selection.batch else None

    def shortener(
        self,
        typical: Selection,
        axes: Mapping[str, int],
        stays_valid: bool,
        pose: Callable[[], Problem],
        context: Context,
    ) -> Shortener | None:
        """Binds a typical selection with these axes, counted from the end, at a shorter length.

        They must be the batch, unless the caller vouches that the problem `stays_valid`.
        """
        resizer, route = typical.resizer, typical.route
        if resizer is None or route is None:
            return None
        if not (stays_valid and resizer.takes_any_sizes):
            return self._rebinder(typical, pose, context) if resizer.is_batch(axes) else None
        built = self._built(typical, pose, context)
        if (leaf := built.leaf) is None or built.step.packed:
            return None
        # Layers with the same scales share each launch, as they do in `bind`.
        if (scales := tuple(leaf.scaled.values())) not in resizer.shorteners:
            own = leaf.kernel.shortener(route.form.rescaled(leaf.scaled), axes)
            resizer.shorteners[scales] = own and lru_cache(maxsize=1)(own), built.step
        launch, lender = resizer.shorteners[scales]
        rest = route.workspace, built.constants, built.sources, built.labels, (built, lender)
        return launch and (lambda length: BoundPlan(launch(length), *rest))

    def _rebinder(
        self, selection: Selection, pose: Callable[[], Problem], context: Context
    ) -> Shortener | None:
        built, route = self._built(selection, pose, context), selection.route
        if (leaf := built.leaf) is None or route is None:
            return None
        (rebind,) = built.rebinders.get(route.form) or built.rebinders.put(
            route.form, (leaf.kernel.rebinder(route.form.rescaled(leaf.scaled)),)
        )
        limit = context.options.workspace_limit

        def rebound(batch: int) -> BoundPlan | None:
            bound = rebind and rebind(batch, {})
            if not bound or (limit is not None and bound.workspace > limit):
                return None
            return BoundPlan(*bound, built.constants, built.sources, built.labels, built)

        return rebind and rebound

    def _built(self, selection: Selection, pose: Callable[[], Problem], context: Context) -> _Built:
        key = selection.key
        return self._steps.get(key) or self._steps.put(key, self._build(selection, pose, context))

    def _build(self, selection: Selection, pose: Callable[[], Problem], context: Context) -> _Built:
        dtypes = {name: operand.dtype for name, operand in pose().operands.items()}
        buffers = {name: self._unpacked.get(name) or self._upload(name) for name in self._values}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        choice, route = selection.choice, selection.route
        step = Step(choice, choice.problem.rescaled(dtypes), addresses, context, self._shared)
        self._device.synchronize()
        unpacked = {name: buffer for name, buffer in buffers.items() if name not in step.packed}
        self._unpacked |= unpacked
        leaf = step.leaf(route.wiring) if route else None
        reads = leaf.sources if leaf else {n: n for n in dtypes if n not in step.packed}
        constants = {name: addresses[own] for name, own in reads.items() if own in addresses}
        sources = {name: own for name, own in reads.items() if name not in constants}
        constants |= leaf.constants if leaf else {}
        return _Built(step, step.labels, leaf, constants, sources, unpacked, LruCache(_MOST_STEPS))

    def _upload(self, name: str) -> Buffer:
        return self._device.table(self._values[name][0])

    def _shared(self, packed: Buffer) -> Buffer:
        """An earlier buffer with the same bytes, if there is one. Comparing cannot be mistaken."""
        library = self._device.library
        alive = [array for array in (each() for each in self._packed) if array is not None]
        for earlier in alive:
            if earlier.shape == packed.array.shape:
                self._device.synchronize()
                if np.array_equal(library.to_numpy(earlier), library.to_numpy(packed.array)):
                    return Buffer(earlier, library.address(earlier))
        self._packed = [weakref.ref(array) for array in (*alive, packed.array)]
        return packed


def _fixed_sizes(problem: Problem) -> Hashable:
    """What a kernel may have built in."""
    if get_operator(problem.operator).any_shape:
        return None
    shapes = tuple([operand.shape[operand.batched :] for operand in problem.operands.values()])
    return shapes, getattr(problem, "window", None)
