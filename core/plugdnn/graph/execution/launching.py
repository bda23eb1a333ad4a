"""A warm call: take an arena, put in the caller's addresses, and launch."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plugdnn.backend import ArrayLibrary, BoundPlan, Device, Launch, LruCache
from plugdnn.graph.execution.binding import BoundSchedule
from plugdnn.graph.execution.joining import Run

_MOST_STREAMS = 16
_PER_THREAD_STREAM = 2  # CUDA's handle, which means another stream in each thread
_FEWEST_REPLAYED = 3
# A launch, its pointers and its workspace.
Call = tuple[Launch, dict[str, int], int]


class Arena(NamedTuple):
    array: Any
    address: int
    nbytes: int


class Result(NamedTuple):
    """An output, which is dense in `stored_shape` and then transposed by `axes`."""

    stored_shape: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: np.dtype[Any]


def new_arena(library: ArrayLibrary, nbytes: int, device: Device) -> Arena:
    """From the caller's library, which frees it in the order of the stream that it was taken on."""
    array = library.allocator((nbytes + 64,), (0,), np.dtype(np.uint8), device.name)()
    address = library.address(array)
    return Arena(array, address + -address % 64, nbytes)


class Arenas:
    """The arenas that no call is using. All sizes share them, so they grow to the largest.

    An arena comes back once its launches are queued, and so must stay with its stream.
    """

    def __init__(self) -> None:
        self._idle: LruCache[Hashable, list[Arena]] = LruCache(_MOST_STREAMS)
        self.captured: list[object] = []  # what callers' CUDA graphs may go on using

    def idle(self, stream: int) -> list[Arena]:
        key = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        idle = self._idle.get(key)
        return self._idle.put(key, []) if idle is None else idle


class LaunchList:
    """A bound schedule in one arena. Only the call that holds the arena uses it."""

    def __init__(self, bound: BoundSchedule, arena: int, joined: bool = False) -> None:
        """If `joined`, neighbouring launches become one where they allow it."""
        self.calls: list[Call] = []
        self._patches: list[tuple[dict[str, int], str, int, int]] = []
        self._bound, self.runs = bound, 0  # `record_if_repeated` counts the runs
        plans: list[Any] = bound.plans
        parts, constants = bound.joiner.joins(plans) if joined else (range(len(plans)), [])
        addresses = bound.offsets + constants
        for location, _ in bound.locations.in_arena:
            addresses[location] += arena
        for part in parts:
            if isinstance(part, Run):
                launch = part.kind.join(
                    [plans[place].launch for place in part.places],
                    [addresses[pointer] for pointer in part.pointers],
                    [arena + bound.workspaces[place] for place in part.places],
                )
                self.calls.append((launch, {}, 0))
            elif plan := plans[part]:
                pointers = self._pointers(part, plan, addresses)
                self.calls.append((plan.launch, pointers, arena + bound.workspaces[part]))

    def _pointers(self, place: int, plan: BoundPlan, addresses: Sequence[int]) -> dict[str, int]:
        """Those into the caller's arrays are offsets, until a run patches them."""
        locations = self._bound.locations
        pointers, own = {**plan.constants}, locations.of_steps[place]
        for name, source in plan.sources.items():
            pointers[name] = addresses[own[source]]
        if external := locations.external.get(place):
            self._patches += [
                (pointers, name, external[source], pointers[name])
                for name, source in plan.sources.items()
                if source in external
            ]
        return pointers

    def run(self, addresses: Sequence[int], stream: int) -> None:
        for pointers, name, index, offset in self._patches:
            pointers[name] = addresses[index] + offset
        for launch, pointers, workspace in self.calls:
            launch(pointers, workspace, stream)

    def record_if_repeated(self, device: Device) -> None:
        """Recording costs more than a run, so sizes that come only once go without."""
        self.runs += 1
        if self.runs != 2:
            return
        plans, steps = self._bound.plans, self._bound.body
        body = slice(*(sum(map(bool, plans[:end])) for end in (steps.start, steps.stop)))
        if len(launches := self.calls[body]) >= _FEWEST_REPLAYED:

            def run_body(stream: int) -> None:
                for launch, pointers, workspace in launches:
                    launch(pointers, workspace, stream)

            replay = device.record(run_body)

            def replay_body(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
                replay(stream)

            self.calls[body] = [(replay_body, {}, 0)]


class NativeCall:
    """Runs all calls whose arrays look alike."""

    def __init__(
        self,
        bound: BoundSchedule,
        results: Sequence[Result],
        library: ArrayLibrary,
        device: Device,
        arenas: Arenas,
    ) -> None:
        self.bound, self.results = bound, results
        self._allocators = [library.allocator(*result, device.name) for result in results]
        self._library, self._device, self._arenas = library, device, arenas
        self._stream = library.stream(device.name)
        self._launch_lists: LruCache[int, LaunchList] = LruCache(2 * _MOST_STREAMS)

    def __call__(self, arrays: Sequence[Any], addresses: list[int]) -> list[Any]:
        library, device, stream = self._library, self._device, self._stream()
        results = self.allocate_results(addresses)
        if device.replays and device.is_capturing(stream):
            self._run_captured(addresses, stream)
        else:
            arena = self._take(idle := self._arenas.idle(stream))
            try:
                self.run(addresses, arena.address, stream)
            finally:
                idle.append(arena)
        return results if library.hand_over is None else list(map(library.hand_over, results))

    def run(self, addresses: Sequence[int], arena: int, stream: int) -> None:
        """For a caller who has allocated the results, and holds an arena."""
        launch_list = self._launch_lists.get(arena) or self._new_launch_list(arena)
        if self._device.replays and launch_list.runs < 2:
            launch_list.record_if_repeated(self._device)
        launch_list.run(addresses, stream)

    def _new_launch_list(self, arena: int) -> LaunchList:
        launch_list = LaunchList(self.bound, arena, joined=not self._device.replays)
        return self._launch_lists.put(arena, launch_list)

    def allocate_results(self, addresses: list[int]) -> list[Any]:
        """Their addresses join those of the inputs."""
        results = []
        for allocate in self._allocators:
            results.append(result := allocate())
            addresses.append(self._library.address(result))
        return results

    def new_arena(self, nbytes: int = 0) -> Arena:
        return new_arena(self._library, max(nbytes, self.bound.arena_bytes), self._device)

    def _take(self, idle: list[Arena]) -> Arena:
        try:
            arena = idle.pop()
        except IndexError:
            return self.new_arena()
        if arena.nbytes >= self.bound.arena_bytes:
            return arena
        grown = arena.nbytes * 5 // 4  # Sizes that keep rising must not move it every time.
        del arena
        return self.new_arena(grown)

    def _run_captured(self, addresses: Sequence[int], stream: int) -> None:
        """The caller's graph may run on any stream at any time, so it gets an arena of its own."""
        arena = self.new_arena()
        LaunchList(self.bound, arena.address).run(addresses, stream)
        if not any(kept is self for kept in self._arenas.captured):
            self._arenas.captured.append(self)
        if not self._library.allocates_for_graphs:
            self._arenas.captured.append(arena)
