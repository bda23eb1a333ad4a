"""Generic wrappers for groups: a grouped convolution, and a weight layout with G."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from plugdnn.builtin.wrappers import AnyForm
from plugdnn.extension.algorithm import Context, Stage, Wire
from plugdnn.operators.convolution import Convolution
from plugdnn.operators.relayout import Conversion, conversion
from plugdnn.selection import adaptation
from plugdnn.tensors.layouts import Layout
from plugdnn.tensors.operand import Operand, alignment_of

_MOST_GROUPS = 1 << 14  # Each has a kernel of its own, which takes milliseconds to build.


class Group(AnyForm[Convolution]):
    name = "generic.conv.group"
    summary = "Runs a grouped convolution as one dense convolution for each group"
    last_resort = True

    def penalty(self, problem: Convolution) -> float:
        return min(10 + 5 * math.log2(problem.weight_groups or 1), 35)

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        if not 1 < problem.window.groups <= _MOST_GROUPS:
            yield f"needs from 2 to {_MOST_GROUPS} groups; got {problem.window.groups}"

    def _cuttable(self, problem: Convolution) -> Convolution:
        """Operands whose blocks or bytes straddle groups become plain."""
        changed = {}
        for name, (axis, size) in _group_axes(problem).items():
            operand = problem.operands[name]
            if operand.sliced(axis, 0, size) is None:
                wide = operand.dtype.stored_as(operand.dtype.name.replace("int4", "int8"))
                changed[name] = replace(
                    operand.dense(Layout.logical(operand.rank)), dtype=wide, groups=1
                )
        return problem.with_operands(**changed)

    def _stages(self, problem: Convolution, count: int) -> list[Stage]:
        whole = self._cuttable(problem)
        around = adaptation.staged(problem, whole)
        position = next(i for i, stage in enumerate(around) if stage.main)
        groups = [_one_group(whole, around[position], group) for group in range(count)]
        return [*around[:position], *groups, *around[position + 1 :]]

    def stages(self, problem: Convolution, variant: str, context: Context) -> Sequence[Stage]:
        return self._stages(problem, problem.weight_groups or 1)

    def distinct_stages(
        self, problem: Convolution, variant: str, context: Context
    ) -> Sequence[Stage]:
        return self._stages(problem, 1)


def _group_axes(problem: Convolution) -> dict[str, tuple[int, int]]:
    """For each operand that differs between groups, the axis and its size in one group."""
    axes = {name: 0 if name == "w" or o.rank == 1 else 1 for name, o in problem.operands.items()}
    sizes = {name: problem.operands[name].shape[axis] for name, axis in axes.items()}
    return {n: (axes[n], size // problem.window.groups) for n, size in sizes.items() if size > 1}


def _one_group(problem: Convolution, whole: Stage, group: int) -> Stage:
    parts, wires = {}, dict(whole.wires)
    for name, (axis, size) in _group_axes(problem).items():
        operand = problem.operands[name]
        this, second = operand.sliced(axis, group * size, size), operand.sliced(axis, size, size)
        assert this and second
        # Every group states the worst alignment, so that all have one form.
        parts[name] = replace(this[0], alignment=min(operand.alignment, alignment_of(second[1])))
        wires[name] = Wire(whole.wire(name).source, this[1])
    dense = replace(problem, window=replace(problem.window, groups=1)).with_operands(**parts)
    return Stage("group", dense, wires, main=True)


class Ungroup(AnyForm[Conversion]):
    name = "generic.relayout.group"
    summary = "Treats the G of a grouped weight layout as one more axis"

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        if not (problem.x.layout.grouped or problem.out.layout.grouped):
            yield "needs a layout with G"

    def stages(self, problem: Conversion, variant: str, context: Context) -> Sequence[Stage]:
        x, out, device = problem.x, problem.out, problem.device
        source, target, before, after = x, out, [], []
        wires = {}
        if x.layout.grouped:
            source, wires["x"] = _logical_twin(x), Wire("from")
            copy = conversion(_split(x, x.groups), _split(source, x.groups), device)
            before = [Stage("from", copy, {"out": wires["x"]})]
        if out.layout.grouped:
            target, wires["out"] = _logical_twin(out), Wire("to")
            copy = conversion(_split(target, out.groups), _split(out, out.groups), device)
            after = [Stage("to", copy, {"x": wires["out"]})]
        return [
            *before,
            Stage("main", conversion(source, target, device), wires, main=True),
            *after,
        ]


def _logical_twin(operand: Operand) -> Operand:
    return replace(operand.dense(Layout.logical(operand.rank)), groups=1, batched=False)


def _split(operand: Operand, groups: int) -> Operand:
    """The same bytes as a tensor (G, O, I, ...), without scales: they only move."""
    shape = (groups, operand.shape[0] // groups, *operand.shape[1:])
    layout = operand.layout
    layout = Layout(layout.order, layout.blocks) if layout.grouped else Layout.logical(len(shape))
    return Operand(shape, operand.dtype.unscaled, layout, operand.strides, operand.alignment)
