"""From a graph to steps on regions of memory, once for all sizes.

Views become strides, and a concatenation's producers write into their slices. A copy is added only
where neither is possible.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from plugdnn import Binary, Eltwise
from plugdnn.backend import get_operator
from plugdnn.graph import ops
from plugdnn.graph.execution import placement
from plugdnn.graph.execution.in_place import over_residuals
from plugdnn.graph.execution.regions import Order, Region, Storage, channels_last, dense, logical
from plugdnn.graph.ir import CONVOLUTIONS, LEAVES, VIEWS, Graph, Node, Requirement
from plugdnn.graph.shapes import margins
from plugdnn.graph.sizes import OpenSize, Shape, Size, product, symbol

_WRITTEN = ("out", "out2")
_ATTENTION_ORDER = (0, 2, 1, 3)  # Heads lie side by side, as the next projection reads them.


class ScheduledStep(NamedTuple):
    node: Node  # what it computes, or for a copy what it moves
    operator: str
    operands: Mapping[str, Region]  # "out" among them
    constants: Mapping[str, Node]  # those that the operator may pack
    parameters: Mapping[str, Any]

    def touches(self, kind: str) -> bool:
        return any(region.storage.kind == kind for region in self.operands.values())


class Schedule(NamedTuple):
    steps: list[ScheduledStep]
    body: range  # the steps that touch no array of the caller's, if they were kept together
    outputs: list[Region]
    requirements: list[Requirement]
    has_open_strides: bool


def stride_name(index: int, axis: int) -> str:
    """The symbol for a stride of an input that is not dense."""
    return f"stride {axis} of input {index}"


def schedule(graph: Graph, input_orders: Sequence[Order | None], replayed: bool) -> Schedule:
    """`input_orders` has None for an input that is dense in no order.

    A replay has its addresses built in. So with `replayed`, the steps that read inputs come first,
    those that write outputs last, and the body between them uses only the arena.
    """
    scheduler = _Scheduler(graph, input_orders, replayed)
    steps, body = scheduler.steps, range(0)
    if replayed:
        places = _places(steps)
        steps = [steps[i] for i in sorted(range(len(steps)), key=places.__getitem__)]
        body = range(places.count(0), len(steps) - places.count(2))
    requirements = {each.margin: each for each in graph.requirements}
    for node in graph.nodes:
        for margin in margins(node):
            if isinstance(margin, OpenSize) and margin not in requirements:
                sources = ", ".join(str(each.shape) for each in node.inputs.values())
                reason = f"{node.op} {node.name!r} cannot give the shape {node.shape}"
                reason += f" from {sources}" * bool(sources)
                requirements[margin] = Requirement(margin, reason)
    moved = over_residuals([step.operands for step in steps])
    steps = [step._replace(operands=each) for step, each in zip(steps, moved, strict=True)]
    return Schedule(
        steps, body, scheduler.outputs, list(requirements.values()), None in input_orders
    )


def _places(steps: Sequence[ScheduledStep]) -> list[int]:
    """0 before the body, 1 in it and 2 after it. What an early step reads is made early too."""
    places: list[int] = []
    needed: set[Storage] = set()
    for step in reversed(steps):
        read = {each.storage for role, each in step.operands.items() if role not in _WRITTEN}
        written = {each.storage for role, each in step.operands.items() if role in _WRITTEN}
        if step.touches("input") or written & needed:
            needed |= read
            places.append(0)
        else:
            places.append(1 + step.touches("output"))
    return places[::-1]


class _Scheduler:
    def __init__(self, graph: Graph, input_orders: Sequence[Order | None], replayed: bool) -> None:
        self.steps: list[ScheduledStep] = []
        self.outputs: list[Region] = []
        self._graph, self._replayed, self._uses = graph, replayed, graph.use_counts()
        self._wanted = placement.wanted_orders(graph)
        self._parts = placement.places_in_concatenations(graph)
        self._regions: dict[Node, Region] = {}
        self._targets: dict[Node, Region] = {}  # where nodes must be written

        for index, order in enumerate(input_orders):
            self._place_input(index, order)
        for node in graph.outputs.values():
            # As for an operator, an image comes back in the memory order that it came in.
            order = input_orders[0] if input_orders and node.rank > 3 else None
            self._place_output(
                node, order if order == channels_last(node.rank) else logical(node.rank)
            )
        for node in graph.nodes:
            if node.op not in LEAVES:
                self._regions[node] = self._compute(node)
        for node, region in zip(graph.outputs.values(), self.outputs, strict=True):
            self._copy(node, self._read(node), region)

    def _place_input(self, index: int, order: Order | None) -> None:
        node, storage = self._graph.inputs[index], Storage("input", index=index)
        if order is None:
            strides = tuple(symbol(stride_name(index, axis)) for axis in range(node.rank))
            region = Region(storage, 0, node.shape, strides, node.dtype)
        else:
            region = dense(storage, node.shape, node.dtype, order)
        if self._replayed and not self._is_read_only_at_the_start(node):
            region = self._copy(
                node, region, self._fresh(node, self._wanted.get(node, region.order))
            )
        self._regions[node] = region

    def _is_read_only_at_the_start(self, node: Node) -> bool:
        views = [node]
        readers: list[Node] = []
        while views:
            for user in self._graph.users[views.pop()]:
                (views if user.op in VIEWS else readers).append(user)
        sources = (_behind_views(each) for reader in readers for each in reader.inputs.values())
        return len(readers) <= 2 and all(source.op in LEAVES for source in sources)

    def _place_output(self, node: Node, order: Order) -> None:
        storage = Storage("output", index=len(self._graph.inputs) + len(self.outputs))
        region: Region | None = dense(storage, node.shape, node.dtype, order)
        assert region is not None
        self.outputs.append(region)
        is_last_use = self._uses[node] == 1
        while region is not None and node.op in VIEWS:
            region, node = region.before_view(node), node.x
            is_last_use &= self._uses[node] == 1
        is_free = node.op in placement.WRITERS and node not in self._parts
        if region and is_free and ((is_last_use and node.op != "concat") or not self._replayed):
            self._targets.setdefault(node, region)

    def _fresh(self, node: Node, order: Order) -> Region:
        return dense(Storage("arena"), node.shape, node.dtype, order)

    def _target(self, node: Node, order: Order) -> Region:
        """Where to write a node. The first part of a concatenation to ask lays out all of it."""
        nested = [node]
        while nested[-1] not in self._targets and nested[-1] in self._parts:
            nested.append(self._parts[nested[-1]][0])
            order = self._wanted.get(nested[-1], order)
        if (whole := nested.pop()) not in self._targets:
            self._targets[whole] = self._fresh(whole, order)
        for part in reversed(nested):
            whole, start = self._parts[part]
            self._targets[part] = self._targets[whole].sliced(
                whole["axis"], start, part.shape[whole["axis"]]
            )
        return self._targets[node]

    def _read(self, node: Node, order: Order | None = None) -> Region:
        """A leaf is laid out in the order that its reader has."""
        if node in self._regions:
            return self._regions[node]
        order = order if order and len(order) == node.rank else logical(node.rank)
        return dense(Storage("leaf", leaf=(node, order)), node.shape, node.dtype, order)

    def _copy(self, node: Node, source: Region, target: Region) -> Region:
        if _placed(source) != _placed(target):
            self._convert(node, source, target)
        return target

    def _convert(self, node: Node, source: Region, target: Region) -> None:
        # relayout transposes through tiles, and takes float64 on any device, but no plain integers.
        dtypes = source.dtype, target.dtype
        is_real = all(dtype.kind != "integer" for dtype in dtypes)
        transposes = source.innermost != target.innermost and 0 not in source.strides
        if is_real and (transposes or any(dtype.bits == 64 for dtype in dtypes)):
            self.steps.append(ScheduledStep(node, "relayout", {"x": source, "out": target}, {}, {}))
        else:
            operands, parameters = {"x0": source, "out": target}, {"expression": ops.IDENTITY}
            self.steps.append(ScheduledStep(node, "elementwise", operands, {}, parameters))

    def _compute(self, node: Node) -> Region:
        if node.op in VIEWS:
            return self._read(node.x).viewed_as(node) or self._reshape_by_copy(node)
        if node.op == "concat":
            return self._concatenate(node)
        if node.op == "out2":  # Its pair has written it.
            return self._targets[node]
        out = self._target(node, self._order_of(node))
        if ops.is_convert(node):
            self._convert(node, self._read(node.x, out.order), out)
            return out
        packable = get_operator(node.op).constants
        constants = {
            role: each
            for role, each in node.inputs.items()
            if each.is_constant and (role in packable or role.startswith("binary"))
        }
        operands = {
            r: self._read(n, out.order) for r, n in node.inputs.items() if r not in constants
        }
        if node.op == "conv_pair":
            (second,) = (user for user in self._graph.users[node] if user.op == "out2")
            operands["out2"] = self._target(second, channels_last(node.rank))
        step = ScheduledStep(node, node.op, operands | {"out": out}, constants, _parameters(node))
        if node.op == "inner_product":
            self._add_on_rows(step)
        else:
            self.steps.append(step)
        return out

    def _order_of(self, node: Node) -> Order:
        if node.op in CONVOLUTIONS:
            return channels_last(node.rank)
        if node.op == "attention":
            return _ATTENTION_ORDER
        if node.op in ("inner_product", "matmul", "gather"):
            return logical(node.rank)
        if node.op != "elementwise":
            return self._read(node.x).order
        full = (n for n in node.inputs.values() if n.shape == node.shape and n in self._regions)
        return self._wanted.get(node) or next(
            (self._regions[n].order for n in full), logical(node.rank)
        )

    def _concatenate(self, node: Node) -> Region:
        whole = self._target(node, self._wanted.get(node) or self._read(node.x).order)
        start: Size = 0
        for part in node.inputs.values():
            count = part.shape[node["axis"]]
            self._copy(
                node, self._read(part, whole.order), whole.sliced(node["axis"], start, count)
            )
            start = start + count
        return whole

    def _reshape_by_copy(self, node: Node) -> Region:
        target = self._fresh(node, self._wanted.get(node, logical(node.rank)))
        if (as_input := target.reshaped(node.x.shape)) is None:
            as_input = self._fresh(node.x, logical(node.x.rank))
            target = dense(as_input.storage, node.shape, node.dtype, logical(node.rank))
        self._copy(node, self._read(node.x), as_input)
        return target

    def _add_on_rows(self, step: ScheduledStep) -> None:
        """The operator takes matrices, so all axes but the last become its rows."""
        node, operands, constants = step.node, dict(step.operands), dict(step.constants)
        leading: Shape = node.shape[:-1]
        for role in (role for role in step.constants if role.startswith("binary")):
            if product(constants[role].shape[:-1]) == 1:
                constants[role] = ops.constant(
                    constants[role].data.reshape(1, -1), constants[role].dtype
                )
            else:
                operands[role] = self._read(constants.pop(role))
        out, staged = operands["out"], None
        for role, region in operands.items():
            if role in ("w", "bias"):
                continue
            columns = region.shape[-1] if region.shape else 1
            if role.startswith("binary") and product(region.shape[:-1]) == 1:
                shape: Shape = (1, columns)
            else:
                region, shape = region.broadcast((*leading, columns)), (product(leading), columns)
            if (rows := region.reshaped(shape)) is None:
                spare = dense(Storage("arena"), region.shape, region.dtype, logical(node.rank))
                if role == "out":
                    staged = spare
                else:
                    self._copy(node, region, spare)
                rows = dense(spare.storage, shape, region.dtype, logical(2))
            operands[role] = rows
        self.steps.append(step._replace(operands=operands, constants=constants))
        if staged:
            self._copy(node, staged, out)


def _parameters(node: Node) -> Mapping[str, Any]:
    if "post_ops" not in node.attributes:
        return node.attributes
    steps = [step if isinstance(step, Eltwise) else Binary(step, None) for step in node["post_ops"]]
    return {**node.attributes, "post_ops": steps}


def _behind_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.x
    return node


def _placed(region: Region) -> tuple[object, ...]:
    """Equal for regions that are the same elements."""
    strides = (
        stride for size, stride in zip(region.shape, region.strides, strict=True) if size != 1
    )
    return region.storage, region.offset, *strides
