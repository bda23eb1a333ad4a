"""cuda.inner_product.wgmma: Hopper's kernel for any number of rows, over one packing."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from plugdnn.backend import (
    Context,
    Fused,
    Kernel,
    Operand,
    PackingKernel,
    Setup,
    packing_workspace,
)
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    binary_operands,
    epilogue_arguments,
    fusion_objections,
    types_and_steps,
)
from plugdnn_cuda.common.images import VECTOR_BYTES, has_whole_chunks
from plugdnn_cuda.common.wgmma import wgmma_function
from plugdnn_cuda.igemm import tensor_map
from plugdnn_cuda.runtime.arguments import divisor, type_of
from plugdnn_cuda.runtime.compiler import Source, compile_all
from plugdnn_cuda.runtime.device import Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Grid, Launcher, Pointer
from plugdnn_cuda.runtime.program import Program, ceil_div
from plugdnn_cuda.weight_only import panels
from plugdnn_cuda.weight_only.base import GroupedProduct, matrix, matrix_pointers
from plugdnn_cuda.weight_only.tilings import TILINGS, Sizes, Tiling, ranked

_AUTOMATIC = "auto"  # the variant that picks a tiling for each call's rows
_MOST_VARIANTS = 10
_BOX_BYTES = 128
_FEW_ROWS = 32  # Up to this, `streaming` is faster than packing the weights on each run.


def _has_runs(operand: Operand | None, outputs: int) -> bool:
    """Whether eight adjacent outputs can move at once."""
    if not operand or outputs % 8:
        return False
    row, column = matrix(operand).values()
    nbytes = min(8 * operand.itemsize, VECTOR_BYTES)
    return column == operand.itemsize and math.gcd(operand.alignment, row) % nbytes == 0


def tiling_for(problem: Fused, variant: str, hardware: Hardware) -> Tiling:
    return Tiling.parse(variant) or ranked(Sizes.of(problem), hardware)[0]


def program_for(problem: Fused, tiling: Tiling, hardware: Hardware) -> Program:
    w, sizes, binaries = problem.w, Sizes.of(problem), binary_operands(problem).values()
    (rows, outputs), (loader_registers, registers) = problem.out.shape, tiling.registers
    settings = {
        **types_and_steps(problem),
        **panels.settings(w),
        **{name.upper(): value for name, value in tiling._asdict().items()},
        "SCALES_SUMS": tiling.scales_sums(sizes),
        "SUMS_IN_RING": tiling.has_sums_in_ring,
        "LOADER_REGISTERS": loader_registers,
        "REGISTERS": registers,
        "OUT_ZERO": problem.out.dtype.has_zero_point,
        "OUT_RUNS": _has_runs(problem.out, outputs),
        "Z_RUNS": _has_runs(problem.z, outputs),
        "OPERAND_FORMS": ["form_axb" if _has_runs(o, outputs) else "form_any" for o in binaries],
    }
    stages = tiling.stages(sizes, hardware)
    values: dict[str, Any] = {
        **{name: matrix(problem.operands.get(name)) for name in ("bias", "z", "out")},
        "operands": list(map(matrix, binaries)),
        "epilogue": epilogue_arguments(problem, ChannelScaling(1, 0), problem.x.dtype),
        "column_tiles": divisor(ceil_div(outputs, tiling.columns)),
        "rows": rows,
        "tile_rows": tiling.tile_rows(rows),
        "outputs": outputs,
        "constant": w.constant,
        "steps": sizes.steps,
        "stages": stages,
    }
    instruction = wgmma_function(
        "wgmma", tiling.rows, type_of(problem.x), type_of(problem.x), a_in_registers=True
    )
    source = Source.of(
        "weight_only/wgmma.cu", "grouped_product", settings, instructions=instruction
    )
    threads = 128 * (tiling.warpgroups + 1)
    grid = Grid(tiling.grid(sizes), threads, tiling.shared_bytes(sizes, stages), tiling.split)
    return Program(source, "WgmmaArguments", values, grid)


class Wgmma(GroupedProduct):
    name = "cuda.inner_product.wgmma"
    summary = "Packed weights with scales for groups, dequantised in registers for Hopper's wgmma"
    priority = 80

    def reads_in_place(self, x: Operand) -> bool:
        """TMA's rows follow one another."""
        pitch = x.logical_strides[0] if has_whole_chunks(x) else None
        return pitch is not None and (x.shape[0] == 1 or pitch >= x.shape[1] * x.itemsize)

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if not problem.has_group_scales:
            return
        yield from gpu_of(context).hardware.hopper_objections()
        if problem.x.itemsize != 2:
            yield f"needs data in float16 or bfloat16; got {problem.x.dtype.name}"
        yield from fusion_objections(problem)

    def rank(self, problem: Fused, context: Context) -> float:
        return self.priority if problem.w.constant or problem.x.shape[0] > _FEW_ROWS else 70

    def variants(self, problem: Fused, context: Context) -> list[str]:
        others = ranked(Sizes.of(problem), gpu_of(context).hardware)[1:_MOST_VARIANTS]
        return [_AUTOMATIC, *map(str, others)]

    def variant_objections(self, problem: Fused, variant: str, context: Context) -> Iterator[str]:
        tiling, hardware = Tiling.parse(variant), gpu_of(context).hardware
        if not (tiling and tiling in TILINGS and tiling.stages(Sizes.of(problem), hardware)):
            yield from super().variant_objections(problem, variant or _AUTOMATIC, context)

    def remark(self, problem: Fused, variant: str, context: Context) -> str:
        return f"tiling {tiling_for(problem, variant, gpu_of(context).hardware)}"

    def workspace(self, problem: Fused, variant: str, context: Context) -> int:
        return packing_workspace(problem, panels.packed_bytes(problem.w))

    def precompile(self, problem: Fused, variants: Sequence[str], context: Context) -> None:
        hardware = gpu_of(context).hardware
        tilings = (tiling_for(problem, each, hardware) for each in variants)
        sources = (program_for(problem, each, hardware).source for each in tilings)
        compile_all(sources, hardware.architecture)

    def build(self, setup: Setup[Fused]) -> Kernel[Fused]:
        return _WgmmaKernel(setup)


class _WgmmaKernel(PackingKernel[Fused]):
    def __init__(self, setup: Setup[Fused]) -> None:
        self._gpu, self._variant, problem = gpu_of(setup.context), setup.variant, setup.problem
        table, factors = panels.tables(problem.w, problem.x.dtype)
        self._table, self._factors = self._gpu.table(table), self._gpu.table(factors)
        super().__init__(setup, panels.packed_bytes(problem.w))
        if self.weights:  # They hold a copy of the table.
            self._gpu.synchronize()
            del self._table

    def packers(self, problem: Fused) -> list[Launcher]:
        program = panels.packer(problem)
        arguments = program.record(table=self._table.address)
        pointers = [Pointer(arguments["w"], "w"), Pointer(arguments["packed"])]
        source, grid = program.source, program.grid
        return [Launcher(self._gpu, source, grid, arguments, pointers, [self._table])]

    def launches(self, problem: Fused, weights: int) -> list[Launcher]:
        gpu, x = self._gpu, problem.x
        tiling = tiling_for(problem, self._variant, gpu.hardware)
        program = program_for(problem, tiling, gpu.hardware)
        box = tiling.tile_rows(x.shape[0]), _BOX_BYTES
        words = tensor_map.encode(gpu, x, type_of(x), box, (), halo=False)
        arguments = program.record(
            map={"opaque": words}, packed=weights, factors=self._factors.address
        )
        operands = list(binary_operands(problem))
        pointers = matrix_pointers(problem, arguments, ("bias", "z", "out"), operands)
        pointers += [] if weights else [Pointer(arguments["packed"])]
        source, grid, complete = program.source, program.grid, tensor_map.address_writer(gpu, "x")
        return [Launcher(gpu, source, grid, arguments, pointers, [self._factors], complete)]
