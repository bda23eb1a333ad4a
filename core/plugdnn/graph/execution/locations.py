"""Numbering the places where a schedule's operands start, so that a size only fills in a list."""

from __future__ import annotations

from collections.abc import Sequence

from plugdnn.graph.execution.regions import Order, Storage
from plugdnn.graph.execution.schedule import ScheduledStep
from plugdnn.graph.ir import Node
from plugdnn.graph.sizes import Size


class Locations:
    """A location is a storage and an offset into it. The arena's storages are numbered too."""

    def __init__(self, steps: Sequence[ScheduledStep]) -> None:
        self.of_steps: list[dict[str, int]] = []  # by operand
        self.leaves: dict[int, tuple[tuple[Node, Order], list[int]]] = {}  # with their readers
        self.external: dict[int, dict[str, int]] = {}  # by step and operand: the array's index
        numbers: dict[tuple[Storage, Size], int] = {}
        spans: dict[Storage, tuple[int, int]] = {}
        for place, step in enumerate(steps):
            self.of_steps.append(own := {})
            for name, (storage, offset, *_) in step.operands.items():
                own[name] = numbers.setdefault((storage, offset), len(numbers))
                if storage.leaf:
                    self.leaves.setdefault(own[name], (storage.leaf, []))[1].append(place)
                elif storage.kind == "arena":
                    spans[storage] = spans.get(storage, (place,))[0], place
                else:
                    self.external.setdefault(place, {})[name] = storage.index
        # Few sizes are distinct, so these two lists hold places in `sizes`.
        sizes: dict[Size, int] = {}
        self.offsets = [sizes.setdefault(offset, len(sizes)) for _, offset in numbers]
        self.nbytes = [sizes.setdefault(storage.nbytes, len(sizes)) for storage in spans]
        self.sizes = tuple(sizes)
        self.spans = list(spans.values())  # each storage's first and last step
        storages = {storage: number for number, storage in enumerate(spans)}
        self.in_arena = [(n, storages[s]) for (s, _), n in numbers.items() if s in storages]
