"""Building a Choice into kernels, and binding those to the exact operands of a call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from plugdnn.errors import NoAlgorithmError
from plugdnn.extension.algorithm import (
    Bound,
    Context,
    Kernel,
    Rebind,
    Setup,
    Stage,
    Wire,
    Wrapper,
)
from plugdnn.extension.device import Buffer
from plugdnn.extension.packing import PackingKernel
from plugdnn.forking import delaying_fork
from plugdnn.operators.base import Problem
from plugdnn.operators.relayout import conversion
from plugdnn.runtime.routes import Wiring
from plugdnn.selection import adaptation
from plugdnn.selection.objections import problem_objections
from plugdnn.selection.selector import Choice, at_run_time, choose_helper
from plugdnn.tensors.arrays import Launch
from plugdnn.tensors.dtypes import DType
from plugdnn.tensors.operand import Operand

StageId = tuple[str, int]
Wires = Sequence[tuple[str, str, int]]  # each operand's name, source and offset


class Leaf(NamedTuple):
    """The one kernel that a step comes down to, and where its operands are."""

    kernel: Kernel
    scaled: Mapping[str, DType]  # the dtypes of its quantised operands
    sources: Mapping[str, str]  # for each operand that it does not own, the step's name for that
    constants: Mapping[str, int]  # the addresses of those that a wrapper has converted


class _Fitted(NamedTuple):
    """A Step that takes its operands as they come."""

    bind: Callable[[Problem], Bound]
    packed: Collection[str]


class Step:
    """A built Choice: a kernel, or the steps of a wrapper's stages."""

    @delaying_fork()
    def __init__(
        self,
        choice: Choice,
        problem: Problem,
        constants: Mapping[str, int],
        context: Context,
        share: Callable[[Buffer], Buffer] = lambda buffer: buffer,
    ) -> None:
        """`share` may swap weights that were just packed for an earlier copy of them."""
        self.choice, self.context = choice, context
        problem = adaptation.in_layouts_of(choice.problem, problem) or problem
        self._kernel: Kernel | None = None
        self._problem = problem
        self._children: dict[StageId, Step] = {}
        self._constants: dict[str, Buffer] = {}
        self._first_bound: tuple[Problem, Bound] | None = None
        self.packed: Collection[str]
        if isinstance(choice.algorithm, Wrapper):
            stages = choice.algorithm.stages(problem, choice.variant, context)
            self._build_stages(stages, constants, share)
        else:
            self._kernel = choice.algorithm.build(
                Setup(problem, choice.variant, context, constants)
            )
            self.packed = set(self._kernel.packed) & set(constants)
            if isinstance(self._kernel, PackingKernel) and self._kernel.weights:
                self._kernel.weights = share(self._kernel.weights)

    def _build_stages(
        self,
        stages: Sequence[Stage],
        constants: Mapping[str, int],
        share: Callable[[Buffer], Buffer],
    ) -> None:
        device, known, made, used = self.context.device, dict(constants), {}, set()
        for stage_id, stage in _numbered(stages):
            choice = self.choice.children[stage.key]
            if stage.is_constant:
                for name, operand in stage.problem.outputs:
                    made[stage.wire(name).source] = buffer = device.allocate(operand.nbytes)
                    known[stage.wire(name).source] = buffer.address
                pointers = _addresses(stage, stage.problem.operands, known)
                run_once(at_run_time(stage.problem), pointers, self.context, choice)
                source = stage.wire("out").source
                made[source] = share(made[source])
                known[source] = made[source].address
                continue
            fixed = [name for name, operand in stage.problem.inputs if operand.constant]
            child = Step(
                choice, stage.problem, _addresses(stage, fixed, known), self.context, share
            )
            self._children[stage_id] = child
            used |= {stage.wire(n).source for n, _ in stage.problem.inputs if n not in child.packed}
        device.synchronize()  # Packing may still be reading the buffers that are about to be freed.
        self._constants = {source: buffer for source, buffer in made.items() if source in used}
        self.packed = set(constants) - used

    def for_choice(self, choice: Choice) -> Step:
        """The same kernels, for a choice with this one's signature. Binding then checks less."""
        other = copy(self)
        other.choice, other._first_bound = choice, None
        other._children = {
            stage_id: child.for_choice(choice.children[stage_id[0]])
            for stage_id, child in self._children.items()
        }
        return other

    def leaf(self, wiring: Wiring) -> Leaf | None:
        """Follow a route's wiring. None if a wrapper has put scales into more than the dtypes."""
        if self._problem.form() != self.choice.problem:
            return None
        if self._kernel is not None:
            operands = self._problem.operands
            scaled = {name: o.dtype for name, o in operands.items() if o.dtype.is_quantised}
            sources = {name: name for name in operands if name not in self.packed}
            return Leaf(self._kernel, scaled, sources, {})
        (key, wires), own = wiring[0], self._constants
        inner, outer = self._children[key, 0].leaf(wiring[1:]), dict(wires)
        if inner is None:
            return None
        sources = {name: outer[source] for name, source in inner.sources.items()}
        made = {name: own[source].address for name, source in sources.items() if source in own}
        sources = {name: source for name, source in sources.items() if name not in made}
        return inner._replace(sources=sources, constants={**inner.constants, **made})

    @property
    def labels(self) -> list[str]:
        """All that it runs."""
        below = (label for child in self._children.values() for label in child.labels)
        return [self.choice.label, *below]

    @delaying_fork()
    def bind(self, problem: Problem) -> Bound:
        """Bind to a problem like the planned one, converting operands that lie differently."""
        # Binding may upload tables. A plan binds once as it is made, so that its first call need
        # not, and can be captured in a graph.
        if self._first_bound is None:
            self._first_bound = problem, self._bind(problem)
        first, bound = self._first_bound
        return bound if problem == first else self._bind(problem)

    def _bind(self, problem: Problem) -> Bound:
        planned, context = self.choice.problem, self.context
        if self._kernel is not None and problem.form() == planned:
            return Bound(self._kernel.bind(problem), self.choice.workspace)
        if problem.is_empty:
            return _bind_empty(problem, context)
        fitted = adaptation.in_layouts_of(planned, problem)
        if fitted and not self._objections(fitted):
            return self._bind_fitted(fitted)
        if problem.operator == "relayout":  # It packs nothing, so another algorithm does as well.
            return helper_step(problem, context).bind(problem)
        inner = self._converted(problem)
        if objections := self._objections(inner):
            raise NoAlgorithmError(
                f"this plan runs {self.choice.label}, which cannot take the call: "
                f"{'; '.join(objections)}. Make a plan for these operands."
            )
        main = {("main", 0): _Fitted(self._bind_fitted, self.packed)}
        return _bind_stages(problem, adaptation.staged(problem, inner), main, {}, context)

    @delaying_fork()
    def rebinder(self, problem: Problem) -> Rebind | None:
        """None unless each of its kernels has one, and takes the operands as they lie."""
        algorithm, variant = self.choice.algorithm, self.choice.variant
        fitted = adaptation.in_layouts_of(self.choice.problem, problem)
        if problem.is_empty or fitted is None or self._objections(fitted):
            return None
        if self._kernel is not None:
            return self._kernel.rebinder(fitted)
        if not (isinstance(algorithm, Wrapper) and algorithm.passes_batch):
            return None
        stages = algorithm.stages(fitted, variant, self.context)
        return self._stages_rebinder(fitted, [stage for stage in stages if not stage.is_constant])

    def _stages_rebinder(self, problem: Problem, stages: Sequence[Stage]) -> Rebind | None:
        parts = []
        for stage_id, stage in _numbered(stages):
            child = self._children.get(stage_id)
            if child is None or (rebind := child.rebinder(stage.problem)) is None:
                return None
            parts.append((rebind, _wires(stage, child), child))
        takes_batch = all(stage.problem.has_outermost_batch for stage in stages)
        takes_batch &= all(stage.problem.x.shape[:1] == problem.x.shape[:1] for stage in stages)

        def rebind_all(batch: int | None, dtypes: Mapping[str, DType]) -> Bound | None:
            # What one stage hands to the next may have a scale that follows from these.
            if (batch and not takes_batch) or (dtypes and len(stages) > 1):
                return None
            launches, deepest = [], 0
            for rebind, wires, child in parts:
                own = {n: dtypes[source] for n, source, _ in wires if source in dtypes}
                if (bound := rebind(batch, own)) is None:
                    return None
                launches.append((bound.launch, wires, child))
                deepest = max(deepest, bound.workspace)
            scratch, size = _scratch_at(problem, stages, batch) if len(stages) > 1 else ({}, 0)
            return Bound(_in_turn(launches, scratch, size, self._constants), size + deepest)

        return rebind_all

    def _converted(self, problem: Problem) -> Problem:
        """Dense in the planned layouts or, if those suited only the planned batch, in others."""
        planned = self.choice.problem.operands
        dense = {
            name: replace(operand.dense(planned[name].layout), groups=planned[name].groups)
            for name, operand in problem.operands.items()
            if not operand.constant
        }
        inner = problem.with_operands(**dense)
        inner = adaptation.in_layouts_of(self.choice.problem, inner) or inner
        native = self.choice.algorithm.native(inner.form(), self.context)
        if native and (adapted := adaptation.adapted(inner, native)):
            return inner.with_operands(**{name: adapted.operands[name] for name in dense})
        return inner

    def _objections(self, problem: Problem) -> list[str]:
        form = problem.form()
        if form == self.choice.problem:
            return []
        return problem_objections(self.choice.algorithm, form, self.context)

    def _bind_fitted(self, problem: Problem) -> Bound:
        algorithm, variant, context = self.choice.algorithm, self.choice.variant, self.context
        if self._kernel is not None:
            form, workspace = problem.form(), self.choice.workspace
            if form != self.choice.problem:
                workspace = algorithm.workspace(form, variant, context)
            return Bound(self._kernel.bind(problem), workspace)
        stages = cast(Wrapper, algorithm).stages(problem, variant, context)
        return _bind_stages(problem, stages, self._children, self._constants, context)


def helper_step(problem: Problem, context: Context) -> Step:
    return Step(choose_helper(problem, context), problem, {}, context)


def run_once(
    problem: Problem, pointers: Mapping[str, int], context: Context, choice: Choice | None = None
) -> None:
    """Run a problem that has no constants, and wait for it. For use while a plan is built."""
    step = Step(choice or choose_helper(problem, context), problem, {}, context)
    launch, workspace_bytes = step.bind(problem)
    workspace = context.device.allocate(workspace_bytes)
    launch(pointers, workspace.address, 0)
    context.device.synchronize()


def _numbered(stages: Sequence[Stage]) -> Iterator[tuple[StageId, Stage]]:
    seen: Counter[str] = Counter()
    for stage in stages:
        yield (stage.key, seen[stage.key]), stage
        seen[stage.key] += 1


def _addresses(stage: Stage, names: Collection[str], known: Mapping[str, int]) -> dict[str, int]:
    return {name: known[stage.wire(name).source] + stage.wire(name).offset for name in names}


def _scratch_at(
    problem: Problem, stages: Sequence[Stage], batch: int | None
) -> tuple[dict[str, int], int]:
    resized = [replace(s, problem=s.problem.at_batch(batch)) if batch else s for s in stages]
    return adaptation.scratch_places(problem, resized)


def _wires(stage: Stage, step: Step | _Fitted) -> Wires:
    return [(name, *stage.wire(name)) for name in stage.problem.operands if name not in step.packed]


def _bind_stages(
    problem: Problem,
    stages: Sequence[Stage],
    built: Mapping[StageId, Step | _Fitted],
    constants: Mapping[str, Buffer],
    context: Context,
) -> Bound:
    running = [stage for stage in stages if not stage.is_constant]
    scratch, own = adaptation.scratch_places(problem, running)
    parts, deepest = [], 0
    for stage_id, stage in _numbered(running):
        step = built.get(stage_id) or helper_step(stage.problem, context)
        bound = step.bind(stage.problem)
        parts.append((bound.launch, _wires(stage, step), step))
        deepest = max(deepest, bound.workspace)
    return Bound(_in_turn(parts, scratch, own, constants), own + deepest)


def _in_turn(
    parts: Sequence[tuple[Launch, Wires, object]],
    scratch: Mapping[str, int],
    own: int,
    constants: Mapping[str, Buffer],
) -> Launch:
    """Each part ends with the owner of the memory that it reads. Its workspace starts at `own`."""

    def renaming(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        part, wires, _ = parts[0]
        renamed = {}
        for name, source, offset in wires:
            renamed[name] = pointers[source] + offset
        part(renamed, workspace, stream)

    if len(parts) == 1 and not scratch and not constants:
        return renaming

    def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
        places = dict(pointers)
        for source, buffer in constants.items():
            places[source] = buffer.address
        for source, offset in scratch.items():
            places[source] = workspace + offset
        for part, wires, _ in parts:
            part(
                {name: places[source] + offset for name, source, offset in wires},
                workspace + own,
                stream,
            )

    return launch


def _bind_empty(problem: Problem, context: Context) -> Bound:
    """An empty batch leaves nothing to do, but for weight gradients, which are zero."""
    stages = []
    for name, out in problem.outputs:
        if out.size:
            zeros = Operand((), out.dtype, out.like(()).layout).viewed(out.shape, (0,) * out.rank)
            fill = conversion(zeros, out, problem.device)
            stages.append(Stage(name, fill, {"x": Wire("zero"), "out": Wire(name)}))
    device = context.device
    zero = device.upload(np.zeros(16, np.uint8)) if stages else None
    constants = {"zero": Buffer(zero, device.library.address(zero))} if stages else {}
    return _bind_stages(problem, stages, {}, constants, context)
