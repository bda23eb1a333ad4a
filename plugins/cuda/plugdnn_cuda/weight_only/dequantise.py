"""cuda.inner_product.dequantise: many rows, for which the products are most of the time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from plugdnn.backend import Context, Fused, Layout, Stage, Wire, Wrapper, conversion
from plugdnn_cuda.runtime import driver


class Dequantise(Wrapper[Fused]):
    """Unlike the generic wrapper, it keeps a plan's weights small between runs."""

    name = "cuda.inner_product.dequantise"
    summary = "Converts weights with scales for groups into the workspace, then multiplies floats"
    device = "cuda"
    priority = 60
    takes_group_scales = takes_float8 = True

    def unavailable(self) -> str | None:
        return driver.missing_gpu()

    def native(self, problem: Fused, context: Context) -> None:
        return None

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        if not problem.has_group_scales:
            yield "needs weights with a group_size"

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        stored = replace(problem.w, constant=False)  # or the core would run its stage only once
        floats = replace(stored.dense(Layout.logical(2)), dtype=problem.x.dtype)
        scratch = Wire("w:float")
        widening = conversion(stored, floats, problem.device)
        return [
            Stage("w", widening, {"x": Wire("w"), "out": scratch}),
            Stage("main", problem.with_operands(w=floats), {"w": scratch}, main=True),
        ]
