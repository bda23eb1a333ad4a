"""A layer's result overwrites its residual where nothing else needs that.

The two then share their cache lines, and the arena is smaller. Every algorithm takes `z=out`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from plugdnn.graph.execution.regions import Region, Storage

Operands = Mapping[str, Region]


def over_residuals(steps: Sequence[Operands]) -> list[Operands]:
    """Each step's operands, in which such a result has moved to its residual's storage."""
    uses: dict[Storage, list[tuple[int, str]]] = defaultdict(list)
    for place, operands in enumerate(steps):
        for role, region in operands.items():
            uses[region.storage].append((place, role))
    homes: dict[Storage, Storage] = {}
    for place, operands in enumerate(steps):
        z, out = operands.get("z"), operands["out"]
        if z and _lie_alike(z, out) and uses[out.storage][0] == (place, "out"):
            still_to_come = [use for use in uses[z.storage] if use[0] >= place]
            if still_to_come == [(place, "z")]:
                homes[out.storage] = homes.get(z.storage, z.storage)

    def moved(region: Region) -> Region:
        return region._replace(storage=homes.get(region.storage, region.storage))

    return [{role: moved(region) for role, region in operands.items()} for operands in steps]


def _lie_alike(a: Region, b: Region) -> bool:
    """Whether they are the same bytes of two equal buffers in the arena."""
    first, second = (
        (each.storage.kind, each.storage.nbytes, each.offset, each.strides, each.dtype.bits)
        for each in (a, b)
    )
    return a.storage.kind == "arena" and first == second
