"""A schedule at one set of sizes: its kernels bound, and its memory planned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import plugdnn as dnn
from plugdnn.backend import (
    BoundPlan,
    Buffer,
    Context,
    Device,
    LruCache,
    PlanFamily,
    Planning,
    Problem,
    Selection,
)
from plugdnn.graph import folding, ops
from plugdnn.graph.execution.locations import Locations
from plugdnn.graph.execution.memory import Lifetimes
from plugdnn.graph.execution.posing import Poser, Sizes, form_key, has_open_sizes
from plugdnn.graph.execution.regions import Order
from plugdnn.graph.execution.resizing import OpenOperands
from plugdnn.graph.execution.schedule import Schedule, ScheduledStep
from plugdnn.graph.ir import PRODUCTS, Node
from plugdnn.graph.sizes import symbols

_MOST_TYPICAL_SIZES = 32
_MOST_OPTIONS = 8


class Weights:
    """A graph's constants on a device. Each is held once, whatever the number of sizes."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._families: dict[Hashable, PlanFamily] = {}
        self._leaves: dict[tuple[Node, Order], Buffer] = {}

    def family(self, step: ScheduledStep, form: Hashable) -> PlanFamily:
        """Steps that have no constants are one layer if they agree in their form and scales."""
        dtypes = tuple((region.dtype, len(region.shape)) for region in step.operands.values())
        key = step.node if step.constants else form, dtypes
        if key not in self._families:
            nodes = dict(step.constants)
            if step.operator in PRODUCTS:
                (_, x), (role, w) = list(step.node.inputs.items())[:2]
                is_narrower = x.dtype.is_float and w.dtype.is_quantised and role in nodes
                if is_narrower and not w.dtype.per_group:
                    nodes[role] = ops.constant(folding.real_values(w), x.dtype)
            constants = {role: (n.array, n.dtype, n.shape) for role, n in nodes.items()}
            self._families.setdefault(key, PlanFamily(step.operator, constants, self.device))
        return self._families[key]

    def leaf(self, node: Node, order: Order, sizes: Mapping[str, int]) -> Buffer:
        if known := self._leaves.get((node, order)):
            return known
        buffer = self.device.table(folding.leaf_values(node, sizes).transpose(order))
        is_fixed = node.is_constant or not symbols(tuple(node.attributes.values()))
        return self._leaves.setdefault((node, order), buffer) if is_fixed else buffer


class BoundSchedule(NamedTuple):
    steps: list[ScheduledStep]
    plans: list[BoundPlan | None]  # None where a step's output is empty
    problem: Callable[[int], Problem]  # poses the step at a place anew
    locations: Locations
    offsets: list[int]  # each location's, in the arena or a caller's array; a leaf's address
    workspaces: list[int]  # each step's offset in the arena
    body: range
    arena_bytes: int
    live_bytes: int  # the most that one step needs
    buffers: list[Buffer]  # that its steps read


class _Typical(NamedTuple):
    """The forms that can take one set of typical sizes, by the place of their first step."""

    problems: Mapping[int, Problem]
    resizable: Mapping[int, tuple[Selection, tuple[int, ...]]]  # with the lengths of their axes


class Binder:
    """Binds one schedule, to any sizes."""

    def __init__(self, schedule: Schedule, weights: Weights) -> None:
        self.schedule, self._weights = schedule, weights
        self._locations = Locations(steps := schedule.steps)
        workspaces = [(place, place) for place in range(len(steps))]
        self._lifetimes = Lifetimes([*self._locations.spans, *workspaces])
        forms = [form_key(step) for step in steps]
        self._families = list(map(weights.family, steps, forms))
        # For each step, the place of the first that has its form, and of the first with its plan.
        self._alike = _firsts(forms)
        self._same = _firsts(zip(self._alike, self._families, strict=True))
        self._open_forms = [i for i in dict.fromkeys(self._alike) if has_open_sizes(steps[i])]
        self._open_operands = {i: OpenOperands(steps[i]) for i in self._open_forms}
        is_open = set(self._open_forms)
        self._open = [i for i in dict.fromkeys(self._same) if self._alike[i] in is_open]
        self._first_plans: LruCache[Hashable, dict[int, BoundPlan | None]] = LruCache(_MOST_OPTIONS)
        self._typical: LruCache[Hashable, _Typical] = LruCache(_MOST_TYPICAL_SIZES)
        self._choices: LruCache[Hashable, Any] = LruCache(
            _MOST_TYPICAL_SIZES * len(self._open_forms) + 1
        )

    def check(self, sizes: Sizes, context: Context) -> None:
        """Pose every problem. Only where a size is open may it be the sizes that do not fit."""
        poser = Poser(sizes, defaultdict(lambda: 16), context)
        for place in dict.fromkeys(self._same):
            step, family = self.schedule.steps[place], self._families[place]
            try:
                if not poser.is_empty(step):
                    poser.problem(step, family)
            except dnn.ShapeError:
                shapes = tuple(region.shape for region in step.operands.values())
                if not symbols((shapes, *step.parameters.values())):
                    raise

    def bind(self, sizes: Sizes, alignments: Mapping[int, int], context: Context) -> BoundSchedule:
        """`alignments` are those of the inputs' addresses."""
        for margin, reason in self.schedule.requirements:
            if sizes.of(margin) < 0:
                raise dnn.ShapeError(f"the model cannot run with {sizes.told(margin)}: {reason}.")
        plans, locations = self._plans(sizes, alignments, context), self._locations
        values = sizes.of(locations.sizes)
        nbytes = [values[index] for index in locations.nbytes]
        nbytes += [plan.workspace if plan else 0 for plan in plans]
        starts, arena_bytes, live_bytes = self._lifetimes.plan(nbytes)
        offsets, buffers = [values[index] for index in locations.offsets], []
        for location, storage in locations.in_arena:
            offsets[location] += starts[storage]
        for location, (leaf, readers) in locations.leaves.items():
            if plans[readers[0]] or any(plans[place] for place in readers):
                buffers.append(buffer := self._weights.leaf(*leaf, sizes.values))
                offsets[location] += buffer.address
        return BoundSchedule(
            self.schedule.steps, plans, partial(self._problem, sizes, alignments, context),
            locations, offsets, starts[len(locations.nbytes) :], self.schedule.body,
            arena_bytes, live_bytes, buffers,
        )  # fmt: skip

    def _problem(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context, place: int
    ) -> Problem:
        poser = Poser(sizes, alignments, context)
        return poser.problem(self.schedule.steps[place], self._families[place])

    def _plans(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context
    ) -> list[BoundPlan | None]:
        """The steps that have no open size keep the plans that they first got."""
        steps, families, alike = self.schedule.steps, self._families, self._alike
        poser, planning = Poser(sizes, alignments, context), Planning(context, self._choices)
        typical = self._typical_forms(sizes, alignments, planning)
        key = context.options.key, *alignments.values()
        earlier = self._first_plans.get(key)

        def pose(place: int) -> Problem:
            return poser.problem(steps[place], families[place])

        @cache
        def select(first: int) -> Selection | None:
            if poser.is_empty(steps[first]):
                return None
            return planning.select(pose(first), typical.problems.get(first))

        def resize(first: int) -> Selection | None:
            if first not in typical.resizable:
                return None
            resized = self._open_operands[first].resized(*typical.resizable[first], sizes)
            return None if not resized or planning.was_tuned(partial(pose, first)) else resized

        selections = {
            first: resize(first) or select(first)
            for first in (self._open_forms if earlier else dict.fromkeys(alike))
        }

        def plan(place: int) -> BoundPlan | None:
            selection, family = selections[alike[place]], families[place]
            if selection and selection.batch:
                if rebound := family.rebind(selection, partial(pose, place), context):
                    return rebound
                selection = select(alike[place])
            return selection and family.bind(selection, partial(pose, place), context)

        if earlier:  # Their kernels are mostly compiled, and threads would only slow them down.
            plans = earlier | {place: plan(place) for place in self._open}
        else:
            tasks = {place: partial(plan, place) for place in self._same}
            plans = dict(zip(tasks, planning.in_parallel([*tasks.values()]), strict=True))
            self._first_plans.put(key, plans)
        return [plans[first] for first in self._same]

    def _typical_forms(
        self, sizes: Sizes, alignments: Mapping[int, int], planning: Planning
    ) -> _Typical:
        if self.schedule.has_open_strides:
            return _Typical({}, {})
        rounded = {name: planning.typical_size(n) for name, n in sizes.values.items()}
        key = planning.context.options.key, *rounded.items(), *alignments.values()
        if typical := self._typical.get(key):
            return typical
        poser = Poser(typical_sizes := Sizes(rounded), alignments, planning.context)
        problems, resizable = {}, {}
        for first in self._open_forms:
            step, family = self.schedule.steps[first], self._families[first]
            with suppress(dnn.Error):
                if poser.has_positive_sizes(step):
                    problems[first] = poser.problem(step, family)
            operands = self._open_operands[first]
            if (
                first in problems
                and operands.are_all_that_is_open
                and (selection := planning.select_typical(problems[first]))
            ):
                resizable[first] = selection, operands.lengths(typical_sizes)
        return self._typical.put(key, _Typical(problems, resizable))


def _firsts(keys: Iterable[Hashable]) -> list[int]:
    """For each key, the place of the first that equals it."""
    seen: dict[Hashable, int] = {}
    return [seen.setdefault(key, place) for place, key in enumerate(keys)]
