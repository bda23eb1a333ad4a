"""Convolutions that are one kernel over Images, after another that may pack their weights."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from plugdnn.backend import (
    Context,
    Convolution,
    Fused,
    Kernel,
    PackingKernel,
    Setup,
    packing_workspace,
)
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    binary_operands,
    epilogue_arguments,
    fusion_objections,
    operand_form,
    type_objections,
    types_and_steps,
)
from plugdnn_cuda.common.images import (
    AnyConvolution,
    image_of,
    pixel_strides,
    size_objections,
    window_objections,
)
from plugdnn_cuda.runtime.arguments import type_of
from plugdnn_cuda.runtime.compiler import compile_all
from plugdnn_cuda.runtime.device import CudaAlgorithm, Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Launcher, Pointer
from plugdnn_cuda.runtime.program import Packer, Program

MOST_VARIANTS = 12


def epilogue_settings(problem: Fused, run: int = 1) -> dict[str, object]:
    """For a kernel whose threads write `run` adjacent channels."""
    operands = binary_operands(problem).values()
    return types_and_steps(problem) | {
        "OPERAND_FORMS": [f"form_{operand_form(operand, run)}" for operand in operands],
        "WEI": type_of(problem.w),
        "OUT_ZERO": problem.out.dtype.has_zero_point,
        "WEIGHT_ZERO": problem.w.dtype.has_zero_point,
    }


def common_objections(problem: AnyConvolution, takes_volumes: bool = False) -> Iterator[str]:
    assert problem.window
    yield from type_objections(problem)
    yield from size_objections(problem, takes_volumes)
    yield from window_objections(problem.window)
    if isinstance(problem, Fused):
        yield from fusion_objections(problem)
        if type_of(problem.bias) == "f64":
            yield "does not take a float64 bias"


class ImageConvolution(CudaAlgorithm[Convolution]):
    takes_volumes = False  # whether it convolves in 3 dimensions

    @abstractmethod
    def limits(self, problem: Convolution, hardware: Hardware) -> Iterator[str]:
        """Its own objections, to a problem that meets the common ones."""

    @abstractmethod
    def tilings(self, problem: Convolution, hardware: Hardware) -> Iterable[str]:
        """Its variants, best guess first."""

    @abstractmethod
    def packer(self, problem: Convolution) -> Packer | None:
        """None if the kernel reads the weights in place."""

    @abstractmethod
    def program(self, problem: Convolution, variant: str, hardware: Hardware) -> Program: ...

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        hardware = gpu_of(context).hardware
        common = list(common_objections(problem, self.takes_volumes))
        yield from common or self.limits(problem, hardware)

    def variants(self, problem: Convolution, context: Context) -> Iterable[str]:
        return _tilings(self, problem, gpu_of(context).hardware)[:MOST_VARIANTS]

    def variant_objections(
        self, problem: Convolution, variant: str, context: Context
    ) -> Iterator[str]:
        if variant not in _tilings(self, problem, gpu_of(context).hardware):
            yield from super().variant_objections(problem, variant, context)

    def workspace(self, problem: Convolution, variant: str, context: Context) -> int:
        return packing_workspace(problem, self.packed_bytes(problem))

    def packed_bytes(self, problem: Convolution) -> int:
        packer = self.packer(problem)
        return packer.nbytes if packer else 0

    def precompile(self, problem: Convolution, variants: Sequence[str], context: Context) -> None:
        hardware = gpu_of(context).hardware
        sources = (self.program(problem, variant, hardware).source for variant in variants)
        compile_all(sources, hardware.architecture)

    def build(self, setup: Setup[Convolution]) -> Kernel[Convolution]:
        return _ImageKernel(self, setup)


@lru_cache(maxsize=256)
def _tilings(algorithm: ImageConvolution, problem: Convolution, hardware: Hardware) -> list[str]:
    return list(algorithm.tilings(problem, hardware))


class _ImageKernel(PackingKernel[Convolution]):
    def __init__(self, algorithm: ImageConvolution, setup: Setup[Convolution]) -> None:
        problem = setup.problem
        self._algorithm, self._variant, self._gpu = algorithm, setup.variant, gpu_of(setup.context)
        self._scaling = ChannelScaling.of(problem.w.dtype, self._gpu, problem.out_channels)
        super().__init__(setup, algorithm.packed_bytes(problem))

    def packers(self, problem: Convolution) -> list[Launcher]:
        packer = self._algorithm.packer(problem)
        return [packer.program.launcher(self._gpu, w="w", packed="workspace")] if packer else []

    def launches(self, problem: Convolution, weights: int) -> list[Launcher]:
        program = self._algorithm.program(problem, self._variant, self._gpu.hardware)
        names = {"x": problem.inputs[0][0], "out": "out"} | ({"z": "z"} if problem.z else {})
        io: dict[str, Any] = {
            f: image_of(problem.operands[n]).arguments() for f, n in names.items()
        }
        io["epilogue"] = epilogue_arguments(problem, self._scaling, problem.factor_dtype)
        io["out_channels"] = problem.out_channels
        io["bias_stride"] = problem.bias.logical_strides[0] if problem.bias else 0
        io["w"], binaries = weights, binary_operands(problem)
        io["operands"] = [pixel_strides(operand) for operand in binaries.values()]
        arguments = program.record(io=io)
        pointers = [Pointer(arguments["io"][field]["base"], name) for field, name in names.items()]
        pointers += [Pointer(arguments["io"]["bias"], "bias")] if problem.bias else []
        bases = arguments["io"]["operands"]["base"]
        pointers += [Pointer(bases[k, ...], name) for k, name in enumerate(binaries)]
        if not weights:
            source = "workspace" if self._algorithm.packer(problem) else "w"
            pointers.append(Pointer(arguments["io"]["w"], source))
        tables = self._scaling.tables
        return [Launcher(self._gpu, program.source, program.grid, arguments, pointers, tables)]
