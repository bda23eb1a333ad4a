"""Inner product and its gradients as one matmul each, on whichever device holds the data."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import plugdnn as dnn
from plugdnn.backend import (
    Context,
    Fused,
    Layout,
    MatrixProduct,
    Operand,
    PostOp,
    Problem,
    Stage,
    Tail,
    WeightGradient,
    Wire,
    Wrapper,
    conversion,
)

from ..common.job import P
from .matrices import as_data, matrix_of, paired, rows_first, transposed, wide_copy


class _AsMatmul(Wrapper[P]):
    priority = 50
    takes_float8 = True
    paired_names: tuple[str, str]  # the operands that have features: the data, and the weights

    def native(self, problem: Problem, context: Context) -> None:
        return None

    def penalty(self, problem: Problem) -> float:
        """A copy on each run ranks below none, so that open layouts resolve to a pair without."""
        pairing = zip(self.paired_names, paired(problem, *self.paired_names)[:2], strict=True)
        return sum(fit is not problem.operands[name] and not fit.constant for name, fit in pairing)

    def preferred_layouts(
        self, problem: Problem, free: Collection[str], context: Context
    ) -> Mapping[str, Layout]:
        layouts = {name: Layout.logical(problem.operands[name].rank) for name in free}
        for name, other in (self.paired_names, self.paired_names[::-1]):
            if name in free and other not in free:
                layouts[name] = rows_first(problem.operands[other].layout)
        return layouts

    def objections(self, problem: Problem, context: Context) -> Iterator[str]:
        if problem.x.dtype.name == "float64":
            yield "sums in float32 or int32; got float64"

    def remark(self, problem: Problem, variant: str, context: Context) -> str:
        return paired(problem, *self.paired_names).remark

    def stages(self, problem: P, variant: str, context: Context) -> Sequence[Stage]:
        wanted = dict(zip(self.paired_names, paired(problem, *self.paired_names)[:2], strict=True))
        matrices, wires, before, after = {}, {}, [], []
        for name, given in problem.operands.items():
            if given.rank < 2:
                matrices[name], wires[name] = given, Wire(name)
                continue
            fit = wanted.get(name, given)
            if name not in wanted and not given.is_plain:
                fit = wide_copy(given, Layout.logical(2))
            matrices[name] = as_data(matrix_of(fit))
            wires[name] = wire = Wire(name if fit is given else f"{name}:reordered")
            if fit is not given and name in dict(problem.inputs):
                copy = conversion(given, fit, problem.device)
                before.append(Stage(name, copy, {"x": Wire(name), "out": wire}))
            elif fit is not given:
                copy = conversion(fit, given, problem.device)
                after.append(Stage(name, copy, {"x": wire, "out": Wire(name)}))
        return [*before, *self.products(problem.with_operands(**matrices), wires), *after]

    @abstractmethod
    def products(self, flat: P, wires: Mapping[str, Wire]) -> list[Stage]:
        """The stages for a problem whose operands are all matrices or vectors."""


class _AsFusedMatmul(_AsMatmul[Fused]):
    passes_batch = True

    def products(self, flat: Fused, wires: Mapping[str, Wire]) -> list[Stage]:
        (a_name, a), (b_name, b), *epilogue = flat.inputs
        inputs = (("a", a), ("b", self.factor(b)), *epilogue)
        product = _matmul(inputs, flat.out, flat.device, flat.post_ops)
        return [Stage("matmul", product, {**wires, "a": wires[a_name], "b": wires[b_name]}, True)]

    def factor(self, weights: Operand) -> Operand:
        return weights


def _matmul(
    inputs: tuple[tuple[str, Operand], ...],
    out: Operand,
    device: str,
    post_ops: tuple[PostOp, ...] = (),
) -> MatrixProduct:
    return MatrixProduct(
        operator="matmul", inputs=inputs, outputs=(("out", out),), device=device, post_ops=post_ops
    )


class Forward(_AsFusedMatmul):
    name = "onednn_like.inner_product.gemm"
    summary = "One matmul on any device, with no copy if x and w agree in the order of features"
    paired_names = ("x", "w")

    def factor(self, weights: Operand) -> Operand:
        return transposed(weights)


class DataGradient(_AsFusedMatmul):
    name = "onednn_like.inner_product_backward_data.gemm"
    summary = "dy times w, as one matmul on any device"
    paired_names = ("out", "w")


class WeightsGradient(_AsMatmul[WeightGradient]):
    name = "onednn_like.inner_product_backward_weights.gemm"
    summary = "dy's transpose times x, as one matmul on any device, and another for the bias"
    paired_names = ("x", "out")

    def products(self, flat: WeightGradient, wires: Mapping[str, Wire]) -> list[Stage]:
        # b stays `batched`, which tells a matmul that a copy of it would grow with the batch.
        product = _matmul((("a", transposed(flat.dy)), ("b", flat.x)), flat.out, flat.device)
        ends = {"a": wires["dy"], "b": wires["x"], "out": wires["out"]}
        stages = [Stage("matmul", product, ends, main=True)]
        if flat.dbias:
            stages += _column_sums(flat.dy, wires["dy"], flat.dbias, flat.device)
        return stages


def _column_sums(dy: Operand, source: Wire, dbias: Operand, device: str) -> list[Stage]:
    """A row of ones, times dy.

    No operator fills a buffer, so the ones are a column of dy, as integers to be rid of any NaN,
    clipped to 1. A CPU reads a single one over and over, but a GPU's GEMM wants them all.
    """
    row = 1, dy.shape[0]
    column = dy.viewed((1, 1) if device == "cpu" else row, (0, dy.logical_strides[0]))
    column = replace(column, batched=False)
    ones = column.dense(Layout.logical(2))
    whole = replace(ones, dtype=dnn.int32)
    clip = Tail(
        inputs=(("x", whole),),
        outputs=(("out", ones),),
        device=device,
        post_ops=(PostOp("clip", 1.0, 1.0),),
    )
    a = ones if ones.shape == row else ones.viewed(row, (0, 0))
    total = _matmul((("a", a), ("b", dy)), as_data(dbias.with_unit_axes(0, 1)), device)
    return [
        Stage("whole", conversion(column, whole, device), {"x": source, "out": Wire("whole")}),
        Stage("ones", clip, {"x": Wire("whole"), "out": Wire("ones")}),
        Stage("dbias", total, {"a": Wire("ones"), "b": source, "out": Wire("dbias")}),
    ]
