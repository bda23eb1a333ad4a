"""Which neighbouring steps run in one call, and where each finds its addresses."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from plugdnn.backend import BoundPlan, JoinableLaunch
from plugdnn.graph.execution.locations import Locations

_MOST_JOINED = 64  # Python handles signals, such as Ctrl-C, only between its calls.


class Run(NamedTuple):
    """Steps that allow it, and touch no array of the caller's."""

    kind: type[JoinableLaunch]
    places: list[int]
    pointers: list[int]  # of each in turn, as places among the locations and then the constants


class Joins(NamedTuple):
    parts: Sequence[Run | int]  # A step that runs alone is its place.
    constants: list[int]


class Joiner:
    """New sizes mostly bring new launches that read the same operands, so it keeps its answer."""

    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self._latest: tuple[object, Joins] = None, Joins((), [])

    def joins(self, plans: Sequence[BoundPlan | None]) -> Joins:
        wiring = [
            p and (p.sources, p.constants, type(p.launch), getattr(p.launch, "names", ()))
            for p in plans
        ]
        if (latest := self._latest)[0] != wiring:
            latest = self._latest = wiring, self._worked_out(plans)
        return latest[1]

    def _worked_out(self, plans: Sequence[BoundPlan | None]) -> Joins:
        locations, steps = self._locations, {i: plan for i, plan in enumerate(plans) if plan}
        parts: list[Run | int] = []
        constants: list[int] = []

        def kind_of(place: int) -> type:
            return object if place in locations.external else type(steps[place].launch)

        def pointer(place: int, name: str) -> int:
            if source := steps[place].sources.get(name):
                return locations.of_steps[place][source]
            constants.append(steps[place].constants[name])
            return len(locations.offsets) + len(constants) - 1

        for kind, group in groupby(steps, kind_of):
            if len(places := list(group)) == 1 or not issubclass(kind, JoinableLaunch):
                parts += places
                continue
            for first in range(0, len(places), _MOST_JOINED):
                some = places[first : first + _MOST_JOINED]
                read = ((i, name) for i in some for name in getattr(steps[i].launch, "names", ()))
                parts.append(Run(kind, some, [pointer(*each) for each in read]))
        return Joins(parts, constants)
