"""A schedule at one set of sizes: its kernels bound, and its memory planned."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import partial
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
from plugdnn.graph import folding
from plugdnn.graph.execution.memory import Lifetimes
from plugdnn.graph.execution.posing import Poser, Sizes, form_key
from plugdnn.graph.execution.regions import Order, Storage
from plugdnn.graph.execution.schedule import Schedule, Step
from plugdnn.graph.ir import PRODUCTS, Node
from plugdnn.graph.sizes import symbols

_MOST_TYPICAL_SIZES = 32


class Weights:
    """A graph's constants on a device. Each is held once, whatever the number of sizes."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._families: dict[Hashable, PlanFamily] = {}
        self._leaves: dict[tuple[Node, Order], Buffer] = {}

    def family(self, step: Step) -> PlanFamily:
        dtypes = tuple((region.dtype, len(region.shape)) for region in step.operands.values())
        # A copy of an elementwise node's result is another layer than the node itself.
        key = step.node, step.operator, step.parameters.get("expression"), dtypes
        if key not in self._families:
            constants = {role: (node.data, node.dtype) for role, node in step.constants.items()}
            if step.operator in PRODUCTS:
                (_, x), (role, w) = list(step.node.inputs.items())[:2]
                if x.dtype.is_float and w.dtype.is_quantised and role in constants:
                    constants[role] = folding.real_values(w).astype(x.dtype.unpacked), x.dtype
            self._families.setdefault(key, PlanFamily(step.operator, constants, self.device))
        return self._families[key]

    def leaf(self, node: Node, order: Order, sizes: Mapping[str, int]) -> Buffer:
        if (node, order) in self._leaves:
            return self._leaves[node, order]
        buffer = self.device.table(folding.leaf_values(node, sizes).transpose(order))
        is_fixed = node.is_constant or not symbols(tuple(node.attributes.values()))
        return self._leaves.setdefault((node, order), buffer) if is_fixed else buffer


class BoundStep(NamedTuple):
    step: Step
    plan: BoundPlan | None  # None if its output is empty
    fixed: dict[str, int]  # addresses
    in_arena: dict[str, int]  # offsets
    external: list[tuple[str, int, int]]  # each operand's name, its array's index, and an offset
    workspace: int  # its offset in the arena


class BoundSchedule(NamedTuple):
    steps: list[BoundStep]
    body: range
    arena_bytes: int
    live_bytes: int  # the most that one step needs
    buffers: list[Buffer]  # that its steps read


class Binder:
    """Binds one schedule, to any sizes."""

    def __init__(self, schedule: Schedule, weights: Weights) -> None:
        self.schedule, self._weights = schedule, weights
        self._families = [weights.family(step) for step in schedule.steps]
        spans: dict[Storage, tuple[int, int]] = {}
        for place, step in enumerate(schedule.steps):
            for region in step.operands.values():
                if region.storage.kind == "arena":
                    spans[region.storage] = spans.get(region.storage, (place,))[0], place
        self._storages = list(spans)
        workspaces = [(place, place) for place in range(len(schedule.steps))]
        self._lifetimes = Lifetimes([*spans.values(), *workspaces])
        self._is_first = True
        firsts: dict[Hashable, int] = {}
        # For each step, the place of the first that has its form.
        self._alike = [firsts.setdefault(form_key(s), i) for i, s in enumerate(schedule.steps)]
        self._forms = [(i, schedule.steps[i], self._families[i]) for i in firsts.values()]
        self._typical: LruCache[Hashable, dict[int, Problem]] = LruCache(_MOST_TYPICAL_SIZES)
        self._choices: LruCache[Hashable, Any] = LruCache(_MOST_TYPICAL_SIZES * len(firsts))

    def check(self, sizes: Sizes, context: Context) -> None:
        """Pose every problem. Only where a size is open may it be the sizes that do not fit."""
        poser = Poser(sizes, defaultdict(lambda: 16), context)
        for step, family in zip(self.schedule.steps, self._families, strict=True):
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
        steps, plans = self.schedule.steps, self._plans(sizes, alignments, context)
        nbytes = [sizes.of(storage.nbytes) for storage in self._storages]
        nbytes += (plan.workspace if plan else 0 for plan in plans)
        offsets, arena_bytes = self._lifetimes.plan(nbytes)
        starts = dict(zip(self._storages, offsets, strict=False))
        bound, buffers = [], []
        for step, plan, workspace in zip(steps, plans, offsets[len(starts) :], strict=True):
            fixed, in_arena, external = dict(plan.constants if plan else {}), {}, []
            for name, source in plan.sources.items() if plan else ():
                storage, offset, _, _, _ = step.operands[source]
                offset = offset if isinstance(offset, int) else sizes.of(offset)
                if storage.leaf:
                    buffers.append(self._weights.leaf(*storage.leaf, sizes.values))
                    fixed[name] = buffers[-1].address + offset
                elif storage.kind == "arena":
                    in_arena[name] = starts[storage] + offset
                else:
                    external.append((name, storage.index, offset))
            bound.append(BoundStep(step, plan, fixed, in_arena, external, workspace))
        live_bytes = self._lifetimes.most_live(nbytes)
        return BoundSchedule(bound, self.schedule.body, arena_bytes, live_bytes, buffers)

    def _plans(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context
    ) -> list[BoundPlan | None]:
        poser, planning = Poser(sizes, alignments, context), Planning(context, self._choices)
        typical: Mapping[int, Problem] = {}
        if planning.takes_typical_sizes and not self.schedule.has_open_strides:
            typical = self._typical_problems(sizes, alignments, context)
        selections: dict[int, Selection] = {
            place: planning.select(poser.problem(step, family), typical.get(place))
            for place, step, family in self._forms
            if not poser.is_empty(step)
        }

        def plan(step: Step, family: PlanFamily, first: int) -> BoundPlan | None:
            if first not in selections:
                return None
            return family.bind(selections[first], partial(poser.problem, step, family), context)

        layers = zip(self.schedule.steps, self._families, self._alike, strict=True)
        # Later sizes mostly find their kernels compiled, and threads would only slow them down.
        if self._is_first:
            self._is_first = False
            return planning.in_parallel([partial(plan, *layer) for layer in layers])
        return [plan(*layer) for layer in layers]

    def _typical_problems(
        self, sizes: Sizes, alignments: Mapping[int, int], context: Context
    ) -> Mapping[int, Problem]:
        """With each size rounded up to a power of two, for the steps that can take that."""
        rounded = {name: n and 1 << (n - 1).bit_length() for name, n in sizes.values.items()}
        key = *rounded.items(), *alignments.values()
        if (problems := self._typical.get(key)) is None:
            poser, problems = Poser(Sizes(rounded), alignments, context), {}
            for place, step, family in self._forms:
                with suppress(dnn.Error):
                    if poser.has_positive_sizes(step):
                        problems[place] = poser.problem(step, family)
            self._typical.put(key, problems)
        return problems
