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
    Launch,
    Problem,
    Setup,
    WeightGradient,
)
from plugdnn_cuda.common.epilogue import (
    ChannelScaling,
    epilogue_arguments,
    type_objections,
    types_and_steps,
)
from plugdnn_cuda.common.images import image_of, size_objections, window_objections
from plugdnn_cuda.runtime.arguments import type_of
from plugdnn_cuda.runtime.compiler import compile_all
from plugdnn_cuda.runtime.device import CudaAlgorithm, Hardware, gpu_of
from plugdnn_cuda.runtime.launcher import Launcher, Pointer, in_sequence
from plugdnn_cuda.runtime.program import Packer, Program

MOST_VARIANTS = 12


def epilogue_settings(problem: Fused) -> dict[str, object]:
    return types_and_steps(problem) | {
        "WEI": type_of(problem.w),
        "OUT_ZERO": problem.out.dtype.has_zero_point,
        "WEIGHT_ZERO": problem.w.dtype.has_zero_point,
    }


def common_objections(problem: Problem, hardware: Hardware) -> Iterator[str]:
    assert isinstance(problem, Convolution | WeightGradient) and problem.window
    yield from type_objections(problem)
    yield from size_objections(problem)
    yield from hardware.objections((8, 0))
    yield from window_objections(problem.window)
    if isinstance(problem, Fused):
        if problem.bias and problem.bias.rank > 1:
            yield f"needs a bias with one value for each channel; got shape {problem.bias.shape}"
        if any(step.operand for step in problem.post_ops):
            yield "does not fuse Binary post-ops"
        if "f64" in (type_of(problem.z), type_of(problem.bias)):
            yield "does not take a float64 bias or residual"


class ImageConvolution(CudaAlgorithm):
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

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        assert isinstance(problem, Convolution)
        hardware = gpu_of(context).hardware
        yield from list(common_objections(problem, hardware)) or self.limits(problem, hardware)

    def variants(self, problem: Problem, context: Context) -> Iterable[str]:
        return _tilings(self, problem, gpu_of(context).hardware)[:MOST_VARIANTS]

    def variant_objections(self, problem: Problem, variant: str, context: Context) -> Iterator[str]:
        if variant not in _tilings(self, problem, gpu_of(context).hardware):
            yield from super().variant_objections(problem, variant, context)

    def workspace(self, problem: Problem, variant: str, context: Context) -> int:
        assert isinstance(problem, Convolution)
        packer = None if problem.w.constant else self.packer(problem)
        return packer.nbytes if packer else 0

    def precompile(self, problem: Problem, variants: Sequence[str], context: Context) -> None:
        assert isinstance(problem, Convolution)
        hardware = gpu_of(context).hardware
        sources = (self.program(problem, variant, hardware).source for variant in variants)
        compile_all(sources, hardware.architecture)

    def build(self, setup: Setup) -> Kernel:
        return _ImageKernel(self, setup)


@lru_cache(maxsize=256)
def _tilings(algorithm: ImageConvolution, problem: Problem, hardware: Hardware) -> list[str]:
    assert isinstance(problem, Convolution)
    return list(algorithm.tilings(problem, hardware))


class _ImageKernel(Kernel):
    """Constant weights are packed once. Others are packed into the workspace on every run."""

    def __init__(self, algorithm: ImageConvolution, setup: Setup) -> None:
        problem = setup.problem
        assert isinstance(problem, Convolution)
        self._algorithm, self._variant, self._gpu = algorithm, setup.variant, gpu_of(setup.context)
        self._scaling = ChannelScaling.of(problem.w.dtype, self._gpu, problem.out_channels)
        self._weights = None
        if problem.w.constant and (packer := algorithm.packer(problem)):
            self._weights = self._gpu.allocate(packer.nbytes)
            self._pack_launcher(packer)(setup.constants, self._weights.address, 0)
            self.packed = {"w"}

    def _pack_launcher(self, packer: Packer) -> Launcher:
        return packer.program.launcher(self._gpu, w="w", packed="workspace")

    def bind(self, problem: Problem) -> Launch:
        assert isinstance(problem, Convolution)
        program = self._algorithm.program(problem, self._variant, self._gpu.hardware)
        names = {"x": problem.inputs[0][0], "out": "out"} | ({"z": "z"} if problem.z else {})
        io: dict[str, Any] = {
            f: image_of(problem.operands[n]).arguments() for f, n in names.items()
        }
        io["epilogue"] = epilogue_arguments(problem, self._scaling, problem.x.dtype)
        io["out_channels"] = problem.out_channels
        io["bias_stride"] = problem.bias.logical_strides[0] if problem.bias else 0
        io["w"] = self._weights.address if self._weights else 0
        arguments = program.record(io=io)
        pointers = [Pointer(arguments["io"][field]["base"], name) for field, name in names.items()]
        pointers += [Pointer(arguments["io"]["bias"], "bias")] if problem.bias else []
        packer = None if self._weights else self._algorithm.packer(problem)
        if not self._weights:
            pointers.append(Pointer(arguments["io"]["w"], "workspace" if packer else "w"))
        tables = self._scaling.tables
        main = Launcher(self._gpu, program.source, program.grid, arguments, pointers, tables)
        launch: Launch = in_sequence([self._pack_launcher(packer), main] if packer else [main])
        return launch
