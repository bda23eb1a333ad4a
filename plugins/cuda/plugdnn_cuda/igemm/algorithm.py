"""The algorithms cuda.*.jit for convolution, whose variants are kernel descriptors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from plugdnn import ArgumentError
from plugdnn.backend import Context, Kernel, Layout, LruCache, Native, Setup
from plugdnn_cuda.common.epilogue import type_objections
from plugdnn_cuda.common.images import AnyConvolution
from plugdnn_cuda.igemm import catalogue
from plugdnn_cuda.igemm.cost_model import predict
from plugdnn_cuda.igemm.descriptors.descriptor import KernelDesc
from plugdnn_cuda.igemm.forward.kernel import ConvolutionKernel, workspace_bytes
from plugdnn_cuda.igemm.generator import source_of
from plugdnn_cuda.igemm.gradient.kernel import GradientKernel
from plugdnn_cuda.igemm.operands import native_form
from plugdnn_cuda.igemm.patches import has_wide_patches
from plugdnn_cuda.igemm.task import Task, family_objections
from plugdnn_cuda.runtime.compiler import compile_all
from plugdnn_cuda.runtime.device import CudaAlgorithm, gpu_of

OPERATORS = ("conv", "conv_transpose", "conv_backward_weights")
MOST_VARIANTS = 12
_descriptors: LruCache[str, KernelDesc] = LruCache(4096)


def _task(problem: AnyConvolution, context: Context) -> Task:
    return _shared(Task(problem, gpu_of(context).hardware, context.options.allow_tf32))


@lru_cache(maxsize=256)
def _shared(task: Task) -> Task:
    """The first of its equals, which has already worked out its geometry."""
    return task


@lru_cache(maxsize=256)
def _variants(task: Task) -> list[str]:
    found = catalogue.ranked(task)
    # One that needs no workspace is always on offer.
    plain = [desc for desc in found if not desc.stream_k][:1]
    offered = {str(desc): desc for desc in found[: MOST_VARIANTS - 1] + plain}
    for variant, desc in offered.items():
        _descriptors.put(variant, desc)
    return list(offered)


def _descriptor(variant: str) -> KernelDesc:
    """The core knows a variant by its text. Only one that was named or stored is ever parsed."""
    return _descriptors.get_or_make(variant, lambda: KernelDesc.parse(variant))


class Jit(CudaAlgorithm[AnyConvolution]):
    summary = "Implicit GEMM with the epilogue fused, generated from a kernel descriptor"
    priority = 70

    def __init__(self, operator: str) -> None:
        self.name = f"cuda.{operator}.jit"
        self.takes_float8 = operator != "conv_backward_weights"

    def native(self, problem: AnyConvolution, context: Context) -> Native:
        task = _task(problem, context)
        return (
            Native()
            if any(self.objections(problem, context))
            else native_form(task.gemm, task.hardware)
        )

    def preferred_layouts(
        self, problem: AnyConvolution, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        rank = problem.x.rank
        return {
            n: Layout.channels_last(rank) for n, o in problem.operands.items() if o.rank == rank
        }

    def objections(self, problem: AnyConvolution, context: Context) -> Iterator[str]:
        task = _task(problem, context)
        if task.gemm.prop == "bwd_w":
            yield from task.hardware.tensor_core_objections(problem.x.dtype)
        yield from type_objections(problem)
        yield from family_objections(task.gemm)

    def rank(self, problem: AnyConvolution, context: Context) -> float:
        """Tensor cores multiply mostly zeros in a depthwise layer, or in patches as they are."""
        gemm = _task(problem, context).gemm
        if has_wide_patches(problem):
            return 60
        return 50 if gemm.window.groups > 1 and gemm.group_inputs == 1 else self.priority

    def variants(self, problem: AnyConvolution, context: Context) -> list[str]:
        return _variants(_task(problem, context))

    def variant_objections(
        self, problem: AnyConvolution, variant: str, context: Context
    ) -> Iterator[str]:
        try:
            yield from _task(problem, context).objections(_descriptor(variant))
        except ArgumentError as error:
            yield str(error)

    def workspace(self, problem: AnyConvolution, variant: str, context: Context) -> int:
        task = _task(problem, context)
        return workspace_bytes(task.fit(_descriptor(variant)), task)

    def remark(self, problem: AnyConvolution, variant: str, context: Context) -> str:
        task = _task(problem, context)
        (predicted,) = predict([task.fit(_descriptor(variant))], task)
        return f"the cost model expects {predicted:.3g} us"

    def precompile(
        self, problem: AnyConvolution, variants: Sequence[str], context: Context
    ) -> None:
        task = _task(problem, context)
        sources = [source_of(task.fit(_descriptor(variant))) for variant in variants]
        compile_all(sources, task.hardware.architecture)

    def build(self, setup: Setup) -> Kernel:
        desc, task = _descriptor(setup.variant), _task(setup.problem, setup.context)
        if desc.prop == "bwd_w":
            return GradientKernel(desc, task, gpu_of(setup.context))
        return ConvolutionKernel(desc, task, setup)
