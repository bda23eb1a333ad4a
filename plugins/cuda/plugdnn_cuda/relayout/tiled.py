"""cuda.relayout.tiled: a transpose in shared memory. A variant is the size of a tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from plugdnn.backend import Context, Conversion, Kernel, Launch, Setup
from plugdnn_cuda.common.epilogue import type_objections
from plugdnn_cuda.relayout.tiling import Tiling, common_digits
from plugdnn_cuda.runtime.arguments import NARROW_LIMIT
from plugdnn_cuda.runtime.compiler import compile_all
from plugdnn_cuda.runtime.device import Cuda, CudaAlgorithm, gpu_of

TILE_BYTES = {"8k": 8 << 10, "16k": 16 << 10, "4k": 4 << 10, "32k": 32 << 10}
_MOST_DIGITS = 20
_LEAST_TILED_BYTES = 64 << 10  # Below this, compiling a kernel for the shape does not pay.


class Tiled(CudaAlgorithm[Conversion]):
    name = "cuda.relayout.tiled"
    summary = "Transposes tiles in shared memory, converting on the way: long runs on both sides"
    priority = 60
    takes_float8 = True

    def native(self, problem: Conversion, context: Context) -> None:
        return None

    def objections(self, problem: Conversion, context: Context) -> Iterator[str]:
        yield from type_objections(problem)
        if problem.x.dtype.per_channel or problem.out.dtype.per_channel:
            yield "needs one scale for each tensor"
        if (digits := common_digits(problem)) is None:
            yield f"needs aligned bytes in whole, nested blocks; got {problem.x} and {problem.out}"
            return
        for side, name in enumerate(("x", "out")):
            if all(digit.strides[side] != problem.operands[name].itemsize for digit in digits):
                yield f"needs an axis along which {name} is contiguous"
        if len(digits) > _MOST_DIGITS:
            yield f"takes at most {_MOST_DIGITS} stored axes; got {len(digits)}"
        if (
            problem.out.size >= NARROW_LIMIT
            and self._tiling(problem, "4k").blocks >= NARROW_LIMIT // 16
        ):
            yield "would need too many tiles for runs as short as these"

    @staticmethod
    def _tiling(problem: Conversion, variant: str) -> Tiling:
        return Tiling(problem, TILE_BYTES[variant])

    def rank(self, problem: Conversion, context: Context) -> float:
        if problem.out.nbytes < _LEAST_TILED_BYTES:
            return 40
        tiling = self._tiling(problem, "8k")
        return self.priority if tiling.transposes and math.prod(tiling.tile) >= 256 else 40

    def variants(self, problem: Conversion, context: Context) -> list[str]:
        return list(TILE_BYTES)

    def precompile(self, problem: Conversion, variants: Sequence[str], context: Context) -> None:
        sources = (self._tiling(problem, variant).program().source for variant in variants)
        compile_all(sources, gpu_of(context).hardware.architecture)

    def build(self, setup: Setup[Conversion]) -> Kernel[Conversion]:
        return _TiledKernel(gpu_of(setup.context), TILE_BYTES[setup.variant])


class _TiledKernel(Kernel[Conversion]):
    def __init__(self, gpu: Cuda, tile_bytes: int) -> None:
        self._gpu, self._tile_bytes = gpu, tile_bytes

    def bind(self, problem: Conversion) -> Launch:
        return Tiling(problem, self._tile_bytes).program().launcher(self._gpu, x="x", out="out")
