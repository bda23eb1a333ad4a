"""Fitting a problem to the form that an algorithm needs: objecting, relabelling or converting."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from plugdnn.extension.algorithm import Native, Stage, Wire
from plugdnn.operators.base import Problem
from plugdnn.operators.relayout import conversion
from plugdnn.tensors.layouts import Layout, as_layout
from plugdnn.tensors.operand import Operand

SCRATCH_ALIGNMENT = 256


def _wanted_layout(native: Native, name: str, operand: Operand) -> Layout | None:
    return as_layout(native.layouts[name], operand.rank) if name in native.layouts else None


def _operand_objections(name: str, operand: Operand, native: Native) -> Iterator[str]:
    if (dtype := native.dtypes.get(name, operand.dtype.name)) != operand.dtype.name:
        yield f"needs {name} in {dtype}; got {operand.dtype.name}"
    if (layout := _wanted_layout(native, name, operand)) is not None:
        if not operand.is_dense_in(layout):
            strides = f" with strides {operand.strides}" * (operand.strides is not None)
            spelt = layout.lettered(operand.layout.for_weights)
            yield f"needs {name} dense in {spelt}; got {operand.layout}{strides}"
        if operand.alignment < native.alignment:
            yield f"needs {name} aligned to {native.alignment} bytes; got {operand.alignment}"
    elif not operand.is_plain:
        yield f"needs {name} free of blocks and nibbles; got {operand}"
    if not operand.is_element_aligned:
        yield f"needs {name}'s elements aligned to their size, {operand.itemsize} bytes"


def native_objections(problem: Problem, native: Native | None) -> Iterator[str]:
    if native is None:
        return
    for name, operand in problem.operands.items():
        yield from _operand_objections(name, operand, native)
    padded = problem.padded_channels(native.in_channels, native.out_channels)
    if padded is not problem and padded != problem:
        yield (
            f"needs input and output channels in multiples of {native.in_channels} and "
            f"{native.out_channels}; got {problem.channels[0]} and {problem.channels[1]}"
        )


def relabelled(problem: Problem, native: Native | None) -> Problem:
    """A problem that fits, with its layouts named as the algorithm names them."""
    if native is None:
        return problem
    renamed = {
        name: operand.relabelled(layout) or operand
        for name, operand in problem.operands.items()
        if (layout := _wanted_layout(native, name, operand)) is not None
    }
    return problem.with_operands(**renamed)


def in_layouts_of(planned: Problem, problem: Problem) -> Problem | None:
    """The same memory in the layouts of another problem, if strides can describe that."""
    renamed = {}
    for name, operand in problem.operands.items():
        if operand.layout is not (layout := planned.operands[name].layout):
            if (same := operand.relabelled(layout)) is None:
                return None
            renamed[name] = same
    return problem.with_operands(**renamed) if renamed else problem


def adapted(problem: Problem, native: Native) -> Problem | None:
    """The nearest problem that fits, or None if its channels cannot be padded."""
    padded = problem.padded_channels(native.in_channels, native.out_channels)
    if padded is None:
        return None
    changed = {}
    for name, operand in padded.operands.items():
        if any(_operand_objections(name, operand, native)):
            dtype = operand.dtype.stored_as(native.dtypes.get(name, operand.dtype.name))
            own = operand.layout if operand.layout.is_plain else Layout.logical(operand.rank)
            layout = _wanted_layout(native, name, operand) or own
            groups = (padded.weight_groups or 1) if layout.grouped else 1
            changed[name] = replace(operand.dense(layout), dtype=dtype, groups=groups)
    return relabelled(padded.with_operands(**changed), native)


def staged(problem: Problem, inner: Problem, algo: str | None = None) -> list[Stage]:
    """Stages that run `problem` as `inner`, converting the operands that differ."""
    before, after, wires = [], [], {}
    for name, outer in problem.operands.items():
        wanted = inner.operands[name]
        if outer.relabelled(wanted.layout) == wanted:
            continue
        wires[name] = scratch = Wire(f"{name}:converted")
        if name in dict(problem.inputs):
            copy = conversion(outer, wanted, problem.device)
            before.append(Stage(name, copy, {"x": Wire(name), "out": scratch}))
        else:
            copy = conversion(_cropped(wanted, outer.shape), outer, problem.device)
            after.append(Stage(name, copy, {"x": scratch, "out": Wire(name)}))
    return [*before, Stage("main", inner, wires, main=True, algo=algo), *after]


def _cropped(operand: Operand, shape: tuple[int, ...]) -> Operand:
    dtype = operand.dtype
    if dtype.axis is not None:
        dtype = dtype.channels(0, shape[dtype.axis])
    return replace(operand, shape=shape, dtype=dtype).with_strides(operand.array_strides)


def scratch_places(problem: Problem, stages: list[Stage]) -> tuple[dict[str, int], int]:
    """The offset of each buffer that stages write besides the operands, and their total size."""
    sizes: dict[str, int] = {}
    for stage in stages:
        for name, operand in stage.problem.outputs:
            source, offset = stage.wire(name)
            if source not in problem.operands:
                sizes[source] = max(sizes.get(source, 0), offset + operand.span[1])
    places, total = {}, 0
    for source, size in sizes.items():
        places[source] = total
        total += size + -size % SCRATCH_ALIGNMENT
    return places, total
