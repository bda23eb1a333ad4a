"""A new operator: what it means, and one way to run it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import plugdnn as dnn
from plugdnn.backend import (
    Algorithm,
    Context,
    Kernel,
    Launch,
    Native,
    Operand,
    Operator,
    Problem,
    Setup,
    array_at,
)


@dataclass(frozen=True, kw_only=True)
class Pooling(Problem):
    size: int


class MaxPool(Operator):
    """The largest value in each `size` by `size` square of x (N, C, H, W)."""

    name = "max_pool"
    inputs = ("x",)

    def describe(self, x: Operand, size: int = 2) -> Pooling:
        if x.rank != 4 or not isinstance(size, int) or not 1 <= size <= min(x.shape[2:]):
            raise dnn.ShapeError(
                f"max_pool got shape {x.shape} and size {size!r}. Pass (N, C, H, W), and a size "
                "from 1 to the smaller of H and W."
            )
        batch, channels, height, width = x.shape
        out = x.like((batch, channels, height // size, width // size))
        return Pooling(
            operator=self.name,
            inputs=(("x", replace(x, batched=True)),),  # so that a plan takes any batch size
            outputs=(("out", replace(out, batched=True)),),
            size=size,
        )

    def validate(self, problem: Pooling) -> None:
        if problem.out.dtype != problem.x.dtype:
            raise dnn.DTypeError(
                f"max_pool keeps x's dtype, {problem.x.dtype}; got {problem.out.dtype} for the "
                "output. Convert the result with dnn.relayout."
            )

    def reference(self, problem: Pooling, values: Mapping[str, Any]) -> Mapping[str, Any]:
        (batch, channels, height, width), size = problem.out.shape, problem.size
        covered = values["x"][:, :, : height * size, : width * size]
        return {"out": covered.reshape(batch, channels, height, size, width, size).max((3, 5))}


class RunningMaximum(Algorithm[Pooling], Kernel[Pooling]):
    """It packs nothing, so it can be its own kernel."""

    name = "example.max_pool.running"
    summary = "One pass over the output for each position in the square"

    def native(self, problem: Pooling, context: Context) -> Native:
        # generic.max_pool.relayout converts other layouts to this one, and unpacks 4-bit values.
        wide = problem.x.dtype.name.replace("int4", "int8")
        return Native(layouts={"x": "NHWC", "out": "NHWC"}, dtypes={"x": wide, "out": wide})

    def build(self, setup: Setup[Pooling]) -> Kernel[Pooling]:
        return self

    def bind(self, problem: Pooling) -> Launch:
        size, (height, width) = problem.size, problem.out.shape[2:]

        def launch(pointers: Mapping[str, int], workspace: int, stream: int) -> None:
            x, out = array_at(pointers["x"], problem.x), array_at(pointers["out"], problem.out)
            for row, column in np.ndindex(size, size):
                met = x[:, row : height * size : size, column : width * size : size]
                np.maximum(out if row or column else met, met, out=out)

        return launch
