"""A schedule's steps as problems, at one set of sizes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import plugdnn as dnn
from plugdnn.backend import Context, Layout, Operand, PlanFamily, Problem
from plugdnn.graph.execution.regions import Region
from plugdnn.graph.execution.schedule import ScheduledStep
from plugdnn.graph.ir import CONVOLUTIONS
from plugdnn.graph.sizes import OpenSize, evaluate, symbols

_ON_IMAGES = (*CONVOLUTIONS, "pool", "resize")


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
        if type(value) is tuple:
            return tuple([each if type(each) is int else self.of(each) for each in value])
        return value

    def told(self, value: Any) -> str:
        return ", ".join(f"{name} = {self.values[name]}" for name in sorted(symbols(value)))


class Poser:
    """`alignments` are those of the inputs' addresses."""

    def __init__(self, sizes: Sizes, alignments: Mapping[int, int], context: Context) -> None:
        self._sizes, self._alignments, self._context = sizes, alignments, context
        self._operands: dict[Hashable, Operand] = {}  # Layers repeat, and so do their regions.

    def is_empty(self, step: ScheduledStep) -> bool:
        return 0 in self._sizes.of(step.operands["out"].shape)

    def has_positive_sizes(self, step: ScheduledStep) -> bool:
        return all(n > 0 for each in step.operands.values() for n in self._sizes.of(each.shape))

    def problem(self, step: ScheduledStep, family: PlanFamily) -> Problem:
        is_image = step.operator in _ON_IMAGES
        operands = {name: self._operand(region, is_image) for name, region in step.operands.items()}
        parameters = {name: self._sizes.of(value) for name, value in step.parameters.items()}
        try:
            return family.pose(operands, parameters, self._context)
        except dnn.Error as error:
            raise type(error)(f"{step.node.op} {step.node.name!r}: {error}") from None

    def _operand(self, region: Region, is_image: bool) -> Operand:
        storage, of = region.storage, self._sizes.of
        start = self._alignments[storage.index] if storage.kind == "input" else 16
        shape, strides = of(region.shape), of(region.strides)
        alignment = math.gcd(start, of(region.offset))
        key = shape, strides, region.dtype, alignment, is_image
        if (operand := self._operands.get(key)) is None:
            layout = (Layout.channels_last if is_image else Layout.logical)(len(shape))
            operand = Operand(shape, region.dtype, layout, alignment=alignment)
            operand = operand.with_strides([strides[axis] for axis in layout.order])
            operand = self._operands[key] = operand.in_memory_order()
        return operand


def form_key(step: ScheduledStep) -> Hashable:
    """Equal for steps whose problems differ, at any sizes, only in their weights and scales."""
    operands = tuple(
        (name, shape, strides, dtype.form(), storage.index if storage.kind == "input" else None,
         offset if isinstance(offset, OpenSize) else math.gcd(offset, 16))
        for name, (storage, offset, shape, strides, dtype) in step.operands.items()
    )  # fmt: skip
    constants = tuple((n, node.shape, node.dtype.form()) for n, node in step.constants.items())
    # A dtype's text rounds its scale, which is part of the form where it is no operand's.
    dtypes = tuple(each for each in step.parameters.values() if isinstance(each, dnn.DType))
    return step.operator, operands, constants, repr(step.parameters), dtypes


def has_open_sizes(step: ScheduledStep) -> bool:
    sizes = tuple((each.offset, each.shape, each.strides) for each in step.operands.values())
    return bool(symbols((sizes, *step.parameters.values())))
