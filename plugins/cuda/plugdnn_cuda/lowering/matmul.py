"""A convolution as the product of (N, pixels, terms) and (terms, channels), epilogue and all."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from plugdnn.backend import (
    Context,
    Convolution,
    Layout,
    MatrixProduct,
    Native,
    Operand,
    Stage,
    Wire,
    Wrapper,
    merged_stride,
)
from plugdnn_cuda.common.images import VECTOR_BYTES
from plugdnn_cuda.lowering.im2col import Unfolding
from plugdnn_cuda.runtime import driver
from plugdnn_cuda.runtime.program import round_up


def _by_pixels(operand: Operand) -> Operand | None:
    """(N, C, space...) as (N, pixels, C), on the same memory."""
    if not operand.is_plain:
        return None
    batch, channel, *space = operand.logical_strides
    if (pixel := merged_stride(operand.shape[2:], space)) is None:
        return None
    shape = operand.shape[0], math.prod(operand.shape[2:]), operand.shape[1]
    return replace(operand.viewed(shape, (batch, pixel, channel)), dtype=operand.dtype.along(2))


class _Lowering(Wrapper[Convolution]):
    device = "cuda"
    priority = 30
    channels_last = False

    def unavailable(self) -> str | None:
        return driver.missing_gpu()

    def _layout(self, rank: int) -> Layout:
        return Layout.channels_last(rank) if self.channels_last else Layout.logical(rank)

    def _terms_stride(self, w: Operand) -> int | None:
        """Terms follow this algorithm's order of the axes."""
        order = self._layout(w.rank).order[1:]
        return merged_stride([w.shape[a] for a in order], [w.logical_strides[a] for a in order])

    def native(self, problem: Convolution, context: Context) -> Native:
        rank, w = problem.x.rank, problem.operands["w"]
        images = {n: o for n, o in problem.operands.items() if o.rank == rank and n != "w"}
        misfits = [name for name, operand in images.items() if _by_pixels(operand) is None]
        x = problem.x
        if x.is_plain and x.shape[1] > 1 and math.prod(x.shape[2:]) > 1:
            misfits += ["x"] * ((x.logical_strides[1] == x.itemsize) != self.channels_last)
        misfits += ["w"] * (not w.is_plain or self._terms_stride(w) is None)
        wider = {name: o.dtype.name.replace("int4", "int8") for name, o in problem.operands.items()}
        return Native(dict.fromkeys(misfits, self._layout(rank)), wider)

    def preferred_layouts(
        self, problem: Convolution, free: Collection[str], context: Context
    ) -> dict[str, Layout]:
        return dict.fromkeys(free, self._layout(problem.x.rank))

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        if problem.window.groups > 1:
            yield f"needs one group; got {problem.window.groups}"
        if problem.is_integer != self.channels_last:
            kind = "integer" if self.channels_last else "float"
            yield f"needs {kind} data; got {problem.x.dtype.name}"
        for name, operand in problem.inputs[2:]:
            if math.prod(operand.shape[2:]) > 1 and operand.shape[2:] != problem.out.shape[2:]:
                yield f"needs {name} to broadcast along all of space, or none; got {operand.shape}"

    def _product(self, problem: Convolution, columns: Operand, source: str) -> Stage:
        def viewed(operand: Operand) -> Operand:
            found = operand if operand.rank == 1 else _by_pixels(operand)
            assert found is not None
            return found

        w = problem.w
        b = w.viewed(
            (problem.terms, w.shape[0]), (self._terms_stride(w) or 0, w.logical_strides[0])
        )
        b = replace(b, dtype=w.dtype.along(1), layout=b.layout.lettered(False))
        product = MatrixProduct(
            operator="matmul",
            inputs=(("a", columns), ("b", b), *((n, viewed(o)) for n, o in problem.inputs[2:])),
            outputs=(("out", viewed(problem.out)),),
            device=problem.device,
            post_ops=problem.post_ops,
        )
        return Stage("product", product, {"a": Wire(source), "b": Wire("w")}, main=True)


def _is_pointwise(problem: Convolution) -> bool:
    window = problem.window
    unpadded = all(pair == (0, 0) for pair in window.padding)
    return unpadded and math.prod(window.kernel) == math.prod(window.stride) == 1


class BatchedMatmul(_Lowering):
    name = "cuda.conv.batched_matmul"
    summary = "A 1x1 convolution over NCHW as one matmul for each image"

    def penalty(self, problem: Convolution) -> float:
        return 4.5  # It is ahead of converting to NHWC only where cuBLASLt takes it whole.

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if not _is_pointwise(problem):
            yield f"needs a 1x1 filter, stride 1 and no padding; got {problem.window}"

    def stages(self, problem: Convolution, variant: str, context: Context) -> Sequence[Stage]:
        pixels = _by_pixels(problem.x)
        assert pixels is not None
        return [self._product(problem, pixels, "x")]


class Im2colMatmul(_Lowering):
    name = "cuda.conv.im2col_matmul"
    summary = "Unfolds NCHW floats into columns in the workspace, then runs a matmul"

    def penalty(self, problem: Convolution) -> float:
        return 22

    def objections(self, problem: Convolution, context: Context) -> Iterator[str]:
        yield from super().objections(problem, context)
        if problem.x.rank > 4:
            yield f"convolves in 1 or 2 dimensions; got {problem.x.rank - 2}"

    def stages(self, problem: Convolution, variant: str, context: Context) -> Sequence[Stage]:
        x, taps, space = problem.x, problem.window.kernel, problem.out.shape[2:]
        size, terms, pixels = x.itemsize, problem.terms, math.prod(space)
        # Rows are padded to whole vectors, which is what the fast matmuls need.
        if self.channels_last:
            term, pixel = size, round_up(terms * size, VECTOR_BYTES)
            image, channel, tap = pixels * pixel, term, x.shape[1] * term
        else:
            term, pixel = round_up(pixels * size, VECTOR_BYTES), size
            image, channel, tap = terms * term, math.prod(taps) * term, term

        def nested(sizes: Sequence[int], stride: int) -> list[int]:
            return [stride * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]

        fresh = replace(x.dense(), constant=False)
        unfolded = fresh.viewed(
            (*x.shape[:2], *taps, *space),
            (image, channel, *nested(taps, tap), *nested(space, pixel)),
        )
        unfolding = Unfolding(
            inputs=(("x", x),),
            outputs=(("out", unfolded),),
            device=problem.device,
            window=problem.window,
        )
        columns = fresh.viewed((x.shape[0], pixels, terms), (image, pixel, term))
        return [
            Stage("columns", unfolding, {"out": Wire("columns")}),
            self._product(problem, columns, "columns"),
        ]


class Im2colMatmulInt8(Im2colMatmul):
    name = "cuda.conv.im2col_matmul_int8"
    summary = "Unfolds NHWC bytes into rows, unless the filter is 1x1, then runs an integer matmul"
    channels_last = True

    def stages(self, problem: Convolution, variant: str, context: Context) -> Sequence[Stage]:
        if _is_pointwise(problem) and (pixels := _by_pixels(problem.x)):
            return [self._product(problem, pixels, "x")]
        return super().stages(problem, variant, context)
