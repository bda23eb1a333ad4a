"""cuda.normalize.rows and cuda.softmax.rows."""

from __future__ import annotations

from collections.abc import Sequence

from plugdnn.backend import Context, NormalizeProblem, SoftmaxProblem
from plugdnn_cuda.auxiliary import nibbles
from plugdnn_cuda.auxiliary.base import AuxiliaryAlgorithm, Dispatch
from plugdnn_cuda.auxiliary.program import activation_text
from plugdnn_cuda.auxiliary.reduce import SPLIT_VARIANTS
from plugdnn_cuda.normalize.groups import GroupPasses
from plugdnn_cuda.normalize.rows import row_dispatch
from plugdnn_cuda.runtime.device import Hardware, gpu_of


class Normalize(AuxiliaryAlgorithm[NormalizeProblem]):
    name = "cuda.normalize.rows"
    summary = "Holds each row in registers; large channels-last groups take two passes"

    def variants(self, problem: NormalizeProblem, context: Context) -> Sequence[str]:
        return SPLIT_VARIANTS if problem.kind == "group" else ("",)

    def workspace(self, problem: NormalizeProblem, variant: str, context: Context) -> int:
        hardware = gpu_of(context).hardware
        passes = variant == "split" and GroupPasses.of(nibbles.counted(problem), hardware)
        return passes.workspace if passes else 0

    def dispatches(
        self, problem: NormalizeProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        if passes := variant == "split" and GroupPasses.of(problem, hardware):
            return passes.dispatches()
        shape, first, strides = problem.x.shape, problem.axis, {}
        for name in ("x", "out", "z", "weight", "bias"):
            own = problem.operands[name].logical_strides if name in problem.operands else ()
            before = first if len(own) < len(shape) else 0
            strides[name] = ((0,) * before + own + (0,) * len(shape))[: len(shape)]
        if problem.kind == "group":  # The channels become two axes, and a row starts at the second.
            width, first = shape[1] // problem.groups, 2
            shape = (shape[0], problem.groups, width, *shape[2:])
            strides = {name: (s[0], s[1] * width, *s[1:]) for name, s in strides.items()}
        dispatch = row_dispatch(
            "normalize/norm_rows.cu",
            problem,
            shape,
            strides,
            range(first, len(shape)),
            problem.epsilon,
            program=activation_text(problem.post_ops),
            CENTRES=problem.kind != "rms",
        )
        return [dispatch]


class Softmax(AuxiliaryAlgorithm[SoftmaxProblem]):
    name = "cuda.softmax.rows"
    summary = "Holds each row in registers, with several short rows to a warp"

    def dispatches(
        self, problem: SoftmaxProblem, variant: str, hardware: Hardware
    ) -> list[Dispatch]:
        strides = {name: operand.logical_strides for name, operand in problem.operands.items()}
        template, shape = "normalize/softmax.cu", problem.x.shape
        return [row_dispatch(template, problem, shape, strides, [problem.axis], LOG=problem.log)]
