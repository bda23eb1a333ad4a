"""A schedule at one set of sizes: its kernels bound, and its memory planned."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

import plugdnn as dnn
from plugdnn.backend import (
    BoundPlan,
    Buffer,
    Context,
    Device,
    PlanFamily,
    Problem,
)
from plugdnn.graph import folding, ops
from plugdnn.graph.execution.joining import Joiner
from plugdnn.graph.execution.locations import Locations
from plugdnn.graph.execution.memory import Lifetimes
from plugdnn.graph.execution.posing import Sizes
from plugdnn.graph.execution.regions import Order, inverse
from plugdnn.graph.execution.schedule import Schedule, ScheduledStep
from plugdnn.graph.execution.step_plans import StepPlans
from plugdnn.graph.ir import PRODUCTS, Node
from plugdnn.graph.sizes import symbols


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
    joiner: Joiner
    offsets: list[int]  # each location's, in the arena or a caller's array; a leaf's address
    workspaces: list[int]  # each step's offset in the arena
    body: range
    arena_bytes: int
    live: Callable[[], list[int]]  # works out the bytes that each step needs
    buffers: list[Buffer]  # that its steps read


class Binder:
    """Binds one schedule, to any sizes."""

    def __init__(self, schedule: Schedule, weights: Weights) -> None:
        self.schedule, self._weights = schedule, weights
        self._plans = StepPlans(schedule, weights.family)
        self._locations = Locations(steps := schedule.steps)
        self.outputs = [  # as they are stored, each with the axes that transpose it back
            (each.permuted(each.order), inverse(each.order)) for each in schedule.outputs
        ]
        self._joiner = Joiner(self._locations)
        workspaces = [(place, place) for place in range(len(steps))]
        self._lifetimes = Lifetimes([*self._locations.spans, *workspaces])

    def bind(self, sizes: Sizes, alignments: Mapping[int, int], context: Context) -> BoundSchedule:
        """`alignments` are those of the inputs' addresses."""
        for margin, reason in self.schedule.requirements:
            if sizes.of(margin) < 0:
                raise dnn.ShapeError(f"the model cannot run with {sizes.told(margin)}: {reason}.")
        plans, locations = self._plans.at(sizes, alignments, context), self._locations
        values = sizes.of(locations.sizes)
        nbytes = [values[index] for index in locations.nbytes]
        nbytes += [plan.workspace if plan else 0 for plan in plans]
        starts, arena_bytes = self._lifetimes.plan(nbytes)
        offsets, buffers = [values[index] for index in locations.offsets], []
        for location, storage in locations.in_arena:
            offsets[location] += starts[storage]
        for location, (leaf, readers) in locations.leaves.items():
            if plans[readers[0]] or any(plans[place] for place in readers):
                buffers.append(buffer := self._weights.leaf(*leaf, sizes.values))
                offsets[location] += buffer.address
        return BoundSchedule(
            self.schedule.steps, plans, partial(self._plans.problem, sizes, alignments, context),
            locations, self._joiner, offsets, starts[len(locations.nbytes) :],
            self.schedule.body, arena_bytes, partial(self._lifetimes.live, nbytes), buffers,
        )  # fmt: skip
