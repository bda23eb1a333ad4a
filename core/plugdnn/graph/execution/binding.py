"""A schedule at one set of sizes: its kernels bound, and its memory planned."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import plugdnn as dnn
from plugdnn.backend import (
    BoundPlan,
    Buffer,
    Context,
    Device,
    Layout,
    Operand,
    PlanFamily,
    Planning,
    Problem,
)
from plugdnn.graph import folding
from plugdnn.graph.execution.memory import Lifetimes
from plugdnn.graph.execution.regions import Order, Region, Storage
from plugdnn.graph.execution.schedule import Schedule, Step
from plugdnn.graph.ir import PRODUCTS, Node
from plugdnn.graph.sizes import OpenSize, evaluate, symbols

_ON_IMAGES = ("conv", "conv_transpose", "pool", "resize")


class Weights:
    """A graph's constants on a device. Each is held once, whatever the number of sizes."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._families: dict[Hashable, PlanFamily] = {}
        self._leaves: dict[tuple[Node, Order], Buffer] = {}

    def family(self, step: Step) -> PlanFamily:
        dtypes = tuple((region.dtype.name, len(region.shape)) for region in step.operands.values())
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

    def check(self, sizes: Sizes, context: Context) -> None:
        """Pose every problem. Only where a size is open may it be the sizes that do not fit."""
        describe, planning = _Describer(sizes, defaultdict(lambda: 16)), Planning(context)
        for step, family in zip(self.schedule.steps, self._families, strict=True):
            try:
                _pose(step, family, describe, planning)
            except dnn.ShapeError:
                shapes = tuple(region.shape for region in step.operands.values())
                if not symbols((shapes, *step.parameters.values())):
                    raise

    def bind(self, sizes: Sizes, alignments: Mapping[int, int], context: Context) -> BoundSchedule:
        """`alignments` are those of the inputs' addresses."""
        for margin, reason in self.schedule.requirements:
            if sizes.of(margin) < 0:
                raise dnn.ShapeError(f"the model cannot run with {sizes.told(margin)}: {reason}.")
        steps, describe = self.schedule.steps, _Describer(sizes, alignments)
        planning = Planning(context)
        tasks = [
            partial(_plan, step, family, describe, planning)
            for step, family in zip(steps, self._families, strict=True)
        ]
        # Later sizes mostly find their kernels compiled, and threads would only slow them down.
        plans = planning.in_parallel(tasks) if self._is_first else [task() for task in tasks]
        self._is_first = False

        nbytes = [sizes.of(storage.nbytes) for storage in self._storages]
        nbytes += (plan.workspace if plan else 0 for plan in plans)
        offsets, arena_bytes = self._lifetimes.plan(nbytes)
        starts = dict(zip(self._storages, offsets, strict=False))
        bound, buffers = [], []
        for step, plan, workspace in zip(steps, plans, offsets[len(starts) :], strict=True):
            bound.append(
                each := BoundStep(
                    step, plan, dict(plan.constants if plan else {}), {}, [], workspace
                )
            )
            for name, (storage, offset, *_) in step.operands.items() if plan else ():
                if storage.leaf:
                    buffers.append(self._weights.leaf(*storage.leaf, sizes.values))
                    each.fixed[name] = buffers[-1].address + sizes.of(offset)
                elif storage.kind == "arena":
                    each.in_arena[name] = starts[storage] + sizes.of(offset)
                else:
                    each.external.append((name, storage.index, sizes.of(offset)))
        live_bytes = self._lifetimes.most_live(nbytes)
        return BoundSchedule(bound, self.schedule.body, arena_bytes, live_bytes, buffers)


class Sizes:
    """The values of the symbols. Each open size is worked out once."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = values
        self._known: dict[OpenSize, int] = {}

    def of(self, value: Any) -> Any:
        """A size as an int, or a tuple with ints for its sizes. Anything else stays as it is."""
        if type(value) is OpenSize:
            if (known := self._known.get(value)) is None:
                known = self._known[value] = evaluate(value, self.values)
            return known
        return tuple(map(self.of, value)) if type(value) is tuple else value

    def told(self, value: Any) -> str:
        return ", ".join(f"{name} = {self.values[name]}" for name in sorted(symbols(value)))


class _Describer:
    """Regions as Operands. Layers repeat, so most have been seen before."""

    def __init__(self, sizes: Sizes, alignments: Mapping[int, int]) -> None:
        self.sizes, self._alignments = sizes, alignments
        self._known: dict[Hashable, Operand] = {}

    def __call__(self, region: Region, is_image: bool) -> Operand:
        storage, of = region.storage, self.sizes.of
        start = self._alignments[storage.index] if storage.kind == "input" else 16
        key = (
            region.shape,
            region.strides,
            region.dtype,
            math.gcd(start, of(region.offset)),
            is_image,
        )
        if (operand := self._known.get(key)) is None:
            shape, strides = of(region.shape), of(region.strides)
            layout = (Layout.channels_last if is_image else Layout.logical)(len(shape))
            operand = Operand(shape, region.dtype, layout, alignment=key[3])
            operand = operand.with_strides(
                [strides[axis] for axis in layout.order]
            ).in_memory_order()
            self._known[key] = operand
        return operand


def _pose(
    step: Step, family: PlanFamily, describe: _Describer, planning: Planning
) -> Problem | None:
    is_image = step.operator in _ON_IMAGES
    operands = {name: describe(region, is_image) for name, region in step.operands.items()}
    if operands["out"].size == 0:
        return None
    parameters = {name: describe.sizes.of(value) for name, value in step.parameters.items()}
    try:
        return family.pose(operands, parameters, planning)
    except dnn.Error as error:
        raise type(error)(f"{step.node.op} {step.node.name!r}: {error}") from None


def _plan(
    step: Step, family: PlanFamily, describe: _Describer, planning: Planning
) -> BoundPlan | None:
    problem = _pose(step, family, describe, planning)
    return family.bind(problem, planning) if problem else None
