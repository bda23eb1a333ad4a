"""The last stretch of a call: allocate, check for overlap, launch. Everything else is settled."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plugdnn.caching import LruCache, cached_property
from plugdnn.errors import ArgumentError, LayoutError, NoAlgorithmError
from plugdnn.extension.algorithm import Bound
from plugdnn.operators.base import Problem
from plugdnn.runtime.request import workspace_operand
from plugdnn.runtime.steps import Step
from plugdnn.tensors import storage
from plugdnn.tensors.arrays import ArrayLibrary, library_of
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.tensor import Tensor, guard, key_of, operand_of
from plugdnn.tuning.stored_choices import TunedSelector

_OVERLAP_EFFORT = 100_000
_MOST_DISTANCES = 256
# shortcut(x, z, out) runs a call that is like an earlier one and gives its result, or else None.
Shortcut = Callable[[Any, Any, Any], Any]


def no_shortcut(x: Any, z: Any, out: Any) -> None:
    return None


class Binding:
    """Runs all calls whose tensors look alike. `tensors` are one such call's, by operand name."""

    def __init__(
        self, step: Step, problem: Problem, tensors: Mapping[str, Any], layout_given: bool
    ) -> None:
        self._first = problem.inputs[0][0]
        first = tensors[self._first]
        library = library_of(_array(first)).for_results(problem.device)
        self._operands = dict(problem.operands)
        room = step.context.options.workspace_limit
        if "workspace" in tensors:
            self._operands["workspace"] = workspace_operand(
                tensors["workspace"], step.context.device, self._first
            )
            room = self._operands["workspace"].nbytes
        self._library, self._room = library, room
        self._bind(step, problem)
        self._stream = library.stream(problem.device)
        self._address = library.address
        self.results = {
            name: _Result(operand, first, library, problem.device, layout_given)
            for name, operand in problem.outputs
            if name not in tensors
        }
        self._results = [(name, *result.maker(None)) for name, result in self.results.items()]
        self._batch: int | None = None  # if it is not the problem's
        written = [name for name in ("out", "workspace") if name in tensors]
        self._claim_out, self._claim_workspace = (
            library_of(_array(tensors[name])).claim if name in tensors else None
            for name in ("out", "workspace")
        )
        self._only_allocates = not written and len(self._results) == 1
        self._out_is_tensor = isinstance(tensors.get("out"), Tensor)
        self._bounds = self._overlap_bounds(
            (target, other)
            for target in written
            for other in tensors
            if other != target and self._operands[other].size and self._operands[target].size
        )
        z, out = problem.operands.get("z"), problem.out
        same = z and z.dtype.bits == out.dtype.bits and z.relabelled(out.layout)
        # Distances that are within bounds but harmless, as between two slices of one array.
        self._harmless: LruCache[tuple[str, str, int], bool] = LruCache(_MOST_DISTANCES)
        self._z_may_be_out = bool(same and same.strides == out.strides)

    def _bind(self, step: Step, problem: Problem) -> None:
        self.problem = problem
        # The step owns memory that the launch reads.
        self.step, bound = bind_within(step, problem, self._room)
        self._take(bound)

    def _take(self, bound: Bound) -> None:
        self._launch, needed = bound
        if needed and "workspace" not in self._operands:
            self._launch = self._library.with_scratch(self._launch, needed, self.problem.device)

    def _copy(self) -> Binding:
        other = object.__new__(Binding)
        other.__dict__ = self.__dict__.copy()
        return other

    def rescaled(self, problem: Problem) -> Binding:
        """For the same problem with other scales or zero points on its inputs."""
        other = self._copy()
        other._bind(self.step, problem)
        return other

    def rebound(self, bound: Bound, batch: int | None) -> Binding | None:
        """With another launch, perhaps for another batch size. None if that needs too much room."""
        if self._room is not None and bound.workspace > self._room:
            return None
        other = self._copy()
        other._take(bound)
        if batch:
            more, other._batch = batch - self.problem.x.shape[0], batch
            other._results = [(name, *result.maker(batch)) for name, result in self.results.items()]
            if self._bounds:
                other._harmless = LruCache(_MOST_DISTANCES)
                other._bounds = [
                    (target, name, lowest + more * falls, highest + more * rises)
                    for target, name, lowest, highest, falls, rises in self._growing_bounds
                ]
        return other

    def _operand(self, name: str, batch: int | None) -> Operand:
        operand = self._operands[name]
        return operand.at_batch(batch) if batch and operand.batched else operand

    def _overlap_bounds(
        self, pairs: Iterable[tuple[str, str]], batch: int | None = None
    ) -> list[tuple[str, str, int, int]]:
        """Two operands can overlap only if the distance between their addresses is within these."""
        bounds = []
        for target, other in pairs:
            (start, end), (low, high) = (self._operand(n, batch).span for n in (target, other))
            bounds.append((target, other, start - high, end - low))
        return bounds

    @cached_property
    def _growing_bounds(self) -> list[tuple[str, str, int, int, int, int]]:
        """The bounds, with what each further item of the batch adds to them."""
        pairs = (bound[:2] for bound in self._bounds)
        larger = self._overlap_bounds(pairs, self.problem.x.shape[0] + 1)
        return [
            (*own, more[2] - own[2], more[3] - own[3])
            for own, more in zip(self._bounds, larger, strict=True)
        ]

    def run(self, pointers: dict[str, int], out: Any, workspace: Any) -> Any:
        """`pointers` has the addresses of the given tensors, and gains those of the rest."""
        if self._only_allocates:
            _, allocate, present = self._results[0]
            pointers["out"] = self._address(array := allocate())
            self._launch(pointers, 0, self._stream())
            return array if present is None else present(array)
        for target, other, lowest, highest in self._bounds:
            distance = pointers[other] - pointers[target]
            if lowest < distance < highest and not self._harmless.get((target, other, distance)):
                self._check_overlap(target, other, pointers)
        if self._claim_out is not None:
            self._claim_out(out._array if self._out_is_tensor else out)
        if self._claim_workspace is not None:
            self._claim_workspace(_array(workspace))
        scratch = pointers.pop("workspace", 0)
        if not self._results:
            self._launch(pointers, scratch, self._stream())
            return out
        arrays = {name: allocate() for name, allocate, _ in self._results}
        pointers |= {name: self._address(array) for name, array in arrays.items()}
        self._launch(pointers, scratch, self._stream())
        results = [] if out is None else [out]
        results += (present(arrays[n]) if present else arrays[n] for n, _, present in self._results)
        return results[0] if len(results) == 1 else tuple(results)

    def launch(self, pointers: Mapping[str, int]) -> None:
        """`run` for a caller who has allocated the results, and knows that nothing overlaps."""
        self._launch(pointers, 0, self._stream())

    def shortcut(self, tensors: Mapping[str, Any], constants: Mapping[str, int]) -> Shortcut:
        """A quicker way in for calls like this one, if it passes no more than x, z and out."""
        if not set(tensors) <= {self._first, "z", "out"}:
            return no_shortcut
        first, x_guard = self._first, guard(tensors[self._first])
        z_guard, out_guard = (guard(tensors[n]) if n in tensors else None for n in ("z", "out"))
        z_is_out = tensors.get("z") is tensors.get("out")
        bounds = {other: (lowest, highest) for _, other, lowest, highest in self._bounds}
        (x_lowest, x_highest), (z_lowest, z_highest) = (bounds.get(n, (0, 0)) for n in (first, "z"))
        run, launch, stream = self.run, self._launch, self._stream
        claim, out_is_tensor = self._claim_out, self._out_is_tensor
        allocates = bool(self._results)

        def shortcut(x: Any, z: Any, out: Any) -> Any:
            if (z is out) is not z_is_out or not (x_pointer := x_guard(x)):
                return None
            pointers = {**constants, first: x_pointer}
            if out_guard is None:
                if out is not None:
                    return None
            elif out_pointer := out_guard(out):
                pointers["out"] = out_pointer
            else:
                return None
            if z_guard is None:
                if z is not None:
                    return None
            elif z_pointer := out_pointer if z_is_out else z_guard(z):
                pointers["z"] = z_pointer
                if not (allocates or z_is_out) and z_lowest < z_pointer - out_pointer < z_highest:
                    return run(pointers, out, None)
            else:
                return None
            if allocates or x_lowest < x_pointer - out_pointer < x_highest:
                return run(pointers, out, None)
            if claim is not None:
                claim(out._array if out_is_tensor else out)
            launch(pointers, 0, stream())
            return out

        return shortcut

    def _check_overlap(self, target: str, other: str, pointers: Mapping[str, int]) -> None:
        distance = pointers[other] - pointers[target]
        in_place = (target, other, distance) == ("out", "z", 0) and self._z_may_be_out
        # The views are never read, so they may as well describe a GPU's memory.
        first, second = (
            storage.array_at(pointers[n], self._operand(n, self._batch)) for n in (target, other)
        )
        if not in_place and np.may_share_memory(first, second, max_work=_OVERLAP_EFFORT):  # type: ignore[arg-type]
            raise LayoutError(
                f"{target} overlaps {other} in memory. Only z may be the very same array as out; "
                f"give {target} memory of its own."
            )
        self._harmless.put((target, other, distance), True)


def _array(value: Any) -> Any:
    return value.array if isinstance(value, Tensor) else value


def bind_within(step: Step, problem: Problem, room: int | None) -> tuple[Step, Bound]:
    """Bind, taking the batch a planned batch at a time if the whole is too much at once."""
    planned = step.choice.problem.x
    can_cut = planned.batched and problem.x.shape[0] > planned.shape[0]
    # A sum over the batch cannot be cut. But if nothing is packed, any kernel will do.
    is_free = not step.context.options.algo and not any(o.constant for _, o in problem.inputs)
    try:
        bound = step.bind(problem)
    except NoAlgorithmError:
        if can_cut and (chunked := _bind_in_chunks(step, problem, planned.shape[0])):
            bound = chunked
        elif is_free:
            bound = (step := _chosen_again(step, problem)).bind(problem)
        else:
            raise
    if room is not None and bound.workspace > room and can_cut:
        if chunked := _bind_in_chunks(step, problem, planned.shape[0]):
            bound = chunked
        elif is_free and step.context.options.workspace_limit is not None:
            bound = (step := _chosen_again(step, problem)).bind(problem)
    if room is not None and bound.workspace > room:
        raise ArgumentError(
            f"this call needs {bound.workspace} bytes of workspace, but workspace= or "
            f"workspace_limit allows {room}. Allow more, or pass tensors laid out as planned."
        )
    return step, bound


def _bind_in_chunks(step: Step, problem: Problem, chunk: int) -> Bound | None:
    """Run `chunk` items of the batch at a time, or give None if the batch cannot be cut so."""
    batch, parts = problem.x.shape[0], []
    bound: dict[Problem, Bound] = {}
    for start in range(0, batch, chunk):
        if (cut := problem.batch_slice(start, min(chunk, batch - start))) is None:
            return None
        part, offsets = cut
        if part not in bound:
            bound[part] = step.bind(part)
        parts.append((bound[part].launch, offsets))

    def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        for part, offsets in parts:
            part(
                {name: address + offsets[name] for name, address in pointers.items()},
                workspace,
                stream,
            )

    return Bound(launch, max(each.workspace for each in bound.values()))


def _chosen_again(step: Step, problem: Problem) -> Step:
    selector = TunedSelector(step.context)
    return Step(selector.require(selector.query(problem)), problem, {}, step.context)


class _Result:
    """An output that the call allocates."""

    def __init__(
        self, out: Operand, first: Any, library: ArrayLibrary, device: str, layout_given: bool
    ) -> None:
        self._out, self._library, self._device = out, library, device
        as_tensor = (
            isinstance(first, Tensor) or layout_given or out.dtype.is_quantised or not out.is_plain
        )
        shown = out.layout if as_tensor else Layout.logical(out.rank)
        follows_tensor = isinstance(first, Tensor) and out.is_plain and not layout_given
        # A strided Tensor's result names its axes as it does, and lies in memory as it does.
        if follows_tensor and operand_of(first).layout == out.layout != first.layout:
            shown = first.layout.lettered(out.layout.for_weights)
        self._axes = tuple(range(len(out.array_shape)))
        if shown != out.layout:
            self._axes = tuple(out.layout.order.index(axis) for axis in shown.order)
        self._described = replace(out.dense(shown), batched=False) if as_tensor else None

    def maker(self, batch: int | None) -> tuple[Callable[[], Any], Callable[[Any], Any] | None]:
        """How to allocate it, and how to present it once it is written."""
        out, library, described = self._out, self._library, self._described
        shape, hand_over = out.array_shape, library.hand_over
        if batch and out.batched:
            shape, described = (batch, *shape[1:]), described and described.at_batch(batch)
        allocate = library.allocator(shape, self._axes, out.dtype.storage, self._device)
        if described is None:
            return allocate, hand_over
        key = key_of(described)
        return allocate, lambda array: Tensor._known(
            hand_over(array) if hand_over else array, library, described, key
        )
