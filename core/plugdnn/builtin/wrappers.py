"""Generic wrappers: a kernel for one layout, dtype or tail serves all, and no bit changes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from plugdnn.extension.algorithm import Algorithm, Context, P, Stage, Wire, Wrapper
from plugdnn.extension.registry import registry
from plugdnn.operators.base import Problem, named
from plugdnn.operators.epilogue import Tail
from plugdnn.operators.fused import Fused
from plugdnn.selection import adaptation
from plugdnn.selection.objections import general_objections
from plugdnn.tensors import dtypes
from plugdnn.tensors.operand import Operand


class AnyForm(Wrapper[P]):
    """A wrapper that takes operands in any form."""

    takes_float8 = True

    def native(self, problem: P, context: Context) -> None:
        return None


class RelayoutWrapper(AnyForm[Problem]):
    """Register one beside a new operator, and its algorithms serve every layout.

    Its variants are the algorithms for which it converts.
    """

    summary = "Converts layouts, strides, alignment and channel counts for another algorithm"
    priority = 15
    passes_batch = True
    takes_group_scales = True

    def __init__(self, operator: str) -> None:
        self.name = f"generic.{operator}.relayout"

    def _adapted(self, problem: Problem, target: Algorithm, context: Context) -> Problem | None:
        native = target.native(problem, context)
        return adaptation.adapted(problem, native) if native else problem

    def variants(self, problem: Problem, context: Context) -> Iterator[str]:
        for target in registry().algorithms_for(self.operator):
            if any(general_objections(target, problem, context)):
                continue
            if any(adaptation.native_objections(problem, target.native(problem, context))):
                inner = self._adapted(problem, target, context)
                if inner and not any(target.objections(inner, context)):
                    yield target.name

    def variant_objections(self, problem: Problem, variant: str, context: Context) -> Iterator[str]:
        return super().variant_objections(problem, variant.partition(":")[0], context)

    def stages(self, problem: Problem, variant: str, context: Context) -> Sequence[Stage]:
        target = registry().algorithms[variant.partition(":")[0]]
        inner = self._adapted(problem, target, context)
        assert inner is not None
        return adaptation.staged(problem, inner, variant)


class Widen(AnyForm[Problem]):
    last_resort = takes_group_scales = True

    def __init__(self, operator: str, narrow: str) -> None:
        self.name = f"generic.{operator}.{narrow}"
        self.summary = f"Computes {narrow} in float32, and rounds once at the end"
        self._narrow = narrow

    def penalty(self, problem: Problem) -> float:
        return 12

    def _is_narrow(self, operand: Operand) -> bool:
        return self._narrow == ("float8" if operand.dtype.is_float8 else operand.dtype.name)

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        if not any(map(self._is_narrow, problem.operands.values())):
            yield f"needs an operand in {self._narrow}"

    def stages(self, problem: Problem, variant: str, context: Context) -> Sequence[Stage]:
        def widened(operand: Operand) -> Operand:
            is_narrow = self._is_narrow(operand)
            return replace(operand.dense(), dtype=dtypes.float32) if is_narrow else operand

        return adaptation.staged(problem, problem.map(widened))


class PostOps(AnyForm[Fused]):
    summary = "Has another algorithm write raw sums, then applies the tail in a second pass"
    last_resort = takes_group_scales = True

    def __init__(self, operator: str) -> None:
        self.name = f"generic.{operator}.post_ops"

    def penalty(self, problem: Fused) -> float:
        return 15

    def objections(self, problem: Fused, context: Context) -> Iterator[str]:
        only_sums = problem.is_raw or problem.out.dtype == problem.sum_dtype()
        float_bias = problem.bias and problem.bias.dtype.is_float
        if only_sums and not (problem.post_ops or problem.z or float_bias):
            yield "needs a tail or an output conversion to split off"
        if problem.x.dtype.name == "float64":
            yield "needs float32 or int32 sums; got float64"

    def stages(self, problem: Fused, variant: str, context: Context) -> Sequence[Stage]:
        sums = replace(problem.out.dense(), dtype=problem.sum_dtype())
        # An integer bias is part of the sum; a float one is part of the tail.
        early = 3 if problem.bias and not problem.bias.dtype.is_float else 2
        product = replace(
            problem, inputs=problem.inputs[:early], outputs=named(out=sums), post_ops=()
        )
        tail = Tail(
            inputs=(*named(x=sums), *problem.inputs[early:]),
            outputs=problem.outputs,
            device=problem.device,
            post_ops=problem.post_ops,
            axis=problem.channel_axis,
        )
        return [
            Stage("sums", product, {"out": Wire("sums")}, main=True),
            Stage("tail", tail, {"x": Wire("sums")}),
        ]
